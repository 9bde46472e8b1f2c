"""The evaluate command: scoring a model or a results file, and verifying the metrics with pycocotools."""

import contextlib
import io
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from posenet.checkpoints.versions import describe_other_source
from posenet.config.schema import EvaluateOptions
from posenet.data.annotations import AnnotationTable
from posenet.data.files import read_json
from posenet.data.leaks import mark_trained_on
from posenet.data.readers.coco import Category, CocoFile, UnlabelledDataError, build_labels
from posenet.data.settings import DataSettings
from posenet.data.splits import Split, load_split, read_annotations, validate_unlabelled_images
from posenet.errors import UserError
from posenet.evaluation import outputs
from posenet.evaluation.detections import Detections, convert_results, parse_results, to_records, write_records
from posenet.evaluation.error_analysis import analyze_errors, infer_keypoint_order
from posenet.evaluation.matching import CandidatePairs
from posenet.evaluation.protocols import METRIC_NAMES, Metrics, evaluate_detections
from posenet.evaluation.rules import describe_rules, get_scoring_limits, get_scoring_rules
from posenet.inference.dataset import predict_table
from posenet.inference.predictor import Predictor, load_predictor
from posenet.structures.keypoint_matching import are_placeholders, describe_keypoint_mismatch, match_class_names
from posenet.structures.presets import COCO_NAMES
from posenet.structures.skeleton import BOX_AREA_FRACTION, Skeleton

SUBMISSION_FIELDS = ("image_id", "category_id", "keypoints", "score")
VERIFICATION_TOLERANCE = 1e-9


class EvaluateSettings(EvaluateOptions, frozen=True, kw_only=True):
    data: DataSettings


def run_evaluation(settings: EvaluateSettings, output_directory: Path) -> dict[str, Any]:
    """Print and write the evaluation. Return the content of metrics.json, or the counts for unlabelled images."""
    if settings.ckpt and not (settings.results or settings.annotations):
        predictor = load_predictor(settings, Path(settings.ckpt))
        try:
            table, detections = _predict_validation_split(predictor, Path(settings.ckpt), settings)
        except UnlabelledDataError as unlabelled:
            return _write_submission(predictor, unlabelled, settings.data, output_directory / outputs.PREDICTIONS_FILE)
        decoding = predictor.decoding
    elif settings.results and not settings.ckpt:
        results = parse_results(Path(settings.results))
        table = _load_ground_truth(settings, len(results[0].keypoints) // 3 if results else 0)
        if settings.data.categories:
            category_ids = set(table.category_ids.astype(str))
            results = [result for result in results if str(result.category_id) in category_ids]
        detections, decoding = convert_results(results, Path(settings.results), table), None
    else:
        raise UserError("Pass either ckpt=MODEL, or results=RESULTS.json with annotations=LABELS.json or data=.")

    evaluation, rules = evaluate_detections(table, detections), get_scoring_rules(table, decoding)
    print(outputs.format_evaluation(evaluation), describe_rules(rules), sep="\n")
    _warn_about_unpredicted_classes(table, detections)
    if table.skipped_image_count:
        image_count, instance_count = table.skipped_image_count, table.skipped_instance_count
        print(f"Not scored: {image_count:,} invalid images with {instance_count:,} instances.")
    errors = analyze_errors(evaluation.matches["keypoints"])
    error_summary = errors.to_summary()
    print(outputs.format_errors(error_summary))
    outputs.write_scores(output_directory, detections, evaluation, rules, error_summary)
    if settings.ckpt:
        outputs.write_example_images(output_directory, detections, errors)
    print(f"Written to {output_directory}")
    if settings.verify:
        _verify_metrics(table, detections, evaluation.metrics)
    return msgspec.json.decode((output_directory / outputs.METRICS_FILE).read_bytes())


def _predict_validation_split(
    predictor: Predictor, model_path: Path, settings: EvaluateSettings
) -> tuple[AnnotationTable, Detections]:
    info = predictor.backend.info
    print(f"Scoring {model_path} at imgsz={predictor.imgsz}\n{describe_other_source(info.provenance)}".strip())
    table = _load_ground_truth(settings, len(info.skeleton.names))
    table = mark_trained_on(table, settings.data, model_path.parent, info.trained_images)
    detections = predict_table(predictor, table)
    if are_placeholders(table.declared_keypoint_names) or not info.skeleton.is_named:
        _require_same_keypoint_order(table, detections, info.skeleton)
        if mismatch_reason := describe_keypoint_mismatch(table.skeleton, info.skeleton):
            print(f"The keypoints are matched by index. {mismatch_reason}")
    return table, detections


def _load_ground_truth(settings: EvaluateSettings, keypoint_count: int) -> AnnotationTable:
    """Return the validation split, or the `annotations=` file without reading its images."""
    data = settings.data
    if settings.annotations:
        path = Path(settings.annotations)
        labels = read_annotations(path, path if path.is_dir() else path.parent, data)
        split = Split("val", labels.table, labels.issues)
        if rows := (labels.table.boxes_xywh[:, 2:] < 0).nonzero()[0].tolist():
            location, box = labels.get_location(rows[0]), labels.table.boxes_xywh[rows[0]].tolist()
            raise UserError(f"{location}: the box {box} has a negative side. Expected x, y, width and height.")
        if errors := [issue for issue in labels.issues if issue.is_error]:
            raise UserError(str(errors[0]))
    else:
        split = load_split(data, "val")
    if split.table.skeleton.preset == "wholebody" and keypoint_count == len(COCO_NAMES) and not data.skeleton:
        print("The predictions have 17 keypoints, so of COCO-WholeBody only the body is scored (data.skeleton=coco).")
        return _load_ground_truth(replace(settings, data=replace(data, skeleton="coco")), keypoint_count)
    print(split.describe())
    return split.table


def _require_same_keypoint_order(table: AnnotationTable, detections: Detections, model_skeleton: Skeleton) -> None:
    if order := infer_keypoint_order(table, detections):
        names = ",".join(model_skeleton.names[index] for index in order)
        hint = f"Pass data.skeleton=[{names}]" if len(set(order)) == len(order) else "Use the model's skeleton"
        raise UserError(
            f"The keypoints of {table.source} are not in the model's order: they coincide with the model's "
            f"keypoint indices {order}. {hint}."
        )


def _warn_about_unpredicted_classes(table: AnnotationTable, detections: Detections) -> None:
    labelled = np.unique(table.classes[~table.is_crowd])
    predicted, unpredicted = np.intersect1d(labelled, detections.classes), np.setdiff1d(labelled, detections.classes)
    if len(predicted) and len(unpredicted):
        names = ", ".join(table.class_names[index] for index in unpredicted)
        print(
            f"Nothing is predicted as {names}. Each such class counts as an AP of 0 in the means above; "
            f"data.categories=[{','.join(map(str, table.category_ids[predicted]))}] scores only the other classes."
        )


def _write_submission(
    predictor: Predictor, unlabelled: UnlabelledDataError, data: DataSettings, path: Path
) -> dict[str, Any]:
    """Write the poses that a test server scores to `path`, and return the image count and the pose count."""
    info, file, image_directory = predictor.backend.info, unlabelled.file, unlabelled.image_directory
    # COCO's test-dev file lists all 80 categories, without keypoint names.
    indices = match_class_names([category.label for category in file.categories], info.classes)
    categories = [file.categories[i] for i in indices] or [Category(*entry) for entry in enumerate(info.classes, 1)]
    categories = [Category(entry.id, entry.name, entry.keypoints or info.skeleton.names) for entry in categories]
    labels = build_labels(CocoFile(file.images, [], categories), unlabelled.path, image_directory, data, None)
    table = validate_unlabelled_images(labels.table, data.skip_bad)
    detections = predict_table(predictor, table)
    pairs = CandidatePairs(table, detections, detections.pose_scores)
    rows = np.sort(pairs.order[pairs.ranks < pairs.limits.keypoints])
    columns = detections.select(rows).to_coco_columns(table)
    write_records(path, {name: columns[name] for name in SUBMISSION_FIELDS})
    skipped = f" {table.skipped_image_count:,} invalid images are skipped." if table.skipped_image_count else ""
    print(f"{unlabelled.path} has no labels, so nothing is scored.{skipped}")
    print(f"{len(rows):,} poses in {len(table.image_ids):,} images are in {path}")
    return {"images": len(table.image_ids), "poses": len(rows)}


def _verify_metrics(table: AnnotationTable, detections: Detections, metrics: Metrics) -> None:
    expected = score_with_pycocotools(table, detections.to_coco_results(table))
    difference = compute_max_difference(metrics, expected)
    print(f"pycocotools gives keypoint AP {expected['coco']['keypoints']['AP']:.4f}.", end=" ")
    print(f"The largest difference over all its metrics is {difference:.1e}.")
    if difference > VERIFICATION_TOLERANCE:
        raise UserError(
            f"verify=true: pycocotools disagrees by {difference:.1e}, more than {VERIFICATION_TOLERANCE}. "
            f"Check that num_keypoints in {table.source} is the number of labelled keypoints."
        )


def score_with_pycocotools(table: AnnotationTable, results: list[dict[str, Any]]) -> Metrics:
    """Return pycocotools' metrics of `results` under the `coco` and `coco_labelled` protocols."""
    image_ids = {"coco": table.image_ids, "coco_labelled": table.image_ids[table.keypoint_image_indices]}
    metrics: Metrics = {protocol: {} for protocol in image_ids}
    box_results = [result | {"score": result.get("box_score", result["score"])} for result in results]
    with contextlib.redirect_stdout(io.StringIO()):
        ground_truth = _build_coco_index(table)
        for iou_type, records in (("keypoints", results), ("bbox", box_results)):
            detections = ground_truth.loadRes(records) if records else COCO()
            for protocol, ids in image_ids.items():
                scorer = COCOeval(ground_truth, detections, iou_type)
                scorer.params.imgIds, scorer.params.kpt_oks_sigmas = ids.tolist(), np.array(table.skeleton.sigmas)
                default_limits = scorer.params.maxDets
                scorer.params.maxDets = [*default_limits[:-1], get_scoring_limits(table).get_coco_limit(iou_type)]
                scorer.evaluate()
                scorer.accumulate()
                scorer.params.maxDets = default_limits  # summarize() looks its columns up by these values
                scorer.summarize()
                metrics[protocol][iou_type] = dict(zip(METRIC_NAMES[iou_type], scorer.stats.tolist(), strict=True))
    return metrics


def compute_max_difference(actual: Metrics, expected: Metrics) -> float:
    return max(
        abs(actual[protocol][iou_type][name] - value)
        for protocol, by_iou_type in expected.items()
        for iou_type, values in by_iou_type.items()
        for name, value in values.items()
    )


def _build_coco_index(table: AnnotationTable) -> COCO:
    """Return the ground truth for pycocotools. An unmodified COCO file is parsed again, which verifies the reader."""
    index = COCO()
    if table.is_unmodified_coco and table.image_ids.dtype.kind == table.category_ids.dtype.kind == "i":
        index.dataset = {"info": {}, **read_json(table.source, dict[str, Any], "COCO keypoint annotation file")}
    else:
        index.dataset = {"info": {}, **_convert_to_coco(table)}
    for number, annotation in enumerate(index.dataset["annotations"], 1):  # add the fields that other tools omit
        annotation["id"] = number  # pycocotools treats a match with id 0 as no match
        annotation["iscrowd"] = annotation.get("iscrowd") or 0
        annotation["area"] = annotation.get("area") or BOX_AREA_FRACTION * annotation["bbox"][2] * annotation["bbox"][3]
        annotation["keypoints"] = annotation.get("keypoints") or [0, 0, 0] * len(table.skeleton.names)
        annotation.setdefault("num_keypoints", sum(visibility > 0 for visibility in annotation["keypoints"][2::3]))
    index.createIndex()
    return index


def _convert_to_coco(table: AnnotationTable) -> dict[str, Any]:
    columns = {
        "image_id": table.image_ids[table.image_indices],
        "category_id": table.category_ids[table.classes],
        "bbox": table.boxes_xywh,
        "area": table.areas,
        "iscrowd": table.is_crowd.astype(int),
        "keypoints": table.keypoints.reshape(len(table.image_indices), -1),
        "num_keypoints": (table.keypoints[..., 2] > 0).sum(1) * table.is_scored,
    }
    images, categories = to_records({"id": table.image_ids}), to_records({"id": table.category_ids})
    return {"images": images, "categories": categories, "annotations": to_records(columns)}
