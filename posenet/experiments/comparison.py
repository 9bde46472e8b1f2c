"""Grouping runs into variants, scoring each model once, and the tables that compare variants with a baseline.

A variant is a set of runs whose settings and inputs are equal except for the seed.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from posenet.config.compose import SPLIT_PATHS
from posenet.data.annotations import AnnotationTable
from posenet.data.leaks import mark_trained_on
from posenet.data.splits import load_split
from posenet.evaluation.detections import Detections
from posenet.evaluation.protocols import Metrics, evaluate_detections
from posenet.evaluation.rules import describe_rules, get_scoring_rules
from posenet.experiments.cost import TIMED_ROUNDS, Cost, Workload, measure_costs
from posenet.experiments.runs import ReportEntry, Run
from posenet.experiments.statistics import MeanStd, Score, draw_resamples, estimate_difference
from posenet.experiments.tables import Cell, Table
from posenet.media.drawing import MIN_DRAWN_SCORE
from posenet.structures.model_info import ModelInfo
from posenet.training.run_directory import find_best_epoch

ALWAYS_SHOWN_OPTIONS = ("family", "scale", "imgsz")
# Each input that has a fingerprint, and the options that contain its path.
INPUT_OPTIONS = {
    "init": ("init",),
    "teacher": ("teacher",),
    **{split: ("data.root", "data.file", *paths) for split, paths in SPLIT_PATHS.items()},
    "skeleton": ("data.file",),
}
FINGERPRINT_DIGITS, SAMPLE_IMAGE_COUNT = 6, 6
IOU_TYPES = {"pose": "keypoints", "box": "bbox"}
METRIC_PROTOCOLS = {"AP": "coco", "AP50": "coco", "AR": "coco", "P": "ultralytics", "R": "ultralytics"}
# The subway paper's three, and the one by which EE-YOLOv8 finds that Wise-IoU converges sooner.
CONVERGENCE_THRESHOLDS = (("pose/AP50", 0.6), ("pose/AP", 0.35), ("pose/AP50", 0.7), ("pose/AP50", 0.8))
COCO_IMAGE_COUNTS = {"train": 118_287, "val": 5_000}
ACCURACY_NOTES = [
    "In %, as mean ± standard deviation over seeds. A run is scored by its best.pt. AP and AR follow the coco "
    "protocol. P and R follow the ultralytics protocol, at the best F1.",
    "Δ is the difference from the first row, with a 95% interval that covers the seeds and the choice of "
    'validation images. "includes 0": these runs show no difference. "images only": with one run on each side, '
    "the interval excludes the variance over seeds and is too narrow to establish a gain.",
]
CONVERGENCE_NOTE = "Losses are at the best epoch, and can be compared only between variants with the same loss."


class Job(NamedTuple):
    row: str  # the row name in an experiment
    run: Run | None  # None if the job's options were rejected or its run is unreadable
    problem: str = ""
    is_scored: bool = False


@dataclass
class Variant:
    name: str
    runs: Sequence[ReportEntry] = ()  # the scored ones, one per seed
    problems: list[str] = field(default_factory=list)
    settings: dict[str, str] = field(default_factory=dict)  # only those in which variants differ


@dataclass(frozen=True)
class Comparison:
    title: str
    variants: list[Variant]  # the first is the baseline
    published: dict[str, dict[str, float]] = field(default_factory=dict)  # empty unless the options are the paper's
    published_note: str = ""

    @property
    def scored_variants(self) -> list[Variant]:
        return [variant for variant in self.variants if variant.runs]

    @property
    def has_histories(self) -> bool:
        return any(variant.runs[0].history for variant in self.scored_variants)


class ModelScores(NamedTuple):
    metrics: Metrics
    ap: dict[str, Score]  # by IoU type, in percent
    sample_detections: Detections  # on the images that a report draws


class ModelEvaluator:
    """Loads each validation split, and scores and times each model, only once."""

    def __init__(self, device: str) -> None:
        self.device = device
        self._tables: dict[str, AnnotationTable] = {}
        self._scores: dict[Path, ModelScores] = {}
        self._costs: dict[tuple[Path, ...], dict[Path, Cost]] = {}
        self._metadata: dict[Path, tuple[str, ModelInfo]] = {}  # with the description of the decoding

    def load_table(self, entry: ReportEntry) -> AnnotationTable:
        if (key := repr(entry.data)) not in self._tables:
            self._tables[key] = load_split(entry.data, "val").table
        return self._tables[key]

    def score_model(self, entry: ReportEntry) -> ModelScores:
        if entry.model_path not in self._scores:
            table = self.load_table(entry)
            detections = entry.get_detections(table, self.device)
            evaluation, resamples, ap = evaluate_detections(table, detections), draw_resamples(len(table.image_ids)), {}
            for iou_type, matches in evaluation.matches.items():
                resampled = 100 * np.array([*map(matches.compute_ap, resamples)])
                ap[iou_type] = Score(100 * evaluation.metrics["coco"][iou_type]["AP"], resampled, entry.seed)
            samples = detections.select(detections.images <= get_sample_indices(table).max())
            self._scores[entry.model_path] = ModelScores(evaluation.metrics, ap, samples)
        return self._scores[entry.model_path]

    def measure_cost(self, comparison: Comparison, variant: Variant) -> Cost:
        """Return the cost of the first run of `variant`, timed together with the other variants of `comparison`."""
        entries = {other.runs[0].model_path: other.runs[0] for other in comparison.scored_variants}
        if (key := tuple(entries)) not in self._costs:
            workloads = {path: self._load_workload(entry) for path, entry in entries.items()}
            self._costs[key] = measure_costs(workloads, self.device)
        return self._costs[key][variant.runs[0].model_path]

    def describe_rules(self, entry: ReportEntry) -> str:
        if entry.model_path not in self._metadata:
            self._load_workload(entry)
        decoding, info = self._metadata[entry.model_path]
        table = mark_trained_on(self.load_table(entry), entry.data, entry.model_path.parent, info.trained_images)
        return describe_rules(get_scoring_rules(table, decoding))

    def _load_workload(self, entry: ReportEntry) -> Workload:
        table, predictor = self.load_table(entry), entry.load_predictor(device=self.device, conf=MIN_DRAWN_SCORE)
        self._metadata[entry.model_path] = f"{predictor.decoding} at imgsz={predictor.imgsz}", predictor.backend.info
        return Workload(predictor, [table.load_image(index) for index in get_sample_indices(table)])


def get_sample_indices(table: AnnotationTable) -> np.ndarray:
    """Return the indices of the images that a report draws and times."""
    return table.keypoint_image_indices[:SAMPLE_IMAGE_COUNT]


def group_into_variants(jobs: Sequence[Job]) -> list[Variant]:
    """Return the variants in the order of `jobs`, each named by its row or else by its distinguishing settings."""
    identities = _identify_inputs([job.run for job in jobs if job.run])
    groups: dict[tuple[str, str], list[Job]] = defaultdict(list)
    for job in jobs:
        settings_key = repr([sorted(job.run.options.items()), identities[job.run.directory]]) if job.run else ""
        groups[job.row, settings_key].append(job)
    first_runs = [members[0].run for members in groups.values() if members[0].run]
    columns = _find_differing_options(first_runs) + _find_differing_inputs(first_runs, identities)
    variants, name_counts = [], Counter[str]()
    for members in groups.values():
        row, run = members[0][:2]
        settings = {column: _format_setting(run, column) if run else "" for column in columns}
        name = row or " ".join(f"{column}={value}" for column, value in settings.items() if value) or "run"
        name_counts[name] += 1
        variants.append(_build_variant(name + f" ({name_counts[name]})" * (name_counts[name] > 1), members, settings))
    return variants


def _build_variant(name: str, jobs: Sequence[Job], settings: dict[str, str]) -> Variant:
    by_seed: dict[int, Run] = {}
    problems = []
    for _, run, problem, is_scored in jobs:
        if run and is_scored and by_seed.setdefault(run.seed, run).directory != run.directory:
            problem = f"is counted once: {run.directory.name} repeats {by_seed[run.seed].directory.name}"
        if problem:
            problems.append(f"seed {run.seed} {problem}" if run else problem)
    return Variant(name, [by_seed[seed] for seed in sorted(by_seed)], list(dict.fromkeys(problems)), settings)


def _identify_inputs(runs: Sequence[Run]) -> dict[Path, dict[str, str]]:
    """Return by run directory the input fingerprints: the run's, those of a run with the same paths, or the paths."""
    known = {repr(run.input_paths): run.inputs.fingerprints for run in runs if run.inputs}
    identities = {}
    for run in runs:
        fingerprints = run.inputs.fingerprints if run.inputs else known.get(repr(run.input_paths))
        paths = {name: "".join(run.input_paths.get(key, "") for key in keys) for name, keys in INPUT_OPTIONS.items()}
        identities[run.directory] = {name: (fingerprints or paths).get(name, "") for name in INPUT_OPTIONS}
    return identities


def _find_differing_options(runs: Sequence[Run]) -> list[str]:
    """Return the config groups whose choice differs, and the options that differ under the same choice."""
    groups = dict.fromkeys(group for run in runs for group in run.choices)
    columns = [group for group in groups if len({run.choices.get(group) for run in runs}) > 1]
    for option in dict.fromkeys(option for run in runs for option in run.options):
        prefix = option.partition(".")[0]
        group = prefix if prefix in groups else "" if option in ALWAYS_SHOWN_OPTIONS else "recipe"
        values_by_choice: dict[str | None, set[str]] = defaultdict(set)
        for run in runs:
            values_by_choice[run.choices.get(group)].add(repr(run.options.get(option)))
        if any(len(values) > 1 for values in values_by_choice.values()):
            columns.append(option)
    return columns


def _find_differing_inputs(runs: Sequence[Run], identities: dict[Path, dict[str, str]]) -> list[str]:
    """Return the path options of the inputs that differ, and a fingerprint column if only the content differs."""
    columns: dict[str, None] = {}
    for name, keys in INPUT_OPTIONS.items():
        if len({identities[run.directory][name] for run in runs}) > 1:
            columns |= dict.fromkeys(key for key in keys if len({run.input_paths.get(key) for run in runs}) > 1)
        contents = defaultdict(set)
        for run in runs:
            data_options = [(option, value) for option, value in run.options.items() if option.startswith("data.")]
            contents[repr([data_options, *map(run.input_paths.get, keys)])].add(identities[run.directory][name])
        if any(len(fingerprints) > 1 for fingerprints in contents.values()):
            columns[f"{name} fingerprint"] = None
    return list(columns)


def _format_setting(run: Run, column: str) -> str:
    if run.inputs and (name := column.removesuffix(" fingerprint")) != column:
        return run.inputs.fingerprints.get(name, "")[:FINGERPRINT_DIGITS]
    return str(run.choices.get(column, run.values.get(column, "")))


def build_tables(comparison: Comparison, evaluator: ModelEvaluator) -> list[Table]:
    """Return the tables of cost, pose accuracy and box accuracy, then any of convergence and of published metrics."""
    variants, scored, published = comparison.variants, comparison.scored_variants, comparison.published

    def build_rows(build_cells: Callable[[Variant], dict[str, Cell]]) -> list[dict[str, Cell]]:
        return [{"variant": variant.name} | (build_cells(variant) if variant.runs else {}) for variant in variants]

    cost_rows = [_build_cost_row(comparison, variant, evaluator) for variant in variants]
    cost_note = (
        f"GFLOPs count convolutions and matrix products, at each variant's input size. Latency is the median for one "
        f"image on {evaluator.device}, as mean ± standard deviation over {TIMED_ROUNDS} rounds that interleave the "
        "variants, after warm-up."
    )
    pose_notes = [*_build_rule_notes(scored, evaluator), *ACCURACY_NOTES]
    tables = [
        Table("Variants and cost", cost_rows, [cost_note]),
        Table("Pose", build_rows(lambda row: _build_metric_cells(row, variants[0], "pose", evaluator)), pose_notes),
        Table("Box", build_rows(lambda row: _build_metric_cells(row, variants[0], "box", evaluator)), []),
    ]
    if comparison.has_histories:
        tables.append(Table("Convergence", build_rows(_build_convergence_cells), [CONVERGENCE_NOTE]))
    if published and scored and _uses_complete_coco(scored[0].runs[0], evaluator):
        note = f"The paper's metrics are quoted, not measured here. {comparison.published_note}"
        rows = build_rows(lambda row: _build_published_cells(row, published.get(row.name, {}), evaluator))
        tables.append(Table("Beside the paper, under the ultralytics protocol", rows, [note]))
    return tables


def _build_cost_row(comparison: Comparison, variant: Variant, evaluator: ModelEvaluator) -> dict[str, Cell]:
    cells: dict[str, Cell] = {"variant": variant.name, **variant.settings, "seeds": len(variant.runs)}
    if variant.runs:
        cost = evaluator.measure_cost(comparison, variant)
        cells |= cost.to_cells()
        if cost.uncounted_operators:
            cells["not in GFLOPs"] = ", ".join(cost.uncounted_operators)
    if variant.problems:
        cells["problems"] = "; ".join(variant.problems)
    return cells


def _average_metric(scores: Sequence[ModelScores], protocol: str, label: str, name: str) -> MeanStd:
    return MeanStd.from_values(100 * score.metrics[protocol][IOU_TYPES[label]][name] for score in scores)


def _build_metric_cells(variant: Variant, baseline: Variant, label: str, evaluator: ModelEvaluator) -> dict[str, Cell]:
    scores, reference = ([*map(evaluator.score_model, side.runs)] for side in (variant, baseline))
    difference: Cell
    if variant is baseline:
        difference = "baseline"
    elif not reference:
        difference = "no baseline"
    elif not _has_same_labels(evaluator.load_table(variant.runs[0]), evaluator.load_table(baseline.runs[0])):
        difference = "other validation data"
    else:
        difference = estimate_difference(*([s.ap[IOU_TYPES[label]] for s in side] for side in (scores, reference)))
    means = {f"{label} {name}": _average_metric(scores, key, label, name) for name, key in METRIC_PROTOCOLS.items()}
    return {**means, f"Δ {label} AP": difference}


def _has_same_labels(first: AnnotationTable, second: AnnotationTable) -> bool:
    return (first.fingerprint, first.skeleton.sigmas) == (second.fingerprint, second.skeleton.sigmas)


def _build_convergence_cells(variant: Variant) -> dict[str, Cell]:
    histories = [run.history for run in variant.runs]
    best_rows = [*map(find_best_epoch, histories)]
    cells: dict[str, Cell] = {
        f"val {term} loss": MeanStd.from_values((row[f"val/{term}"] for row in best_rows), 3)
        for term in ("pose", "box")
        if all(f"val/{term}" in row for row in best_rows)
    }
    for key, threshold in CONVERGENCE_THRESHOLDS:
        epochs = [next((row["epoch"] for row in rows if row.get(key, 0) >= threshold), 0) for rows in histories]
        not_reached = f"not by {epochs.count(0)} of {len(epochs)}" if any(epochs) else "never"
        heading = f"epochs to {key.replace('/', ' ')} ≥ {100 * threshold:g}"
        cells[heading] = MeanStd.from_values(epochs) if all(epochs) else not_reached
    return cells


def _build_published_cells(variant: Variant, published: dict[str, float], evaluator: ModelEvaluator) -> dict[str, Cell]:
    scores, columns = [*map(evaluator.score_model, variant.runs)], itertools.product(IOU_TYPES, ("AP", "AP50"))
    measured = {f"our {label} {name}": _average_metric(scores, "ultralytics", label, name) for label, name in columns}
    return {**measured, **{f"the paper's {name}": MeanStd.from_values([value]) for name, value in published.items()}}


def _uses_complete_coco(entry: ReportEntry, evaluator: ModelEvaluator) -> bool:
    return (
        len(evaluator.load_table(entry).image_ids) == COCO_IMAGE_COUNTS["val"]
        and len(load_split(entry.data, "train").table.image_ids) == COCO_IMAGE_COUNTS["train"]
    )


def _build_rule_notes(variants: Sequence[Variant], evaluator: ModelEvaluator) -> list[str]:
    """Return each distinct description of the scoring rules, prefixed with its variants' names if there are several."""
    by_note = defaultdict(list)
    for variant in variants:
        caveat = " The data are synthetic, and no evidence about COCO." if variant.runs[0].data.synthetic else ""
        by_note[evaluator.describe_rules(variant.runs[0]) + caveat].append(variant.name)
    return [note if len(by_note) == 1 else f"{', '.join(names)}: {note}" for note, names in by_note.items()]
