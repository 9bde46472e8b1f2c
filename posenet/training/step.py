"""The training step and all the state that it updates.

No tensor shape in a step depends on the data, and the host reads no device value, so a CUDA graph can replay it.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from posenet.data.loader import Batch
from posenet.errors import UserError
from posenet.losses.base import LossBatch, LossContext
from posenet.losses.criterion import PoseCriterion
from posenet.losses.distillation import Teacher
from posenet.models.network import PoseNetwork, to_network_input
from posenet.structures.model_info import ModelInfo
from posenet.system.cuda_graphs import GraphedFunction
from posenet.system.devices import get_autocast_dtype
from posenet.training import distributed
from posenet.training.ema import ModelEma, list_float_tensors
from posenet.training.optim import Gradients, Schedule, build_optimizer, count_batches_per_step, list_muon_parameters
from posenet.training.settings import TrainSettings


class CompiledFunction[T]:
    """Compiles `function(*batch.to_tensors())` once, for full batches and any target count, or else runs it eagerly."""

    def __init__(self, function: Callable[..., T], batch: int) -> None:
        torch.compiler.reset()  # torch recompiles a function at most eight times, and a sweep can have more runs
        self.function, self.batch = function, batch
        self.compiled: Callable[..., T] | None = torch.compile(function, fullgraph=True, dynamic=False)

    def __call__(self, images: Tensor, *targets: Tensor) -> T:
        # An epoch's last, smaller batch runs eagerly, since a second compilation takes minutes.
        if self.compiled is None or len(images) != self.batch:
            return self.function(images, *targets)
        for column in targets:
            torch._dynamo.maybe_mark_dynamic(column, 0)
        try:
            return self.compiled(images, *targets)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # the compiler's errors have no public base class
            reason = str(error).strip().partition("\n")[0]
        result = self.function(images, *targets)  # raises any error of the function itself
        self.compiled = None
        print(f"compile: the network and criterion cannot be compiled, and run eagerly: {reason}")
        return result


class Uploader:
    """Copies tensors to the device. On CUDA, a separate stream overlaps the copies with the previous step."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def __call__(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        if self._stream is None:
            return [tensor.to(self.device) for tensor in tensors]
        with torch.cuda.stream(self._stream):
            copies = [tensor.pin_memory().to(self.device, non_blocking=True) for tensor in tensors]
        compute_stream = torch.cuda.current_stream(self.device)
        compute_stream.wait_stream(self._stream)
        for copy in copies:
            copy.record_stream(compute_stream)  # keeps the next copy from reusing memory that the step still reads
        return copies


@dataclass(frozen=True)
class LossSums:
    sums: dict[str, float] = field(default_factory=dict)  # of each term, over the batches
    batches: float = 0  # the batch count; like `sums`, a mean over the ranks

    def __add__(self, other: LossSums) -> LossSums:
        sums = {name: self.sums.get(name, 0) + value for name, value in other.sums.items()}
        return LossSums(sums, self.batches + other.batches)

    @property
    def means(self) -> dict[str, float]:
        return {name: value / self.batches for name, value in self.sums.items()} if self.batches else {}

    @property
    def total(self) -> float:
        return sum(self.means.values())


class LossMeter:
    """Sums the loss terms on the device, so that the host does not synchronise at each step."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self._totals = torch.empty(0)  # the sum of each term, and then the batch count

    def add(self, terms: dict[str, Tensor]) -> None:
        """Add one batch's `terms`, unless their sum is not finite."""
        values = torch.stack(list(terms.values())).detach()
        row = torch.cat([values, values.new_ones(1)])
        if not self.names:
            self.names, self._totals = list(terms), torch.zeros_like(row)
        self._totals += row.where(values.sum().isfinite(), 0)

    def read(self) -> LossSums:
        """Return the sums since the previous call, and reset them."""
        distributed.all_reduce_sum(self._totals)
        *sums, batches = (self._totals / distributed.get_world_size()).tolist()
        self._totals.zero_()
        return LossSums(dict(zip(self.names, sums, strict=True)), batches)


def find_modules(network: PoseNetwork, option: str, names: Sequence[str]) -> list[nn.Module]:
    """Return the modules at the paths `names`. `head.{box,classes,keypoints}` selects that tower on every level."""
    modules: dict[str, list[nn.Module]] = {name: [module] for name, module in network.named_modules() if name}
    modules |= {f"head.{name}": towers for name, towers in network.head.towers().items()}
    for name in names:
        if name not in modules:
            paths = [
                path for path in modules if path.count(".") <= 1 or path.removeprefix("backbone.stages.p").isdigit()
            ]
            raise UserError(f"{option}: the network has no module {name}. Its modules include: {', '.join(paths)}.")
    return [module for name in names for module in modules[name]]


def freeze_modules(network: PoseNetwork, names: Sequence[str]) -> None:
    """Freeze the parameters and the BatchNorm statistics of the modules `names`."""
    for module in find_modules(network, "freeze", names):
        module.eval().requires_grad_(False)
    if not any(parameter.requires_grad for parameter in network.parameters()):
        raise UserError(f"freeze=[{','.join(names)}] leaves no trainable parameter. Remove a module from it.")


class TrainStep:
    def __init__(
        self,
        network: PoseNetwork,
        info: ModelInfo,
        settings: TrainSettings,
        batches_per_epoch: int,
        device: torch.device,
        pretrained_layers: list[str],
        muon_parameters: list[str] | None = None,
        teacher: Teacher | None = None,
    ) -> None:
        """Build the criterion, the optimiser and the EMA. A resumed run passes its stored `muon_parameters`."""
        run_batches = settings.epochs * batches_per_epoch
        self.settings, self.device, self.pretrained_layers = settings, device, pretrained_layers
        self.muon_parameters = list_muon_parameters(network) if muon_parameters is None else muon_parameters
        self.dtype = get_autocast_dtype(device) if settings.amp else None
        self.network = network.move_to_device(device).train()
        freeze_modules(network, settings.freeze)
        for norm in (layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d)):
            norm.momentum = settings.average.batch_norm_momentum or norm.momentum
        pretrained = nn.ModuleList(map(network.get_submodule, pretrained_layers))
        exempt = nn.ModuleList(find_modules(network, "loaded.at_full_rate", settings.loaded.at_full_rate))
        at_full_rate, self.has_frozen_statistics = set(exempt.modules()), False
        for layer in pretrained.modules():
            if settings.should_freeze_statistics(1 if layer in at_full_rate else settings.loaded.lr_share):
                layer.training = False  # eval() would also affect its children
                self.has_frozen_statistics = bool(pretrained_layers)
        head = network.head
        context = LossContext(settings.criterion, info.skeleton, head.strides, network.neck.channels, run_batches)
        self.criterion = PoseCriterion(context, head.criterion, teacher).to(device)
        distributed.broadcast_tensors(self._list_float_state())

        low_lr, multiplier = set(pretrained.parameters()) - set(exempt.parameters()), settings.loaded.lr_share
        self.optimizer = build_optimizer(
            network, settings.optimizer, settings.batch, self.muon_parameters, low_lr, multiplier, self.criterion
        )
        self.gradients = Gradients([*network.parameters(), *self.criterion.parameters()], self.dtype == torch.float16)
        self.schedule = Schedule(
            settings.optimizer, settings.schedule, settings.epochs, batches_per_epoch, settings.batch
        )
        run_steps = run_batches // count_batches_per_step(settings.optimizer, settings.batch)
        self.ema = ModelEma(network, settings.average, run_steps)
        self.meter, self.upload = LossMeter(), Uploader(device)
        self.progress = torch.zeros((), device=device)
        self.skipped, self.consecutive_skips = torch.zeros((), device=device), torch.zeros((), device=device)
        self._accumulated = self._batch_number = 0

        self.losses: Callable[..., dict[str, Tensor]] = self._compute_losses
        self.backward: Callable[..., None] = self._run_backward
        self.update: Callable[..., None] = self._update_weights
        if settings.compile:
            self.losses = CompiledFunction(self._compute_losses, settings.batch // distributed.get_world_size())
        if device.type == "cuda" and (settings.compile if settings.graphs is None else settings.graphs):
            self.capture()

    def capture(self) -> None:
        """Use two CUDA graphs, since gradient accumulation and the all-reduce happen between them."""
        modules = [self.network, self.criterion]
        self.backward = GraphedFunction(self._run_backward, "the forward and backward pass", self.device, modules)
        self.update = GraphedFunction(self._update_weights, "the optimiser's step", self.device)

    def __call__(self, batch: Batch, batch_number: int) -> None:
        """Train on one batch, and add its losses to `meter`."""
        self._batch_number = batch_number
        self.progress.fill_(self.schedule.compute_progress(batch_number))
        self.backward(*self.upload(batch._replace(targets=batch.targets.pad_rows()).to_tensors()))
        self._accumulated += 1
        if self._accumulated >= self.schedule.count_accumulated_batches(batch_number):
            self._apply_gradients()

    def finish_epoch(self) -> None:
        """Apply the accumulated gradients, so that a checkpoint needs no gradients."""
        if self._accumulated:
            self._apply_gradients()
        # The checkpoint contains rank 0's statistics, so all ranks adopt them to keep resuming exact.
        modules = self.network, self.ema.network, self.criterion
        distributed.broadcast_tensors(buffer for module in modules for buffer in module.buffers())

    def is_finite(self) -> bool:
        return bool(torch.stack([tensor.sum() for tensor in self._list_float_state()]).isfinite().all())

    def pop_skipped_count(self) -> int:
        """Return the number of updates that were skipped since the previous call."""
        count = int(self.skipped)
        self.skipped.zero_()
        return count

    def get_learning_rates(self) -> list[float]:
        return self.schedule.compute_learning_rates(self.optimizer, self._batch_number)

    def get_state(self) -> dict[str, Any]:
        return {
            "network": self.network.state_dict(),
            "criterion": self.criterion.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "optimized": list(self._get_optimized_parameters()),
            "scaler": {"scale": self.gradients.loss_scale.item()} if self.gradients.scaled else {},
            "updates": self.ema.updates,
            "loaded": self.pretrained_layers,
            "hidden": self.muon_parameters,
            "terms": self.criterion.names,
        }

    def load_state(self, state: dict[str, Any], ema_network: PoseNetwork) -> None:
        self.network.load_state_dict(state["network"])
        self._restore_criterion(state)
        self._restore_optimizer(state)
        if self.gradients.scaled and state["scaler"]:
            self.gradients.loss_scale.fill_(state["scaler"]["scale"])
        self.ema.network.load_state_dict(ema_network.state_dict())
        self.ema.updates = state["updates"]
        last_batch_number = len(state["history"]) * self.schedule.batches_per_epoch - 1
        self.progress.fill_(self.schedule.compute_progress(last_batch_number))

    def _compute_losses(self, *tensors: Tensor) -> dict[str, Tensor]:
        batch = Batch.from_tensors(*tensors)
        images = to_network_input(batch.get_augmented_images())
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype is not None):
            output = self.network(images)
        return self.criterion(output, LossBatch(images, batch.targets, self.progress))

    def _run_backward(self, images: Tensor, *others: Tensor) -> None:
        terms = self.losses(images, *others)
        self.meter.add(terms)
        self.gradients.accumulate(torch.stack(list(terms.values())).sum() * len(images))

    def _apply_gradients(self) -> None:
        distributed.all_reduce_sum(self.gradients.flat)
        decay, momentum = self.ema.advance_decay(), self.schedule.compute_momentum(self._batch_number)
        self.update(*self.upload([torch.tensor([decay, momentum, *self.get_learning_rates()])]))
        self._accumulated = 0

    def _update_weights(self, scheduled: Tensor) -> None:
        """Step with `scheduled` = (EMA decay, momentum, *learning rates). Non-finite gradients change no weight."""
        is_finite = self.gradients.clip(self.settings.optimizer.max_gradient_norm)
        decay, momentum, learning_rates = scheduled[0], scheduled[1], scheduled[2:] * is_finite
        for group, learning_rate in zip(self.optimizer.param_groups, learning_rates, strict=True):
            group.update(lr=learning_rate, momentum=momentum, capturable=isinstance(self.update, GraphedFunction))
        self.optimizer.step()
        self.gradients.clear()
        self.ema.update(decay)
        self.skipped += ~is_finite
        self.consecutive_skips.add_(1).mul_(~is_finite)

    def _restore_criterion(self, state: dict[str, Any]) -> None:
        if state["terms"] != self.criterion.names:
            raise UserError(
                f"This run's added loss terms are {state['terms']}, and cannot become {self.criterion.names} when it "
                "is resumed. Start a new run, with init= set to its last.pt."
            )
        try:
            self.criterion.load_state_dict(state["criterion"])
        except RuntimeError as error:
            raise UserError(
                f"Cannot load the state of the loss terms. Resume with the run's teacher= and term=. {str(error)[:300]}"
            ) from error

    def _restore_optimizer(self, state: dict[str, Any]) -> None:
        """Match the state by parameter name, since the groups depend on options that a resumed run may change."""
        parameters = self._get_optimized_parameters()
        stored_names, indices = state["optimized"] or list(parameters), {name: i for i, name in enumerate(parameters)}
        moments = {stored_names[index]: values for index, values in state["optimizer"]["state"].items()}
        if any(t.ndim and t.shape != parameters[name].shape for name in moments for t in moments[name].values()):
            raise UserError("The stored optimiser state does not fit. Resume with the run's loaded.at_full_rate.")
        by_index = {indices[name]: values for name, values in moments.items()}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": by_index})

    def _get_optimized_parameters(self) -> dict[str, nn.Parameter]:
        """Return the parameters by name, in the optimiser's order."""
        named = [*self.network.named_parameters(), *self.criterion.named_parameters("criterion")]
        names = {parameter: name for name, parameter in named}
        return {names[parameter]: parameter for group in self.optimizer.param_groups for parameter in group["params"]}

    def _list_float_state(self) -> list[Tensor]:
        return list_float_tensors(self.network) + list_float_tensors(self.criterion)
