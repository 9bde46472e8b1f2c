"""The gradient buffer, the optimisers and their schedule. No update reads a device value on the host."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from posenet.errors import require_choice
from posenet.models.network import PoseNetwork
from posenet.system.devices import get_autocast_dtype
from posenet.training.settings import OptimizerSettings, ScheduleSettings

INITIAL_LOSS_SCALE, MAX_LOSS_SCALE, LOSS_SCALE_DOUBLING_STEPS = 1024.0, 65536.0, 2000
ALIGNMENT = 16  # in elements, for vectorised kernels
NEWTON_SCHULZ_COEFFICIENTS, NEWTON_SCHULZ_ITERATIONS = (3.4445, -4.7750, 2.0315), 5
ADAMW_UPDATE_RMS = 0.2  # Muon scales its updates to it, so that both use one learning rate (Liu et al., 2025)
IMAGE_CHANNELS = 3


class Gradients:
    """Accumulates all gradients in one flat buffer, so that one operation reduces, scales or clears them."""

    def __init__(self, parameters: Iterable[nn.Parameter], scaled: bool) -> None:
        """Set `scaled` to enable loss scaling, without which small float16 gradients underflow."""
        self.parameters, self.scaled = [parameter for parameter in parameters if parameter.requires_grad], scaled
        sizes = [parameter.numel() + -parameter.numel() % ALIGNMENT for parameter in self.parameters]
        self.flat = self.parameters[0].new_zeros(sum(sizes))
        self.views = [
            piece.as_strided(parameter.shape, parameter.stride())
            for parameter, piece in zip(self.parameters, self.flat.split(sizes), strict=True)
        ]
        self.loss_scale = self.flat.new_tensor(INITIAL_LOSS_SCALE if scaled else 1.0)
        self.clear()

    def accumulate(self, loss: Tensor) -> None:
        (loss * self.loss_scale).backward()

    def clip(self, max_norm: float) -> Tensor:
        """Unscale the gradients and clip them to `max_norm`. Return whether they were finite; if not, zero them."""
        norm = nn.utils.get_total_norm(self.views) / self.loss_scale
        is_finite = norm.isfinite()
        factor = (max_norm / (norm + 1e-6)).clamp(max=1) / self.loss_scale
        self.flat.nan_to_num_().mul_(factor.where(is_finite, 0))
        if self.scaled:
            growth = torch.where(is_finite, 2 ** (1 / LOSS_SCALE_DOUBLING_STEPS), 0.5)
            self.loss_scale.mul_(growth).clamp_(max=MAX_LOSS_SCALE)
        return is_finite

    def clear(self) -> None:
        self.flat.zero_()
        for parameter, view in zip(self.parameters, self.views, strict=True):
            parameter.grad = view


class NesterovSgd(torch.optim.Optimizer):
    """Nesterov SGD with a tensor momentum, which torch's SGD would read on the host. Overwrites the gradients."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if not weights:
                continue
            for weight in (weight for weight in weights if not self.state[weight]):
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
            steps = [weight.grad for weight in weights]
            momenta = [self.state[weight]["momentum_buffer"] for weight in weights]
            if group["weight_decay"]:
                torch._foreach_add_(steps, weights, alpha=group["weight_decay"])
            torch._foreach_mul_(momenta, group["momentum"])
            torch._foreach_add_(momenta, steps)
            torch._foreach_add_(steps, torch._foreach_mul(momenta, group["momentum"]))
            torch._foreach_mul_(steps, group["lr"])
            torch._foreach_sub_(weights, steps)


class Muon(torch.optim.AdamW):
    """Muon (Jordan et al., 2024) for the parameter groups whose role is "hidden", and AdamW for the others."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in (group for group in self.param_groups if group["role"] == "hidden"):
            # Weights of one shape are batched, since kernel launches would otherwise dominate on a GPU.
            by_shape = defaultdict(list)
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                by_shape[weight.shape].append(weight)
            for weights in by_shape.values():
                self._apply_muon_update(weights, group)
        return super().step(closure)

    def _apply_muon_update(self, weights: list[Any], group: dict[str, Any]) -> None:
        for weight in (weight for weight in weights if not self.state[weight]):
            self.state[weight].update(step=torch.zeros(()), exp_avg=torch.zeros_like(weight))
        directions, momenta = [weight.grad for weight in weights], [self.state[weight]["exp_avg"] for weight in weights]
        torch._foreach_lerp_(momenta, directions, 1 - group["betas"][0])
        torch._foreach_lerp_(directions, momenta, group["betas"][0])
        # Channels last matches the weights' memory format. The column order does not affect the result.
        stacked = torch.stack([direction.movedim(1, -1) for direction in directions])
        matrices = orthogonalize_matrices(stacked.flatten(2))
        size = group["lr"] * ADAMW_UPDATE_RMS * max(matrices.shape[1:]) ** 0.5
        updates = stacked.copy_(matrices.reshape(stacked.shape)).mul_(size).movedim(-1, 2).unbind()
        torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_sub_(weights, updates)
        for weight in weights:
            weight.grad = None  # so that AdamW skips it


def list_muon_parameters(network: PoseNetwork) -> list[str]:
    """Return the weight names of the convolutions and linear layers, except stem, depthwise and output layers."""
    layers = {name: layer for name, layer in network.named_modules() if isinstance(layer, nn.Conv2d | nn.Linear)}
    # If a head does not declare its output layers, every layer of it with a bias is treated as one.
    biased = [layer for layer in network.head.modules() if getattr(layer, "bias", None) is not None]
    outputs = network.head.get_output_layers() or biased
    return [
        f"{name}.weight"
        for name, layer in layers.items()
        if layer not in outputs and min(layer.weight.shape[:2]) > IMAGE_CHANNELS
    ]


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Return (N, rows, columns) `matrices` with singular values near 1, in the device's native 16-bit type if any."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT).mT
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    norms = torch.linalg.matrix_norm(matrices, keepdim=True)
    x = (matrices / (norms + 1e-12)).to(get_autocast_dtype(matrices.device) or matrices.dtype)
    for _ in range(NEWTON_SCHULZ_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def build_optimizer(
    network: nn.Module,
    settings: OptimizerSettings,
    batch: int,
    muon_parameters: Collection[str] = (),
    pretrained: Collection[nn.Parameter] = (),
    pretrained_lr_multiplier: float = 1.0,
    criterion: nn.Module | None = None,
) -> torch.optim.Optimizer:
    """Return an optimiser whose `lr` and `momentum` are device tensors, with no weight decay on scales and biases.

    The `pretrained` parameters have separate groups, and so do those of `criterion`, which come last.
    """
    require_choice("optimizer.name", settings.name, ("sgd", "adamw", "muon"))
    members: dict[tuple[str, str], list[nn.Parameter]] = defaultdict(list)
    for name, parameter in network.named_parameters():
        role = "hidden" if settings.name == "muon" and name in muon_parameters else _get_role(name, parameter)
        members[role, "pretrained" if parameter in pretrained else "new"].append(parameter)
    for name, parameter in criterion.named_parameters() if criterion else ():
        members[_get_role(name, parameter), "criterion"].append(parameter)
    device = next(network.parameters()).device
    decay = settings.weight_decay * batch * count_batches_per_step(settings, batch) / (settings.nominal_batch or batch)
    groups = [
        {
            "params": parameters,
            "role": role,
            "weight_decay": decay if role in ("weights", "hidden") else 0.0,
            "lr_share": pretrained_lr_multiplier if origin == "pretrained" else 1.0,
            "lr": torch.tensor(settings.lr, device=device),
            "momentum": torch.tensor(settings.momentum, device=device),  # read only by SGD
        }
        for (role, origin), parameters in members.items()
    ]
    if settings.name == "sgd":
        return NesterovSgd(groups, {})
    adamw = Muon if settings.name == "muon" else torch.optim.AdamW
    return adamw(groups, betas=(settings.momentum, 0.999), fused=True)


def _get_role(name: str, parameter: nn.Parameter) -> str:
    return "biases" if name.endswith("bias") else "weights" if parameter.ndim > 1 else "scales"


def count_batches_per_step(settings: OptimizerSettings, batch: int) -> int:
    return max(round((settings.nominal_batch or batch) / batch), 1)


@dataclass(frozen=True)
class Schedule:
    """Maps a batch number to hyperparameters: a linear warm-up by batch, and a linear decay by epoch or by batch."""

    optimizer: OptimizerSettings
    settings: ScheduleSettings
    epochs: int
    batches_per_epoch: int
    batch: int

    @property
    def warmup_batches(self) -> int:
        by_epochs = self.settings.warmup_epochs * self.batches_per_epoch
        by_fraction = self.settings.warmup_run_share * self.epochs * self.batches_per_epoch
        return round(max(by_epochs, by_fraction, self.settings.warmup_min_batches))

    @property
    def peak_lr(self) -> float:
        steps = self.epochs * self.batches_per_epoch / count_batches_per_step(self.optimizer, self.batch)
        return self.optimizer.lr * min((self.settings.full_lr_steps or steps) / steps, 1) ** (1 / 3)

    def compute_progress(self, batch_number: int) -> float:
        return batch_number / (self.epochs * self.batches_per_epoch)

    def compute_learning_rates(self, optimizer: torch.optim.Optimizer, batch_number: int) -> list[float]:
        """Return the learning rate of each parameter group."""
        epoch = batch_number / self.batches_per_epoch
        progress = (epoch if self.settings.decay_by_batch else int(epoch)) / self.epochs
        lr = self.peak_lr * (1 - progress * (1 - self.settings.final_lr_share))
        starts = {"biases": self.settings.warmup_bias_lr}
        return [
            group["lr_share"] * self._apply_warmup(starts.get(group["role"], 0), lr, batch_number)
            for group in optimizer.param_groups
        ]

    def compute_momentum(self, batch_number: int) -> float:
        return self._apply_warmup(self.settings.warmup_momentum, self.optimizer.momentum, batch_number)

    def count_accumulated_batches(self, batch_number: int) -> int:
        return round(self._apply_warmup(1, count_batches_per_step(self.optimizer, self.batch), batch_number))

    def _apply_warmup(self, start: float, end: float, batch_number: int) -> float:
        if batch_number >= self.warmup_batches:
            return end
        return start + (end - start) * batch_number / self.warmup_batches
