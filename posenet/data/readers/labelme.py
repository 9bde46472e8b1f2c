"""The reader of labelme and X-AnyLabeling directories, which have one JSON file of shapes for each image."""

import filecmp
import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from posenet.data import files
from posenet.data.annotations import ValidationIssue
from posenet.data.files import MAX_INSTANCES_PER_IMAGE, PathResolver, validate_names, walk_files
from posenet.data.readers.coco import Annotation, Category, CocoFile, ConvertedLabels, Finite, Image, PathText, Side
from posenet.data.readers.common import (
    choose_spellings,
    find_class_typos,
    find_keypoint_typos,
    normalize_class_spelling,
)
from posenet.data.settings import ReaderSettings
from posenet.errors import UserError
from posenet.media.images import IMAGE_SUFFIXES
from posenet.structures.geometry import compute_paired_iou_xywh
from posenet.structures.keypoint_matching import normalize_keypoint_name
from posenet.structures.presets import PRESETS

RECTANGLE_SHAPES = ("rectangle", "rotation", "oriented_rectangle")
BOX_SHAPES = (*RECTANGLE_SHAPES, "polygon")
# Valid in labelme or X-AnyLabeling. Early versions of labelme wrote no shape_type.
IGNORED_SHAPES = (None, "line", "linestrip", "circle", "mask", "points", "cuboid", "quadrilateral")
MIN_OUTLINE_IOU = 0.5  # between a polygon's extent and the rectangle of the same object
RARE_FRACTION = 0.02  # of the most frequent keypoint's count
GROUPING_HINT = "Give each instance's box and keypoints a unique group ID"


class Shape(msgspec.Struct):
    label: str
    points: Annotated[list[tuple[Finite, Finite]], msgspec.Meta(min_length=1)]
    shape_type: str | None = None
    group_id: int | str | None = None
    difficult: bool | None = None  # X-AnyLabeling's flag for an occluded keypoint
    flags: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        self.shape_type = self.shape_type and self.shape_type.strip().lower()

    @property
    def extent_xywh(self) -> tuple[float, float, float, float]:
        xs, ys = zip(*self.points, strict=True)
        return min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)

    @property
    def visibility(self) -> float:
        return 1 if self.difficult or (self.flags or {}).get("occluded") else 2

    @property
    def group(self) -> str:
        return "" if self.group_id is None else str(self.group_id)


class LabelmeFile(msgspec.Struct, rename="camel"):
    shapes: list[Shape] | None = None  # None in a JSON file that is not labelme's
    image_path: PathText = ""
    image_width: Side | None = None
    image_height: Side | None = None


@dataclass(eq=False)
class Instance:
    box: Shape | None = None
    points: list[Shape] = field(default_factory=list)


class GroupedFile(NamedTuple):
    content: LabelmeFile
    instances: list[Instance]
    ambiguities: list[str]


class Vocabulary(NamedTuple):
    keypoint_names: tuple[str, ...]
    class_names: list[str]
    class_ids: dict[str, int]  # by each spelling
    typos: dict[str, str]  # the intended name, by each misspelled label


def convert_labelme(
    directory: Path, image_directory: Path, other_splits: Sequence[Path], settings: ReaderSettings
) -> ConvertedLabels:
    """Convert `directory` to COCO records. The keypoint and class names are collected from `other_splits` too."""
    split_files = _read_directory(directory, settings.is_legacy)
    other_files = {path: f for other in other_splits for path, f in _read_directory(other, settings.is_legacy).items()}
    nested_splits = [other for other in other_splits if other.is_relative_to(directory) and not settings.is_legacy]
    vocabulary, issues = _build_vocabulary(list((split_files | other_files).values()), directory, settings)
    keys = list(map(normalize_keypoint_name, vocabulary.keypoint_names))
    files.validate_total_keypoints(directory, sum(len(file.instances) for file in split_files.values()), len(keys))

    images, annotations, locations = list[Image](), [], []
    resolver, label_files, file_counts = PathResolver(), dict[str, Path](), Counter[Path]()
    for path, file in split_files.items():
        if any(map(path.is_relative_to, nested_splits)):
            continue
        if file.content.shapes is None:
            issues.append(ValidationIssue(str(path), "it has no shapes", "It is not read"))
            continue
        index, file_counts[path.parent] = len(images), file_counts[path.parent] + 1
        image_paths = _find_images(path, file.content, image_directory / path.parent.relative_to(directory), resolver)
        name = os.path.relpath(image_paths[0], image_directory)
        images.append(Image(index, name, file.content.image_width, file.content.image_height))
        issues += _validate_shapes(str(path), file, vocabulary, index, settings.is_legacy)
        if not settings.is_legacy:
            issues += _validate_image_match(path, image_paths, label_files.setdefault(name, path), index)
        for instance in file.instances:
            points = {normalize_keypoint_name(p.label): (*p.points[0], p.visibility) for p in instance.points}
            keypoints = tuple(value for key in keys for value in points.get(key, (0.0, 0.0, 0.0)))
            class_id, bbox = (vocabulary.class_ids[box.label], box.extent_xywh) if (box := instance.box) else (1, None)
            annotations.append(Annotation(index, class_id, bbox=bbox, keypoints=keypoints))
            group = (box or instance.points[0]).group
            locations.append(f"{path}, group {group}" if group else str(path))

    labelled_names = {image.file_name for image in images}
    issues += [
        ValidationIssue(path, "it has no JSON file", "It is not used. One with no shapes would make it a background")
        for path in walk_files(image_directory, IMAGE_SUFFIXES)
        if os.path.relpath(path, image_directory) not in labelled_names
        and not any(map(Path(path).is_relative_to, nested_splits))
    ]
    categories = [Category(i, name, vocabulary.keypoint_names) for i, name in enumerate(vocabulary.class_names, 1)]
    files_read = [f"{parent} ({count:,} labelme files)" for parent, count in file_counts.items()]
    return ConvertedLabels(CocoFile(images, annotations, categories), locations, issues, files_read)


@files.parse_once
def _read_directory(directory: Path, is_legacy: bool) -> dict[Path, GroupedFile]:
    grouped_files = {}
    for path in map(Path, walk_files(directory, (".json",))):
        content = files.read_json(path, LabelmeFile, "labelme file", files.MAX_CONVERTED_FILE_BYTES, unique_keys=True)
        shapes = content.shapes or []
        validate_names(path, {shape.label for shape in shapes}, "label")
        box_counts = Counter(shape.shape_type for shape in shapes if shape.shape_type in BOX_SHAPES)
        if max(box_counts.values(), default=0) > MAX_INSTANCES_PER_IMAGE:
            raise UserError(f"{path} exceeds the limit of {MAX_INSTANCES_PER_IMAGE:,} boxes an image. Tile the image.")
        grouped_files[path] = GroupedFile(content, *_group_shapes(shapes, is_legacy))
    return grouped_files


def _find_images(path: Path, content: LabelmeFile, image_directory: Path, resolver: PathResolver) -> list[str]:
    """Return the image with the stem of `path`, then that of `imagePath`, which is stale if both files were renamed."""
    basename = files.get_basename(content.image_path)
    stem_name = path.stem + Path(basename).suffix
    for parent, names in ((path.parent, (stem_name, content.image_path)), (image_directory, (stem_name, basename))):
        if basename and (matches := [match for name in names if (match := resolver.find_path(parent, name))]):
            return matches
    return [str(image_directory / (basename or path.stem))]


def _validate_image_match(path: Path, images: list[str], first_label_file: Path, index: int) -> list[ValidationIssue]:
    """Return an error if the label file `path` matches two different `images`, or shares its image with another."""
    first, last = Path(images[0]), Path(images[-1])
    # An equal name in another directory is the original of a copied image.
    if first.name != last.name and not filecmp.cmp(first, last, shallow=False):
        problem = f"it is named after {first.name}, but its imagePath is {last.name}, which is another image"
        return [ValidationIssue(str(path), problem, "Rename the file or correct imagePath", index)]
    if first_label_file != path:
        return [ValidationIssue(str(path), f"{first_label_file} labels the same image", "Keep one of them", index)]
    return []


def _validate_shapes(
    location: str, file: GroupedFile, vocabulary: Vocabulary, image_index: int, is_legacy: bool
) -> list[ValidationIssue]:
    issues, ambiguities = [], list(file.ambiguities)
    for shape in file.content.shapes or ():
        if shape.shape_type not in ("point", *BOX_SHAPES, *IGNORED_SHAPES) and not is_legacy:
            problem = f"{shape.label} has the unknown shape_type {shape.shape_type!r}"
            issues.append(ValidationIssue(location, problem, "Give point, rectangle or polygon", image_index))
        elif shape.shape_type not in ("point", *BOX_SHAPES):
            problem = f"{shape.label} is a {shape.shape_type}"
            issues.append(ValidationIssue(location, problem, "Only points and boxes are read"))
        elif intended := vocabulary.typos.get(shape.label):
            option = "data.skeleton" if shape.shape_type == "point" else "data.categories"
            problem = f"it has the label {shape.label}, where other instances have {intended}"
            hint = f"Correct it, or list all names in {option}=[...] if they are distinct"
            issues.append(ValidationIssue(location, problem, hint, image_index))
    if len(vocabulary.class_names) > 1 and not all(instance.box for instance in file.instances):
        ambiguities.append("some keypoints have no box to determine their class")
    return issues + [ValidationIssue(location, problem, GROUPING_HINT, image_index) for problem in ambiguities[:1]]


def _build_vocabulary(
    grouped_files: Sequence[GroupedFile], directory: Path, settings: ReaderSettings
) -> tuple[Vocabulary, list[ValidationIssue]]:
    """Collect the keypoint and class names, which the format does not declare, with a note for each rare keypoint."""
    shapes = [shape for file in grouped_files for shape in file.content.shapes or ()]
    point_labels = [shape.label for shape in shapes if shape.shape_type == "point"]
    keypoint_by_label = choose_spellings(point_labels, normalize_keypoint_name)
    validate_names(directory, set(keypoint_by_label.values()), "keypoint")
    if settings.is_legacy:
        class_by_label, typos = {s.label: s.label for s in shapes if s.shape_type in BOX_SHAPES}, dict[str, str]()
    else:
        instances = [instance for file in grouped_files for instance in file.instances]
        class_by_label, typos = _resolve_labels(instances, keypoint_by_label, directory, settings)
    keypoint_counts = Counter(keypoint_by_label[label] for label in point_labels if label not in typos)
    notes = [
        ValidationIssue(str(directory), f"only {count} points are called {name}", "Correct them if that is a typo")
        for name, count in keypoint_counts.items()
        if count <= RARE_FRACTION * max(keypoint_counts.values())
    ]
    class_names = sorted(set(class_by_label.values())) or ["object"]
    class_ids = {label: class_names.index(name) + 1 for label, name in class_by_label.items()}
    return Vocabulary(tuple(_order_keypoints(list(keypoint_counts), settings)), class_names, class_ids, typos), notes


def _resolve_labels(
    instances: Sequence[Instance], keypoint_by_label: dict[str, str], directory: Path, settings: ReaderSettings
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the class of each box label, and the intended name of each label that is a probable typo."""
    labels = [instance.box.label for instance in instances if instance.box]
    class_by_label = {label: name.strip() for label, name in choose_spellings(labels, normalize_class_spelling).items()}
    class_counts = Counter(class_by_label[label] for label in labels)
    validate_names(directory, class_counts, "class")
    selected_classes = settings.categories or ()
    class_typos = {typo: name for typo, name in find_class_typos(class_counts).items() if typo not in selected_classes}
    typos = {label: class_typos[name] for label, name in class_by_label.items() if name in class_typos}
    class_by_label |= typos

    name_sets = defaultdict(list)  # by class, since two classes may have similar names for different keypoints
    for instance in instances:
        class_name = class_by_label[instance.box.label] if instance.box and len(class_counts) > 1 else ""
        name_sets[class_name].append([keypoint_by_label[point.label] for point in instance.points])
    declared = {normalize_keypoint_name(name) for preset in PRESETS.values() for name in preset.names}
    declared |= set(map(normalize_keypoint_name, settings.skeleton if isinstance(settings.skeleton, list) else ()))
    for candidates in map(find_keypoint_typos, name_sets.values()):
        intended = {typo: name for typo, name in candidates.items() if normalize_keypoint_name(typo) not in declared}
        typos |= {label: intended[name] for label, name in keypoint_by_label.items() if name in intended}
    return class_by_label, typos


def _order_keypoints(names: Sequence[str], settings: ReaderSettings) -> Sequence[str]:
    """Return `names` in the order of `data.skeleton` or of a preset that has them, and otherwise sorted."""
    keys = set(map(normalize_keypoint_name, names))
    if isinstance(settings.skeleton, list) and keys <= set(map(normalize_keypoint_name, settings.skeleton)):
        return settings.skeleton
    for preset_name, preset in PRESETS.items():
        preset_keys = set(map(normalize_keypoint_name, preset.names))
        if keys == preset_keys or (settings.skeleton == preset_name and keys <= preset_keys):
            return preset.names
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(9), name.lower()))


def _group_shapes(shapes: Sequence[Shape], is_legacy: bool) -> tuple[list[Instance], list[str]]:
    """Group `shapes` by group ID, or else by the box that contains a point. Return the instances and ambiguities."""
    groups: dict[str, Instance] = defaultdict(Instance)
    ungrouped_boxes, ungrouped_points, ambiguities = list[Instance](), list[Shape](), []
    for shape in sorted(shapes if is_legacy else _merge_outlines(shapes), key=lambda s: s.shape_type != "rectangle"):
        if shape.shape_type == "point":
            (groups[shape.group].points if shape.group else ungrouped_points).append(shape)
        elif shape.shape_type not in BOX_SHAPES:
            continue
        elif not shape.group:
            ungrouped_boxes.append(Instance(shape))
        elif (group := groups[shape.group]).box is None:
            group.box = shape
        elif shape.shape_type == "rectangle":
            ambiguities.append(f"group {shape.group} has two boxes")
        elif group.box.shape_type == "polygon" and not is_legacy:  # the visible regions of an occluded object
            group.box = msgspec.structs.replace(group.box, points=group.box.points + shape.points)

    extents = _stack_extents(ungrouped_boxes)
    for group in [group for group in groups.values() if not group.box]:
        indices = _compute_containment(extents, _stack_positions(group.points)).all(1).nonzero()[0].tolist()
        if len(indices) == 1:
            group.box, extents = ungrouped_boxes.pop(indices[0]).box, np.delete(extents, indices[0], 0)
    if ungrouped_boxes and not all(group.box for group in groups.values()) and not ungrouped_points:
        ambiguities.append("it is ambiguous which box belongs to which group of keypoints")
    instances = [*groups.values(), *ungrouped_boxes] or ([Instance()] if ungrouped_points else [])
    extents = _stack_extents(instances)
    for point in ungrouped_points:
        is_inside = _compute_containment(extents, _stack_positions([point]))
        indices = [0] if len(instances) == 1 else is_inside.nonzero()[0].tolist()
        if len(indices) == 1:
            instances[indices[0]].points.append(point)
        else:
            ambiguities.append(f"{point.label} has no group ID, and is inside {len(indices)} boxes")
    for instance, extent in zip(instances, extents, strict=True):
        labels = {normalize_keypoint_name(point.label): point.label for point in instance.points}
        if duplicate := files.find_duplicate(normalize_keypoint_name(point.label) for point in instance.points):
            ambiguities.append(f"one instance has {labels[duplicate]} twice")
        if instance.box and instance.points and not is_legacy:
            positions = _stack_positions(instance.points)
            # The centroid accepts keypoints that surround the box, such as corners that were clicked just outside.
            if not _compute_containment(extent[None], np.vstack([positions, positions.mean(0)])).any():
                name = f"group {instance.box.group}" if instance.box.group else instance.box.label
                ambiguities.append(f"all keypoints of {name} are outside its box")
    return instances, ambiguities


def _merge_outlines(shapes: Sequence[Shape]) -> list[Shape]:
    """Drop each polygon that outlines the object of a rectangle. The rectangle inherits its group ID."""
    merged = list(shapes)
    rectangles = [index for index, shape in enumerate(shapes) if shape.shape_type in RECTANGLE_SHAPES]
    boxed_groups = {shapes[index].group for index in rectangles} - {""}
    polygons = [index for index, s in enumerate(shapes) if s.shape_type == "polygon" and s.group not in boxed_groups]
    if not (rectangles and polygons):
        return merged
    extents, is_crowd = np.array([shapes[index].extent_xywh for index in rectangles]), np.zeros(len(rectangles), bool)
    ious = np.array([compute_paired_iou_xywh(np.array([shapes[i].extent_xywh]), extents, is_crowd) for i in polygons])
    ious[np.ix_([bool(shapes[i].group) for i in polygons], [bool(shapes[i].group) for i in rectangles])] = 0
    outlines = set()
    for row in np.argsort(-ious.max(1), kind="stable").tolist():
        if ious[row, column := int(ious[row].argmax())] >= MIN_OUTLINE_IOU:
            rectangle, polygon = shapes[rectangles[column]], shapes[polygons[row]]
            merged[rectangles[column]] = msgspec.structs.replace(rectangle, group_id=rectangle.group or polygon.group)
            outlines.add(polygons[row])
            ious[:, column] = 0
    return [shape for index, shape in enumerate(merged) if index not in outlines]


def _stack_extents(instances: Sequence[Instance]) -> np.ndarray:
    return np.array([i.box.extent_xywh if i.box else (np.nan,) * 4 for i in instances]).reshape(-1, 4)


def _stack_positions(points: Sequence[Shape]) -> np.ndarray:
    return np.array([point.points[0] for point in points])


def _compute_containment(extents: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return a (B, P) mask of which (B, 4) xywh `extents` contain which (P, 2) `positions`."""
    low = extents[:, None, :2]
    return ((positions >= low) & (positions <= low + extents[:, None, 2:])).all(2)
