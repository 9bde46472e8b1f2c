"""Validation during training: the evaluation metrics and the losses, from one pass over the images."""

import itertools
import math
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from posenet.data.annotations import AnnotationTable
from posenet.data.loader import get_letterboxed_labels, stack_targets
from posenet.evaluation.protocols import evaluate_detections
from posenet.inference.backends.torch_backend import TorchBackend
from posenet.inference.dataset import join_shards, match_classes, predict_shard
from posenet.inference.nms import Suppressor
from posenet.inference.predictor import Predictor
from posenet.losses.base import LossBatch
from posenet.losses.criterion import PoseCriterion
from posenet.models.family import FeatureMaps
from posenet.models.network import NetworkOutput, PoseNetwork
from posenet.structures.geometry import Letterbox
from posenet.structures.model_info import ModelInfo
from posenet.training import distributed


class ValidationBackend(TorchBackend):
    """Caches each thread's latest forward pass, since the losses need the head's output at every anchor point."""

    def __init__(self, network: PoseNetwork, info: ModelInfo, device: torch.device, nms_free: bool = False) -> None:
        super().__init__(network, info, device, nms_free=nms_free)
        self.latest = threading.local()

    def compute_features(self, images: Tensor) -> FeatureMaps:
        self.latest.images, self.latest.maps = images, super().compute_features(images)
        return self.latest.maps

    def compute_head_output(self, images: Tensor) -> Any:
        self.latest.output = super().compute_head_output(images)
        return self.latest.output

    def get_latest_pass(self, rows: list[int]) -> tuple[Tensor, NetworkOutput]:
        """Return `rows` of the latest input batch, and the training head's dense output for them."""
        images, maps = self.latest.images, self.latest.maps
        if len(rows) < len(images):
            images, maps = images[rows], {stride: features[rows] for stride, features in maps.items()}
        elif not self.sparse_levels and self.head is self.network.head:  # the cached output is dense
            return images, NetworkOutput(self.latest.output, maps)
        return images, NetworkOutput(self.network.head(maps), maps)


def run_validation(
    backend: ValidationBackend,
    criterion: PoseCriterion,
    table: AnnotationTable,
    conf: float,
    nms: Suppressor,
    progress: Tensor,
) -> dict[str, float]:
    """Return the `val/*` losses, AP and AR by the `coco` protocol, and precision and recall by the `ultralytics` one.

    Each loss is a mean over the images with instances, so it does not depend on the batch size or the number of ranks.
    """
    losses: list[tuple[int, dict[str, Tensor]]] = []  # each batch's image count and loss terms
    class_mapping = torch.from_numpy(match_classes(backend.info, table).argsort())

    @torch.inference_mode()
    def add_losses(images: Sequence[int], letterboxes: Sequence[Letterbox]) -> None:
        labels = [get_letterboxed_labels(table, image, box) for image, box in zip(images, letterboxes, strict=True)]
        if rows := [index for index, (boxes, _, _) in enumerate(labels) if len(boxes)]:
            targets = stack_targets([labels[index] for index in rows])
            targets = targets._replace(classes=class_mapping[targets.classes]).pad_rows().to(backend.device)
            inputs, output = backend.get_latest_pass(rows)
            losses.append((len(rows), criterion(output, LossBatch(inputs, targets, progress))))

    criterion.eval()  # freezes Wise-IoU's running mean
    shard = slice(distributed.get_rank(), None, distributed.get_world_size())
    poses = predict_shard(Predictor(backend, conf, nms), table, shard, add_losses)
    criterion.train()

    local_sums = [(count, {name: count * value.item() for name, value in terms.items()}) for count, terms in losses]
    batches = list(itertools.chain(*distributed.gather_values(local_sums)))
    image_count, names = sum(count for count, _ in batches), batches[0][1] if batches else ()
    row = {f"val/{name}": math.fsum(sums[name] for _, sums in batches) / image_count for name in names}
    metrics = evaluate_detections(table, join_shards(backend.info, table, distributed.gather_values(poses))).metrics
    for label, iou_type in (("pose", "keypoints"), ("box", "bbox")):
        row |= {f"{label}/{name}": metrics["coco"][iou_type][name] for name in ("AP", "AP50", "AP75", "AR")}
        row |= {f"{label}/{name}": metrics["ultralytics"][iou_type][name] for name in ("P", "R")}
    counts = {"val/skipped_images": table.skipped_image_count, "val/trained_on_images": table.leaked_image_count}
    return row | {name: count for name, count in counts.items() if count}
