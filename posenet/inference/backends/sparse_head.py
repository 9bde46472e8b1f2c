"""The sparse head of the CPU backends: runs the box and keypoint towers only at anchor points above a score."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from posenet.inference.backends.base import AnchorOutputs
from posenet.inference.concurrency import limit_blas_threads
from posenet.models.heads.layout import KeypointCoding, list_tower_layer_names
from posenet.models.heads.snapping import count_snapped_anchors, snap_keypoints_in_chunks

WINDOWS_PER_CHUNK = 256  # keeps the gathered windows in cache


class Layer(NamedTuple):
    matrix: np.ndarray  # (kernel positions x input channels, output channels)
    bias: np.ndarray

    @classmethod
    def from_convolution(cls, weight: np.ndarray, bias: np.ndarray) -> Layer:
        matrix = weight.transpose(2, 3, 1, 0).reshape(-1, len(weight))
        return cls(np.ascontiguousarray(matrix, np.float32), bias.astype(np.float32))


class Level(NamedTuple):
    stride: int
    box: list[Layer]
    keypoints: list[Layer]
    coding: KeypointCoding

    @classmethod
    def from_layers(cls, stride: int, read_layer: Callable[[str], Layer], coding: KeypointCoding) -> Level:
        box, keypoints = ([read_layer(name) for name in names] for names in list_tower_layer_names(stride))
        return cls(stride, box, keypoints, coding)


def run_sparse_head(levels: Sequence[Level], outputs: Sequence[np.ndarray], min_score: float) -> AnchorOutputs:
    """Return the anchor points above `min_score`, from an image's (A, classes) scores, (H, W, C) maps and heatmaps."""
    scores, maps, heatmaps = outputs[0], outputs[1 : 1 + len(levels)], outputs[1 + len(levels) :]
    passing = np.flatnonzero(scores.max(1) > min_score)
    starts = np.cumsum([0, *(len(features) * features.shape[1] for features in maps)])
    by_level = np.split(passing, np.searchsorted(passing, starts[1:-1]))
    keypoint_count = len(levels[0].keypoints[-1].bias) // 3
    results = [(np.zeros((0, 4), np.float32), np.zeros((0, keypoint_count, 3), np.float32))]
    with limit_blas_threads():
        for level, features, indices, start in zip(levels, maps, by_level, starts, strict=False):
            if len(indices):
                results.append(_run_towers(level, features, indices - start))
        boxes, keypoints = (np.concatenate(column, dtype=np.float32) for column in zip(*results, strict=True))
        if heatmaps and len(passing):
            top = np.argsort(-scores[passing].max(1))[: count_snapped_anchors(scores)]
            keypoints[top] = snap_keypoints_in_chunks(np, heatmaps[0][None], boxes[None, top], keypoints[None, top])[0]
    return boxes, scores[passing], keypoints


def _run_towers(level: Level, features: np.ndarray, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return boxes and keypoints at flat `indices`. Hidden activations are shared, so it costs at most a dense pass."""
    height, width, channels = features.shape
    windows = _get_windows(indices, height, width)
    hidden_indices = np.unique(windows[windows >= 0])
    hidden_rows = np.where(windows >= 0, np.searchsorted(hidden_indices, windows), -1)
    towers, input_windows = (level.box, level.keypoints), _get_windows(hidden_indices, height, width)
    hidden = _convolve_windows(features.reshape(-1, channels), input_windows, [tower[0] for tower in towers])
    box_logits, keypoint_logits = (
        _convolve_windows(values, hidden_rows, [second])[0] @ last.matrix + last.bias
        for values, (_, second, last) in zip(hidden, towers, strict=True)
    )
    anchors = np.stack([indices % width, indices // width], 1) + 0.5
    return _decode_boxes(box_logits, anchors, level.stride), _decode_keypoints(keypoint_logits, anchors, level)


def _get_windows(indices: np.ndarray, height: int, width: int) -> np.ndarray:
    """Return the (N, 9) flat indices of the 3x3 window around each of `indices`, with -1 outside the map."""
    offsets = np.arange(-1, 2)
    y, x = indices[:, None, None] // width + offsets[:, None], indices[:, None, None] % width + offsets
    return np.where((y >= 0) & (y < height) & (x >= 0) & (x < width), y * width + x, -1).reshape(-1, 9)


def _convolve_windows(values: np.ndarray, windows: np.ndarray, layers: Sequence[Layer]) -> list[np.ndarray]:
    """Return the output of each 3x3 layer after its SiLU, at (N, 9) `windows` of row indices into `values`."""
    outputs = [np.empty((len(windows), len(layer.bias)), np.float32) for layer in layers]
    for start in range(0, len(windows), WINDOWS_PER_CHUNK):
        chunk = slice(start, start + WINDOWS_PER_CHUNK)
        gathered = values[windows[chunk]]
        gathered[windows[chunk] < 0] = 0
        for output, layer in zip(outputs, layers, strict=True):
            x = gathered.reshape(len(gathered), -1) @ layer.matrix + layer.bias
            output[chunk] = x * _compute_sigmoid(x)
    return outputs


def _compute_sigmoid(x: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(0.5 * x)  # unlike exp, tanh cannot overflow


def _decode_boxes(logits: np.ndarray, anchors: np.ndarray, stride: int) -> np.ndarray:
    sides = logits.reshape(len(logits), 4, -1)
    if sides.shape[2] == 1:
        distances = logits
    else:
        weights = np.exp(sides - sides.max(2, keepdims=True))
        distances = (weights * np.arange(sides.shape[2], dtype=np.float32)).sum(2) / weights.sum(2)
    return np.hstack([anchors - distances[:, :2], anchors + distances[:, 2:]]) * stride


def _decode_keypoints(logits: np.ndarray, anchors: np.ndarray, level: Level) -> np.ndarray:
    values = logits.reshape(len(logits), -1, 3)
    offsets = level.coding.gain * values[..., :2] + level.coding.shift
    return np.dstack([(offsets + anchors[:, None]) * level.stride, _compute_sigmoid(values[..., 2])])
