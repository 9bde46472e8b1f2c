"""The output of `posenet check`: every validation issue as text, and a sample of the labels drawn on their images."""

from pathlib import Path

import numpy as np

from posenet.data.annotations import AnnotationTable, LabelSettings
from posenet.data.files import reuse_parsed_files
from posenet.data.leaks import remove_leaked_images
from posenet.data.settings import DataSettings
from posenet.data.splits import validate_split
from posenet.media.drawing import build_image_grid
from posenet.media.images import write_image
from posenet.structures.geometry import box_xywh_to_xyxy
from posenet.structures.poses import draw_tile
from posenet.system.files import write_text

DRAWN_IMAGE_COUNT = 16
ALL_LABELS = LabelSettings(box_only_people=True, ignore_crowds=True)


def check_data(data: DataSettings, output_directory: Path) -> None:
    """Validate both splits, decoding every image, and write problems.txt, train.png and val.png. Raise on errors."""
    with reuse_parsed_files():
        train, val = (validate_split(data, name, ALL_LABELS, decode=True) for name in ("train", "val"))
    train.issues.extend(remove_leaked_images(train.table, np.arange(len(train.table.image_ids)), val.table)[2])
    lines = []
    for split in (train, val):
        print(split.describe(max_files=None))
        lines += [f"{split.name} {'error' if issue.is_error else 'note'}: {issue}\n" for issue in split.issues]
        if len(indices := split.table.keypoint_image_indices):
            sample = indices[np.unique(np.linspace(0, len(indices) - 1, DRAWN_IMAGE_COUNT).astype(int))]
            grid = build_image_grid([draw_labels(split.table, image_index) for image_index in sample])
            write_image(output_directory / f"{split.name}.png", grid)
    write_text(output_directory / "problems.txt", "".join(lines))
    print(f"{train.table.skeleton.describe()}\nThe drawn labels and problems.txt are in {output_directory}")
    for split in (train, val):
        split.raise_if_invalid(data.skip_bad)


def draw_labels(table: AnnotationTable, image_index: int) -> np.ndarray:
    rows = table.get_instance_indices(image_index)
    boxes, title = box_xywh_to_xyxy(table.boxes_xywh[rows]), f"image {table.image_ids[image_index]}: labels"
    captions = ["crowd" if table.is_crowd[row] else "" if table.has_keypoints[row] else "box only" for row in rows]
    return draw_tile(table.load_image(image_index), boxes, table.keypoints[rows], table.skeleton, captions, title)
