"""Generate inputs of other sizes and densities from the validation images."""

import contextlib

import cv2
import numpy as np

from posenet.media.images import write_image
from posenet.media.mp4 import Mp4Writer

FRAME_COUNT, FPS, LARGE_PHOTOS = 200, 25, 40


def write_crowded_video(table, path):
    """Write a 1080p pan across twelve images of groups, and return `path`."""
    instance_counts = [
        (table.areas[table.get_keypoint_instance_indices(image)] > 5000).sum() for image in range(len(table.image_ids))
    ]
    tiles = [
        cv2.resize(table.load_image(image), (530, 360)) for image in np.argsort(instance_counts, kind="stable")[-12:]
    ]
    return _write_pan(np.vstack([np.hstack(tiles[row::3]) for row in range(3)]), path)


def write_empty_video(table, path):
    """Write a 360p pan across an image without instances, and return `path`."""
    image = np.setdiff1d(np.arange(len(table.image_ids)), table.image_indices)[0]
    return _write_pan(cv2.resize(table.load_image(image), (640 + FRAME_COUNT, 360)), path)


def _write_pan(scene, path):
    width = scene.shape[1] - FRAME_COUNT
    with contextlib.closing(Mp4Writer(path, FPS, width, len(scene))) as video:
        for frame in range(FRAME_COUNT):
            video.write(scene[:, frame : frame + width].copy(), frame / FPS)
    return path


def write_large_photos(table, directory):
    """Write images enlarged to 12 megapixels with sensor noise, and return `directory`."""
    directory.mkdir()
    noise = np.random.default_rng(0).integers(0, 8, (3000, 4000, 3), np.uint8)
    for image in table.keypoint_image_indices[:LARGE_PHOTOS]:
        write_image(directory / f"{image}.jpg", cv2.add(cv2.resize(table.load_image(image), (4000, 3000)), noise))
    return directory
