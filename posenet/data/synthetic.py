"""The built-in synthetic data set: seeded drawings of articulated people with COCO's keypoints, stored as COCO files.

As in a photograph, a front-facing figure has its left side on the image's right. The sides have no distinct colours,
which would contradict the labels of a flipped image.
"""

import hashlib
import json
import tempfile
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import cv2
import msgspec
import numpy as np
from tqdm import trange

from posenet.config.schema import Fraction, ImageSize, NonNegativeInt, Positive, Settings
from posenet.errors import UserError
from posenet.media.drawing import SUBPIXEL_BITS, Colour, to_fixed_point
from posenet.media.images import write_image
from posenet.structures.presets import COCO_EDGES, COCO_NAMES

NOSE, EYES, EARS, SHOULDERS, ELBOWS, WRISTS, HIPS, KNEES, ANKLES = 0, *(slice(i, i + 2) for i in range(1, 17, 2))
FACE = slice(0, 3)
HEAD_RADIUS = 0.075  # lengths are in body heights
SKIN_COLOURS = np.array([(255, 219, 180), (232, 180, 140), (198, 134, 88), (150, 100, 62)])
HAIR_COLOURS = np.array([(25, 20, 18), (70, 40, 20), (110, 50, 25), (90, 90, 95)])
MIN_VISIBLE_PIXELS = 12
MIN_PIXELS_FOR_KEYPOINTS = 80
MIN_VISIBLE_KEYPOINTS = 3
ShapeCount = Annotated[int, msgspec.Meta(ge=0, le=10_000)]
DRAWING_VERSION = 1  # increment it when the drawings change, to invalidate stored sets
ImageCount = Annotated[int, msgspec.Meta(ge=1, le=1_000_000)]


class SceneSettings(Settings, frozen=True):
    size: ImageSize = 320  # the long side
    max_people: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 6
    heights: tuple[Positive, Positive] = (0.12, 1.1)  # of the figures, as fractions of the image height
    bend: Fraction = 1.0
    back_views: Fraction = 0.3
    clutter: ShapeCount = 24
    obstacles: ShapeCount = 3

    def __post_init__(self) -> None:
        if not self.heights[0] <= self.heights[1] <= 4:
            raise UserError(f"heights={list(self.heights)} must be [minimum, maximum], with a maximum of at most 4")


class SyntheticSettings(Settings, frozen=True):
    seed: NonNegativeInt
    train_images: ImageCount
    val_images: ImageCount
    scene: SceneSettings


def ensure_synthetic_set(root: Path, settings: SyntheticSettings, split: str) -> tuple[Path, Path]:
    """Return the annotation file and image directory of `split`, which is generated on first use of `settings`."""
    count = settings.train_images if split == "train" else settings.val_images
    digest = hashlib.sha256(msgspec.json.encode([DRAWING_VERSION, settings.seed, count, settings.scene])).hexdigest()
    directory = root / f"{split}-{digest[:12]}"
    if not directory.exists():
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root, prefix=".drawing-") as temporary_directory:
            temporary_path = Path(temporary_directory) / split
            _draw_split(temporary_path, settings, split, count)
            try:
                temporary_path.rename(directory)
            except OSError:
                if not directory.exists():  # otherwise a parallel job has generated the same set
                    raise
    return directory / "annotations.json", directory / "images"


def _draw_split(directory: Path, settings: SyntheticSettings, split: str, count: int) -> None:
    (directory / "images").mkdir(parents=True)
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for image_id in trange(1, count + 1, desc=f"drawing the {split} set", unit="image", leave=False, disable=None):
        rng = np.random.default_rng([settings.seed, split == "train", image_id])
        image, instances = draw_scene(settings.scene, rng)
        name = f"{image_id:06d}.jpg"
        write_image(directory / "images" / name, image)
        images.append({"id": image_id, "file_name": name, "width": image.shape[1], "height": image.shape[0]})
        for instance in instances:
            annotations.append({"id": len(annotations) + 1, "image_id": image_id, "category_id": 1, **instance})
    edges = [(start + 1, end + 1) for start, end in COCO_EDGES]
    content = {
        "info": {"description": "posenet synthetic people"},
        "categories": [{"id": 1, "name": "person", "keypoints": COCO_NAMES, "skeleton": edges}],
        "images": images,
        "annotations": annotations,
    }
    (directory / "annotations.json").write_text(json.dumps(content), encoding="utf-8")


def draw_scene(settings: SceneSettings, rng: np.random.Generator) -> tuple[np.ndarray, list[dict[str, Any]]]:
    """Return an RGB image with clutter and obstacles, and the COCO annotation, without ids, of each visible figure."""
    size = np.array([settings.size, round(settings.size * rng.uniform(0.75, 1))])
    background = rng.integers(50, 220, (3, 3, 3), dtype=np.uint8)
    image = cv2.resize(background, size.tolist(), interpolation=cv2.INTER_CUBIC)
    for _ in range(settings.clutter):
        draw_shape(image, _sample_clutter_shape(rng, size))

    instance_map = np.zeros(image.shape[:2], np.uint16)  # the figure at each pixel, from 1
    smallest, largest = np.log(settings.heights)
    heights = size[1] * np.exp(rng.uniform(smallest, largest, int(rng.integers(1, settings.max_people + 1))))
    figures = []
    for height in np.sort(heights):  # back to front
        margin = np.minimum((0.12 * height, 0.4 * height), size / 2)
        centre = rng.uniform(margin, size - margin)
        figures.append(sample_figure(rng, centre, height, settings.bend, rng.random() >= settings.back_views))
    layers = [(instance_id, shape) for instance_id, figure in enumerate(figures, 1) for shape in figure.shapes]
    layers += [(0, _sample_clutter_shape(rng, size)) for _ in range(rng.integers(settings.obstacles + 1))]
    for instance_id, shape in layers:
        draw_shape(image, shape)
        draw_shape(instance_map, shape._replace(colour=(instance_id, 0, 0)), cv2.LINE_8)

    masks = (instance_map == instance_id for instance_id in range(1, len(figures) + 1))
    pairs = zip(figures, masks, strict=True)
    return image, [_annotate_figure(figure, mask) for figure, mask in pairs if mask.sum() >= MIN_VISIBLE_PIXELS]


def _sample_clutter_shape(rng: np.random.Generator, size: np.ndarray) -> Shape:
    points = rng.uniform(0, size) + rng.normal(0, 0.08 * size[0], (rng.integers(1, 5), 2))
    return Shape(points, rng.uniform(0.005, 0.04) * size[0], _to_colour(rng.uniform(0, 255, 3)))


def _annotate_figure(figure: Figure, mask: np.ndarray) -> dict[str, Any]:
    """Return the annotation of the visible pixels in `mask`. Visibility is 2, 1 if occluded, or 0 outside the image."""
    height, width = mask.shape
    x, y = np.floor(figure.keypoints).astype(int).T
    is_inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    is_visible = is_inside & mask[y.clip(0, height - 1), x.clip(0, width - 1)]
    is_visible[FACE] &= figure.faces_camera
    area = int(mask.sum())
    is_labelled = is_inside & (area >= MIN_PIXELS_FOR_KEYPOINTS and is_visible.sum() >= MIN_VISIBLE_KEYPOINTS)
    keypoints = np.column_stack([figure.keypoints.round(2), 1 + is_visible]) * is_labelled[:, None]
    return {
        "bbox": list(cv2.boundingRect(mask.astype(np.uint8))),
        "area": area,
        "iscrowd": 0,
        "num_keypoints": int(is_labelled.sum()),
        "keypoints": keypoints.ravel().tolist(),
    }


class Shape(NamedTuple):
    """A disc (one point), a line (two) or a filled polygon (more), dilated by `radius`."""

    points: np.ndarray
    radius: float
    colour: Colour


class Figure(NamedTuple):
    keypoints: np.ndarray  # (17, 2) pixels
    shapes: list[Shape]  # back to front
    faces_camera: bool


def sample_figure(
    rng: np.random.Generator, centre: np.ndarray, height: float, bend: float, faces_camera: bool
) -> Figure:
    """Return a random figure in image pixels. `bend`, in [0, 1], scales its deviation from a standing pose."""
    keypoints, head = _sample_pose(rng, bend)
    shapes = _sample_body_shapes(rng, keypoints, head, faces_camera)
    lean = rng.normal(0, 0.3 * bend)
    rotation = np.array([[np.cos(lean), np.sin(lean)], [-np.sin(lean), np.cos(lean)]])
    to_image = height * np.diag([1 if faces_camera else -1, 1]) @ rotation
    image_shapes = [Shape(shape.points @ to_image + centre, shape.radius * height, shape.colour) for shape in shapes]
    return Figure(keypoints @ to_image + centre, image_shapes, faces_camera)


def draw_shape(image: np.ndarray, shape: Shape, line_type: int = cv2.LINE_AA) -> None:
    points = to_fixed_point(shape.points)
    if len(points) == 1:
        radius = round(shape.radius * 2**SUBPIXEL_BITS)
        cv2.circle(image, points[0].tolist(), radius, shape.colour, cv2.FILLED, line_type, SUBPIXEL_BITS)
        return
    if len(points) > 2:
        cv2.fillPoly(image, [points], shape.colour, line_type, SUBPIXEL_BITS)
    cv2.polylines(image, [points], True, shape.colour, max(round(2 * shape.radius), 1), line_type, SUBPIXEL_BITS)


def _to_colour(values: np.ndarray) -> Colour:
    red, green, blue = np.clip(values, 0, 255).astype(int).tolist()
    return red, green, blue


def _sample_pose(rng: np.random.Generator, bend: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the (17, 2) keypoints and the head's centre in front view, in body heights from the hips."""
    outward = np.array([[1, 1], [-1, 1]])  # left, right

    def compute_limb_vectors(length: float, angles: np.ndarray) -> np.ndarray:
        return length * np.stack([np.sin(angles), np.cos(angles)], 1) * outward

    keypoints = np.zeros((17, 2))
    width = rng.uniform(0.9, 1.15)
    neck = np.array([rng.normal(0, 0.03 * bend), -0.30])
    keypoints[HIPS] = outward * (0.065 * width, 0)
    keypoints[SHOULDERS] = neck + outward * (0.115 * width, 0)
    upper_arms = 0.2 + bend * rng.uniform(-0.2, 2.2, 2)
    keypoints[ELBOWS] = keypoints[SHOULDERS] + compute_limb_vectors(0.17, upper_arms)
    keypoints[WRISTS] = keypoints[ELBOWS] + compute_limb_vectors(0.15, upper_arms + bend * rng.uniform(-1.8, 1.8, 2))
    thighs = 0.08 + bend * rng.uniform(-0.2, 0.9, 2)
    keypoints[KNEES] = keypoints[HIPS] + compute_limb_vectors(0.24, thighs)
    keypoints[ANKLES] = keypoints[KNEES] + compute_limb_vectors(0.23, thighs - bend * rng.uniform(-0.1, 1.1, 2))
    head = neck + np.array([rng.normal(0, 0.02 * bend), -0.125])
    face = head + np.array([rng.uniform(-0.02, 0.02) * bend, 0])
    keypoints[NOSE] = face + np.array([0, 0.02])
    keypoints[EYES] = face + outward * (0.03, -0.008)
    keypoints[EARS] = head + outward * (HEAD_RADIUS, 0.003)
    return keypoints, head


def _sample_body_shapes(
    rng: np.random.Generator, keypoints: np.ndarray, head: np.ndarray, faces_camera: bool
) -> list[Shape]:
    skin_tone, shirt_tone = rng.choice(SKIN_COLOURS) + rng.normal(0, 6, 3), rng.uniform(20, 255, 3)
    skin, shirt, sleeve = _to_colour(skin_tone), _to_colour(shirt_tone), _to_colour(0.75 * shirt_tone)
    trousers, hair = _to_colour(rng.uniform(10, 190, 3)), _to_colour(rng.choice(HAIR_COLOURS))
    shapes = []
    for hip, knee, ankle in zip(keypoints[HIPS], keypoints[KNEES], keypoints[ANKLES], strict=True):
        shapes += [
            Shape(np.array([hip, knee]), 0.05, trousers),
            Shape(np.array([knee, ankle]), 0.038, trousers),
            Shape(ankle[None], 0.042, (30, 28, 30)),
        ]
    shapes += [
        Shape(np.array([keypoints[SHOULDERS].mean(0), head]), 0.028, skin),
        Shape(np.concatenate([keypoints[SHOULDERS], keypoints[HIPS][::-1]]), 0.035, shirt),
        *(Shape(ear[None], 0.016, skin) for ear in keypoints[EARS]),
        Shape(head[None] - (0, 0.012 if faces_camera else 0), HEAD_RADIUS, hair),
    ]
    if faces_camera:
        shapes += [
            Shape(head[None] + (0, 0.012), 0.86 * HEAD_RADIUS, skin),
            *(Shape(eye[None], 0.011, (15, 15, 25)) for eye in keypoints[EYES]),
            Shape(keypoints[NOSE][None], 0.011, (200, 70, 60)),
        ]
    for shoulder, elbow, wrist in zip(keypoints[SHOULDERS], keypoints[ELBOWS], keypoints[WRISTS], strict=True):
        shapes += [
            Shape(np.array([shoulder, elbow]), 0.037, sleeve),
            Shape(np.array([elbow, wrist]), 0.028, skin),
            Shape(wrist[None], 0.035, _to_colour(0.85 * skin_tone)),
        ]
    return shapes
