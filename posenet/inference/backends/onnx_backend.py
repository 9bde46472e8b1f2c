"""The ONNX backend: an exported file's metadata, its execution, and the padding of images to a static input."""

import importlib.util
import logging
import re
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import cv2
import msgspec
import numpy as np
from google.protobuf.message import DecodeError

from posenet.errors import UserError
from posenet.inference.backends import onnx_graph
from posenet.inference.backends.base import AnchorOutputs, estimate_activation_bytes, select_candidates
from posenet.inference.backends.onnx_graph import onnx
from posenet.inference.backends.runtimes import UINT8_INPUT_NAME, Workload, start_runner
from posenet.inference.backends.sparse_head import run_sparse_head
from posenet.inference.concurrency import create_cpu_worker_pool
from posenet.inference.roi import Size
from posenet.models.heads.layout import YOLOV8_CODING, KeypointCoding
from posenet.models.heads.snapping import HEATMAP_STRIDE, SNAPPED_ANCHOR_COUNT, has_unsnapped_anchors
from posenet.structures.geometry import MAX_STRIDE, PAD_GREY
from posenet.structures.model_info import ModelInfo
from posenet.structures.poses import Poses

log = logging.getLogger(__name__)
METADATA_KEY, FORMAT_VERSION = "posenet", 4
INPUT_NAME, THRESHOLD_NAME, OUTPUT_NAMES = "images", "min_score", ("boxes", "scores", "keypoints")
GPU_BATCH_SIZE = 16
BYTES_PER_ATTENTION_PAIR = 16  # float32 logits and weights of two heads, which an export does not compute in chunks
# Marks the padding for a file that masks it. No camera or drawing tool fills a band of an image with this colour.
MASKED_PADDING_COLOR = (251, 3, 247)
FIRST_CALL_LOCK = threading.Lock()  # OpenVINO's bindings deadlock if two threads make the first call concurrently


class Metadata(msgspec.Struct, frozen=True):
    """The description stored in an export. The defaults apply to version 1, which had only YOLOv8's head."""

    version: int
    info: ModelInfo
    precision: str
    needs_nms: bool = True
    sparse_towers: KeypointCoding | None = YOLOV8_CODING  # None for a head that cannot run sparsely
    postprocess: dict[str, Any] | None = None  # the decoding options of an end-to-end export
    heatmaps: bool = False  # whether keypoints are snapped to heatmaps


class GraphFeatures(msgspec.Struct, frozen=True):
    """Keys of the metadata that an earlier release can ignore."""

    masks_padding: bool = False
    snaps_all_cells: bool = False  # otherwise a graph with heatmaps snaps only the top SNAPPED_ANCHOR_COUNT


def read_model(path: Path) -> onnx.ModelProto:
    if not path.is_file():
        raise UserError(f"There is no model file {path}. Check the path, or write one with export.py.")
    try:
        return onnx.ModelProto.FromString(path.read_bytes())
    except DecodeError as error:
        raise UserError(f"{path} is corrupt, truncated or not an ONNX model. Export it again.") from error


def read_metadata(path: Path, model: onnx.ModelProto) -> Metadata:
    try:
        stored = msgspec.json.decode({entry.key: entry.value for entry in model.metadata_props}[METADATA_KEY])
        if stored["version"] > FORMAT_VERSION:
            raise UserError(f"{path} has format version {stored['version']}. Upgrade posenet to open it.")
        return msgspec.convert(stored, Metadata)
    except (KeyError, RecursionError, msgspec.DecodeError) as error:
        raise UserError(f"{path} lacks posenet's metadata. Write it with export.py.") from error


def read_graph_features(model: onnx.ModelProto) -> GraphFeatures:
    description = next(entry.value for entry in model.metadata_props if entry.key == METADATA_KEY)
    return msgspec.json.decode(description, type=GraphFeatures)


class OnnxBackend:
    """Runs an exported file. On a CPU it runs a supported head sparsely, unless `dense` is set or the file does so."""

    warm_up_calls = 0

    def __init__(self, path: Path, device: str = "auto", runtime: str = "auto", dense: bool = False) -> None:
        model = read_model(path)
        graph, metadata = model.graph, read_metadata(path, model)
        if metadata.postprocess and not onnx_graph.extract_network(graph, (INPUT_NAME, THRESHOLD_NAME), OUTPUT_NAMES):
            raise UserError(
                f"Cannot extract the network from {path}, which was modified after export. Export it again."
            )
        self.path, self.info, self.needs_nms = path, metadata.info, metadata.needs_nms
        self.device = device if device != "auto" else "cuda" if runtime == "tensorrt" else "cpu"
        on_cpu = self.device == "cpu"
        if runtime == "auto":  # ONNX Runtime is no faster with INT8 on a CPU
            prefers_openvino = metadata.precision == "int8" and on_cpu
            runtime = "openvino" if prefers_openvino and importlib.util.find_spec("openvino") else "onnxruntime"
        if not re.fullmatch(r"cpu|cuda(:\d+)?", self.device) or runtime == ("tensorrt" if on_cpu else "openvino"):
            raise UserError(
                f"backend={runtime} does not run on device={device}. onnxruntime supports cpu and cuda, openvino cpu, "
                "and tensorrt cuda."
            )
        if runtime == "tensorrt" and metadata.precision == "int8":
            raise UserError(f"TensorRT does not support the asymmetric INT8 of {path}. Export it with precision=fp16.")
        batch_size, _, height, width = (dim.dim_value for dim in graph.input[0].type.tensor_type.shape.dim)
        self.fixed_input_size = (width, height) if width else None
        self._has_fixed_batch, self.batch_size = bool(batch_size), batch_size or (1 if on_cpu else GPU_BATCH_SIZE)
        self._stem_width, self._has_attention = onnx_graph.get_stem_width(graph), onnx_graph.has_attention(graph)
        self.has_threshold_input = THRESHOLD_NAME in (value.name for value in graph.input)
        coding = metadata.sparse_towers if on_cpu and not dense and not self.has_threshold_input else None
        self.sparse_levels = onnx_graph.extract_trunk(model, coding, metadata.heatmaps) if coding else []
        features = read_graph_features(model)
        self.masks_padding, self.should_report_padding = features.masks_padding, not features.masks_padding
        self._should_report_snapping = metadata.heatmaps and not features.snaps_all_cells and not self.sparse_levels
        onnx_graph.convert_input_to_uint8(graph)
        self.runtime, self._graph = runtime, model.SerializeToString()
        self._thread_count = cv2.getNumberOfCPUs() if on_cpu else 1
        # On a GPU all threads share one session, which is slow to start and uses device memory.
        self._state: Any = threading.local() if on_cpu else SimpleNamespace()
        allows_fp16 = metadata.precision == "fp16" and not metadata.heatmaps  # snapping underflows in FP16
        self._workload = Workload(allows_fp16, None if width else (self.batch_size, self.info.imgsz))

    def __call__(self, images: np.ndarray, min_score: float) -> list[Poses]:
        image_count, height, width, _ = images.shape
        is_padded = self.fixed_input_size not in (None, (width, height))
        if is_padded and self.should_report_padding:
            self.should_report_padding = False
            log.warning(
                f"{self.path} has a fixed input of another shape than [{height},{width}], so these images are padded "
                "and their poses differ from the checkpoint's. Export it with that imgsz=, or with a single size."
            )
        batch = self.pad_images(images)
        if self._has_fixed_batch and image_count != self.batch_size:
            batch = np.resize(batch, (self.batch_size, *batch.shape[1:]))
        inputs = {UINT8_INPUT_NAME: np.ascontiguousarray(batch)}
        if self.has_threshold_input:
            inputs[THRESHOLD_NAME] = np.array([min_score], np.float32)
        outputs = [output[:image_count] for output in self._run_graph(inputs)]
        if self.sparse_levels and self.fixed_input_size and is_padded and self.masks_padding:
            strides = [level.stride for level in self.sparse_levels]
            outputs = _crop_trunk_outputs(outputs, strides, (width, height), self.fixed_input_size)
        by_image: Iterable[AnchorOutputs] = zip(*outputs, strict=True)
        if self.sparse_levels:
            by_image = (run_sparse_head(self.sparse_levels, trunk_outputs, min_score) for trunk_outputs in by_image)
        results = [select_candidates(anchors, min_score, self.info.skeleton, self.needs_nms) for anchors in by_image]
        if self._should_report_snapping and any(has_unsnapped_anchors(poses.scores[:, None]) for poses in results):
            self._should_report_snapping = False
            log.warning(f"{self.path} snaps only {SNAPPED_ANCHOR_COUNT} anchor points, too few here. Export it again.")
        return results

    def pad_images(self, images: np.ndarray) -> np.ndarray:
        """Return the (B, H, W, 3) images at the size of a static file's input."""
        return pad_to_size(images, self.fixed_input_size, self.masks_padding) if self.fixed_input_size else images

    def create_worker_pool(self) -> AbstractContextManager[Executor]:
        return create_cpu_worker_pool(self._thread_count, lambda count: setattr(self._state, "thread_count", count))

    def estimate_host_bytes(self, pixel_count: int) -> float:
        attention_bytes = (pixel_count / MAX_STRIDE**2) ** 2 * self._has_attention * BYTES_PER_ATTENTION_PAIR
        return max(estimate_activation_bytes(pixel_count, self._stem_width), attention_bytes) * (self.device == "cpu")

    def _run_graph(self, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        """Return the graph's outputs. On a CPU, each thread starts its own runner on its first call."""
        if self.runtime == "tensorrt" and (max_shape := self._workload.max_shape):
            image_count, height, width, _ = inputs[UINT8_INPUT_NAME].shape
            if (required := (max(max_shape[0], image_count), max(max_shape[1], height, width))) != max_shape:
                self._workload, self._state = self._workload._replace(max_shape=required), SimpleNamespace()
        if hasattr(self._state, "runner"):
            return self._state.runner(inputs)
        thread_count = getattr(self._state, "thread_count", self._thread_count)
        try:
            with FIRST_CALL_LOCK:
                self._state.runner = start_runner(self.runtime, self._graph, self.device, thread_count, self._workload)
                return self._state.runner(inputs)
        except UserError:
            raise
        except Exception as error:  # the runtimes' errors share no other base class
            raise UserError(f"{self.runtime} cannot run {self.path}: {str(error)[:300]}. Export it again.") from error


def get_padding_color(masks_padding: bool) -> tuple[int, int, int]:
    return MASKED_PADDING_COLOR if masks_padding else (PAD_GREY, PAD_GREY, PAD_GREY)


def pad_to_size(images: np.ndarray, size: Size, masks_padding: bool) -> np.ndarray:
    """Pad (B, H, W, 3) images at the bottom and right, which keeps their coordinates and their anchor points."""
    right, bottom, color = size[0] - images.shape[2], size[1] - images.shape[1], get_padding_color(masks_padding)
    if not right and not bottom:
        return images
    return np.stack([cv2.copyMakeBorder(x, 0, bottom, 0, right, cv2.BORDER_CONSTANT, value=color) for x in images])


def compute_valid_anchor_mask(strides: Sequence[int], image_size: Size, padded_size: Size) -> np.ndarray:
    """Return an (A,) mask of the padded input's anchor points that are inside the image."""
    masks = []
    for stride in strides:
        mask = np.zeros((padded_size[1] // stride, padded_size[0] // stride), bool)
        mask[: image_size[1] // stride, : image_size[0] // stride] = True
        masks.append(mask.ravel())
    return np.concatenate(masks)


def _crop_trunk_outputs(outputs: list[np.ndarray], strides: list[int], size: Size, padded: Size) -> list[np.ndarray]:
    """Return a batch's scores, (B, H, W, C) feature maps and any (B, K, H, W) heatmaps without the padding."""
    width, height = size
    scores = outputs[0][:, compute_valid_anchor_mask(strides, size, padded)]
    maps = [x[:, : height // stride, : width // stride] for x, stride in zip(outputs[1:], strides, strict=False)]
    heatmaps = [x[..., : height // HEATMAP_STRIDE, : width // HEATMAP_STRIDE] for x in outputs[1 + len(strides) :]]
    return [scores, *maps, *heatmaps]
