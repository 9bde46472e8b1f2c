import dataclasses

import cv2
import msgspec
import numpy as np
import psutil
import pytest
import torch

from posenet.data.annotations import INSTANCE_COLUMNS, KEYPOINT_INSTANCES_ONLY, AnnotationTable
from posenet.data.loader import TrainingBatches, apply_hsv_gains
from posenet.data.readers.coco import read_coco
from posenet.data.transforms.base import TRANSFORMS, HsvJitter, PixelTransform, Sample
from posenet.errors import UserError
from posenet.exporting.verify import draw_sample_images
from posenet.media.images import write_image
from tests.support import build_settings, write_coco


@pytest.fixture
def batches(tmp_path):
    table = read_coco(write_coco(tmp_path, images=9), tmp_path)
    return TrainingBatches(
        table,
        table.keypoint_image_indices,
        64,
        4,
        12,
        build_settings("recipe=yolov8").augment,
        KEYPOINT_INSTANCES_ONLY,
        seed=0,
    )


def test_batch_depends_only_on_seed_epoch_and_index(batches):
    first = batches.make_batch(1, 1)
    assert not torch.equal(batches.make_batch(0, 1).images, first.images)
    assert not torch.equal(dataclasses.replace(batches, seed=1).make_batch(1, 1).images, first.images)
    torch.testing.assert_close(batches.make_batch(1, 1), first, rtol=0, atol=0)


@pytest.mark.parametrize(("epoch", "decode_count"), [(1, 12), (2, 9)], ids=["mosaic", "after the mosaic"])
def test_each_image_is_decoded_once_per_epoch_except_extra_mosaic_sources(batches, monkeypatch, epoch, decode_count):
    loaded, load = [], AnnotationTable.load_image
    monkeypatch.setattr(
        AnnotationTable, "load_image", lambda table, image, side: loaded.append(image) or load(table, image, side)
    )
    assert [len(batches.make_batch(epoch, index).images) for index in range(batches.batches_per_epoch)] == [4, 4, 1]
    assert sorted(loaded[:9]) == list(range(9))
    assert len(loaded) == decode_count


def test_image_cache_gives_equal_batches_without_rereading_files(batches):
    expected = list(batches.stream(0, workers=0))
    cached = batches.with_image_cache(1, 1e6)
    actual = [cached.make_batch(0, index) for index in range(batches.batches_per_epoch)]
    for image in batches.image_indices:
        batches.table.get_image_path(image).unlink()
    torch.testing.assert_close([*actual, *cached.stream(1, workers=0)], expected, rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(4))
def test_torch_hsv_jitter_matches_opencv_up_to_rounding(seed):
    """OpenCV rounds the hue to two degrees, twice. Two degrees move a pure colour by 8.5 levels."""
    jitter, image = HsvJitter((0.3, 0.7, 0.4)), np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    image[0] = np.linspace(0, 255, 64)[:, None]
    hues = cv2.cvtColor(image, cv2.COLOR_RGB2HSV)[..., 0]
    gains = torch.tensor(jitter.sample_gains(np.random.default_rng(seed)), dtype=torch.float32)
    actual = apply_hsv_gains(torch.from_numpy(image)[None], gains[None])[0].numpy()
    expected = jitter.apply(Sample(image.copy(), None, None, None), np.random.default_rng(seed)).image
    differences = np.abs(actual.astype(int) - expected)[hues % 180 > 0]  # at red, rounding gives a hue of 0 or 180
    assert differences.max() <= 12 and differences.mean() < 1.5 < np.abs(actual.astype(int) - image).mean()
    np.testing.assert_array_equal(apply_hsv_gains(torch.from_numpy(image)[None], torch.ones(1, 3))[0], image)
    assert np.abs(actual[0].astype(int) - expected[0]).max() <= 1


def test_deferred_hsv_jitter_gives_equal_samples(batches, monkeypatch):
    expected, deferred = (
        batches.make_batch(0, 0),
        dataclasses.replace(batches, should_defer_hsv_jitter=True).make_batch(0, 0),
    )
    torch.testing.assert_close(deferred.targets, expected.targets, rtol=0, atol=0)
    before, after = (
        (c.float() - expected.images).abs().mean() for c in (deferred.images, deferred.get_augmented_images())
    )
    assert after < 1 and before > 5

    class Negative(PixelTransform):
        def apply(self, sample, rng):
            return sample._replace(image=255 - sample.image)

    monkeypatch.setitem(TRANSFORMS, "negative", Negative)
    settings = msgspec.structs.replace(batches.augmentation, transforms=["hsv", "negative"])
    results = [
        dataclasses.replace(batches, augmentation=settings, should_defer_hsv_jitter=on).make_batch(0, 0)
        for on in (0, 1)
    ]
    assert torch.equal(results[1].get_augmented_images(), results[0].images)


def test_image_cache_requires_memory_for_every_process(batches):
    size = 9 * 64 * 43 * 3
    assert batches.with_image_cache(2, 2.1 * size).image_cache is not None
    assert batches.with_image_cache(2, 1.9 * size).image_cache is None
    assert dataclasses.replace(batches, world_size=2).with_image_cache(2, 2.1 * size).image_cache is None
    assert dataclasses.replace(batches, imgsz=8192).with_image_cache(1, 1e12).image_cache is None


@pytest.mark.slow
def test_worker_memory_is_constant_over_150_000_annotations(batches):
    image_count, instance_count, table = 3000, 150_000, batches.table
    columns = {name: getattr(table, name)[:1].repeat(instance_count, 0) for name in INSTANCE_COLUMNS}
    columns |= {
        name: getattr(table, name)[:1].repeat(image_count, 0) for name in ("image_ids", "file_names", "image_sizes")
    }
    large = dataclasses.replace(table, image_indices=np.arange(instance_count) // 50, **columns)
    epoch = dataclasses.replace(batches, table=large, image_indices=np.arange(image_count), batch_size=30, epochs=1)
    existing_children, sizes = set(psutil.Process().children()), []
    for index, _ in enumerate(epoch.stream(0, workers=1)):
        if index in (10, 95):
            sizes.append(
                max(child.memory_full_info().uss for child in set(psutil.Process().children()) - existing_children)
            )
    assert sizes[0] > large.keypoints.nbytes
    assert sizes[1] - sizes[0] < 5e6


@pytest.mark.slow
def test_local_transform_class_gives_equal_batches_in_a_worker(batches, monkeypatch):
    class Stamp(PixelTransform):
        def apply(self, sample, rng):
            sample.image[0, 0] = 1, 2, rng.integers(256)
            return sample

    monkeypatch.setitem(TRANSFORMS, "stamp", Stamp)
    settings = msgspec.structs.replace(batches.augmentation, rotate=30, transforms=["rotate", "stamp"])
    stamped = dataclasses.replace(batches, augmentation=settings, epochs=2)
    actual = list(stamped.stream(0, workers=1))
    assert all((batch.images[:, 0, 0, :2] == torch.tensor([1, 2])).all() for batch in actual)
    torch.testing.assert_close(actual, list(stamped.stream(0, workers=0)), rtol=0, atol=0)


@pytest.mark.slow
def test_corrupt_image_in_a_worker_raises_a_one_line_error(batches):
    batches.table.get_image_path(3).write_bytes(b"not an image")
    with pytest.raises(UserError, match=r"^The image .*3\.jpg is corrupt[^\n]*$"):
        list(batches.stream(0, workers=1))


@pytest.mark.parametrize(("size", "reduction"), [((256, 192), 4), ((256, 190), 2), ((256, 191), 1)])
def test_reduced_decode_equals_the_downscaled_image(tmp_path, size, reduction):
    table = read_coco(write_coco(tmp_path, size=size), tmp_path)
    write_image(table.get_image_path(0), cv2.GaussianBlur(draw_sample_images(1, size)[0], (0, 0), 2))
    expected = cv2.resize(table.load_image(0), None, fx=1 / reduction, fy=1 / reduction, interpolation=cv2.INTER_AREA)
    assert np.abs(table.load_image(0, 60).astype(int) - expected).mean() < 2
