import numpy as np
import pytest
import torch
from pycocotools import mask

from posenet.structures.geometry import (
    Letterbox,
    box_xywh_to_xyxy,
    compute_oks_terms,
    compute_oks_variances,
    compute_paired_iou_xywh,
    compute_pairwise_iou,
)

BOXES_XYWH, OTHERS_XYWH = np.random.default_rng(0).uniform(0, 50, (2, 40, 4))


def test_paired_iou_matches_pycocotools():
    is_crowd = np.arange(40) % 4 == 0
    expected = mask.iou(BOXES_XYWH, OTHERS_XYWH, is_crowd.astype(np.uint8)).diagonal()
    np.testing.assert_allclose(compute_paired_iou_xywh(BOXES_XYWH, OTHERS_XYWH, is_crowd), expected, rtol=1e-14)


@pytest.mark.parametrize("xp", [np, torch])
def test_pairwise_iou_matches_pycocotools_and_is_zero_for_inverted_boxes(xp):
    boxes, others = (xp.asarray(box_xywh_to_xyxy(xywh), dtype=xp.float32) for xywh in (BOXES_XYWH, OTHERS_XYWH))
    actual = compute_pairwise_iou(xp, boxes, others[:30])
    assert actual.dtype == xp.float32
    np.testing.assert_allclose(actual, mask.iou(BOXES_XYWH, OTHERS_XYWH[:30], [0] * 30), atol=1e-5)
    inverted = boxes[:, [2, 3, 0, 1]]
    assert not compute_pairwise_iou(xp, inverted, boxes).any()
    assert not compute_pairwise_iou(xp, inverted, inverted).any()


@pytest.mark.parametrize("xp", [np, torch])
def test_oks_terms_follow_the_coco_definition_and_are_finite_at_zero_area(xp):
    variances = compute_oks_variances(xp.asarray([400.0, 0.0]), xp.asarray([0.05, 0.1]))
    actual = compute_oks_terms(xp, xp.asarray([[4.0, 4.0], [0.0, 4.0]]) / variances)
    np.testing.assert_allclose(actual, [np.exp(-4 / (2 * 400 * np.array([0.1, 0.2]) ** 2)), [1, 0]], atol=1e-6)


@pytest.mark.parametrize("size", [(998, 483), (3775, 1571), (427, 640), (50, 31)])
def test_letterbox_point_mapping_matches_the_image_and_is_invertible(size):
    letterbox = Letterbox.fit(*size, 640)
    input_image = letterbox.apply(np.zeros((size[1], size[0], 3), np.uint8))
    rows, columns = np.nonzero(input_image[..., 0] == 0)
    drawn_corners = np.array([[columns.min(), rows.min()], [columns.max() + 1, rows.max() + 1]])
    assert max(input_image.shape) == 640
    assert input_image.shape[0] % 32 == input_image.shape[1] % 32 == 0
    assert np.abs(letterbox.to_input(np.array([(0, 0), size])) - drawn_corners).max() < 1e-3
    points = np.random.default_rng(0).uniform(0, size, (50, 2))
    assert np.abs(letterbox.to_source(letterbox.to_input(points)) - points).max() < 1e-3


def test_odd_padding_pixel_is_on_the_right():
    input_image = Letterbox.fit(427, 640, 640).apply(np.zeros((640, 427, 3), np.uint8))
    assert input_image[0, :, 0].tolist() == [114] * 10 + [0] * 427 + [114] * 11


def test_points_in_the_padding_are_clipped_to_the_image():
    assert Letterbox.fit(427, 640, 640).to_source(np.array([[2, -5], [447, 700]])).tolist() == [[0, 0], [427, 640]]
