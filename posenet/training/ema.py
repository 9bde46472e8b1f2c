"""The exponential moving average (EMA) of the weights, which is the network that is validated and saved."""

import copy
import math

import torch
from torch import Tensor, nn

from posenet.models.network import PoseNetwork
from posenet.training.settings import AverageSettings


class ModelEma:
    def __init__(self, source: PoseNetwork, settings: AverageSettings, run_steps: int) -> None:
        self.network = copy.deepcopy(source).eval().requires_grad_(False)
        self.updates = 0
        self.decay = settings.decay
        fraction = settings.ramp_run_share
        self.ramp_steps = settings.ramp_steps if fraction is None else max(fraction * run_steps, 1)
        self._averaged, self._current = list_float_tensors(self.network), list_float_tensors(source)
        self._averaged_statistics, self._statistics = _list_statistics(self.network), _list_statistics(source)

    def advance_decay(self) -> float:
        """Count one update and return its decay, which ramps up from 0 to `decay`."""
        self.updates += 1
        return self.decay * (1 - math.exp(-self.updates / self.ramp_steps))

    def update(self, decay: Tensor) -> None:
        self._repair_statistics()
        torch._foreach_sub_(self._averaged, self._current)
        torch._foreach_mul_(self._averaged, decay)
        torch._foreach_add_(self._averaged, self._current)

    def _repair_statistics(self) -> None:
        """Replace the source's non-finite BatchNorm statistics, left by an overflow, with their EMA values."""
        if self._statistics:
            current = torch.cat(self._statistics)
            repaired = current.where(current.isfinite(), torch.cat(self._averaged_statistics))
            torch._foreach_copy_(self._statistics, repaired.split([len(values) for values in self._statistics]))


def list_float_tensors(network: nn.Module) -> list[Tensor]:
    """Return views of the floating-point parameters and buffers. A tensor with several names is listed once."""
    tensors = dict.fromkeys(network.state_dict(keep_vars=True).values())
    return [tensor.detach() for tensor in tensors if tensor.is_floating_point()]


def _list_statistics(network: nn.Module) -> list[Tensor]:
    return [buffer for name, buffer in network.named_buffers() if name.endswith(("running_mean", "running_var"))]
