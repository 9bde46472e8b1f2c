"""Writers of other tools' label files, and loading by path as `data=PATH` does."""

import json
import zlib

from PIL import Image

from posenet.config.schema import convert_settings
from posenet.data.discovery import discover_data_options
from posenet.data.settings import DataSettings
from posenet.data.splits import load_split

WIDTH, HEIGHT = 96, 64


def load_path(path, name="val", for_evaluation=True, **options):
    options = discover_data_options(path, for_evaluation) | {"train_on_backgrounds": True} | options
    return load_split(convert_settings(options, DataSettings), name)


def write_frames(directory, count):
    """Write 0.png, 1.png and so on, each with a colour that depends on its path."""
    directory.mkdir(parents=True, exist_ok=True)
    for path in (directory / f"{number}.png" for number in range(count)):
        Image.new("RGB", (WIDTH, HEIGHT), zlib.crc32(bytes(path)) >> 8).save(path)


def make_point(label, x, y=20, group=None, **fields):
    return {"label": label, "points": [[x, y]], "shape_type": "point", "group_id": group} | fields


def make_box(label, left, group=None, shape_type="rectangle"):
    return {"label": label, "points": [[left + 30, 50], [left, 10]], "shape_type": shape_type, "group_id": group}


def write_labelme(directory, *shape_lists):
    write_frames(directory, len(shape_lists))
    for number, shapes in enumerate(shape_lists):
        content = {"shapes": shapes, "imagePath": f"..\\old\\{number}.png", "imageWidth": WIDTH, "imageHeight": HEIGHT}
        (directory / f"{number}.json").write_text(json.dumps(content | {"imageData": None}))
    return directory


def write_label_studio_yolo(directory, class_names, keypoint_names, label_texts):
    write_frames(directory / "images", len(label_texts))
    (directory / "labels").mkdir()
    for number, text in enumerate(label_texts):
        (directory / f"labels/{number}.txt").write_text(text)
    categories = [{"id": index, "name": name, "keypoints": keypoint_names} for index, name in enumerate(class_names)]
    (directory / "notes.json").write_text(json.dumps({"categories": categories}))
    (directory / "classes.txt").write_text("\n".join(class_names))
    return directory
