"""The tables that an evaluation prints, and the files that it writes and replaces."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from tabulate import tabulate

from posenet.evaluation.detections import Detections, write_records
from posenet.evaluation.error_analysis import ERROR_TYPES, ErrorAnalysis
from posenet.evaluation.plots import (
    draw_mistake,
    draw_predictions,
    plot_errors,
    plot_precision_recall,
    select_worst_mistakes,
)
from posenet.evaluation.protocols import METRIC_NAMES, UNDEFINED, Evaluation
from posenet.evaluation.rules import ScoringRules
from posenet.media.drawing import build_image_grid, draw_caption
from posenet.media.images import write_image
from posenet.system.files import OutputManifest, write_text

METRICS_FILE, PREDICTIONS_FILE = "metrics.json", "predictions.json"
CURVES_FILE, ERRORS_FILE, EXAMPLES_FILE, WORST_FILE = "pr_curves.png", "errors.png", "predictions.png", "worst.png"
FILE_NAMES = (METRICS_FILE, PREDICTIONS_FILE, CURVES_FILE, ERRORS_FILE, EXAMPLES_FILE, WORST_FILE)
PRINTED_METRICS = ("AP", "AP50", "AP75", "APm", "APl", "AR", "P", "R")
EXAMPLE_COUNT, WORST_KEYPOINT_COUNT = 12, 3


def format_evaluation(evaluation: Evaluation) -> str:
    """Return the table of metrics by protocol, followed by the AP by class and by crowding if there are any."""
    rows = [
        [protocol, iou_type, *(_format_percent(metrics[iou_type].get(name, UNDEFINED)) for name in PRINTED_METRICS)]
        for iou_type in METRIC_NAMES
        for protocol, metrics in evaluation.metrics.items()
    ]
    blocks = [_format_table(["protocol (in %)", ""], list(PRINTED_METRICS), rows)]
    if rows := [[name, *map(_format_percent, ap.values())] for name, ap in evaluation.classes.items()]:
        blocks.append(_format_table(["class (coco AP, in %)"], list(METRIC_NAMES), rows))
    if levels := [f"{name.removeprefix('AP_')} {_format_percent(ap)}" for name, ap in evaluation.crowding.items()]:
        blocks.append(f"Keypoint AP by crowding: {', '.join(levels)}.")
    return "\n".join(blocks)


def _format_table(text_headers: list[str], number_headers: list[str], rows: list[list[str]]) -> str:
    alignments = ["left"] * len(text_headers) + ["right"] * len(number_headers)
    return tabulate(rows, text_headers + number_headers, "plain", disable_numparse=True, colalign=alignments)


def _format_percent(value: float) -> str:
    return "-" if value == UNDEFINED else f"{100 * value:.2f}"


def format_errors(summary: dict[str, Any]) -> str:
    """Return the printed form of `summary`, which is `errors` of metrics.json."""
    counts, overall = f"{summary['found']:,} of {summary['found'] + summary['missed']:,} instances", summary["all"]
    if not summary["found"]:
        return f"{counts} are found."
    fractions = ", ".join(f"{error_type.replace('_', ' ')} {overall[error_type]:.1%}" for error_type in ERROR_TYPES)
    pck = {name: values["PCK"] for name, values in summary["joints"].items() if values["labelled"]}
    worst = ", ".join(f"{name} {pck[name]:.0%}" for name in sorted(pck, key=pck.__getitem__)[:WORST_KEYPOINT_COUNT])
    return (
        f"{counts} are found. Their keypoints: {fractions}.\nMedian error {overall['median_error']:.1f} px. "
        f"PCK@{summary['pck_threshold']} {overall['PCK']:.1%}, lowest for {worst}."
    )


def write_scores(
    directory: Path, detections: Detections, evaluation: Evaluation, rules: ScoringRules, error_summary: dict[str, Any]
) -> None:
    """Write predictions.json, metrics.json and the two plots, none of which needs the images."""
    table = evaluation.matches["bbox"].pairs.table
    write_records(directory / PREDICTIONS_FILE, detections.to_coco_columns(table))
    optional: dict[str, Any] = {"crowding": evaluation.crowding, "classes": evaluation.classes}
    if table.skipped_image_count:
        optional["skipped"] = {"images": table.skipped_image_count, "people": table.skipped_instance_count}
    content = {**evaluation.metrics, "rules": msgspec.to_builtins(rules), "errors": error_summary}
    content |= {key: value for key, value in optional.items() if value}
    write_text(directory / METRICS_FILE, json.dumps(content, indent=2) + "\n")
    plot_precision_recall(evaluation.precision_curves, directory / CURVES_FILE)
    plot_errors(error_summary, directory / ERRORS_FILE)


def write_example_images(directory: Path, detections: Detections, errors: ErrorAnalysis) -> None:
    """Write image grids of the predictions on the first labelled images, and of the worst mistakes."""
    table, mistakes = errors.table, select_worst_mistakes(errors, detections)
    examples = [draw_predictions(table, detections, index) for index in table.keypoint_image_indices[:EXAMPLE_COUNT]]
    write_image(directory / EXAMPLES_FILE, build_image_grid(examples))
    tiles = [tile for mistake in mistakes for tile in draw_mistake(mistake, table, detections)]
    if not tiles:
        tiles = [np.full((32, 256, 3), 255, np.uint8)]
        draw_caption(tiles[0], "no mistakes to show", 0, 0)
    write_image(directory / WORST_FILE, build_image_grid(tiles, columns=6))


@contextlib.contextmanager
def replace_evaluation(directory: Path) -> Iterator[None]:
    """Raise UserError if `directory` has any of FILE_NAMES that posenet did not write. Record those that it writes.

    On success, delete the previous evaluation's remaining files, which would be mistaken for the new one's.
    """
    manifest = OutputManifest(directory, "evaluate", FILE_NAMES, lambda _: is_unrecorded_evaluation)
    is_unrecorded_evaluation = not manifest.path.exists() and _is_metrics_file(directory / METRICS_FILE)
    manifest.require_replaceable()
    previous_versions = {path: _get_file_version(path) for path in manifest.list_existing_files()}
    try:
        yield
        for path, version in previous_versions.items():
            if _get_file_version(path) == version:
                path.unlink()
    finally:
        manifest.record()


def _is_metrics_file(path: Path) -> bool:
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict).keys() >= {"coco", "coco_labelled", "ultralytics"}
    except OSError, msgspec.DecodeError:
        return False


def _get_file_version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_ino, status.st_mtime_ns
