"""The keypoint layout: names, edges, flip pairs and OKS sigmas."""

import math
from collections.abc import Sequence

from msgspec.structs import force_setattr

from posenet.config.schema import Settings
from posenet.errors import UserError, get_choice
from posenet.structures import keypoint_matching as matching
from posenet.structures.presets import COCO_EDGES, COCO_FLIP, COCO_NAMES, PRESETS

DEFAULT_SIGMA = 0.067  # the mean of COCO's
BOX_AREA_FRACTION = 0.53  # the typical ratio of a person's mask area to box area
CROWD = -1  # in training, the class index of an ignored region
UNKNOWN = -1  # in training, the visibility of each keypoint of a box-only instance


class Skeleton(Settings, frozen=True):
    """`edges` and `flip` contain 0-based indices into `names`. `flip` is None if the flip pairs are unknown."""

    names: tuple[str, ...]
    edges: tuple[tuple[int, int], ...]
    flip: tuple[int, ...] | None
    sigmas: tuple[float, ...]

    def __post_init__(self) -> None:
        count = len(self.names)
        if len(set(self.names)) < count:  # done here to cover stored checkpoints and exports too
            force_setattr(self, "names", matching.make_names_unique(self.names))
        if len(self.sigmas) != count or not all(0 < sigma < math.inf for sigma in self.sigmas):
            raise UserError(f"data.sigmas needs {count} positive numbers, one per keypoint, not {list(self.sigmas)}.")
        if self.flip is not None and not _is_involution(self.flip, count):
            raise UserError(
                f"data.flip={list(self.flip)} does not undo itself. Expected {count} indices from 0, "
                "with flip[flip[i]] == i for each keypoint i."
            )
        if invalid := [index + 1 for edge in self.edges for index in edge if not 0 <= index < count]:
            raise UserError(f"A skeleton edge has the keypoint number {invalid[0]}. Expected 1 to {count}, as in COCO.")

    @classmethod
    def from_names(
        cls,
        names: Sequence[str],
        edges: Sequence[tuple[int, int]] = (),
        flip: Sequence[int] | None = None,
        sigmas: Sequence[float] | None = None,
    ) -> Skeleton:
        """Derive omitted arguments from `names`. A preset's names are recognised in any spelling and order."""
        if key := _find_preset(names):
            preset = PRESETS[key]
            order = list(matching.match_keypoint_names(names, preset.names).values())
            default = cls(preset.names, preset.edges, preset.flip, preset.sigmas).reorder_keypoints(order)
        else:
            default = cls(tuple(names), (), matching.infer_flip_indices(names), (DEFAULT_SIGMA,) * len(names))
        return cls(
            tuple(names),
            tuple(edges) or default.edges,
            default.flip if flip is None else tuple(flip),
            default.sigmas if sigmas is None else tuple(sigmas),
        )

    @property
    def preset(self) -> str | None:
        """The key of the preset with these names, if any."""
        return _find_preset(self.names)

    @property
    def is_named(self) -> bool:
        return not matching.are_placeholders(self.names)

    @property
    def sides(self) -> list[str | None]:
        """Each keypoint's side: "l", "r" or None."""
        return [matching.get_keypoint_side(name) for name in self.names]

    def reorder_keypoints(self, order: Sequence[int]) -> Skeleton:
        """Return the skeleton whose keypoint i is this skeleton's keypoint `order[i]`."""
        new_indices = {old_index: new_index for new_index, old_index in enumerate(order)}
        return Skeleton(
            tuple(self.names[index] for index in order),
            tuple((new_indices[start], new_indices[end]) for start, end in self.edges),
            self.flip and tuple(new_indices[self.flip[index]] for index in order),
            tuple(self.sigmas[index] for index in order),
        )

    def describe(self) -> str:
        """Return a log line with the keypoint count, the sigmas and, if flipping is disabled, the reason."""
        if unpaired := matching.find_unpaired_names(self.names):
            reason = f"no flip partner was found for {matching.join_truncated(unpaired)}"
        elif matching.infer_flip_indices(self.names):
            reason = "the labels repeat a keypoint name"
        else:
            reason = "the names contain no left-right pairs"
        flip_note = "" if self.flip else f". Flipping is off: {reason}. Set the flip pairs with data.flip=[...]"
        return f"keypoints: {len(self.names)}, with {describe_sigmas(self.sigmas)} (data.sigmas){flip_note}."


class SkeletonSettings(Settings, frozen=True):
    """The `data` options that override a data set's skeleton."""

    skeleton: str | list[str] | None = None  # a preset, or the keypoint names
    flip: list[int] | None = None
    sigmas: float | list[float] | None = None

    def build(self, names: Sequence[str], edges: Sequence[tuple[int, int]] = ()) -> Skeleton:
        """Return the skeleton of a label file's `names` and `edges`, with these overrides applied."""
        count = len(names)
        if isinstance(self.skeleton, list):
            names = self.skeleton
        elif self.skeleton:
            preset = get_choice("data.skeleton", self.skeleton, PRESETS)
            # If the file already has the preset's names, its order takes precedence.
            names, edges = (names, edges) if _find_preset(names) == self.skeleton else (preset.names, preset.edges)
        elif matching.are_placeholders(names) and tuple(self.flip or ()) == COCO_FLIP and count == len(COCO_NAMES):
            names = COCO_NAMES
        if count != len(names):
            raise UserError(f"data.skeleton has {len(names)} keypoints, but the data has {count}.")
        sigmas = [self.sigmas] * count if isinstance(self.sigmas, float) else self.sigmas
        return Skeleton.from_names(names, edges, self.flip, sigmas)


def infer_skeleton(names: Sequence[str], count: int, classes: Sequence[str]) -> Skeleton:
    """Return the skeleton of third-party weights. 17 unnamed keypoints on a single person class are COCO's."""
    if len(names) == count and not matching.are_placeholders(names):
        return Skeleton.from_names(names)
    if count == len(COCO_NAMES) and [*map(matching.normalize_class_name, classes)] == ["person"]:
        return COCO_SKELETON
    return Skeleton.from_names(matching.make_placeholder_names(count))


def describe_sigmas(sigmas: Sequence[float]) -> str:
    for preset in PRESETS.values():
        if sorted(sigmas) == sorted(preset.sigmas):
            return f"{preset.title}'s sigmas"
    low, high = min(sigmas), max(sigmas)
    return f"sigmas of {low:.3g}" if low == high else f"sigmas from {low:.3g} to {high:.3g}"


def _find_preset(names: Sequence[str]) -> str | None:
    for key, preset in PRESETS.items():
        if len(preset.names) == len(names) == len(matching.match_keypoint_names(names, preset.names)):
            return key
    return None


def _is_involution(flip: Sequence[int], count: int) -> bool:
    return sorted(flip) == list(range(count)) and all(flip[flip[index]] == index for index in range(count))


COCO_SKELETON = Skeleton.from_names(COCO_NAMES, COCO_EDGES)
