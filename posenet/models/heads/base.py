"""The interface of a head."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class LabelMatch(NamedTuple):
    """The correspondence between the classes or keypoints of a target network and those of source weights."""

    target_count: int
    source_count: int
    source_indices: Mapping[int, int]  # by target index; unmatched labels are absent

    @property
    def is_identity(self) -> bool:
        identity = {index: index for index in range(self.target_count)}
        return self.target_count == self.source_count and self.source_indices == identity


class Head(nn.Module):
    """Maps the neck's feature maps to the input of the criterion named by `criterion`: a `HeadOutput` for "yolov8".

    The output of the module that `branch` returns must have `decode()`.
    """

    strides: list[int]
    criterion = "yolov8"
    needs_nms = True
    has_heatmaps = False

    def branch(self, nms_free: bool) -> Head:
        """Return the module used for inference. A head with two branches selects one by `nms_free`."""
        return self

    def towers(self) -> dict[str, list[nn.Module]]:
        """Return the towers (the modules that each predict one quantity) by name, for `freeze=head.NAME`.

        The last layer of each "classes" or "keypoints" tower must group its output channels by class or keypoint.
        """
        return {}

    def get_output_layers(self, tower_name: str | None = None) -> list[nn.Module]:
        """Return the last layer of each tower named `tower_name`, or of every tower if it is None."""
        return [
            [layer for layer in tower.modules() if list(layer.parameters(recurse=False))][-1]
            for name, towers in self.towers().items()
            for tower in towers
            if tower_name in (None, name)
        ]

    def get_inherited_options(self, matches: Mapping[str, LabelMatch]) -> dict[str, Any]:
        """Return the options that a head for other labels needs in order to load this head's weights."""
        return {}

    def adapt_weights(self, source: Head, matches: Mapping[str, LabelMatch]) -> dict[str, Tensor]:
        """Return the state dict of `source` for this head, with class and keypoint outputs reordered by `matches`."""
        weights, paths = source.state_dict(), {module: path for path, module in self.named_modules()}
        for tower_name, match in matches.items():
            if match.is_identity:
                continue
            if not (layers := self.get_output_layers(tower_name)):
                return {}  # without towers, weights cannot be attributed to labels
            for layer in layers:
                for name, target in layer.state_dict(prefix=f"{paths[layer]}.").items():
                    if name in weights and (merged := _copy_matched_rows(target, weights.pop(name), match)) is not None:
                        weights[name] = merged
        return weights


def _copy_matched_rows(target: Tensor, source: Tensor, match: LabelMatch) -> Tensor | None:
    """Return a copy of `target` with the matched labels' rows from `source`, or None if the shapes are incompatible."""
    if target.shape[1:] != source.shape[1:] or len(target) * match.source_count != len(source) * match.target_count:
        return None
    merged = target.clone().unflatten(0, (match.target_count, -1))
    target_indices, source_indices = torch.tensor([*match.source_indices.items()], dtype=torch.long).reshape(-1, 2).T
    merged[target_indices] = source.unflatten(0, (match.source_count, -1))[source_indices]
    return merged.flatten(0, 1)
