"""End-to-end export (postprocess=true): the letterbox and the decoding as ONNX operators around the network."""
# onnxscript would read annotations as ONNX types.
# mypy: allow-untyped-defs

import itertools

import numpy as np
import onnx
import onnx.inliner
import torch
from onnx import TensorProto, helper, numpy_helper
from onnxscript import FLOAT, INT64, OnnxFunction, script
from onnxscript import opset18 as op
from torch import Tensor, nn

from posenet.errors import UserError
from posenet.exporting.tracing import trace_module, update_metadata
from posenet.inference.backends import onnx_backend
from posenet.inference.backends.onnx_backend import INPUT_NAME, OUTPUT_NAMES, THRESHOLD_NAME
from posenet.inference.backends.onnx_graph import NETWORK_PREFIX, rename_values
from posenet.inference.consensus import Instances, compute_dense_consensus
from posenet.inference.nms import AutoNms, BoxNms, ConsensusNms, NoNms, Suppressor, get_nms_name
from posenet.structures.geometry import MAX_STRIDE, PAD_GREY
from posenet.structures.model_info import ModelInfo

OUTPUTS = {
    "boxes": "(people, 4): x1, y1, x2, y2 in the image's pixels",
    "scores": "(people,), falling",
    "classes": "(people,)",
    "keypoints": "(people, keypoints, 3): x, y in the image's pixels, confidence",
    "pose_scores": "(people,): how good each pose is, for ranking",
}


def require_exportable(nms: Suppressor) -> None:
    if type(nms) not in (AutoNms, ConsensusNms, BoxNms, NoNms):
        raise UserError(f"postprocess=true cannot write nms={get_nms_name(nms)}. Use consensus, box or none.")


def build_end_to_end_model(model: onnx.ModelProto, info: ModelInfo, nms: Suppressor, conf: float) -> onnx.ModelProto:
    """Return a model from a (1, H, W, 3) uint8 image to its final poses. It modifies the network's `model`."""
    assert isinstance(nms, BoxNms | NoNms)
    graph, builder = model.graph, _GraphBuilder(model)
    _, _, *fixed_input_size = (dim.dim_value for dim in graph.input[0].type.tensor_type.shape.dim)
    bounds = builder.add_constant(fixed_input_size if all(fixed_input_size) else [info.imgsz] * 2, np.int64)
    # Their value_info remains, so that OnnxBackend can extract the network.
    graph.value_info.extend([*graph.input, *graph.output])
    rename_values(graph, {value.name: NETWORK_PREFIX + value.name for value in graph.value_info})
    network = list(graph.node)
    for field in ("node", "input", "output"):
        graph.ClearField(field)

    step = builder.add_constant([MAX_STRIDE] * 2, np.int64)
    inputs, *transform = builder.add_call(letterbox_image, INPUT_NAME, bounds, step)
    if all(fixed_input_size):
        color = onnx_backend.get_padding_color(onnx_backend.read_graph_features(model).masks_padding)
        (inputs,) = builder.add_call(_pad_to_size, inputs, bounds, builder.add_constant([x / 255 for x in color]))
    threshold, limit = builder.add_constant([conf]), builder.add_constant([nms.max_detections], np.int64)
    builder.add_copies([inputs, threshold], [NETWORK_PREFIX + INPUT_NAME, NETWORK_PREFIX + THRESHOLD_NAME])
    graph.node.extend(network)
    outputs = [NETWORK_PREFIX + name for name in OUTPUT_NAMES]
    if isinstance(nms, NoNms):
        kept = builder.add_call(_select_top_pairs, *outputs, limit)
    else:
        candidates = builder.add_call(_select_candidates, *builder.add_call(_select_top_classes, *outputs), threshold)
        kept = builder.add_call(_apply_box_nms, *candidates, threshold, builder.add_constant([nms.iou]), limit)
    boxes, scores, classes, keypoints = kept
    pose_scores = scores
    if isinstance(nms, ConsensusNms):
        keypoints, pose_scores = builder.add_graph(_trace_consensus(info, nms.iou), *kept, *candidates)
    poses = builder.add_call(_finalize_poses, boxes, scores, classes, keypoints, pose_scores, threshold, *transform)
    builder.add_copies(poses, list(OUTPUTS))

    _declare_interface(model, info, {"conf": conf, "nms": get_nms_name(nms), "max_detections": nms.max_detections})
    inlined = onnx.inliner.inline_local_functions(model)
    standard = [opset for opset in inlined.opset_import if not opset.domain]
    inlined.ClearField("opset_import")
    inlined.opset_import.extend(standard)
    onnx.checker.check_model(inlined, full_check=True)
    return inlined


class _GraphBuilder:
    """Appends nodes to a model's graph. Arguments and results are value names."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model, self.names = model, (f"step{number}" for number in itertools.count())

    def add_constant(self, values: list[int] | list[float], dtype: type = np.float32) -> str:
        self.model.graph.initializer.append(numpy_helper.from_array(np.array(values, dtype), name := next(self.names)))
        return name

    def add_copies(self, sources: list[str], targets: list[str]) -> None:
        for source, target in zip(sources, targets, strict=True):
            self.model.graph.node.append(helper.make_node("Identity", [source], [target]))

    def add_call(self, function: OnnxFunction, *inputs: str) -> list[str]:
        called, known = function.to_function_proto(), {other.name for other in self.model.functions}
        self.model.functions.extend(f for f in (called, *function.to_model_proto().functions) if f.name not in known)
        if not known:
            self.model.opset_import.append(helper.make_opsetid(called.domain, 1))
        outputs = [next(self.names) for _ in called.output]
        self.model.graph.node.append(helper.make_node(called.name, inputs, outputs, domain=called.domain))
        return outputs

    def add_graph(self, graph: onnx.GraphProto, *inputs: str) -> list[str]:
        produced = [
            *(tensor.name for tensor in graph.initializer),
            *(name for node in graph.node for name in node.output),
        ]
        arguments = dict(zip((value.name for value in graph.input), inputs, strict=True))
        rename_values(graph, {name: next(self.names) for name in produced} | arguments)
        for node in graph.node:
            node.ClearField("name")  # they would collide with the network's
        self.model.graph.node.extend(graph.node)
        self.model.graph.initializer.extend(graph.initializer)
        return [value.name for value in graph.output]


class _ConsensusModule(nn.Module):
    def __init__(self, sigmas: tuple[float, ...], iou: float) -> None:
        super().__init__()
        self.sigmas, self.iou = nn.Buffer(torch.tensor(sigmas)), iou

    def forward(self, kept: list[Tensor], candidates: list[Tensor]) -> tuple[Tensor, Tensor]:
        return compute_dense_consensus(torch, Instances(*kept), Instances(*candidates), self.sigmas, self.iou)


def _trace_consensus(info: ModelInfo, iou: float) -> onnx.GraphProto:
    def make_example(rows: int) -> list[Tensor]:
        keypoints = torch.ones(rows, len(info.skeleton.names), 3)
        return [torch.ones(rows, 4), torch.ones(rows), torch.zeros(rows, dtype=torch.long), keypoints]

    example_inputs = make_example(5), make_example(7)
    dynamic = tuple([{0: name}] * len(Instances._fields) for name in ("kept", "candidates"))
    return trace_module(
        _ConsensusModule(info.skeleton.sigmas, iou).eval(), example_inputs, dynamic_shapes=dynamic
    ).graph


def _declare_interface(model: onnx.ModelProto, info: ModelInfo, options: dict[str, object]) -> None:
    input_shape: list[int | str] = [1, "image_height", "image_width", 3]
    model.graph.input.append(helper.make_tensor_value_info(INPUT_NAME, TensorProto.UINT8, input_shape))
    shapes = {"boxes": [4], "keypoints": [len(info.skeleton.names), 3]}
    for name in OUTPUTS:
        dtype = TensorProto.INT64 if name == "classes" else TensorProto.FLOAT
        model.graph.output.append(helper.make_tensor_value_info(name, dtype, ["people", *shapes.get(name, [])]))
    preprocessing = {"layout": "NHWC", "channels": "RGB"}
    update_metadata(model, {"postprocess": options, "preprocessing": preprocessing, "outputs": OUTPUTS})


@script()
def _compute_taps(source, target):
    """Return the two source indices of each target pixel on one axis, and the second's weight out of 2048."""
    # (i + 0.5) source / target - 0.5, as integer and fraction, since OpenVINO's float division is inexact.
    dividends, divisor = (2 * op.Range(0, target, 1) + 1) * source + target, 2 * target
    fractions = op.Cast(op.Mod(dividends, divisor), to=FLOAT.dtype) / op.Cast(divisor, to=FLOAT.dtype)
    positions = op.Cast(dividends / divisor - 1, to=FLOAT.dtype) + fractions
    before = op.Cast(op.Floor(positions), to=INT64.dtype)
    weights = op.Round((positions - op.Floor(positions)) * 2048.0)
    return op.Min(op.Max(before, 0), source - 1), op.Min(before + 1, source - 1), weights


@script()
def _resize_rows(image, rows, left, right, weights):
    """Return resized `rows` as (width, 3, rows). In that layout each Gather copies long runs, which is faster."""
    columns = op.Transpose(op.Gather(image, rows), perm=[1, 2, 0])
    first = op.Cast(op.Gather(columns, left), to=FLOAT.dtype)
    second = op.Cast(op.Gather(columns, right), to=FLOAT.dtype)
    return op.Floor(first * ((2048.0 - weights) / 16.0) + second * (weights / 16.0))


@script()
def _resize_image(image, size, scaled):
    """Resize (H, W, 3) uint8 to (3, height, width) float, with the rounding of OpenCV's fixed-point arithmetic.

    ONNX's Resize differs from OpenCV's by one grey level in one value of eight.
    """
    above, below, by_row = _compute_taps(op.Gather(size, 0), op.Gather(scaled, 0))
    left, right, column_weights = _compute_taps(op.Gather(size, 1), op.Gather(scaled, 1))
    by_column = op.Reshape(column_weights, [-1, 1, 1])
    upper = op.Floor(_resize_rows(image, above, left, right, by_column) * ((2048.0 - by_row) / 65536.0))
    lower = op.Floor(_resize_rows(image, below, left, right, by_column) * (by_row / 65536.0))
    return op.Transpose(op.Floor((upper + lower + 2.0) * 0.25), perm=[1, 2, 0])


@script()
def _divide_and_round(dividend, divisor):
    """Return the integer quotient, rounded half to even as in Python."""
    nearest = (2 * dividend + divisor) / (2 * divisor)
    is_half = op.Cast(2 * nearest * divisor == 2 * dividend + divisor, to=INT64.dtype)
    return nearest - is_half * op.Mod(nearest, 2)


@script()
def letterbox_image(images, bounds, step):
    """Return the network input for a (1, H, W, 3) uint8 image, and the image's (x, y) size, scale and offset.

    The image is scaled to fit within `bounds`, and padded to a multiple of `step`. Both are (height, width).
    """
    size = op.Shape(images, start=1, end=3)
    longest = op.ReduceMax(size)
    long_side = op.ReduceMin(_divide_and_round(bounds * longest, size))
    scaled = op.Max(_divide_and_round(size * long_side, longest), 1)
    padding = op.Mod(step - op.Mod(scaled, step), step)
    offset = padding / 2
    source, target = op.Cast(size, to=FLOAT.dtype), op.Cast(scaled, to=FLOAT.dtype)
    planes = op.Unsqueeze(_resize_image(op.Squeeze(images, [0]), size, scaled), [0])
    pads = op.Concat([0, 0], offset, [0, 0], padding - offset, axis=0)
    inputs = op.Pad(planes, pads, op.CastLike(PAD_GREY, planes)) / 255.0
    shift = op.Cast(offset, to=FLOAT.dtype)
    return inputs, op.Gather(source, [1, 0]), op.Gather(target / source, [1, 0]), op.Gather(shift, [1, 0])


@script()
def _pad_to_size(images, size, color):
    """Pad (1, 3, H, W) images at the bottom and right to `size`, with the three values of `color`."""
    planes = op.Reshape(color, [1, 3, 1, 1])
    return op.Pad(images - planes, op.Concat([0, 0, 0, 0, 0, 0], size - op.Shape(images, start=2), axis=0)) + planes


@script()
def _append_zero_row(values):
    """Return (1, A, ...) `values` as (A + 1, ...). Runtimes differ on empty tensors, so this zero row always stays."""
    return op.Pad(op.Squeeze(values, [0]), [0, 1], None, [0])


@script()
def _find_top_rows(scores, limit):
    _, rows = op.TopK(scores, op.Min(op.Shape(scores), limit))
    return rows


@script()
def _find_true_rows(mask):
    return op.Squeeze(op.NonZero(mask), [0])


@script()
def _gather_rows(boxes, scores, classes, keypoints, rows):
    return op.Gather(boxes, rows), op.Gather(scores, rows), op.Gather(classes, rows), op.Gather(keypoints, rows)


@script()
def _select_top_classes(boxes, scores, keypoints):
    """Return each anchor point's box, top score, class and keypoints, followed by a zero row."""
    by_class = _append_zero_row(scores)
    top_scores, classes = op.ReduceMax(by_class, [1], keepdims=0), op.ArgMax(by_class, axis=1, keepdims=0)
    return _append_zero_row(boxes), top_scores, classes, _append_zero_row(keypoints)


@script()
def _select_candidates(boxes, scores, classes, keypoints, conf):
    rows = op.Concat(_find_true_rows(scores > conf), op.Shape(scores) - op.Constant(value_int=1), axis=0)
    passing_boxes, passing_scores, passing_classes, passing_keypoints = _gather_rows(
        boxes, scores, classes, keypoints, rows
    )
    return passing_boxes, passing_scores, passing_classes, passing_keypoints


@script()
def _apply_box_nms(boxes, scores, classes, keypoints, conf, iou, limit):
    """Apply greedy NMS within each class. The result is sorted by descending score."""
    every_class = op.Range(0, op.ReduceMax(classes, keepdims=0) + 1, 1)
    by_class = op.Where(op.Unsqueeze(every_class, [1]) == classes, scores, 0.0)
    # The operator would swap the corners of an inverted box, which BoxNms treats as empty.
    low, high = op.Split(boxes, axis=1, num_outputs=2)
    upright = op.Concat(low, op.Max(low, high), axis=1)
    selected = op.NonMaxSuppression(op.Unsqueeze(upright, [0]), op.Unsqueeze(by_class, [0]), limit, iou, conf)
    kept_rows = op.Concat(op.Gather(selected, 2, axis=1), op.Shape(scores) - op.Constant(value_int=1), axis=0)
    rows = op.Gather(kept_rows, _find_top_rows(op.Gather(scores, kept_rows), limit))
    kept_boxes, kept_scores, kept_classes, kept_keypoints = _gather_rows(boxes, scores, classes, keypoints, rows)
    return kept_boxes, kept_scores, kept_classes, kept_keypoints


@script()
def _select_top_pairs(boxes, scores, keypoints, limit):
    """Return the top-scoring pairs of anchor point and class, for a one-to-one head."""
    flat, count = op.Reshape(scores, [-1]), op.Shape(scores, start=2)
    pairs = _find_top_rows(flat, limit)
    rows = pairs / count
    kept_boxes, kept_keypoints = op.Gather(op.Squeeze(boxes, [0]), rows), op.Gather(op.Squeeze(keypoints, [0]), rows)
    return kept_boxes, op.Gather(flat, pairs), pairs - rows * count, kept_keypoints


@script()
def _to_source(points, size, scale, offset):
    return op.Min(op.Max((points - offset) / scale, 0.0), size)


@script()
def _finalize_poses(boxes, scores, classes, keypoints, pose_scores, conf, size, scale, offset):
    """Return the poses above `conf`, in image pixels and clipped to the image."""
    corners = _to_source(op.Reshape(boxes, [-1, 2, 2]), size, scale, offset)
    positions, confidences = op.Split(keypoints, [2, 1], axis=2)
    points = op.Concat(_to_source(positions, size, scale, offset), confidences, axis=2)
    rows = _find_true_rows(scores > conf)
    xyxy = op.Flatten(corners)
    kept_boxes, kept_scores, kept_classes, kept_keypoints = _gather_rows(xyxy, scores, classes, points, rows)
    return kept_boxes, kept_scores, kept_classes, kept_keypoints, op.Gather(pose_scores, rows)
