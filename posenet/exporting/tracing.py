"""Tracing of a network into an ONNX file, with masked padding for a static input."""

import contextlib
import json
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import onnx
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from posenet.checkpoints.storage import Checkpoint
from posenet.exporting.verify import Differences, require_fp16_range, verify_export
from posenet.inference.backends import onnx_backend
from posenet.inference.backends.onnx_backend import INPUT_NAME, METADATA_KEY, OUTPUT_NAMES, THRESHOLD_NAME
from posenet.models.heads.heatmap import HeatmapOutput, snap_top_anchors
from posenet.models.heads.snapping import HEATMAP_STRIDE, MASKED_LOGIT_OFFSET
from posenet.models.heads.sparse import can_run_sparsely, decode_confident_anchors
from posenet.models.heads.yolo import TowerHead
from posenet.models.network import PoseNetwork
from posenet.structures.geometry import MAX_STRIDE, PAD_GREY
from posenet.system.files import write_atomically

OPSET = 18
COLOR_TOLERANCE = 0.5 / 255
STRIDES = (1, 2, 4, 8, 16, 32)
PRECISIONS = {"fp16": torch.float16, "fp32": torch.float32}
PREPROCESSING = {
    "layout": "NCHW",
    "channels": "RGB",
    "divide_by": 255,
    "resize": "long side to imgsz, bilinear",
    "padding": "centred, an odd pixel at the bottom or right",
    "pad_value": PAD_GREY,
    "pad_to_multiple_of": MAX_STRIDE,
}
OUTPUTS = {
    "boxes": "(batch, cells, 4): x1, y1, x2, y2 in input pixels, before NMS if it needs_nms",
    "scores": "(batch, cells, classes)",
    "keypoints": "(batch, cells, keypoints, 3): x, y in input pixels, confidence",
}


class DecodingNetwork(nn.Module):
    """A network and its box and keypoint decoding. Inputs and outputs are float32, and the layers run in `dtype`."""

    def __init__(self, network: PoseNetwork, dtype: torch.dtype, masks_padding: bool = False) -> None:
        super().__init__()
        self.network, self.dtype, self.masks_padding = network.to_fused().to(dtype), dtype, masks_padding
        self.network.head = head = self.network.get_prediction_head(nms_free=False)
        self.sparse_towers = head.output_type.coding if can_run_sparsely(head) else None

    def forward(self, images: Tensor, min_score: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        padding, head = PaddingMask(images) if self.masks_padding else None, self.network.head
        get_mask = padding.get_mask if padding else lambda _: None
        with padding or contextlib.nullcontext():
            maps = self.network.extract_features(images.to(self.dtype))
            if min_score is not None and self.sparse_towers:
                assert isinstance(head, TowerHead)
                return decode_confident_anchors(head, maps, min_score, get_mask)
            output = head(maps)
        has_heatmaps = type(output).decode is HeatmapOutput.decode
        boxes, scores, keypoints = output.decode_unsnapped() if has_heatmaps else output.decode()
        if padding:
            scores = padding.mask_scores(scores, head.strides)
        if has_heatmaps:
            *_, keypoints = snap_top_anchors(output.heatmaps, boxes, scores, keypoints, get_mask(HEATMAP_STRIDE))
        if min_score is None:
            return boxes, scores, keypoints
        is_selected = scores.amax(2, keepdim=True) > min_score
        return boxes * is_selected, scores, keypoints * is_selected[..., None]


def export_onnx(
    checkpoint: Checkpoint,
    path: Path,
    precision: str,
    static_shape: tuple[int, int, int] | None = None,
    sparse: bool = False,
    masks_padding: bool = False,
) -> Differences:
    """Write `path` if the export matches PyTorch, and return the differences. `static_shape` is (B, H, W)."""
    if precision == "fp16":
        require_fp16_range(checkpoint)
    decoding = DecodingNetwork(checkpoint.network, PRECISIONS[precision], masks_padding).eval()
    head, towers = decoding.network.head, decoding.sparse_towers
    if sparse and not towers:
        print("This head cannot run sparsely, so the file accepts min_score but computes every anchor point.")
    model = _trace_network(decoding, static_shape, sparse)
    fields = checkpoint.info, precision, head.needs_nms, towers
    metadata = onnx_backend.Metadata(onnx_backend.FORMAT_VERSION, *fields, heatmaps=head.has_heatmaps)
    _describe_model(model, metadata, masks_padding)
    onnx.checker.check_model(model, full_check=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(model.SerializeToString())
        return verify_export(temporary_path, checkpoint, precision)


def _trace_network(
    network: DecodingNetwork, static_shape: tuple[int, int, int] | None, sparse: bool
) -> onnx.ModelProto:
    # The tracer would specialise on a dimension of 1, or on two equal ones.
    batch, height, width = static_shape or (2, 96, 160)
    inputs = {INPUT_NAME: torch.zeros(batch, 3, height, width)} | ({THRESHOLD_NAME: torch.zeros(1)} if sparse else {})
    dynamic = None if static_shape else ({0: "batch", 2: "height", 3: "width"}, None)[: len(inputs)]
    names = {"input_names": list(inputs), "output_names": list(OUTPUT_NAMES)}
    return trace_module(network, tuple(inputs.values()), dynamic_shapes=dynamic, **names)


def trace_module(module: nn.Module, inputs: tuple[Any, ...], **options: Any) -> onnx.ModelProto:
    with suppress_warnings():
        program = torch.onnx.export(module, inputs, opset_version=OPSET, dynamo=True, verbose=False, **options)
    assert program is not None
    model = program.model_proto
    graph = model.graph
    # The exporter's metadata contains stack traces, which include the user's paths.
    for item in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        item.ClearField("metadata_props")
    graph.ClearField("value_info")
    return model


def _describe_model(model: onnx.ModelProto, metadata: onnx_backend.Metadata, masks_padding: bool) -> None:
    for output in model.graph.output:
        if (anchor_dim := output.type.tensor_type.shape.dim[1]).dim_param:
            anchor_dim.dim_param = "cells"
    preprocessing = dict(PREPROCESSING)
    if model.graph.input[0].type.tensor_type.shape.dim[3].dim_value:
        preprocessing["then_pad_bottom_and_right_with"] = onnx_backend.get_padding_color(masks_padding)
    features = onnx_backend.GraphFeatures(masks_padding, snaps_all_cells=metadata.heatmaps)
    description = msgspec.to_builtins(metadata) | msgspec.to_builtins(features)
    update_metadata(model, description | {"preprocessing": preprocessing, "outputs": OUTPUTS})


def update_metadata(model: onnx.ModelProto, values: dict[str, Any]) -> None:
    """Merge `values` into the JSON under METADATA_KEY, and remove all other metadata properties."""
    stored = json.loads(next((entry.value for entry in model.metadata_props if entry.key == METADATA_KEY), "{}"))
    onnx.helper.set_model_props(model, {METADATA_KEY: json.dumps(stored | values)})


@contextlib.contextmanager
def suppress_warnings() -> Iterator[None]:
    """Suppress the exporter's and quantiser's warnings, which concern their internals. The output is verified."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)


class PaddingMask(TorchFunctionMode):
    """While active, convolutions, max pooling and self-attention exclude the padding of `images`.

    Unmasked padding would change the features all over the image. It is identified as bands of 32 px in
    MASKED_PADDING_COLOR. Verification detects any other operator that mixes positions.
    """

    def __init__(self, images: Tensor) -> None:
        super().__init__()
        color = torch.tensor(onnx_backend.MASKED_PADDING_COLOR).view(3, 1, 1) / 255
        differs = ((images[:, :, ::MAX_STRIDE, ::MAX_STRIDE] - color).abs() > COLOR_TOLERANCE).float()
        self._masks = {MAX_STRIDE: differs.amax((1, 2), keepdim=True) * differs.amax((1, 3), keepdim=True)}
        sizes = {stride: (images.shape[2] // stride, images.shape[3] // stride) for stride in STRIDES}
        self._stride_by_size = {size: stride for stride, size in sizes.items()}
        self._stride_by_token_count = {height * width: stride for stride, (height, width) in sizes.items()}

    def get_mask(self, stride: int) -> Tensor:
        """Return the (B, 1, H / stride, W / stride) float32 mask, which is 1 in the image and 0 in the padding."""
        if stride not in self._masks:
            self._masks[stride] = F.interpolate(self._masks[MAX_STRIDE], scale_factor=MAX_STRIDE // stride)
        return self._masks[stride]

    def mask_scores(self, scores: Tensor, strides: Sequence[int]) -> Tensor:
        """Return (B, A, C) scores that are 0 in the padding. Scores with another anchor layout are unchanged."""
        mask = torch.cat([self.get_mask(stride).flatten(1) for stride in strides], 1)
        return scores * mask[..., None] if mask.shape == scores.shape[:2] else scores

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.conv2d and _reads_past_border(*args, **kwargs):
            return func(args[0] * self._get_mask_like(args[0]), *args[1:], **kwargs)
        if func is F.max_pool2d:
            pooled = func(args[0] + (self._get_mask_like(args[0]) - 1) * MASKED_LOGIT_OFFSET, *args[1:], **kwargs)
            return pooled * self._get_mask_like(pooled)
        if func is Tensor.softmax and (stride := self._find_attention_stride(*args, **kwargs)):
            key_mask = self.get_mask(stride).flatten(2)[:, None].to(args[0].dtype)
            return (args[0] + (key_mask - 1) * MASKED_LOGIT_OFFSET).softmax(-1)
        return func(*args, **kwargs)

    def _get_mask_like(self, features: Tensor) -> Tensor | float:
        """Return the mask at the stride of `features`, or 1 if they are not a feature map of the complete input."""
        stride = self._stride_by_size.get(features.shape[2:])  # type: ignore[arg-type]
        if not stride or len(features) != len(self._masks[MAX_STRIDE]):
            return 1.0
        return self.get_mask(stride).to(features.dtype)

    def _find_attention_stride(self, logits: Tensor, dim: int, *_: Any, **__: Any) -> int | None:
        """Return the stride of the feature map, if `logits` are (B, heads, queries, keys) over all its positions."""
        is_attention = logits.ndim == 4 and dim in (-1, 3) and logits.shape[2] == logits.shape[3]
        return self._stride_by_token_count.get(logits.shape[3]) if is_attention else None


def _reads_past_border(
    _input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> bool:
    """Return whether a convolution's last window extends past the image. That of 3x3 with stride 2 does not."""
    if isinstance(padding, str):
        return padding == "same"
    reach = np.multiply(dilation, np.subtract(weight.shape[2:], 1)) - padding
    return bool(np.any(padding) and np.any(reach >= stride))
