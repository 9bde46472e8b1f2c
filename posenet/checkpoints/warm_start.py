"""Warm starts: initializing a target network with every compatible layer of a source checkpoint."""

import inspect
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor, nn

from posenet.checkpoints.storage import Checkpoint
from posenet.data.annotations import AnnotationTable
from posenet.errors import UserError
from posenet.models.heads.base import LabelMatch
from posenet.models.network import NetworkSpec, PoseNetwork, count_parameters, to_network_input
from posenet.models.registry import HEADS
from posenet.structures.geometry import Letterbox
from posenet.structures.keypoint_matching import describe_keypoint_mismatch, match_class_names, match_keypoints
from posenet.structures.model_info import ModelInfo

MIN_PRETRAINED_BACKBONE_FRACTION = 0.25
CALIBRATION_IMAGE_COUNT = 16
BACKBONES_WITH_SPPF_OPTION = ("c2f", "emrf", "yolo11")
HEADS_WITH_YOLOV8_TOWERS = {"yolov8", "heatmap"}


@dataclass(frozen=True)
class WarmStart:
    network: PoseNetwork
    pretrained_layers: list[str]
    new_layers: list[str]
    new_keypoints: list[str]
    new_classes: list[str]
    mismatch_reason: str  # why keypoints were not matched, or were matched only by count

    @property
    def fully_pretrained_layers(self) -> list[str]:
        """The pretrained layers that contain neither a new layer nor outputs for new keypoints or classes."""
        towers = ["keypoints"] * bool(self.new_keypoints) + ["classes"] * bool(self.new_classes)
        get_module = self.network.get_submodule
        new_modules = {layer for tower in towers for layer in self.network.head.get_output_layers(tower)}
        new_modules |= set(map(get_module, self.new_layers))
        return [name for name in self.pretrained_layers if new_modules.isdisjoint(get_module(name).modules())]

    def format_summary(self) -> str:
        fraction = _count_layer_parameters(self.network, self.pretrained_layers) / count_parameters(self.network)
        sections = {
            f"loaded ({fraction:.1%} of the parameters)": _collapse_paths(self.pretrained_layers, self.new_layers),
            "new": _collapse_paths(self.new_layers, self.pretrained_layers),
            "new keypoints": self.new_keypoints,
            "new classes": self.new_classes,
        }
        lines = [f"{label}: {', '.join(names)}" for label, names in sections.items() if names]
        return "\n".join(f"init:    {line}" for line in [*lines, self.mismatch_reason] if line)


def build_warm_start(spec: NetworkSpec, info: ModelInfo, source: Checkpoint) -> WarmStart:
    """Build a network and load each layer whose weights all match `source`. Label outputs are matched by name."""
    keypoint_indices = match_keypoints(info.skeleton, source.info.skeleton)
    class_indices = match_class_names(info.classes, source.info.classes)
    matches = {
        "keypoints": LabelMatch(len(info.skeleton.names), len(source.info.skeleton.names), keypoint_indices),
        "classes": LabelMatch(len(info.classes), len(source.info.classes), class_indices),
    }
    network = PoseNetwork(_adapt_spec(spec, source.network, matches), len(info.classes), len(info.skeleton.names))
    weights = {name: weight for name, weight in source.network.state_dict().items() if not name.startswith("head.")}
    head_weights = network.head.adapt_weights(source.network.head, matches)
    weights |= {f"head.{name}": weight for name, weight in head_weights.items()}

    weight_names, incompatible_layers = defaultdict(list), set()
    for name, target in network.state_dict().items():
        weight_names[_get_layer_path(name)].append(name)
        if name not in weights or weights[name].shape != target.shape:
            incompatible_layers.add(_get_layer_path(name))
    pretrained = [layer for layer in weight_names if layer not in incompatible_layers]
    _require_compatible_model(network, pretrained, source.network.spec)
    network.load_state_dict({name: weights[name] for layer in pretrained for name in weight_names[layer]}, strict=False)
    new_layers = [layer for layer in weight_names if layer in incompatible_layers]
    new_keypoints = [name for index, name in enumerate(info.skeleton.names) if index not in keypoint_indices]
    new_classes = [name for index, name in enumerate(info.classes) if index not in class_indices]
    mismatch_reason = describe_keypoint_mismatch(info.skeleton, source.info.skeleton)
    return WarmStart(network, pretrained, new_layers, new_keypoints, new_classes, mismatch_reason)


def _adapt_spec(spec: NetworkSpec, source: PoseNetwork, matches: dict[str, LabelMatch]) -> NetworkSpec:
    """Return `spec` with unset options taken from `source`, and with new blocks gated to start as the identity."""
    backbone, head, blocks = spec.backbone, spec.head, {}
    for group, block in spec.blocks.items():
        source_block = source.spec.blocks.get(group, {})
        is_pretrained = all(source_block.get(key) == value for key, value in block.items())
        blocks[group] = block | {"gated": source_block.get("gated", False) if is_pretrained else True}
    if source.spec.backbone.get("linear_sppf") and backbone["name"] in BACKBONES_WITH_SPPF_OPTION:
        backbone = {"linear_sppf": True} | backbone
    if len(head_names := {head["name"], source.spec.head["name"]}) == 1 or head_names == HEADS_WITH_YOLOV8_TOWERS:
        # Dropping `only` restores the branch that a fused file lacks.
        source_head = {key: value for key, value in source.spec.head.items() if key != "only"}
        accepted = inspect.signature(HEADS[head["name"]]).parameters  # a subclass may omit its base's options
        inherited = {key: value for key, value in source.head.get_inherited_options(matches).items() if key in accepted}
        head = source_head | inherited | head
    return replace(spec, blocks=blocks, backbone=backbone, head=head)


def _require_compatible_model(network: PoseNetwork, pretrained_layers: list[str], source_spec: NetworkSpec) -> None:
    """Reject a source of another family or scale: so few layers match that the run would train from scratch."""
    backbone_layers = [name for name in pretrained_layers if name.startswith("backbone")]
    fraction = _count_layer_parameters(network, backbone_layers) / count_parameters(network.backbone)
    if source_spec.family != network.spec.family or fraction < MIN_PRETRAINED_BACKBONE_FRACTION:
        raise UserError(
            f"The weights in init= have {_format_options(source_spec)}, which is incompatible with "
            f"{_format_options(network.spec)}. Use the former; blocks, neck and losses may differ, as in dwr=enabled."
        )


def _format_options(spec: NetworkSpec) -> str:
    timm_model = f" backbone.model={spec.backbone['model']}" if spec.backbone["name"] == "timm" else ""
    return f"model={spec.family} scale={spec.scale} backbone={spec.backbone['name']}{timm_model}"


def _count_layer_parameters(network: PoseNetwork, layers: list[str]) -> int:
    paths = set(layers)
    return sum(parameter.numel() for name, parameter in network.named_parameters() if _get_layer_path(name) in paths)


def _get_layer_path(weight_name: str) -> str:
    """Return the layer of a weight. A convolution and its BatchNorm are one layer, as are a block and its gate."""
    path = weight_name.split(".")
    return ".".join(path[:2] if path[0] == "blocks" else path[:-2] if path[-2] in ("conv", "norm") else path[:-1])


def _collapse_paths(layers: Iterable[str], other_layers: Iterable[str]) -> list[str]:
    """Return the paths of the outermost modules that contain some of `layers` and none of `other_layers`."""

    def list_prefixes(layer: str) -> list[str]:
        path = layer.split(".")
        return [".".join(path[:depth]) for depth in range(1 + (path[0] == "blocks"), len(path) + 1)]

    excluded = {prefix for layer in other_layers for prefix in list_prefixes(layer)}
    paths = (next((prefix for prefix in list_prefixes(layer) if prefix not in excluded), layer) for layer in layers)
    return list(dict.fromkeys(paths))


@torch.no_grad()
def restore_batch_norm_statistics(checkpoint: Checkpoint, table: AnnotationTable, imgsz: int) -> None:
    """Set a fused checkpoint's BatchNorm statistics from the images in `table`, without changing its outputs.

    After conversion its BatchNorms only add a bias, so training mode would rescale every channel to unit variance.
    """
    if not checkpoint.fused:
        return
    image_indices = np.random.default_rng(0).permutation(table.keypoint_image_indices)[:CALIBRATION_IMAGE_COUNT]
    images = (table.load_image(int(index)) for index in image_indices)
    inputs = [Letterbox.fit_inside(image.shape[1], image.shape[0], (imgsz, imgsz)).apply(image) for image in images]
    norms = [module for module in checkpoint.network.modules() if isinstance(module, nn.BatchNorm2d)]
    hooks = [norm.register_forward_pre_hook(_set_statistics_from_input) for norm in norms]
    checkpoint.network(to_network_input(torch.from_numpy(np.stack(inputs))))
    for hook in hooks:
        hook.remove()


def _set_statistics_from_input(norm: nn.BatchNorm2d, inputs: tuple[Tensor]) -> None:
    assert norm.running_mean is not None and norm.running_var is not None
    variance, mean = torch.var_mean(inputs[0], (0, 2, 3), correction=0)
    gain = norm.weight / (norm.running_var + norm.eps).sqrt()
    norm.bias.add_(gain * (mean - norm.running_mean))
    norm.weight.copy_(gain * (variance + norm.eps).sqrt())
    norm.running_mean.copy_(mean)
    norm.running_var.copy_(variance)
