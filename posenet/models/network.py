"""The pose network: a backbone, a neck, a head and inserted blocks, built from a `NetworkSpec`."""

import copy
from collections import Counter
from typing import Any, NamedTuple

import msgspec
import torch
from torch import Tensor, nn

from posenet.config.schema import ComponentSpec, Settings, build_component
from posenet.errors import UserError, get_choice, require_choice
from posenet.models.blocks.conv import ConvNormAct
from posenet.models.family import FAMILIES, FeatureMaps, get_level_name
from posenet.models.heads.base import Head
from posenet.models.registry import BACKBONES, BLOCKS, HEADS, NECKS
from posenet.system.devices import get_memory_format


class NetworkSpec(Settings, frozen=True):
    """Each component is `{"name": ..., **options}`. A block also has `site`, the module after which it is inserted."""

    family: str
    scale: str
    backbone: ComponentSpec
    neck: ComponentSpec
    blocks: dict[str, ComponentSpec]
    head: ComponentSpec = msgspec.field(default_factory=lambda: {"name": "yolov8"})


class NetworkOutput(NamedTuple):
    head: Any  # the head's return value
    maps: FeatureMaps  # the neck's output


class PoseNetwork(nn.Module):
    def __init__(self, spec: NetworkSpec, class_count: int, keypoint_count: int) -> None:
        super().__init__()
        family_type = get_choice("family", spec.family, FAMILIES)
        require_choice("scale", spec.scale, family_type.SCALES)
        family, self.spec = family_type(spec.scale), spec
        self.backbone: Any = build_component("backbone", BACKBONES, spec.backbone, family)
        self.neck: Any = build_component("neck", NECKS, spec.neck, family, self.backbone.channels)
        self.head = build_component("head", HEADS, spec.head, family, self.neck.channels, class_count, keypoint_count)
        # Built last and stored separately, so blocks change neither the names nor the seeded values of other weights.
        self.blocks = _insert_blocks(spec.blocks, {"backbone": self.backbone, "neck": self.neck})

    def forward(self, images: Tensor) -> NetworkOutput:
        """Run the network on (B, 3, H, W) RGB `images` in [0, 1]. H and W must be multiples of 32."""
        maps = self.extract_features(images)
        return NetworkOutput(self.head(maps), maps)

    def extract_features(self, images: Tensor) -> FeatureMaps:
        return self.neck(self.backbone(images))

    def get_prediction_head(self, nms_free: bool) -> Head:
        """Return the head branch used for inference. It may be NMS-free even if `nms_free` is false."""
        head = self.head.branch(nms_free)
        if nms_free and head.needs_nms:
            if self.spec.head.get("only"):
                raise UserError("nms=none needs the one-to-one head, which this fused file lacks. Use an unfused file.")
            raise UserError(
                f"head={self.spec.head['name']} needs NMS, so it cannot run with nms=none. Omit that option, or use a "
                "model with a one-to-one head, such as model=yolo26."
            )
        return head

    def load_pretrained(self) -> list[str]:
        """Download the pretrained weights that the spec requests. Return the names of the modules that loaded any."""
        return ["backbone"] if hasattr(self.backbone, "load_pretrained") and self.backbone.load_pretrained() else []

    def move_to_device(self, device: torch.device) -> PoseNetwork:
        """Move the network to `device`, in that device's fastest memory format, and return it."""
        return self.to(device, memory_format=get_memory_format(device))  # type: ignore[call-overload]

    def to_fused(self) -> PoseNetwork:
        """Return a frozen copy for inference, with each BatchNorm fused into its convolution."""
        network = copy.deepcopy(self).eval()
        for module in list(network.modules()):
            if isinstance(module, ConvNormAct):
                module.fuse_batch_norm()
        return network.requires_grad_(False)


def count_parameters(network: nn.Module) -> int:
    return sum(parameter.numel() for parameter in network.parameters())


def to_network_input(images: Tensor) -> Tensor:
    """Convert (B, H, W, 3) uint8 `images` to (B, 3, H, W) float32 in [0, 1], in the device's memory format."""
    return images.permute(0, 3, 1, 2).to(torch.float32, memory_format=get_memory_format(images.device)).div_(255)


class InsertionSite(NamedTuple):
    module: nn.Module
    channels: int


class InsertedBlock(nn.Module):
    """Applies a block f to a module's output x. If gated, it computes x + g (f(x) - x), with g initialized to 0."""

    def __init__(self, group: str, spec: ComponentSpec, site: InsertionSite) -> None:
        super().__init__()
        options = {key: value for key, value in spec.items() if key not in ("site", "gated")}
        self.gate = nn.Parameter(torch.zeros(1)) if spec.get("gated") else None
        self.block = build_component(group, BLOCKS, options, site.channels)
        # Unlike a wrapper, a hook renames no weight. `deepcopy` rebinds a bound method to the copied block.
        site.module.register_forward_hook(self._transform_output)

    def forward(self, x: Tensor) -> Tensor:
        y = self.block(x)
        return y if self.gate is None else x + self.gate.to(x.dtype) * (y - x)

    def _transform_output(self, _module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
        return self(output)


def _insert_blocks(blocks: dict[str, ComponentSpec], components: dict[str, Any]) -> nn.ModuleDict:
    """Build each block and hook it to its `site`: a level (`backbone.p3`) or a path (`backbone.stages.p3.down`)."""
    for group, block in blocks.items():
        if not isinstance(block.get("site"), str | None):
            raise UserError(f"{group}.site={block['site']} must be one module name, such as backbone.p3.")
        if not isinstance(block.get("gated"), bool | None):
            raise UserError(f"{group}.gated={block['gated']} must be true or false.")
    sites = {
        f"{name}.{get_level_name(stride)}": InsertionSite(component.get_submodule(path), component.channels[stride])
        for name, component in components.items()
        for stride, path in getattr(component, "level_modules", {}).items()
    }
    if any(block.get("site") not in sites for block in blocks.values()):
        sites = _trace_sites(components) | sites
    for group, block in blocks.items():
        if block.get("site") not in sites:
            examples = ", ".join(site for site in sites if site.count(".") == 1)
            raise UserError(
                f"{group}.site={block.get('site')} is not known. Choose one of: {examples}, or the path of another "
                "module that runs once and returns a feature map."
            )
    return nn.ModuleDict({group: InsertedBlock(group, block, sites[block["site"]]) for group, block in blocks.items()})


@torch.no_grad()
def _trace_sites(components: dict[str, Any]) -> dict[str, InsertionSite]:
    """Run the backbone and the neck once. Return a site for each module that runs once and returns a feature map."""
    model, calls = nn.ModuleDict(components), list[tuple[nn.Module, tuple[Any, ...], Any]]()
    paths = {module: path for path, module in model.named_modules()}
    hooks = [module.register_forward_hook(lambda *call: calls.append(call)) for module in paths]
    training_flags = [module.training for module in paths]
    model.eval()
    maps = {"backbone": dict(components["backbone"](torch.zeros(1, 3, 64, 64)))}
    maps["neck"] = components["neck"](dict(maps["backbone"]))
    for hook, module, is_training in zip(hooks, paths, training_flags, strict=True):
        hook.remove()
        module.training = is_training

    call_counts = Counter(module for module, _, _ in calls)
    fusable_modules = {child for unit in paths if isinstance(unit, ConvNormAct) for child in unit.children()}
    sites = {}
    for module, inputs, output in calls:
        if call_counts[module] > 1 or module in fusable_modules or not isinstance(output, Tensor) or output.ndim != 4:
            continue
        sites[paths[module]] = site = InsertionSite(module, output.shape[1])
        name = paths[module].partition(".")[0]
        # A parent module returns after its children, so its entry overwrites theirs.
        if not hasattr(components[name], "level_modules") and all(output is not x for x in inputs):
            sites |= {f"{name}.{get_level_name(stride)}": site for stride, x in maps[name].items() if x is output}
    return sites
