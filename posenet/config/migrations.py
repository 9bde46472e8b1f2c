"""Migrating a stored run's config to the current format version."""

from typing import Any

from omegaconf import DictConfig, OmegaConf

FORMAT_VERSION = 4
# The options that each version added, with the values that reproduce the previous version's behaviour.
ADDED_IN: dict[int, dict[str, Any]] = {
    2: {
        "choices": {"block": "none"},
        "block": {"name": None},
        "data": {"skip_bad": False},
        "labels": {"box_only_people": False, "ignore_crowds": False},
        "loaded": {"at_full_rate": []},
        "schedule": {"decay_by_batch": False, "full_lr_steps": None},
        "augment": {"shrink": 0.0, "shrink_to": 0.25, "crop": 1.0, "full_strength_epochs": 0},
    },
    3: {
        "choices": {"head": "yolov8", "term": "none"},
        "head": {"name": "yolov8"},
        "loss_sigmas": None,
        "compile": False,
        "teacher": None,
        "terms": {},
        "average": {"batch_norm_momentum": None},
        "gains": {"teacher": 6.0, "teacher_maps": 6.0},
        "augment": {
            "rotate": 0.0,
            "flip_vertical": 0.0,
            "focus": 0.0,
            "transforms": ["rotate", "hsv", "flip", "flip_vertical"],
            "options": {},
        },
    },
    4: {"graphs": None},
}
# The defaults that a sweep started before version 3 keeps, so that its runs stay comparable and are not trained again.
DEFAULTS_BEFORE_3 = ("nms=box", "model=yolov8")
BUILT_IN_NMS = ("auto", "box", "consensus", "none", "oks")
FORMER_MAX_DETECTIONS = 300  # the default before version 4
# Before version 3 these could be added with a +, and were stored but not read.
UNREAD_BEFORE_3 = ("head", "teacher", "terms", "loss_sigmas")


def migrate(config: DictConfig) -> DictConfig:
    if config.format_version < 3:
        config = OmegaConf.masked_copy(config, [str(key) for key in config if key not in UNREAD_BEFORE_3])
    added = [options for version, options in ADDED_IN.items() if version > config.format_version]
    migrated = OmegaConf.merge(*added, config, {"format_version": FORMAT_VERSION})
    assert isinstance(migrated, DictConfig)
    if config.format_version < 4:
        migrate_values_before_4(migrated)
    return migrated


def migrate_values_before_4(config: DictConfig) -> None:
    """Update `config` in place. A new job of an older sweep needs this too, to match its stored run."""
    if config.data.name in ("custom", "yolo"):
        config.data.reader_version = 1
    if config.nms.name in BUILT_IN_NMS and config.nms.get("max_detections") == FORMER_MAX_DETECTIONS:
        config.nms.max_detections = None
