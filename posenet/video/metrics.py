"""Reading of MOT ground truth, and scoring of tracks against it."""

import logging
import re
import tempfile
from array import array
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from posenet.errors import UserError
from posenet.video.sources import read_lines

log = logging.getLogger(__name__)
DESCRIPTION = "MOT ground truth (frame,id,left,top,width,height,...)"
BOX_COLUMN_COUNT = 6
# The box is followed by a flag, a class and optionally a visibility. Of ten columns, the last three are a 3D position.
CLASS_COLUMN_COUNTS = (8, 9)
PEDESTRIAN, CAR, LAST_CLASS = 1, 3, 13  # MOTChallenge's class ids
MAX_BYTES = 250 * 10**6  # about 5 million boxes
MAX_VALUE = 2**53  # float64 represents every integer up to it
# Patterns for the column names in a header, in lower case and without separators or HEADER_FILLERS.
COLUMN_NAMES = {
    "frame": "frame(id)?",
    "id": "(track|tracker|tracking|object|obj|target|person|ped|pedestrian)?(id|identity)|track|object|person",
    "left": "x[01]?|xmin|minx|x?left|leftx|xtl|tlx|(top|upper)leftx|xtopleft",
    "top": "y[01]?|ymin|miny|y?top|topy|ytl|tly|(top|upper)lefty|ytopleft",
    "width": "w|width",
    "height": "h|height",
    "flag": "conf|(detection)?(confidence|score)|confidencescore|flag|mark|consider(ed)?|notignored|valid|active",
    "class": "(object)?(class|cls|category|label|type)(id)?",
}
COMMENTED_HEADER = re.compile(r"frame.*id\b|id\b.*frame", re.IGNORECASE)
HEADER_FILLERS = re.compile(r"^\W*(bounding.?box|bbox|box|bb)|[\W_]|(px|pixels?|number|num|no|nr|index|idx)\W*$")


def score_tracks(ground_truth: np.ndarray, tracks_path: Path, frame_count: int) -> dict[str, float]:
    """Return CLEAR recall and precision, and IDF1, at IoU 0.5 over the first `frame_count` frames."""
    from trackers.eval import evaluate_mot_sequence

    rows = ground_truth[ground_truth[:, 0] <= frame_count]
    if not len(rows):
        log.warning(f"The tracks are not scored: ground_truth= has no box in the {frame_count} frames that were read.")
        return {}
    if not tracks_path.stat().st_size:  # `trackers` rejects an empty file
        return {"recall": 0.0, "precision": 0.0, "idf1": 0.0}
    rows[:, 1] = np.unique(rows[:, 1], return_inverse=True)[1]  # the format below would merge ids of over ten digits
    with tempfile.TemporaryDirectory() as directory:
        np.savetxt(path := Path(directory, "ground_truth.txt"), rows, "%.10g", delimiter=",")
        scores = evaluate_mot_sequence(path, tracks_path, ["CLEAR", "Identity"])
    assert scores.CLEAR and scores.Identity
    return {"recall": scores.CLEAR.CLR_Re, "precision": scores.CLEAR.CLR_Pr, "idf1": scores.Identity.IDF1}


def read_ground_truth(path: Path, scored_class: int | None = None) -> np.ndarray:
    """Return (N, 8) rows: frame, id, xywh box, whether the box is scored, and MOTChallenge's class id."""
    try:
        line_numbers, rows = _parse_rows(read_lines(path, MAX_BYTES, DESCRIPTION))
        is_scored = rows[:, 6] != 0 if rows.shape[1] > BOX_COLUMN_COUNT else np.ones(len(rows), bool)
        _validate_rows(line_numbers, rows, is_scored)
        if scored_class is not None and rows.shape[1] < min(CLASS_COLUMN_COUNTS):
            raise ValueError(f"it has no class column, so remove ground_truth_class={scored_class}")
        classes = rows[:, 7] if rows.shape[1] in CLASS_COLUMN_COUNTS or scored_class is not None else np.ones(len(rows))
        return np.column_stack([rows[:, :BOX_COLUMN_COUNT], is_scored, _map_classes(classes, is_scored, scored_class)])
    except UserError:
        raise
    except ValueError as error:
        raise UserError(f"Cannot read {path} as {DESCRIPTION}: {error}.") from None


def _parse_rows(lines: Iterable[tuple[int, str]]) -> tuple[Sequence[int], np.ndarray]:
    """Return the line numbers and the (N, column count) values of the boxes. Comments and a header are skipped."""
    line_numbers, values, column_count = array("q"), array("d"), 0
    for line_number, line in lines:
        cells = _split_line(line.lstrip("#"))
        if line.startswith("#") or not cells:
            if not values and len(cells) >= BOX_COLUMN_COUNT and COMMENTED_HEADER.search(line):
                _validate_header(line_number, cells)
            continue
        try:
            row = [float(cell) for cell in cells]
        except ValueError:
            if values or cells[0][:1].isdigit():
                raise ValueError(f"line {line_number} has a value that is not a number: {line[:80]}") from None
            _validate_header(line_number, cells)
            continue
        column_count = column_count or max(len(row), BOX_COLUMN_COUNT)
        if len(row) != column_count:
            raise ValueError(f"line {line_number} has {len(row)} values, not {column_count}")
        line_numbers.append(line_number)
        values.extend(row)
    if not values:
        raise ValueError("it contains no boxes")
    return line_numbers, np.frombuffer(values).reshape(-1, column_count)


def _split_line(line: str) -> list[str]:
    """Split at semicolons, else tabs, else commas, else spaces. Quotes and empty cells at either end are removed."""
    line = line.strip(",; \t")
    return [cell.strip('" ') for cell in line.split(next((mark for mark in ";\t," if mark in line), None))]


def _validate_header(line_number: int, cells: Sequence[str]) -> None:
    """Raise ValueError unless each column that is read has a name with MOT's meaning."""
    read_count = 8 if len(cells) in CLASS_COLUMN_COUNTS else 7
    for index, (cell, (expected, pattern)) in enumerate(zip(cells[:read_count], COLUMN_NAMES.items(), strict=False)):
        if not re.fullmatch(pattern, HEADER_FILLERS.sub("", cell.lower())):
            raise ValueError(
                f"line {line_number} names column {index + 1} {cell[:40]!r}, where MOT has {expected!r}. "
                "Convert or rename the column, or start the line with # if it is not a header"
            )


def _validate_rows(line_numbers: Sequence[int], rows: np.ndarray, is_scored: np.ndarray) -> None:
    is_duplicate = np.ones(len(rows), bool)
    is_duplicate[np.unique(rows[:, :2], axis=0, return_index=True)[1]] = False
    masks = {
        "has a value that is not finite": ~np.isfinite(rows[:, :8]).all(1),
        f"has a value beyond the limit of {MAX_VALUE:.0e}": (np.abs(rows[:, :8]) > MAX_VALUE).any(1),
        "has a frame or an id that is not an integer": (rows[:, :2] != rows[:, :2].round()).any(1),
        "has a frame below 1, and MOT counts frames from 1": rows[:, 0] < 1,
        "has a negative width or height": (rows[:, 4:6] < 0).any(1),
        "repeats an id within a frame, as a detections file does": is_duplicate & is_scored,
    }
    for problem, mask in masks.items():
        if mask.any():
            raise ValueError(f"line {line_numbers[mask.argmax()]} {problem}")
    if rows[:, 4:6].max() <= 1:
        raise ValueError("no box is larger than 1 pixel, so its coordinates are normalised. Convert them to pixels")
    if not is_scored.any():
        raise ValueError("column 7 is 0 in every line, which marks every box as ignored")


def _map_classes(classes: np.ndarray, is_scored: np.ndarray, scored_class: int | None) -> np.ndarray:
    """Return `classes` as MOTChallenge's ids, with `scored_class` as PEDESTRIAN.

    `scored_class` defaults to the only class, or to PEDESTRIAN if all ids are valid in MOTChallenge.
    """
    classes = np.where(classes < 0, PEDESTRIAN, classes)
    class_ids = np.unique(classes[is_scored]).tolist()
    id_list = ", ".join(f"{class_id:g}" for class_id in class_ids[:LAST_CLASS])
    if scored_class is None and len(class_ids) > 1:
        if not (PEDESTRIAN in class_ids and set(class_ids) <= set(range(PEDESTRIAN, LAST_CLASS + 1))):
            raise ValueError(f"column 8 has the classes {id_list}. Select one with ground_truth_class=")
        log.warning(f"Of the ground truth's classes {id_list}, 1 is scored. ground_truth_class= selects another.")
    scored_class = class_ids[0] if scored_class is None else scored_class
    if scored_class not in class_ids:
        raise ValueError(f"ground_truth_class={scored_class} is not among its classes, {id_list}")
    # MOTChallenge's other classes include distractors, on which a track is not a false positive. CAR is not one.
    return classes if scored_class == PEDESTRIAN else np.where(classes == scored_class, PEDESTRIAN, CAR)
