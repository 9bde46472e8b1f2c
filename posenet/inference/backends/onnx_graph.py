"""Queries and in-place edits of an exported ONNX graph, applied when it is loaded."""

import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from posenet.inference.backends.runtimes import UINT8_INPUT_NAME
from posenet.inference.backends.sparse_head import Layer, Level
from posenet.models.heads.layout import HEATMAP_WEIGHT, TOWER_WEIGHT, KeypointCoding, list_tower_layer_names
from posenet.models.heads.snapping import HEATMAP_STRIDE

if TYPE_CHECKING:
    import onnx
# The onnx package adds a tenth to the start-up of a prediction, so only its generated protobuf module is loaded.
# That file is private: if it moves, the package provides the same classes.
elif (_path := Path(importlib.util.find_spec("onnx").origin).with_name("onnx_ml_pb2.py")).is_file():
    _spec = importlib.util.spec_from_file_location("onnx.onnx_ml_pb2", _path)
    onnx = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(onnx)
else:
    import onnx

NETWORK_PREFIX = "network/"  # of the network's input and output names inside an end-to-end export
FLOAT, FLOAT16 = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16


def get_stem_width(graph: onnx.GraphProto) -> int:
    """Return the output channel count of the convolution on the RGB image, or 0 if there is none."""
    return next((weight.dims[0] for weight in graph.initializer if len(weight.dims) == 4 and weight.dims[1] == 3), 0)


def has_attention(graph: onnx.GraphProto) -> bool:
    products = {node.output[0] for node in graph.node if node.op_type == "MatMul"}
    return any(node.op_type == "Softmax" and node.input[0] in products for node in graph.node)


def rename_values(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    for node in graph.node:
        for values in (node.input, node.output):
            values[:] = [names.get(name, name) for name in values]
    for value in (*graph.input, *graph.output, *graph.value_info, *graph.initializer):
        value.name = names.get(value.name, value.name)


def _prune_graph(graph: onnx.GraphProto) -> None:
    """Remove the nodes and initializers that are not between the graph's inputs and outputs."""
    input_names, required = {value.name for value in graph.input}, {value.name for value in graph.output}
    for index in reversed(range(len(graph.node))):
        if any(name in required and name not in input_names for name in graph.node[index].output):
            required.update(graph.node[index].input)
        else:
            del graph.node[index]
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in required:
            del graph.initializer[index]


def extract_network(graph: onnx.GraphProto, inputs: tuple[str, ...], outputs: tuple[str, ...]) -> bool:
    """Remove an end-to-end export's letterbox and decoding. Return False if another tool has renamed its values."""
    values = {
        value.name.removeprefix(NETWORK_PREFIX): value
        for value in graph.value_info
        if value.name.startswith(NETWORK_PREFIX)
    }
    if not values.keys() >= {inputs[0], *outputs}:
        return False
    graph.ClearField("input")
    graph.ClearField("output")
    graph.input.extend(values[name] for name in inputs if name in values)  # INT8 adds other value_info entries
    graph.output.extend(values[name] for name in outputs)
    graph.ClearField("value_info")
    _prune_graph(graph)
    rename_values(graph, {NETWORK_PREFIX + name: name for name in values})
    return True


def convert_input_to_uint8(graph: onnx.GraphProto) -> None:
    """Change the (B, 3, H, W) float32 input to (B, H, W, 3) uint8, which avoids a copy and has a quarter the bytes."""
    images, tensor = graph.input[0].name, graph.input[0].type.tensor_type
    batch, channels, height, width = tensor.shape.dim
    tensor.shape.CopyFrom(onnx.TensorShapeProto(dim=[batch, height, width, channels]))
    graph.input[0].name, tensor.elem_type = UINT8_INPUT_NAME, onnx.TensorProto.UINT8
    graph.initializer.add(name="input.divisor", data_type=FLOAT, float_data=[255])
    # The cast comes first, since TensorRT supports no other operator on uint8.
    cast = onnx.NodeProto(op_type="Cast", input=[UINT8_INPUT_NAME], output=["input.float"])
    cast.attribute.add(name="to", type=onnx.AttributeProto.INT, i=FLOAT)
    divide = onnx.NodeProto(op_type="Div", input=["input.float", "input.divisor"], output=["input.scaled"])
    for index, node in enumerate([cast, divide, _create_transpose("input.scaled", images, [0, 3, 1, 2])]):
        graph.node.insert(index, node)


def _create_transpose(source: str, target: str, order: list[int]) -> onnx.NodeProto:
    node = onnx.NodeProto(op_type="Transpose", input=[source], output=[target])
    node.attribute.add(name="perm", type=onnx.AttributeProto.INTS, ints=order)
    return node


def extract_trunk(model: onnx.ModelProto, coding: KeypointCoding, has_heatmaps: bool) -> list[Level]:
    """Remove the box and keypoint towers and return them. If another tool has renamed them, return no levels.

    The graph's outputs become the scores, each level's (B, H, W, C) feature map and any heatmaps.
    """
    graph = model.graph
    convolutions = {node.input[1]: node for node in graph.node if node.op_type == "Conv"}
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    strides = sorted({int(match[1]) for name in convolutions if (match := TOWER_WEIGHT.match(name))})
    available, weight_name = convolutions.keys() & tensors.keys(), "network.head.{}.weight".format
    required = {weight_name(name) for stride in strides for tower in list_tower_layer_names(stride) for name in tower}
    if not required or not required <= available or (has_heatmaps and HEATMAP_WEIGHT not in available):
        return []

    def read_layer(name: str) -> Layer:
        weight, *bias = (_to_array(tensors[key]) for key in convolutions[weight_name(name)].input[1:])
        return Layer.from_convolution(weight, bias[0] if bias else np.zeros(len(weight)))

    levels = [Level.from_layers(stride, read_layer, coding) for stride in strides]
    graph.ClearField("output")
    graph.ClearField("value_info")
    for stride in strides:
        first_layer = convolutions[weight_name(list_tower_layer_names(stride)[0][0])]
        _add_channels_last(graph, first_layer.input[0], f"map{stride}")
    if has_heatmaps:
        shuffle = graph.node.add(op_type="DepthToSpace", input=convolutions[HEATMAP_WEIGHT].output, output=["heatmaps"])
        shuffle.attribute.add(name="blocksize", type=onnx.AttributeProto.INT, i=strides[0] // HEATMAP_STRIDE)
        shuffle.attribute.add(name="mode", type=onnx.AttributeProto.STRING, s=b"CRD")
    for name in ["scores", *(f"map{stride}" for stride in strides), *["heatmaps"] * has_heatmaps]:
        graph.output.add(name=name).type.tensor_type.elem_type = FLOAT
    _prune_graph(graph)
    _widen_to_float32(graph)
    return levels


def _add_channels_last(graph: onnx.GraphProto, features: str, name: str) -> None:
    source = next(node for node in graph.node if features in node.output)
    if source.op_type == "DequantizeLinear":  # transposing after it costs OpenVINO an eighth of a frame's time
        graph.node.append(_create_transpose(source.input[0], f"{name}.quantised", [0, 2, 3, 1]))
        graph.node.add(op_type=source.op_type, input=[f"{name}.quantised", *source.input[1:]], output=[name])
    else:
        graph.node.append(_create_transpose(features, name, [0, 2, 3, 1]))


def _widen_to_float32(graph: onnx.GraphProto) -> None:
    """Convert FP16 tensors and casts to FP32. A CPU computes in FP32 anyway, and the casts prevent operator fusion."""
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in [*graph.initializer, *(attribute.t for attribute in attributes if attribute.HasField("t"))]:
        if tensor.data_type == FLOAT16:
            tensor.raw_data, tensor.data_type = _to_array(tensor).astype("<f4").tobytes(), FLOAT
            tensor.ClearField("int32_data")
    for attribute in attributes:
        if attribute.name == "to" and attribute.i == FLOAT16:
            attribute.i = FLOAT


def _to_array(tensor: onnx.TensorProto) -> np.ndarray:
    """Return the values of an FP32 or FP16 tensor, from its raw or its typed data field."""
    is_half = tensor.data_type == FLOAT16
    typed_data = np.array(tensor.int32_data, "<u2") if is_half else np.array(tensor.float_data, "<f4")
    return np.frombuffer(tensor.raw_data or typed_data.tobytes(), "<f2" if is_half else "<f4").reshape(tensor.dims)
