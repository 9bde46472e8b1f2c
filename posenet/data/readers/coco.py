"""The reader of COCO keypoint files, including CVAT's and Label Studio's. Other formats convert to its records."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from posenet.data import files
from posenet.data.annotations import AnnotationTable, ParsedLabels, ValidationIssue
from posenet.data.files import find_duplicate, read_json, validate_names, validate_total_keypoints
from posenet.data.readers.common import (
    compute_padded_boxes,
    convert_confidences,
    normalize_class_spelling,
    pad_cvat_boxes,
)
from posenet.data.settings import ReaderSettings
from posenet.errors import UserError, require_choice
from posenet.structures.keypoint_matching import make_placeholder_names
from posenet.structures.presets import PRESETS
from posenet.structures.skeleton import BOX_AREA_FRACTION, Skeleton, SkeletonSettings

FILE_TYPE = "COCO keypoint annotation file"
WHOLEBODY_FIELDS = {"keypoints": 17, "foot_kpts": 6, "face_kpts": 68, "lefthand_kpts": 21, "righthand_kpts": 21}
LABEL_STUDIO_CATEGORY = "default"  # of the keypoint annotations in Label Studio's export
KEYPOINT_MARGIN = 0.1  # of a box's longer side, by which its keypoints may be outside it in that export

Finite = Annotated[float, msgspec.Meta(ge=-1e15, le=1e15)]
PathText = Annotated[str, msgspec.Meta(max_length=4096)]
Id = int | PathText
Side = Annotated[int, msgspec.Meta(ge=0, le=2**31)]


class Image(msgspec.Struct, gc=False):
    id: Id
    file_name: PathText
    width: Side | None = None
    height: Side | None = None
    crowd_index: float | None = msgspec.field(default=None, name="crowdIndex")  # CrowdPose's


class Annotation(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    id: Id | None = None
    bbox: tuple[Finite, ...] | None = None
    keypoints: tuple[Finite, ...] | None = None
    area: Finite | None = None
    iscrowd: int | bool | None = None
    attributes: Any = None  # CVAT's
    foot_kpts: tuple[Finite, ...] | None = None  # this and the next three are COCO-WholeBody's
    face_kpts: tuple[Finite, ...] | None = None
    lefthand_kpts: tuple[Finite, ...] | None = None
    righthand_kpts: tuple[Finite, ...] | None = None


class Category(msgspec.Struct):
    id: Id
    name: str | None = None
    keypoints: tuple[str | int, ...] | None = None
    skeleton: tuple[tuple[int, ...], ...] | None = None

    @property
    def label(self) -> str:
        return self.name or str(self.id)

    @property
    def keypoint_names(self) -> tuple[str, ...]:
        return tuple(map(str, self.keypoints or ()))


class ImageList(msgspec.Struct):
    images: list[Image]


class CocoFile(ImageList):
    annotations: list[Annotation] = []
    categories: list[Category] = []
    info: Any = None
    licenses: Any = None

    @property
    def is_from_cvat(self) -> bool:
        """Return whether the file has the placeholder licence or the annotation attributes that CVAT writes."""
        has_attributes = any(isinstance(first.attributes, dict) for first in self.annotations[:1])
        return has_attributes or self.licenses == [{"name": "", "id": 0, "url": ""}]


class ConvertedLabels(NamedTuple):
    """Another format's labels as COCO records. Each image's id is its index."""

    file: CocoFile
    locations: list[str]  # of each annotation
    issues: list[ValidationIssue]
    files_read: list[str]


class UnlabelledDataError(UserError):
    """The file only lists images, as COCO's test-dev does. It can be used for prediction only."""

    def __init__(self, path: Path, image_directory: Path, file: CocoFile) -> None:
        super().__init__(f"{path} lists images but has no annotations. Give a file with keypoint labels.")
        self.path, self.image_directory, self.file = path, image_directory, file

    def __reduce__(self) -> tuple[type[UserError], tuple[object, ...]]:
        return UserError, self.args  # a sweep's jobs pickle their errors


@files.parse_once
def _read_file(path: Path) -> CocoFile:
    return read_json(path, CocoFile, FILE_TYPE, unique_keys=True)


def read_image_names(path: Path) -> list[str]:
    """Return each image's `file_name`. Decode the annotations too only if `parse_coco` can reuse them."""
    file = read_json(path, ImageList, FILE_TYPE) if files.parse_cache.get() is None else _read_file(path)
    return [image.file_name for image in file.images]


def read_coco(path: Path, image_directory: Path) -> AnnotationTable:
    """Return the table of a COCO file with the default settings, without validating its images or instances."""
    return parse_coco(path, image_directory, ReaderSettings()).table


def parse_coco(path: Path, image_directory: Path, settings: ReaderSettings) -> ParsedLabels:
    original = _read_file(path)
    if not original.annotations:
        raise UnlabelledDataError(path, image_directory, original)
    file, merged_poses = _join_label_studio_annotations(original, settings.is_legacy)
    labels = build_labels(file, path, image_directory, settings, settings.categories)
    validate_class_names(labels.table, settings)
    if file is original:
        return pad_cvat_boxes(labels) if file.is_from_cvat and not settings.is_legacy else labels
    problem = "Label Studio's COCO export keeps one set of keypoints an image, and this image has several instances"
    hint = "Export as `YOLO with Images`, with each keypoint nested under its box"
    image_indices = look_up_ids(path, "image_id", [pose.image_id for pose in merged_poses], labels.table.image_ids)
    errors = [
        ValidationIssue(f"{path}, annotation id {pose.id}", problem, hint, image_index)
        for pose, image_index in zip(merged_poses, image_indices.tolist(), strict=True)
    ]
    return replace(labels, table=replace(labels.table, is_unmodified_coco=False), issues=labels.issues + errors)


def build_converted_labels(
    converted: ConvertedLabels, path: Path, image_directory: Path, settings: ReaderSettings
) -> ParsedLabels:
    if not any(any(annotation.keypoints or ()) for annotation in converted.file.annotations):
        cause = next((str(issue) for issue in converted.issues if issue.is_error), "Label some, or give other data.")
        raise UserError(f"No instance in {path} has valid keypoints. {cause}")
    labels = build_labels(converted.file, path, image_directory, settings, settings.categories, converted.locations)
    table = replace(labels.table, is_unmodified_coco=False, files_read=tuple(converted.files_read))
    return replace(labels, table=table, issues=converted.issues + labels.issues)


def validate_class_names(table: AnnotationTable, settings: ReaderSettings) -> None:
    """Reject two classes in use whose names differ only in case or spacing, unless `data.categories` selects them."""
    names = {table.category_ids[index]: table.class_names[index] for index in np.unique(table.classes).tolist()}
    duplicate = find_duplicate(map(normalize_class_spelling, names.values()))
    if duplicate is not None and not (settings.categories or settings.is_legacy):
        classes = [f"{key} ({name!r})" for key, name in names.items() if normalize_class_spelling(name) == duplicate]
        raise UserError(
            f"{table.source}: the classes {' and '.join(classes[:4])} have equivalent names. Merge them in the labels, "
            "or list the ids in data.categories=[...] if they are distinct."
        )


def build_labels(
    file: CocoFile,
    path: Path,
    image_directory: Path,
    settings: SkeletonSettings,
    requested_classes: Sequence[str | int] | None,
    locations: Sequence[str] = (),
) -> ParsedLabels:
    """Build the table of `file`. A missing `area` is 0.53 of the box's, as in CrowdPose; `num_keypoints` is ignored."""
    validate_names(path, [category.label for category in file.categories], "class")
    images, image_ids = _sort_by_id(path, "image", file.images)
    categories, category_ids = _sort_by_id(path, "category", file.categories)
    image_indices = look_up_ids(path, "image_id", [a.image_id for a in file.annotations], image_ids)
    classes = look_up_ids(path, "category_id", [a.category_id for a in file.annotations], category_ids)
    class_indices = _select_categories(path, categories, set(classes.tolist()), requested_classes)
    is_selected = np.isin(classes, class_indices)
    entries = np.flatnonzero(is_selected)[np.argsort(image_indices[is_selected], kind="stable")]
    annotations = [file.annotations[entry] for entry in entries.tolist()]
    category = max((categories[index] for index in class_indices), key=lambda category: len(category.keypoint_names))
    has_wholebody = any(a.foot_kpts or a.face_kpts or a.lefthand_kpts or a.righthand_kpts for a in annotations)
    is_wholebody = has_wholebody and settings.skeleton in (None, "wholebody")
    skeleton_category = Category(category.id, keypoints=PRESETS["wholebody"].names) if is_wholebody else category
    skeleton, issues = _build_skeleton(path, skeleton_category, annotations, settings)

    def get_location(row: int) -> str:
        if locations:
            return locations[entries[row]]
        number = annotations[row].id
        return f"{path}, entry {entries[row]} (from 0)" if number is None else f"{path}, annotation id {number}"

    counts = WHOLEBODY_FIELDS if is_wholebody else {"keypoints": len(skeleton.names)}
    stacks = [stack_keypoints([getattr(a, name) for a in annotations], counts[name], get_location) for name in counts]
    keypoints = np.concatenate(stacks, axis=1) if is_wholebody else stacks[0]
    if is_wholebody:  # its hands have fractional visibilities, and its evaluator counts all above 0
        keypoints[..., 2] = np.ceil(keypoints[..., 2])
    boxes = _stack_rows([a.bbox for a in annotations], 4, get_location, "box values", "x, y, width and height")
    boxless = np.flatnonzero(~boxes[:, 2:].any(1) & (keypoints[..., 2] > 0).any(1))
    boxes[boxless] = compute_padded_boxes(keypoints[boxless])
    hint = "One is derived from its keypoints"
    issues += [ValidationIssue(get_location(row), "it has no box", hint) for row in boxless.tolist()]
    uses_areas = skeleton.preset != "crowdpose"
    areas = np.array([annotation.area for annotation in annotations], np.float64) * uses_areas
    table = AnnotationTable(
        source=path,
        image_directory=image_directory,
        skeleton=skeleton,
        class_names=tuple(categories[index].label for index in class_indices),
        category_ids=category_ids[class_indices],
        image_ids=image_ids,
        file_names=np.array([image.file_name for image in images], np.str_),
        image_sizes=np.array([(image.width or 0, image.height or 0) for image in images], np.int64).reshape(-1, 2),
        crowd_indices=np.array([image.crowd_index for image in images], np.float64),
        image_indices=image_indices[entries],
        classes=np.searchsorted(class_indices, classes[entries]),
        boxes_xywh=boxes,
        areas=np.where(areas > 0, areas, BOX_AREA_FRACTION * boxes[:, 2] * boxes[:, 3]),
        is_crowd=np.array([bool(annotation.iscrowd) for annotation in annotations], bool),
        keypoints=keypoints,
        files_read=(str(path),),
        declared_keypoint_names=category.keypoint_names,
        sigmas_from="data.sigmas" if settings.sigmas else "",
        is_model_labelled=isinstance(file.info, dict) and file.info.get("model_labelled") is True,
        is_unmodified_coco=bool(is_selected.all()) and not len(boxless) and uses_areas and not is_wholebody,
    )
    return convert_confidences(ParsedLabels(table, issues, get_location))


def _to_id_array(ids: Sequence[Id]) -> np.ndarray:
    """Return integers if all `ids` are numeric, so that "7" equals 7, and otherwise strings."""
    try:
        return np.array(ids, np.int64)
    except ValueError, OverflowError:
        return np.array(ids, np.str_)


def _sort_by_id[T: (Image, Category)](path: Path, record_type: str, records: list[T]) -> tuple[list[T], np.ndarray]:
    ids, indices, counts = np.unique(_to_id_array([r.id for r in records]), return_index=True, return_counts=True)
    if len(ids) < len(records):
        raise UserError(f"{path} has the {record_type} id {ids[counts.argmax()]} {counts.max()} times. Use unique ids.")
    return [records[index] for index in indices.tolist()], ids


def look_up_ids(path: Path, field: str, ids: Sequence[Id], known_ids: np.ndarray) -> np.ndarray:
    """Return the index of each of `ids` in the sorted `known_ids`. `path` and `field` are for the error message."""
    queries = _to_id_array(ids)
    if queries.dtype.kind != known_ids.dtype.kind:
        queries = np.array(ids, np.str_)
    unknown = np.flatnonzero(~np.isin(queries, known_ids.astype("U") if queries.dtype.kind == "U" else known_ids))
    if len(unknown):
        raise UserError(
            f"{path}: entry {unknown[0]} (from 0) has {field} {queries[unknown[0]]}, which the annotation file does "
            "not list. List it there, or remove the entry."
        )
    return np.searchsorted(known_ids, queries)


def stack_keypoints(
    rows: Sequence[Sequence[float] | None], count: int, get_location: Callable[[int], str]
) -> np.ndarray:
    """Return (N, `count`, 3) keypoints from flat `rows`. A missing or empty row gives unlabelled keypoints."""
    layout = f"x, y and v for each of the skeleton's {count} keypoints"
    return _stack_rows(rows, 3 * count, get_location, "keypoint values", layout).reshape(-1, count, 3)


def _stack_rows(
    rows: Sequence[Sequence[float] | None], width: int, get_location: Callable[[int], str], name: str, layout: str
) -> np.ndarray:
    filled = [row or (0.0,) * width for row in rows]
    for index, row in enumerate(filled):
        if len(row) != width:
            raise UserError(f"{get_location(index)} has {len(row)} {name}. It needs {width}: {layout}.")
    return np.fromiter(itertools.chain.from_iterable(filled), np.float64, width * len(rows)).reshape(-1, width)


def _select_categories(
    path: Path, categories: Sequence[Category], used_indices: set[int], requested: Sequence[str | int] | None
) -> list[int]:
    """Return the indices of the categories that share the skeleton in use. Roboflow adds an empty one without any."""
    names = [category.keypoint_names for category in categories]
    candidates = select_class_indices([c.label for c in categories], [c.id for c in categories], requested)
    in_use = [index for index in candidates if index in used_indices] or [i for i in candidates if names[i]][:1]
    if not in_use:
        raise UserError(f"{path} has no annotations with keypoints. Give a keypoint file, not a detection file.")
    largest = max(in_use, key=lambda index: len(names[index]))
    # A category without keypoints may contain the boxes of the same instances, so it is included only on request.
    allowed = (names[largest], ()) if requested else (names[largest],)
    if any(names[index] not in allowed for index in in_use):
        summary = ", ".join(f"{categories[index].label} ({len(names[index])} keypoints)" for index in in_use)
        raise UserError(
            f"The categories in {path} have different skeletons: {summary}. Select those that share one, as in "
            f"data.categories=[{categories[largest].id}], by name or id. One without keypoints can be listed too."
        )
    return [index for index in candidates if names[index] in allowed]


def select_class_indices(names: Sequence[str], ids: Sequence[Id], requested: Sequence[str | int] | None) -> list[int]:
    """Return the indices of the classes that `requested` lists by name or id, or all indices if it is empty."""
    aliases = [{name, str(number)} for name, number in zip(names, ids, strict=True)]
    for name in map(str, requested or ()):
        if not any(name in keys for keys in aliases):
            require_choice("data.categories", name, names)
    return [index for index, keys in enumerate(aliases) if not requested or keys & set(map(str, requested))]


def _build_skeleton(
    path: Path, category: Category, annotations: Sequence[Annotation], settings: SkeletonSettings
) -> tuple[Skeleton, list[ValidationIssue]]:
    value_counts = (len(annotation.keypoints or ()) for annotation in annotations)
    names = category.keypoint_names or make_placeholder_names(max(value_counts, default=0) // 3)
    if not names:
        raise UserError(f"{path} has no annotations with keypoints. Give a keypoint file, not a detection file.")
    validate_names(path, names, "keypoint")
    validate_total_keypoints(path, len(annotations), len(names))
    limbs, issues = [limb for limb in category.skeleton or () if len(limb) == 2], []
    offset = 0 if any(0 in limb for limb in limbs) else 1  # COCO counts from 1, and some tools from 0
    edges = [(start - offset, end - offset) for start, end in limbs]
    if not all(0 <= index < len(names) for edge in edges for index in edge):
        problem, hint = "its skeleton has a keypoint index that is out of range", "No limbs are drawn"
        edges, issues = [], [ValidationIssue(f"{path}, category {category.label}", problem, hint)]
    try:
        return settings.build(names, edges), issues
    except UserError as error:
        raise UserError(f"{path}: {error}") from error


def _join_label_studio_annotations(file: CocoFile, is_legacy: bool) -> tuple[CocoFile, list[Annotation]]:
    """Join each set of keypoints in Label Studio's export to the smallest box around it. Return other files as is.

    The export overwrites an image's keypoints label by label, so the sets in images with several instances are
    returned as errors: those that no box contains, and those beside a box of a keypoint class that has none.
    """
    keypoint_categories = [category for category in file.categories if category.keypoints]
    if [category.name for category in keypoint_categories] != [LABEL_STUDIO_CATEGORY]:
        return file, []
    pose_category = keypoint_categories[0]
    poses = [annotation for annotation in file.annotations if annotation.category_id == pose_category.id]
    boxes = [annotation for annotation in file.annotations if annotation.category_id != pose_category.id]
    if not boxes or any(box.keypoints for box in boxes):
        return file, []
    unmatched_boxes: dict[Id, list[int]] = defaultdict(list)  # indices by image
    for index, box in enumerate(boxes):
        if len(box.bbox or ()) == 4:
            unmatched_boxes[box.image_id].append(index)
    boxed_images, unmatched_poses = set(unmatched_boxes), []
    for pose in poses:
        if candidates := [index for index in unmatched_boxes[pose.image_id] if _contains_pose(boxes[index], pose)]:
            index = min(candidates, key=lambda index: np.prod((boxes[index].bbox or ())[2:]))
            # The exported area is the box's, whereas COCO's is the segmentation's.
            boxes[index] = msgspec.structs.replace(boxes[index], keypoints=pose.keypoints, area=None)
            unmatched_boxes[pose.image_id].remove(index)
        else:
            unmatched_poses.append(pose)
    default_id = next((box.category_id for box in boxes if box.keypoints), boxes[0].category_id)
    annotations = boxes + [msgspec.structs.replace(pose, category_id=default_id, bbox=None) for pose in unmatched_poses]
    used_ids = {box.category_id for box in boxes}
    categories = [
        msgspec.structs.replace(pose_category, id=c.id, name=c.name) for c in file.categories if c.id in used_ids
    ]
    merged_poses = {pose.image_id: pose for pose in unmatched_poses if pose.image_id in boxed_images}
    keypoint_classes = set() if is_legacy else {box.category_id for box in boxes if box.keypoints}
    for pose in poses:
        if any(boxes[index].category_id in keypoint_classes for index in unmatched_boxes[pose.image_id]):
            merged_poses.setdefault(pose.image_id, pose)
    return msgspec.structs.replace(file, annotations=annotations, categories=categories), list(merged_poses.values())


def _contains_pose(box: Annotation, pose: Annotation) -> bool:
    values = pose.keypoints or ()
    left, top, width, height = box.bbox or ()
    margin = KEYPOINT_MARGIN * max(width, height)
    return all(
        left - margin <= x <= left + width + margin and top - margin <= y <= top + height + margin
        for x, y, visibility in zip(values[::3], values[1::3], values[2::3], strict=False)
        if visibility > 0
    )
