"""Verification of an exported file against PyTorch."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from posenet.checkpoints.storage import Checkpoint
from posenet.data.synthetic import SceneSettings, draw_scene
from posenet.errors import UserError
from posenet.inference.backends.base import MemoryGuard
from posenet.inference.backends.onnx_backend import OnnxBackend, compute_valid_anchor_mask
from posenet.inference.backends.torch_backend import TorchBackend
from posenet.models.network import to_network_input
from posenet.structures.geometry import MAX_STRIDE, resize_image
from posenet.structures.poses import Poses

COMPARED_ANCHOR_COUNT = 100
MAX_SAMPLE_SIZE = 1280  # for a dynamic file; a larger input would only cost memory
NO_THRESHOLD = -1.0
FP16_HEADROOM = 4  # other images may drive the activations higher than the sample images do


class Differences(NamedTuple):
    """The maximum score error over all anchor points, and mean errors over the top-scoring ones.

    Position errors are fractions of the predicted box's long side, like IoU and OKS. They are averaged, because
    rounding can move a background anchor point's bimodal box distribution a long way.
    """

    score: float
    box: float
    keypoint: float
    keypoint_confidence: float

    def __str__(self) -> str:
        return (
            f"scores {self.score:.2g}, keypoint confidences {self.keypoint_confidence:.2g}, "
            f"boxes {100 * self.box:.2g}% and keypoints {100 * self.keypoint:.2g}% of the instance size"
        )


TOLERANCES = {"fp32": Differences(1e-3, 1e-4, 1e-4, 1e-4), "fp16": Differences(0.02, 0.005, 0.005, 0.01)}


def verify_export(path: Path, checkpoint: Checkpoint, precision: str) -> Differences:
    """Return the differences between the file and PyTorch on sample images. Raise if they exceed TOLERANCES."""
    exported = OnnxBackend(path, dense=True)
    reference = TorchBackend(checkpoint.network, checkpoint.info, torch.device("cpu"), dense=True)
    size = min(checkpoint.info.imgsz, MAX_SAMPLE_SIZE)
    if exported.fixed_input_size:
        inputs = [draw_sample_images(exported.batch_size, exported.fixed_input_size)]
    else:
        inputs = [draw_sample_images(2, (size, size)), draw_sample_images(1, (size + MAX_STRIDE, size))]
    differences = _measure_differences(exported, reference, inputs)
    if not np.all(np.less_equal(differences, TOLERANCES[precision])):
        hint = " Try precision=fp32." if precision == "fp16" else ""
        raise UserError(
            f"The export differs from PyTorch by {differences}. The limits are {TOLERANCES[precision]}. "
            f"No file was written.{hint}"
        )
    if not exported.fixed_input_size or not (smaller_inputs := _draw_smaller_inputs(exported.fixed_input_size)):
        return differences
    padded_differences = _measure_differences(exported, reference, smaller_inputs)
    if not exported.masks_padding:
        width, height = exported.fixed_input_size
        print(f"The file is for images of the shape [{height},{width}]. Others differ by: {padded_differences}.")
        return differences
    if not np.all(np.less_equal(padded_differences, TOLERANCES[precision])):
        raise UserError(
            f"With static=true this network gives different poses on images that are not square: {padded_differences}. "
            "It has layers, such as global pooling, that read the padding. No file was written. Give your images' "
            "shape, as in imgsz=[384,640] or imgsz=[640,640], or omit static=true."
        )
    return Differences(*np.maximum(differences, padded_differences).tolist())


def _draw_smaller_inputs(size: tuple[int, int]) -> list[np.ndarray]:
    """Return a landscape and a portrait image that need padding to `size`, omitting any that would be empty."""
    width, height = size
    short_width, short_height = (side * 3 // 4 // MAX_STRIDE * MAX_STRIDE for side in size)
    return [draw_sample_images(1, shape) for shape in ((width, short_height), (short_width, height)) if all(shape)]


def _measure_differences(exported: OnnxBackend, reference: TorchBackend, inputs: list[np.ndarray]) -> Differences:
    """Return the maximum of each difference over the images of `inputs`."""
    rows, memory, exported.should_report_padding = [], MemoryGuard(exported, exported.info.imgsz), False
    for images in inputs:
        with memory.guard_prediction(images.size // 3):
            pairs = zip(exported(images, NO_THRESHOLD), reference(images, NO_THRESHOLD), strict=True)
        for actual, expected in pairs:
            if exported.fixed_input_size and len(actual) != len(expected):
                is_valid = compute_valid_anchor_mask(
                    reference.head.strides, images.shape[2:0:-1], exported.fixed_input_size
                )
                rows_per_anchor = 1 if exported.needs_nms else len(exported.info.classes)
                if len(actual) == rows_per_anchor * len(is_valid):
                    actual = actual[is_valid.repeat(rows_per_anchor)]
            rows.append(_compare_poses(expected, actual))
    return Differences(*np.max(rows, axis=0).tolist())


def require_fp16_range(checkpoint: Checkpoint) -> None:
    """Raise if activations approach the FP16 limit. ONNX Runtime computes in FP32 on a CPU, hiding an overflow."""
    backend = TorchBackend(checkpoint.network, checkpoint.info, torch.device("cpu"), dense=True)
    images = to_network_input(
        torch.from_numpy(draw_sample_images(2, (min(checkpoint.info.imgsz, MAX_SAMPLE_SIZE),) * 2))
    )
    with _ActivationMonitor() as monitor:
        backend.compute_head_output(images)  # the decoding is in FP32
    if not monitor.maximum * FP16_HEADROOM < torch.finfo(torch.float16).max:
        raise UserError(
            f"Activations reach {monitor.maximum:.3g}, too near FP16's limit of 65,504. Use precision=fp32."
        )


def draw_sample_images(count: int, size: tuple[int, int]) -> np.ndarray:
    """Return (count, height, width, 3) synthetic images of `size`, so that an export needs no data set."""
    scenes = (draw_scene(SceneSettings(), np.random.default_rng(seed))[0] for seed in range(count))
    return np.stack([resize_image(scene, size) for scene in scenes])


def _compare_poses(expected: Poses, actual: Poses) -> tuple[float, ...]:
    if len(actual) != len(expected) or not len(expected):  # a NaN score passes no threshold
        return (np.inf,) * len(Differences._fields)
    top = np.argsort(-expected.scores)[:COMPARED_ANCHOR_COUNT]
    sizes = (expected.boxes[top, 2:] - expected.boxes[top, :2]).max(1, initial=MAX_STRIDE)
    keypoints = np.abs(actual.keypoints[top] - expected.keypoints[top])
    return (
        np.abs(actual.scores - expected.scores).max(),
        (np.abs(actual.boxes[top] - expected.boxes[top]).max(1) / sizes).mean(),
        (keypoints[..., :2].max((1, 2)) / sizes).mean(),
        keypoints[..., 2].max(1).mean(),
    )


class _ActivationMonitor(TorchFunctionMode):
    """Records the maximum absolute output of all torch functions, including those inside modules."""

    maximum = 0.0

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_floating_point() and result.numel():
            self.maximum = float(np.maximum(self.maximum, result.abs().max().item()))
        return result
