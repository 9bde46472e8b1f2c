"""The checkpoint format (tensors and built-in values, readable with `weights_only=True`) and its plugin hashes."""

import io
import os
import zipfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import torch

from posenet.checkpoints.ultralytics import PickleStub, convert_ultralytics_checkpoint, load_with_stubs
from posenet.config.plugins import get_defining_module, hash_definition, hash_module
from posenet.errors import UserError
from posenet.models.network import NetworkSpec, PoseNetwork
from posenet.models.registry import BACKBONES, BLOCKS, HEADS, NECKS
from posenet.structures.model_info import ModelInfo, Provenance
from posenet.system.files import write_atomically

FORMAT_NAME, FORMAT_VERSION = "posenet", 3
ALLOW_CHANGED_PLUGINS_VARIABLE = "POSENET_ALLOW_CHANGED_PLUGINS"
MODULE_PREFIX = "plugins."  # distinguishes the hash of a plugin module from that of a component
Factories = Mapping[str, Callable[..., Any] | None]  # by component; None if its plugin is not imported


@dataclass(frozen=True)
class Checkpoint:
    network: PoseNetwork  # with the EMA weights
    info: ModelInfo
    training: dict[str, Any] | None = None  # the state required to resume
    fused: bool = False  # whether BatchNorm was fused into the convolutions, which discards its statistics


class PluginChangedError(UserError):
    """A plugin's source differs from the one that the weights were trained with."""


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    stored = {
        "format": FORMAT_NAME,
        "version": FORMAT_VERSION,
        "spec": msgspec.to_builtins(checkpoint.network.spec),
        "info": msgspec.to_builtins(checkpoint.info),
        "weights": {name: tensor.cpu() for name, tensor in checkpoint.network.state_dict().items()},
        "training": checkpoint.training,
    }
    buffer = io.BytesIO()  # so that a full disk raises OSError, not an assertion failure inside torch
    torch.save(stored, buffer)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(buffer.getvalue())


def read_checkpoint_bytes(path: Path) -> bytes:
    return _require_file(path).read_bytes()


def load_checkpoint(path: Path, *, content: bytes | None = None, allow_changed_plugins: bool = False) -> Checkpoint:
    """Load a posenet or Ultralytics checkpoint. If its `content` is given, `path` is used only in error messages."""
    with _require_file(path).open("rb") if content is None else io.BytesIO(content) as file:
        try:
            if corrupt_member := zipfile.ZipFile(file).testzip():  # torch does not verify the checksums
                raise zipfile.BadZipFile(corrupt_member)
            stored = load_with_stubs(file)
        except Exception as error:  # a corrupt pickle can raise any exception type
            raise UserError(
                f"{path} is corrupt, truncated or not a checkpoint. Copy it again, or use the run's other checkpoint."
            ) from error
    if isinstance(stored, dict) and isinstance(stored.get("ema") or stored.get("model"), PickleStub):
        try:
            network, info, is_fused = convert_ultralytics_checkpoint(path, stored)
        except (AttributeError, KeyError, TypeError) as error:
            raise UserError(f"{path} contains pickled objects that are not an Ultralytics pose model.") from error
        return Checkpoint(network, info, fused=is_fused)
    if not isinstance(stored, dict) or stored.get("format") != FORMAT_NAME:
        raise UserError(f"{path} is neither a posenet nor an Ultralytics checkpoint. Pass a run's best.pt.")
    try:
        if stored["version"] > FORMAT_VERSION:
            raise UserError(f"it has format version {stored['version']}, so upgrade posenet")
        info, spec = msgspec.convert(stored["info"], ModelInfo), _parse_spec(stored["spec"])
        if not allow_changed_plugins:
            require_same_network_source(path, info.provenance, spec)
        network = PoseNetwork(spec, len(info.classes), len(info.skeleton.names))
        network.load_state_dict(stored["weights"])
        return Checkpoint(network.eval(), info, stored["training"])
    except PluginChangedError:
        raise
    except (UserError, KeyError, TypeError, RuntimeError, msgspec.ValidationError) as error:
        raise UserError(f"Cannot rebuild the network in {path}: {str(error)[:300]}") from error


def _require_file(path: Path) -> Path:
    if not path.is_file():
        raise UserError(f"There is no checkpoint file {path}. Pass a run's best.pt or last.pt.")
    return path


def _parse_spec(stored: dict[str, Any]) -> NetworkSpec:
    if "head" not in stored:  # format version 1 stored the options of its only head at the top level
        widths = {key: stored.pop(key, None) for key in ("class_width", "keypoint_width")}
        stored["head"] = {"name": "yolov8"} | {key: width for key, width in widths.items() if width}
    return msgspec.convert(stored, NetworkSpec)


def get_network_factories(spec: NetworkSpec) -> Factories:
    return {
        "backbone": BACKBONES.get(spec.backbone["name"]),
        "neck": NECKS.get(spec.neck["name"]),
        "head": HEADS.get(spec.head["name"]),
        **{group: BLOCKS.get(block["name"]) for group, block in spec.blocks.items()},
    }


def hash_factories(factories: Factories) -> dict[str, str]:
    """Return the source hash of each component that is not built in."""
    hashes = {}
    for component, factory in factories.items():
        if factory and get_defining_module(factory) == "__main__":
            hashes[f"{component}.__main__"] = hash_definition(factory)
        elif factory and (source_hash := hash_module(get_defining_module(factory))):
            hashes[component] = source_hash
    return hashes


def hash_modules(names: Iterable[str]) -> dict[str, str]:
    return {MODULE_PREFIX + name: source_hash for name in sorted(names) if (source_hash := hash_module(name))}


def list_recorded_modules(provenance: Provenance) -> list[str]:
    return [name.removeprefix(MODULE_PREFIX) for name in provenance.plugin_hashes if name.startswith(MODULE_PREFIX)]


def are_changed_plugins_allowed() -> bool:
    return os.environ.get(ALLOW_CHANGED_PLUGINS_VARIABLE) == "1"


def require_unchanged_plugins(path: Path, provenance: Provenance, current_hashes: Mapping[str, str]) -> None:
    changed = [name for name, stored in provenance.plugin_hashes.items() if current_hashes.get(name, stored) != stored]
    if changed and not are_changed_plugins_allowed():
        raise PluginChangedError(
            f"The plugin source of {', '.join(changed)} has changed since {path} was trained. Restore it or retrain. "
            f"If the edit does not affect this model, set the environment variable {ALLOW_CHANGED_PLUGINS_VARIABLE}=1."
        )


def require_same_network_source(path: Path, provenance: Provenance | None, spec: NetworkSpec) -> None:
    if provenance and provenance.plugin_hashes:
        current_hashes = hash_factories(get_network_factories(spec)) | hash_modules(list_recorded_modules(provenance))
        require_unchanged_plugins(path, provenance, current_hashes)
