"""Conversion of Ultralytics' YOLOv8, YOLO11 and YOLO26 pose checkpoints, without importing or running their code.

The file is unpickled into stubs, its weights are renamed, and each source layer is compared with its target module,
because equal weight shapes do not imply equal outputs.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor, nn

from posenet.config.schema import ComponentSpec
from posenet.errors import UserError
from posenet.models.blocks.conv import NORM_EPS
from posenet.models.blocks.yolo import KEY_WIDTH, VALUE_WIDTH
from posenet.models.family import FAMILIES, Family, Yolo26
from posenet.models.heads.yolo import get_default_class_width
from posenet.models.network import NetworkSpec, PoseNetwork
from posenet.structures.geometry import MAX_STRIDE
from posenet.structures.model_info import ModelInfo
from posenet.structures.skeleton import infer_skeleton

Weights = dict[str, Tensor]
SATURATED_LOGIT = 20.0  # its sigmoid is 1 in float32
BACKBONE_NAMES = {"yolov8": "c2f", "yolo11": "yolo11", "yolo26": "yolo26"}

# The target path of each numbered source layer. Upsample and Concat have no target module.
_STAGES = [f"backbone.stages.p{level}.{name}" for level in (2, 3, 4, 5) for name in ("down", "block")]
_BACKBONE = ["backbone.stem", *_STAGES, "backbone.stages.p5.pool"]
_NECK = ["Upsample", "Concat", "top_down.p4", "Upsample", "Concat", "top_down.p3"]
_NECK += ["down.p4", "Concat", "bottom_up.p4", "down.p5", "Concat", "bottom_up.p5"]
_NECK_AND_HEAD = [*(name if name.istitle() else f"neck.rounds.0.{name}" for name in _NECK), "head"]
_WITH_ATTENTION = [*_BACKBONE, "backbone.stages.p5.attention", *_NECK_AND_HEAD]
LAYER_PATHS = {"yolov8": [*_BACKBONE, *_NECK_AND_HEAD], "yolo11": _WITH_ATTENTION, "yolo26": _WITH_ATTENTION}

# Target attribute names, by source attribute name.
TOWER_NAMES = {"cv2": "box", "cv3": "classes", "cv4": "keypoints", "cv4_kpts": "keypoints.2"}
BLOCK_NAMES = {"cv1": "entry", "cv2": "merge", "m": "units"}
C3K_NAMES = {"cv1": "entry", "cv2": "bypass", "cv3": "merge", "m": "units"}
UNIT_NAMES = {"cv1": "first", "cv2": "second", "bn": "norm", "act": "activation"}
UNIT_NAMES |= {"pe": "position", "proj": "projection", "ffn": "feed_forward"}
# The DFL's weights are only the bin indices. The others are used only by YOLO26's likelihood loss.
IGNORED_NAMES = {"dfl", "flow_model", "cv4_sigma", "one2one_cv4_sigma"}

# Target class names, by source class name. torch's classes are the same in both.
TARGET_TYPES = {
    **{"Conv": "ConvNormAct", "DWConv": "ConvNormAct", "PSABlock": "PsaBlock", "Attention": "PsaBlock"},
    **{"C2f": "C2f", "C3k2": "C2f", "Bottleneck": "Bottleneck", "C3k": "C3k", "SPPF": "Sppf", "C2PSA": "C2Psa"},
    **{"Pose": "YoloV8Head", "Pose26": "Yolo26Head"},
}
TORCH_ATTRIBUTES = {
    "Conv2d": ("stride", "padding", "dilation", "groups", "padding_mode"),
    "BatchNorm2d": ("eps",),
    **dict.fromkeys(["SiLU", "Identity", "Sequential", "ModuleList"], ()),
}
# Source modules that are function calls in the target, with the arguments of those calls.
FUNCTIONAL_ATTRIBUTES: dict[str, dict[str, Any]] = {
    "Upsample": {"size": None, "scale_factor": 2, "mode": "nearest"},
    "Concat": {"d": 1},
    "MaxPool2d": {"kernel_size": 5, "stride": 1, "padding": 2, "dilation": 1, "ceil_mode": False},
}
DEFAULT_ATTRIBUTES = {"SPPF": {"n": 3, "add": False}}  # absent from the files of older releases


class ArchitectureError(Exception):
    """The source network is not supported. The message completes "cannot be converted:"."""


class PickleStub:
    """Replaces a class or function that a pickle names, and records its arguments and state."""

    qualified_name: str

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _BuiltinStub(PickleStub):
    qualified_name = "builtins.object"


def load_with_stubs(file: IO[bytes]) -> object:
    """Unpickle a seekable torch `file`, with a stub in place of each global that `weights_only=True` rejects."""
    file.seek(0)
    names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    stubs: list[Any] = [(_create_stub(name), name) for name in names]
    file.seek(0)
    with torch.serialization.safe_globals([*stubs, (_BuiltinStub, "builtins.object")]):
        return torch.load(file, map_location="cpu", weights_only=True)


def _create_stub(name: str) -> Any:
    if name == "dill._dill._load_type":  # dill looks up built-in types, such as set, through this function
        return lambda _: _BuiltinStub
    return type(name.rpartition(".")[2], (PickleStub,), {"qualified_name": name})


def convert_ultralytics_checkpoint(path: Path, stored: dict[str, Any]) -> tuple[PoseNetwork, ModelInfo, bool]:
    """Return the network in the unpickled checkpoint `stored`, its `ModelInfo`, and whether its BatchNorm is fused."""
    model = stored.get("ema") or stored["model"]
    layers = dict(_iterate_layers(model, ""))
    try:
        _require_supported_types(layers)
        names = model.state["names"]
        classes = tuple(map(str, names.values() if isinstance(names, dict) else names))
        network, keypoint_count = _convert_network(layers, len(classes))
    except ArchitectureError as error:
        name = Path(model.state.get("yaml", {}).get("yaml_file", type(model).__name__)).stem
        raise UserError(
            f"{path} contains a {name} network that cannot be converted: {error}. Only Ultralytics' unmodified "
            "YOLOv8, YOLO11 and YOLO26 pose networks are supported."
        ) from error
    training_size = (stored.get("train_args") or {}).get("imgsz", 640)
    imgsz = math.ceil(int(torch.tensor(training_size).max()) / MAX_STRIDE) * MAX_STRIDE
    keypoint_names = tuple(map(str, next(iter((model.state.get("kpt_names") or {}).values()), ())))
    is_fused = "BatchNorm2d" not in map(_get_type_name, layers.values())
    return network, ModelInfo(infer_skeleton(keypoint_names, keypoint_count, classes), classes, imgsz), is_fused


def _iterate_layers(layer: PickleStub, path: str) -> Iterator[tuple[str, PickleStub]]:
    yield path, layer
    for name, child in layer.state["_modules"].items():
        if child is not None and name != "criterion":
            yield from _iterate_layers(child, f"{path}.{name}" if path else name)


def _get_type_name(layer: PickleStub) -> str:
    """Return the class name of `layer`. A third-party class keeps its module prefix, so that it matches no table."""
    is_standard = layer.qualified_name.startswith(("ultralytics.nn.", "torch.nn."))
    return type(layer).__name__ if is_standard else layer.qualified_name


def _convert_network(layers: dict[str, PickleStub], class_count: int) -> tuple[PoseNetwork, int]:
    """Return the network that is equivalent to the source `layers`, and its keypoint count."""
    type_names = set(map(_get_type_name, layers.values()))
    family = "yolo26" if "Pose26" in type_names else "yolo11" if "C3k2" in type_names else "yolov8"
    if (layer_count := len(layers["model"].state["_modules"])) != len(LAYER_PATHS[family]):
        raise ArchitectureError(f"it has {layer_count} layers, expected {len(LAYER_PATHS[family])}")
    source_weights = {
        f"{path}.{name}": tensor.detach().float() if tensor.is_floating_point() else tensor
        for path, layer in layers.items()
        for name, tensor in (layer.state["_parameters"] | layer.state["_buffers"]).items()
        if tensor is not None
    }
    try:
        weights = rename_weights(source_weights, family)
        keypoint_count, values_per_keypoint = layers[f"model.{layer_count - 1}"].state["kpt_shape"]
        if values_per_keypoint == 2:
            _add_confidence_rows(weights, keypoint_count)
        _add_identity_norms(weights)
        backbone: ComponentSpec = {"name": BACKBONE_NAMES[family]}
        if family != "yolo26" and _get_type_name(layers["model.9.cv1.act"]) == "Identity":
            backbone["linear_sppf"] = True
        network = _build_matching_network(weights, family, backbone, class_count, keypoint_count)
        _require_equivalent_layers(layers, network)
    except LookupError as error:
        raise ArchitectureError(f"its layer structure differs from {family}'s at {error}") from error
    return network, keypoint_count


def _build_matching_network(
    weights: Weights, family: str, backbone: ComponentSpec, class_count: int, keypoint_count: int
) -> PoseNetwork:
    """Return the network of the scale whose weight names and shapes equal those of `weights`, with them loaded."""
    stem_width, input_channels = weights["backbone.stem.conv.weight"].shape[:2]
    if input_channels != 3:
        raise ArchitectureError(f"its input has {input_channels} channels, expected 3 (RGB)")
    shapes, mismatches = {name: tensor.shape for name, tensor in weights.items()}, []
    for scale in FAMILIES[family].SCALES:
        if (scaled_family := FAMILIES[family](scale)).width(2) == stem_width:
            head = _infer_head_spec(weights, scaled_family, class_count)
            spec = NetworkSpec(family, scale, backbone, {"name": "pan", "rounds": 1}, {}, head)
            network = PoseNetwork(spec, class_count, keypoint_count)
            expected = {name: tensor.shape for name, tensor in network.state_dict().items()}
            if expected == shapes:
                network.load_state_dict(weights)
                return network.eval()
            mismatches.append([name for name in expected | shapes if expected.get(name) != shapes.get(name)])
    name = min(mismatches, key=len, default=["backbone.stem.conv.weight"])[0]
    raise ArchitectureError(f"its weights match no scale of {family}; the first mismatch is {name}")


def _infer_head_spec(weights: Weights, family: Family, class_count: int) -> ComponentSpec:
    def get_width(tower: str) -> int | list[int]:
        """Return the width of `tower`, or one per YOLO26 branch: Ultralytics' fine-tuning can make them differ."""
        widths = [weights[name].shape[1] for name in sorted(weights) if name.endswith(f".stride8.{tower}.2.weight")]
        return widths if len(set(widths)) > 1 else widths[0]

    is_yolo26 = isinstance(family, Yolo26)
    spec: ComponentSpec = {"name": "yolo26" if is_yolo26 else "yolov8", "keypoint_width": get_width("keypoints")}
    if get_width("classes") != get_default_class_width(family.width(8), class_count):
        spec["class_width"] = get_width("classes")
    if is_yolo26:
        branches = {name.split(".")[1] for name in weights if name.startswith("head.")}
        return spec | ({"only": branches.pop()} if len(branches) == 1 else {})
    is_depthwise = "head.stride8.classes.0.0.conv.weight" in weights  # also in YOLOv8, from Ultralytics 8.3.0
    return spec | ({} if is_depthwise == family.DEPTHWISE_CLASSES else {"depthwise_classes": is_depthwise})


def _add_confidence_rows(weights: Weights, keypoint_count: int) -> None:
    """Extend keypoint outputs that have only x and y with a constant confidence of 1."""
    for name in [name for name in weights if ".keypoints.2." in name]:
        rows = weights[name].unflatten(0, (keypoint_count, 2))
        confidence = torch.full_like(rows[:, :1], SATURATED_LOGIT if name.endswith("bias") else 0)
        weights[name] = torch.cat([rows, confidence], 1).flatten(0, 1)


def _add_identity_norms(weights: Weights) -> None:
    """Replace the bias of each fused convolution with a BatchNorm that only adds that bias."""
    for prefix in [name.removesuffix("conv.bias") for name in weights if name.endswith(".conv.bias")]:
        if f"{prefix}norm.bias" not in weights:
            bias = weights.pop(f"{prefix}conv.bias")
            norm = nn.BatchNorm2d(len(bias)).state_dict() | {"bias": bias}
            norm["running_var"] -= NORM_EPS
            weights.update({f"{prefix}norm.{name}": tensor for name, tensor in norm.items()})


def rename_weights(weights: Mapping[str, Tensor], family: str) -> Weights:
    c3k_paths = _find_c3k_paths(weights)
    return {_convert_path(name, family, c3k_paths): value for name, value in weights.items() if not _is_ignored(name)}


def _is_ignored(path: str) -> bool:
    return not IGNORED_NAMES.isdisjoint(path.split("."))


def _find_c3k_paths(paths: Collection[str]) -> set[str]:
    split_paths = (path.split(".") for path in paths)
    return {".".join(segments[:4]) for segments in split_paths if segments[2:3] == ["m"] and segments[4:5] == ["cv3"]}


def _convert_path(path: str, family: str, c3k_paths: Collection[str]) -> str:
    """Return the target path of the source module or weight at `path`. Raise LookupError if it has none."""
    _, layer_index, *segments = path.split(".")
    prefix = LAYER_PATHS[family][int(layer_index)]
    if prefix == "head" and segments:
        tower = segments[0].removeprefix("one2one_")
        if family == "yolo26":
            prefix += ".one_to_many" if tower == segments[0] else ".one_to_one"
        elif tower != segments[0]:
            raise KeyError(path)
        segments[:2] = f"stride{8 << int(segments[1])}", TOWER_NAMES[tower]
    elif segments:
        if len(segments) > 2 and ".".join(path.split(".")[:4]) in c3k_paths:
            segments[2] = C3K_NAMES[segments[2]]
        segments[0] = BLOCK_NAMES.get(segments[0], segments[0])
    return ".".join([prefix, *(UNIT_NAMES.get(segment, segment) for segment in segments if segment != "attn")])


def _require_supported_types(layers: dict[str, PickleStub]) -> None:
    type_names = {_get_type_name(layer) for path, layer in layers.items() if not _is_ignored(path)}
    if unsupported := type_names - {"PoseModel", *TARGET_TYPES, *TORCH_ATTRIBUTES, *FUNCTIONAL_ATTRIBUTES}:
        raise ArchitectureError(f"it has unsupported layer types: {', '.join(sorted(unsupported))}")
    if not type_names & {"Pose", "Pose26"}:
        raise ArchitectureError("it has no pose head")


def _require_equivalent_layers(layers: dict[str, PickleStub], network: PoseNetwork) -> None:
    """Compare the types, attributes and inputs of the source `layers` with `network`, whose weight shapes match."""
    family, modules, c3k_paths = network.spec.family, dict(network.named_modules()), _find_c3k_paths(layers)
    input_indices = _list_input_indices(LAYER_PATHS[family])
    for path, layer in layers.items():
        if _is_ignored(path):
            continue
        type_name, depth = _get_type_name(layer), path.count(".")
        actual = DEFAULT_ATTRIBUTES.get(type_name, {}) | layer.state | {"type": type_name}
        if actual["_forward_hooks"] or actual["_forward_pre_hooks"] or not _has_standard_forward(layer):
            raise ArchitectureError(f"{path or 'the model'} has a forward hook or a custom forward method")
        if not depth or (depth == 2 and type_name == "ModuleList"):
            continue
        target_path = _convert_path(path, family, c3k_paths)
        expected = _get_expected_attributes(target_path, type_name, modules)
        if depth == 1:
            expected |= {"f": input_indices[int(path.removeprefix("model."))]}
        if type_name == "Sequential" and not target_path.endswith("keypoints") and target_path in modules:
            actual["length"], expected["length"] = len(actual["_modules"]), len(list(modules[target_path].children()))
        for name, expected_value in expected.items():
            if (value := _to_builtin(actual.get(name))) != _to_builtin(expected_value):
                raise ArchitectureError(f"{path} has {name} {value}, expected {_to_builtin(expected_value)}")
    for path in (path for path in layers if path.endswith(".dfl.conv")):
        if layers[path].state["_parameters"]["weight"].flatten().tolist() != list(range(16)):
            raise ArchitectureError(f"the weights of {path} are not the bin indices 0 to 15")


def _get_expected_attributes(target_path: str, type_name: str, modules: dict[str, nn.Module]) -> dict[str, Any]:
    """Return the attributes that make a source layer of class `type_name` equivalent to the module at `target_path`."""
    function_name = "MaxPool2d" if target_path.endswith(".pool.units") else target_path
    if function_name in FUNCTIONAL_ATTRIBUTES:
        return {"type": function_name} | FUNCTIONAL_ATTRIBUTES[function_name]
    target: Any = modules[target_path]
    if TARGET_TYPES.get(type_name, type_name) != type(target).__name__:
        return {"type": type(target).__name__}
    match type_name:
        case "Bottleneck":
            return {"add": target.residual}
        case "SPPF":
            return {"add": target.residual, "n": 3}
        case "PSABlock":
            return {"add": True}
        case "Attention":
            return dict(num_heads=target.head_count, key_dim=KEY_WIDTH, head_dim=VALUE_WIDTH, scale=KEY_WIDTH**-0.5)
        case "Pose" | "Pose26":
            return {"stride": target.strides, "reg_max": target.branch(nms_free=False).bin_count}
    return {name: getattr(target, name) for name in TORCH_ATTRIBUTES.get(type_name, ())}


def _list_input_indices(paths: list[str]) -> list[Any]:
    """Return the expected attribute `f` of each numbered layer: its inputs' indices, with -1 for the previous layer."""

    def find_index(suffix: str) -> int:
        return next(index for index, path in enumerate(paths) if path.endswith(suffix))

    laterals = iter([*map(find_index, ("p4.block", "p3.block", "top_down.p4")), paths.index("Upsample") - 1])
    indices = [[-1, next(laterals)] if path == "Concat" else -1 for path in paths[:-1]]
    return [*indices, [*map(find_index, ("top_down.p3", "bottom_up.p4", "bottom_up.p5"))]]


def _has_standard_forward(layer: PickleStub) -> bool:
    """Return whether `forward` is the class's, or an equivalent method of `layer` assigned by fusing or exporting."""
    if "forward" not in layer.state:
        return True
    match layer.state["forward"]:
        case PickleStub(qualified_name="builtins.getattr", arguments=(instance, str(name))):
            is_method = instance is layer
        case _BuiltinStub(
            arguments=(PickleStub(qualified_name="builtins.getattr", arguments=(type() as cls, str(name))), instance)
        ):  # dill binds a function of the class, which may be a base class
            is_method = instance is layer and getattr(cls, "qualified_name", "").startswith("ultralytics.")
        case _:
            return False
    is_fused = "bn" not in layer.state["_modules"]
    return is_method and (name in ("forward", "forward_split") or (name == "forward_fuse" and is_fused))


def _to_builtin(value: Any) -> Any:
    return value.tolist() if isinstance(value, Tensor) else list(value) if isinstance(value, tuple) else value
