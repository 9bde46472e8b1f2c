"""INT8 export: static quantisation calibrated on training images, and evaluated against the checkpoint."""

import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from posenet.checkpoints.storage import Checkpoint
from posenet.data.annotations import AnnotationTable
from posenet.errors import UserError
from posenet.evaluation.protocols import compute_keypoint_metrics
from posenet.exporting.tracing import export_onnx, suppress_warnings, update_metadata
from posenet.inference.backends.base import Backend
from posenet.inference.backends.onnx_backend import INPUT_NAME, THRESHOLD_NAME, OnnxBackend, read_metadata
from posenet.inference.backends.runtimes import import_onnxruntime
from posenet.inference.backends.torch_backend import TorchBackend
from posenet.inference.dataset import match_classes, predict_table
from posenet.inference.nms import AutoNms
from posenet.inference.predictor import Predictor
from posenet.models.heads.layout import HEATMAP_WEIGHT, TOWER_WEIGHT
from posenet.models.network import to_network_input

HEAD_WEIGHT = re.compile(r"network\.head\.")
CALIBRATION_IMAGE_COUNT = 100
VALIDATION_CONF = 0.001
MIN_RETAINED_AP_FRACTION = 0.8


def export_int8(
    checkpoint: Checkpoint,
    path: Path,
    static_shape: tuple[int, int, int] | None,
    sparse: bool,
    masks_padding: bool,
    train: AnnotationTable,
    val: AnnotationTable,
) -> tuple[float, float]:
    """Write the file, and return the keypoint AP on `val` before and after. Raise if too little AP is retained."""
    match_classes(checkpoint.info, val)
    with tempfile.TemporaryDirectory() as directory:
        export_onnx(checkpoint, Path(directory, "fp32.onnx"), "fp32", static_shape, sparse, masks_padding)
        path.write_bytes(_quantize_model(Path(directory, "fp32.onnx"), train).SerializeToString())
    exported, reference = OnnxBackend(path), TorchBackend(checkpoint.network, checkpoint.info, torch.device("cpu"))
    reference.fixed_input_size, exported.should_report_padding = exported.fixed_input_size, False
    before, after = (_compute_keypoint_ap(backend, val) for backend in (reference, exported))
    if after < MIN_RETAINED_AP_FRACTION * before:
        raise UserError(f"INT8 lowers AP from {before:.4f} to {after:.4f}. No file was written. Use precision=fp16.")
    return before, after


def _quantize_model(source: Path, table: AnnotationTable) -> onnx.ModelProto:
    """Return the FP32 export at `source` in QDQ form, calibrated on images of `table`."""
    import_onnxruntime()
    from onnxruntime import quantization

    backend = OnnxBackend(source, dense=True)
    get_roi = Predictor(backend, VALIDATION_CONF, AutoNms()).get_full_roi
    indices = np.random.default_rng(0).permutation(table.keypoint_image_indices)[:CALIBRATION_IMAGE_COUNT]
    images = (get_roi(*table.image_sizes[index].tolist()).letterbox.apply(table.load_image(index)) for index in indices)
    batches = (torch.from_numpy(backend.pad_images(np.stack([image] * backend.batch_size))) for image in images)
    threshold = {THRESHOLD_NAME: np.ones(1, np.float32)} if backend.has_threshold_input else {}
    inputs = ({INPUT_NAME: to_network_input(batch).contiguous().numpy()} | threshold for batch in batches)

    class CalibrationReader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, Any] | None:
            return next(inputs, None)

    model, target = onnx.load(source), source.with_name("int8.onnx")
    # Positions are most sensitive to rounding, so the box and keypoint towers and the last heatmap layer stay FP32.
    # The towers of a custom head cannot be identified, so all of it stays FP32.
    excluded = TOWER_WEIGHT if read_metadata(source, model).sparse_towers else HEAD_WEIGHT
    convolutions = [node for node in model.graph.node if node.op_type == "Conv" and node.input[1] != HEATMAP_WEIGHT]
    with suppress_warnings():
        quantization.quantize_static(
            source,
            target,
            CalibrationReader(),
            nodes_to_quantize=[node.name for node in convolutions if not excluded.match(node.input[1])],
            per_channel=True,
            reduce_range=True,  # 7-bit weights, or sums overflow on CPUs without VNNI
            activation_type=quantization.QuantType.QUInt8,
            extra_options={
                "OpTypesToExcludeOutputQuantization": ["Conv"],
                "CalibMovingAverage": True,
                "QuantizeBias": False,
            },
        )
    quantized = onnx.load(target)
    update_metadata(quantized, {"precision": "int8"})
    onnx.checker.check_model(quantized, full_check=True)
    return quantized


def _compute_keypoint_ap(backend: Backend, table: AnnotationTable) -> float:
    detections = predict_table(Predictor(backend, VALIDATION_CONF, AutoNms()), table)
    return compute_keypoint_metrics(table, detections)["AP"]
