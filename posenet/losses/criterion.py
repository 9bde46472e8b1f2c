"""The training objective: the head's loss terms, added terms and distillation terms, each multiplied by its gain."""

from collections.abc import Callable

from torch import Tensor, nn

from posenet.config.schema import build_component
from posenet.errors import UserError
from posenet.losses.base import LossBatch, LossContext
from posenet.losses.distillation import Distillation, Teacher
from posenet.losses.keypoints import PullLoss
from posenet.losses.yolo import HeatmapLoss, Yolo26Loss, YoloV8Loss
from posenet.models.network import NetworkOutput

# By `head.criterion`. Each is built from a LossContext, and maps (head's output, LossBatch) to (terms, Positives).
CRITERIA: dict[str, Callable[..., nn.Module]] = {"yolov8": YoloV8Loss, "yolo26": Yolo26Loss, "heatmap": HeatmapLoss}
# Each is built from a LossContext, and maps (NetworkOutput, LossBatch, Positives) to a scalar or a dict of scalars.
TERMS: dict[str, Callable[..., nn.Module]] = {"pull": PullLoss}

CONFIGURED_GAINS = ("box", "cls", "dfl", "pose", "visibility", "teacher", "teacher_maps")  # valid in every run


class PoseCriterion(nn.Module):
    def __init__(self, context: LossContext, head_criterion: str, teacher: Teacher | None = None) -> None:
        super().__init__()
        self.gains = context.spec.gains
        self.head = build_component("criterion", CRITERIA, {"name": head_criterion}, context)
        self.names = sorted(context.spec.terms)
        self.added = nn.ModuleList(_build_term(name, context) for name in self.names)
        if teacher:
            self.names.append("teacher")
            self.added.append(Distillation(context, teacher))

    def forward(self, output: NetworkOutput, batch: LossBatch) -> dict[str, Tensor]:
        """Return the loss terms with their gains applied. Training minimizes their sum times the batch size."""
        terms, positives = self.head(output.head, batch)
        if self.names:
            output = output._replace(maps={stride: features.float() for stride, features in output.maps.items()})
        for name, term in zip(self.names, self.added, strict=True):
            result = term(output, batch, positives)
            for key, value in (result if isinstance(result, dict) else {name: result}).items():
                if key in terms:
                    raise UserError(f"Two loss terms are named {key}. Rename the plugin's term.")
                if not isinstance(value, Tensor) or value.ndim:
                    raise UserError(f"The loss term {key} must be a scalar tensor. Reduce it with positives.mean.")
                terms[key] = value
        for name in self.gains:
            if name not in terms and name not in CONFIGURED_GAINS:
                raise UserError(f"gains.{name} names no loss term. Choose one of: {', '.join(terms)}.")
        return {name: self.gains.get(name, 1.0) * term for name, term in terms.items()}


def _build_term(name: str, context: LossContext) -> nn.Module:
    if name not in TERMS:
        raise UserError(
            f"terms.{name} is not a registered loss term. Pass its file as plugins=FILE.py, or import it. "
            f"Registered terms: {', '.join(TERMS) or 'none'}."
        )
    return build_component(f"terms.{name}", TERMS, (context.spec.terms[name] or {}) | {"name": name}, context)
