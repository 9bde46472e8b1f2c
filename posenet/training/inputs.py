"""A run's inputs (weights, data and plugin source), their fingerprints, and what its checkpoints record of them."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace

from posenet.checkpoints import storage
from posenet.checkpoints.versions import identify_posenet
from posenet.config.migrations import FORMAT_VERSION
from posenet.config.plugins import get_defining_module, imported_plugins
from posenet.data import leaks
from posenet.data.annotations import AnnotationTable, LabelSettings, select_training_images
from posenet.data.files import reuse_parsed_files
from posenet.data.settings import DataSettings
from posenet.data.splits import load_split
from posenet.data.transforms.base import TRANSFORMS
from posenet.errors import UserError
from posenet.evaluation.rules import describe_rules, get_scoring_rules
from posenet.inference.nms import SUPPRESSORS
from posenet.losses.assigner import ASSIGNERS
from posenet.losses.box import BOX_LOSSES
from posenet.losses.criterion import CRITERIA, TERMS
from posenet.losses.keypoints import POSE_LOSSES
from posenet.models.registry import BACKBONES, BLOCKS, HEADS, NECKS
from posenet.structures.keypoint_matching import match_class_names, match_keypoints_for_evaluation
from posenet.structures.model_info import ImageRecord, ModelInfo, Provenance
from posenet.training.run_directory import RunInputs, fingerprint_bytes, fingerprint_values
from posenet.training.settings import TrainSettings

SIZE_PERCENTILES = (5, 95)
REGISTRIES = (
    *(BACKBONES, NECKS, HEADS, BLOCKS, SUPPRESSORS),
    *(ASSIGNERS, BOX_LOSSES, POSE_LOSSES, CRITERIA, TERMS, TRANSFORMS),
)


class WeightFiles:
    """Reads and parses the files of a run's `init` and `teacher` options once each, on first use."""

    def __init__(self) -> None:
        self._contents: dict[Path, bytes] = {}
        self._checkpoints: dict[tuple[str, Path], storage.Checkpoint] = {}  # by option, since `init` is modified

    def read(self, path: str | Path) -> bytes:
        if (key := Path(path).absolute()) not in self._contents:
            self._contents[key] = storage.read_checkpoint_bytes(Path(path))
        return self._contents[key]

    def load(self, option: str, path: str | Path) -> storage.Checkpoint:
        """Return the checkpoint, leaving the random state unchanged. Only `init` may have changed plugins."""
        if (key := (option, Path(path).absolute())) not in self._checkpoints:
            try:
                with torch.random.fork_rng(devices=[]):
                    self._checkpoints[key] = storage.load_checkpoint(
                        Path(path), content=self.read(path), allow_changed_plugins=option == "init"
                    )
            except UserError as error:
                raise UserError(f"{option}: {error}") from error
        return self._checkpoints[key]

    def clear(self) -> None:
        self._contents, self._checkpoints = {}, {}


@dataclass(frozen=True)
class TrainingData:
    train: AnnotationTable
    images: np.ndarray  # indices of the images in `train` that are used for training
    val: AnnotationTable
    summary: str
    fingerprint: dict[str, str]  # of "train" and "val"
    held_out: list[str] | None  # the value of `data.held_out`, if the data has no validation split


def read_inputs(
    settings: TrainSettings,
    held_out: list[str] | None = None,
    version: int = FORMAT_VERSION,
    weights: WeightFiles | None = None,
) -> tuple[TrainingData, RunInputs]:
    """Return a run's data and its inputs.json record. `version` is the format version whose defaults apply."""
    weights, held_out, excluded = weights or WeightFiles(), held_out or settings.data.held_out, None
    if version >= 4 and settings.init and not held_out:
        excluded = _get_trained_images(weights.load("init", settings.init).info, Path(settings.init))
    data = load_training_data(replace(settings.data, held_out=held_out), settings.labels, excluded)
    # A data.yaml can change the flip index and the sigmas without changing any label.
    fingerprints = data.fingerprint | {"skeleton": fingerprint_values(data.val.skeleton.flip, data.val.skeleton.sigmas)}
    paths = {"init": settings.init, "teacher": settings.teacher}
    fingerprints |= {option: fingerprint_bytes(weights.read(path)) for option, path in paths.items() if path}
    return data, RunInputs(fingerprints, data.held_out, first_version=version, provenance=build_provenance(settings))


@reuse_parsed_files()
def load_training_data(data: DataSettings, labels: LabelSettings, excluded: ImageRecord | None = None) -> TrainingData:
    """Load both splits and check them against each other. The `excluded` images are not held out for validation."""
    train, val = load_split(data, "train", labels), load_split(data, "val")
    table, images = train.table, select_training_images(train.table, labels, data.train_on_backgrounds)
    images, val_table, issues = leaks.remove_leaked_images(table, images, val.table)
    val_table = _align_keypoints(val_table, table)
    if excluded and val.held_out and (held_out := leaks.resample_held_out(table, val_table, excluded, data.val_seed)):
        print("init:    only images that the weights were not trained on are held out")
        return load_training_data(replace(data, held_out=held_out), labels)
    train.issues.extend(issues)
    rules = describe_rules(get_scoring_rules(val_table))
    summary = "\n".join((train.describe(), val.describe(), table.skeleton.describe(), f"metric:  {rules}"))
    fingerprint = {"train": table.fingerprint, "val": val.table.fingerprint}
    return TrainingData(table, images, val_table, summary, fingerprint, val.held_out)


def _align_keypoints(val: AnnotationTable, train: AnnotationTable) -> AnnotationTable:
    """Return `val` with its keypoints in the order of `train`, as the validation losses require."""
    class_matches = match_class_names(val.class_names, train.class_names)
    if not len(class_matches) == len(val.class_names) == len(train.class_names):
        raise UserError(f"{val.source} and {train.source} have different categories. Both splits need the same.")
    order = match_keypoints_for_evaluation(train.skeleton, val.skeleton)
    if order is None or len(order) != len(val.skeleton.names):
        raise UserError(f"{val.source} and {train.source} have different keypoints. Both splits need the same.")
    if order == sorted(order):
        return val
    return dataclasses.replace(val, skeleton=val.skeleton.reorder_keypoints(order), keypoints=val.keypoints[:, order])


def _get_trained_images(info: ModelInfo, checkpoint_path: Path) -> ImageRecord:
    return info.trained_images or leaks.read_trained_digests(checkpoint_path.parent) or ImageRecord()


def inherit_record(info: ModelInfo, source: ModelInfo, source_path: Path, has_same_keypoints: bool) -> ModelInfo:
    """Return `info` with the instance sizes and training images of the weights that are loaded from `source`."""
    size_range = source.known_size_range if has_same_keypoints else None
    return replace(info, instance_size_range=size_range, trained_images=_get_trained_images(source, source_path))


def add_training_data(info: ModelInfo, data: TrainingData, keeps_size_range: bool) -> ModelInfo:
    """Return `info` with the images of `data` added, and its instance sizes replaced or (`keeps_size_range`) merged."""
    table = data.train
    rows = table.has_keypoints & np.isin(table.image_indices, data.images)
    sizes = info.imgsz * table.boxes_xywh[rows, 2:].max(1) / table.image_sizes[table.image_indices[rows]].max(1)
    bounds = np.percentile(sizes, SIZE_PERCENTILES).clip(1).round(1).tolist()
    if keeps_size_range and info.instance_size_range:
        bounds += info.instance_size_range
    trained_images = leaks.merge_records(info.trained_images or ImageRecord(), leaks.record_images(table, data.images))
    return replace(info, instance_size_range=(min(bounds), max(bounds)), trained_images=trained_images)


def build_provenance(settings: TrainSettings) -> Provenance:
    return Provenance(*identify_posenet(), _hash_plugins(settings))


def has_same_plugins(stored: Provenance | None, current: Provenance | None) -> bool:
    """Return whether the plugin hashes match. True for a run of a release before 0.6, which recorded none."""
    is_equal = not stored or not current or stored.plugin_hashes == current.plugin_hashes
    return is_equal or storage.are_changed_plugins_allowed()


def require_resumable_source(run_directory: Path, stored: Provenance, settings: TrainSettings) -> None:
    names = storage.list_recorded_modules(stored)
    if missing := [name for name in names if not storage.hash_modules([name])]:
        raise UserError(f"{run_directory} was trained with the plugin {missing[0]}. Pass its file in plugins=.")
    storage.require_unchanged_plugins(run_directory, stored, _hash_plugins(settings) | storage.hash_modules(names))


def _hash_plugins(settings: TrainSettings) -> dict[str, str]:
    """Return source hashes of only the components that the run uses, so that editing one keeps its baseline valid."""
    criterion = settings.criterion
    factories = {
        **storage.get_network_factories(settings.network),
        "nms": SUPPRESSORS.get(settings.nms["name"]),
        "assigner": ASSIGNERS.get(criterion.assigner["name"]),
        "box_loss": BOX_LOSSES.get(criterion.box_loss["name"]),
        "pose_loss": POSE_LOSSES.get(criterion.pose_loss["name"]),
        "head.criterion": CRITERIA.get(getattr(HEADS.get(settings.network.head["name"]), "criterion", "")),
        **{f"term.{name}": TERMS.get(name) for name in criterion.terms},
        **{f"augment.{name}": TRANSFORMS.get(name) for name in settings.augment.transforms},
    }
    # A plugin that defines no component may patch or configure any, so it counts for every run.
    defining_modules = {get_defining_module(factory) for registry in REGISTRIES for factory in registry.values()}
    return storage.hash_factories(factories) | storage.hash_modules(imported_plugins - defining_modules)
