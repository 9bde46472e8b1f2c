"""Corrections that several readers apply: derived boxes, confidences as visibilities, and spellings of names."""

import difflib
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from posenet.data.annotations import ParsedLabels, ValidationIssue
from posenet.data.files import normalize_filename
from posenet.structures.keypoint_matching import normalize_keypoint_name
from posenet.structures.skeleton import BOX_AREA_FRACTION

BOX_MARGIN = 0.1  # of the extent's longer side. On COCO the median box then has 0.97 of the labelled box's area
SINGLE_POINT_MARGIN = 20  # pixels, as in DeepLabCut
ROUNDING_PIXELS = 0.05  # CVAT writes pixels to two decimals, and fractions to six
MIN_CONFIDENCE = 0.5
MIN_KEYPOINT_SIMILARITY = 0.65  # difflib's ratio; swapping two of three letters gives 0.67
MIN_CLASS_SIMILARITY = 0.8
MAX_CLASS_TYPO_RATIO = 0.25  # of the similar class's instance count


def compute_keypoint_extents(keypoints: np.ndarray) -> np.ndarray:
    """Return the (N, 4) xywh extents of the labelled keypoints. Each instance must have one."""
    is_labelled = keypoints[..., 2:] > 0
    low = keypoints[..., :2].min(1, where=is_labelled, initial=np.inf)
    high = keypoints[..., :2].max(1, where=is_labelled, initial=-np.inf)
    return np.hstack([low, high - low])


def compute_padded_boxes(keypoints: np.ndarray) -> np.ndarray:
    extents = compute_keypoint_extents(keypoints)
    margins = BOX_MARGIN * extents[:, 2:].max(1, keepdims=True)
    margins[margins == 0] = SINGLE_POINT_MARGIN
    return extents + margins * (-1, -1, 2, 2)


def pad_cvat_boxes(labels: ParsedLabels) -> ParsedLabels:
    """Pad each box (in pixels) that equals its keypoints' extent, as CVAT writes for a skeleton without a rectangle."""
    table = labels.table
    rows = np.flatnonzero(table.has_keypoints)
    with np.errstate(all="ignore"):  # `validate_instances` reports non-finite numbers
        differences = np.abs(table.boxes_xywh[rows] - compute_keypoint_extents(table.keypoints[rows]))
    rows = rows[(differences <= ROUNDING_PIXELS).all(1)]
    if not len(rows):
        return labels
    boxes, areas = table.boxes_xywh.copy(), table.areas.copy()
    boxes[rows] = compute_padded_boxes(table.keypoints[rows])
    areas[rows] = BOX_AREA_FRACTION * boxes[rows, 2] * boxes[rows, 3]
    problem, hint = "CVAT exported the keypoints' extent as its box", "The box is padded by a tenth of its longer side"
    notes = [ValidationIssue(labels.get_location(row), problem, hint) for row in rows.tolist()]
    table = replace(table, boxes_xywh=boxes, areas=areas, is_unmodified_coco=False)
    return replace(labels, table=table, issues=labels.issues + notes)


def convert_confidences(labels: ParsedLabels) -> ParsedLabels:
    """Convert each visibility in (0, 1), which is a model's confidence, to 2, or below `MIN_CONFIDENCE` to 0."""
    values = labels.table.keypoints[..., 2]
    is_confidence = (values > 0) & (values < 1)
    if not is_confidence.any():
        return labels
    keypoints, is_below_threshold = labels.table.keypoints.copy(), is_confidence & (values < MIN_CONFIDENCE)
    keypoints[is_confidence, 2] = 2
    keypoints[is_below_threshold] = 0
    problem = "its visibilities are confidences, so these labels are a model's output"
    hint = f"The {is_below_threshold.sum():,} keypoints under {MIN_CONFIDENCE} count as unlabelled"
    note = ValidationIssue(labels.get_location(int(is_confidence.any(1).argmax())), problem, hint)
    table = replace(labels.table, keypoints=keypoints, is_model_labelled=True, is_unmodified_coco=False)
    return replace(labels, table=table, issues=[*labels.issues, note])


def normalize_class_spelling(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", normalize_filename(name)).strip()


def choose_spellings(names: Iterable[str], get_key: Callable[[str], Hashable]) -> dict[str, str]:
    """Map each name to the most frequent of the names that have its key."""
    counts, preferred = Counter(names), dict[Hashable, str]()
    return {name: preferred.setdefault(get_key(name), name) for name, _ in counts.most_common()}


def find_keypoint_typos(name_sets: Iterable[Collection[str]]) -> dict[str, str]:
    """Map each probable typo to the intended name, given the keypoint names of each instance or file.

    A typo resembles a name that is at least as frequent, and never occurs together with it.
    """
    occurrences = defaultdict(set)
    for index, names in enumerate(name_sets):
        for name in names:
            occurrences[name].add(index)
    ranked = sorted(occurrences, key=lambda name: -len(occurrences[name]))
    typos = {}
    for rank, name in enumerate(ranked):
        candidates = [other for other in ranked[:rank] if occurrences[name].isdisjoint(occurrences[other])]
        if intended := _find_similar_name(name, candidates, MIN_KEYPOINT_SIMILARITY):
            typos[name] = intended
    return typos


def find_class_typos(counts: Counter[str]) -> dict[str, str]:
    """Map each probable typo to the intended name, given each class's instance count."""
    typos = {}
    for name, count in counts.items():
        frequent = [other for other in counts if count <= MAX_CLASS_TYPO_RATIO * counts[other]]
        candidates = [other for other in frequent if abs(len(other) - len(name)) <= 1]
        if intended := _find_similar_name(name, candidates, MIN_CLASS_SIMILARITY):
            typos[name] = intended
    return typos


def _find_similar_name(name: str, candidates: Sequence[str], min_similarity: float) -> str | None:
    """Return the most similar candidate, excluding those that differ in a side or a number, such as toe1 and toe2."""
    sides, stem = normalize_keypoint_name(name)
    numbers, sideless_stem = re.findall(r"\d+", stem), stem.replace("r", "l")
    by_stem = {
        other_stem: other
        for other, (other_sides, other_stem) in zip(candidates, map(normalize_keypoint_name, candidates), strict=True)
        if (other_sides, re.findall(r"\d+", other_stem)) == (sides, numbers)
        and other_stem.replace("r", "l") != sideless_stem
    }
    return next((by_stem[match] for match in difflib.get_close_matches(stem, by_stem, 1, min_similarity)), None)
