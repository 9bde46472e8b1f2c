"""The PyTorch backend, with CUDA graphs on a GPU and fused oneDNN convolutions on a CPU."""

import functools
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from posenet.checkpoints.storage import load_checkpoint
from posenet.errors import UserError
from posenet.inference.backends.base import AnchorOutputs, estimate_activation_bytes, select_candidates
from posenet.inference.backends.sparse_head import Layer, Level, run_sparse_head
from posenet.inference.concurrency import create_cpu_worker_pool, limit_blas_threads
from posenet.models.blocks.conv import ConvNormAct, is_unpatched
from posenet.models.family import FeatureMaps
from posenet.models.heads.base import Head
from posenet.models.heads.snapping import has_unsnapped_anchors
from posenet.models.heads.sparse import can_run_sparsely
from posenet.models.heads.yolo import TowerHead
from posenet.models.network import PoseNetwork, to_network_input
from posenet.structures.model_info import ModelInfo
from posenet.structures.poses import Poses
from posenet.system.cuda_graphs import WARM_UP_CALLS, GraphedFunction
from posenet.system.devices import get_autocast_dtype, select_device

GPU_WORKER_COUNT = 4  # they letterbox and run NMS while the device thread runs the network
FUSED_ACTIVATIONS = {nn.SiLU: "swish", nn.ReLU: "relu", nn.Identity: "none"}


def load_torch_backend(path: Path, device: str, nms_free: bool, precision: str, graphs: bool) -> TorchBackend:
    checkpoint, target = load_checkpoint(path), select_device(device)
    fp16, bf16 = precision == "fp16" or (precision == "auto" and target.type == "cuda"), precision == "bf16"
    if bf16 and not (target.type == "cpu" and get_autocast_dtype(target)):
        raise UserError(f"precision=bf16 needs a CPU with AVX-512 BF16, and is slower on device={target}. Omit it.")
    if graphs and target.type != "cuda":
        raise UserError(f"graphs=true needs a CUDA device, but device={target}. Omit the option.")
    backend = TorchBackend(checkpoint.network, checkpoint.info, target, nms_free=nms_free, fp16=fp16, bf16=bf16)
    if graphs:
        backend.enable_cuda_graphs()
    return backend


class TorchBackend:
    """Runs a copy of the network with fused BatchNorm, in float32, `fp16`, or `bf16` for the backbone and neck.

    On a CPU, unless `dense` or `fp16` is set, it fuses the convolutions and runs a supported head sparsely.
    """

    fixed_input_size: tuple[int, int] | None = None
    warm_up_calls = 0

    def __init__(
        self,
        network: PoseNetwork,
        info: ModelInfo,
        device: torch.device,
        dense: bool = False,
        nms_free: bool = False,
        fp16: bool = False,
        bf16: bool = False,
    ) -> None:
        self.network = network.to_fused().move_to_device(device)
        self.head = self.network.get_prediction_head(nms_free)
        self.info, self.device, self.needs_nms = info, device, self.head.needs_nms
        self.sparse_levels, self.fp16, self.bf16 = [], fp16, bf16
        if device.type == "cpu" and not dense and not fp16:
            self.sparse_levels = _build_sparse_levels(self.head)
            fuse_convolutions(self.network.head)
            fuse_convolutions(self.network, torch.bfloat16 if bf16 else torch.float32)
        self._float32_weights = _cast_weights_to_half(self.network) if fp16 else {}
        # On a CPU, large inputs run no faster in batches.
        self.batch_size = max(min((480 // info.imgsz) ** 2, 16), 1) if device.type == "cpu" else 16
        self.rank_outputs: Callable[[Tensor], Tensor] = self._run_and_rank

    def enable_cuda_graphs(self) -> None:
        """Capture each recurring input shape as a CUDA graph, and replay it in later calls."""
        self.rank_outputs, self.warm_up_calls = self._create_graphed_function(), WARM_UP_CALLS + 1

    def _create_graphed_function(self) -> GraphedFunction[Tensor]:
        return GraphedFunction(self._run_and_rank, "the network", self.device, [self.network])

    def __call__(self, images: np.ndarray, min_score: float) -> list[Poses]:
        if isinstance(self.rank_outputs, GraphedFunction):
            by_image = _get_device_thread(self.device).submit(self._run_network, images, min_score).result()
        else:
            by_image = self._run_network(images, min_score)
        return [select_candidates(outputs, min_score, self.info.skeleton, self.needs_nms) for outputs in by_image]

    @torch.inference_mode()
    def _run_network(self, images: np.ndarray, min_score: float) -> list[AnchorOutputs]:
        run = self._run_sparsely if self.sparse_levels else self._run_densely
        return run(torch.from_numpy(images).to(self.device), min_score)

    def estimate_host_bytes(self, pixel_count: int) -> float:
        stem_width = next((len(weight) for weight in self.network.parameters() if weight.ndim == 4), 0)
        return estimate_activation_bytes(pixel_count, stem_width) if self.device.type == "cpu" else 0

    def compute_features(self, images: Tensor) -> FeatureMaps:
        if not self.bf16:
            return self.network.extract_features(images)
        with torch.autocast(self.device.type, torch.bfloat16):
            return {stride: features.float() for stride, features in self.network.extract_features(images).items()}

    def compute_head_output(self, images: Tensor) -> Any:
        return self.head(self.compute_features(images))

    def _run_sparsely(self, images: Tensor, min_score: float) -> list[AnchorOutputs]:
        assert isinstance(self.head, TowerHead)
        maps = self.compute_features(to_network_input(images))
        outputs = [self.head.run_towers("classes", maps).sigmoid()]
        outputs += [maps[level.stride].permute(0, 2, 3, 1) for level in self.sparse_levels]
        if (heatmaps := self.head.compute_heatmaps(maps)) is not None:
            outputs.append(heatmaps.contiguous())
        by_image = zip(*(output.numpy() for output in outputs), strict=True)
        return [run_sparse_head(self.sparse_levels, image_outputs, min_score) for image_outputs in by_image]

    def _run_densely(self, images: Tensor, min_score: float) -> list[AnchorOutputs]:
        keypoint_count = len(self.info.skeleton.names)
        by_image = select_passing_outputs(self.rank_outputs(images), keypoint_count, min_score)
        if self.head.has_heatmaps and any(has_unsnapped_anchors(scores) for _, scores, _ in by_image):
            by_image = select_passing_outputs(self._run_and_rank(images, snap_all=True), keypoint_count, min_score)
        if not self.fp16 or all(np.isfinite(column).all() for outputs in by_image for column in outputs):
            return by_image
        warnings.warn("FP16 overflowed in this model, so it continues in FP32.", stacklevel=1)
        self.fp16 = False
        for parameter, values in self._float32_weights.items():
            parameter.data = values.to(self.device)
        if isinstance(self.rank_outputs, GraphedFunction):
            self.rank_outputs = self._create_graphed_function()
        return self._run_densely(images, min_score)

    def _run_and_rank(self, images: Tensor, snap_all: bool = False) -> Tensor:
        """Return `rank_anchor_outputs` of a dense pass. Heads return float32 logits, so decoding is in float32."""
        with torch.autocast(self.device.type, torch.float16) if self.fp16 else nullcontext():
            output = self.compute_head_output(to_network_input(images))
        return rank_anchor_outputs(*(output.decode_all() if snap_all else output.decode()))

    @contextmanager
    def create_worker_pool(self) -> Iterator[Executor]:
        if self.device.type == "cuda":
            with limit_blas_threads(), ThreadPoolExecutor(GPU_WORKER_COUNT) as pool:
                yield pool if isinstance(self.rank_outputs, GraphedFunction) else _get_device_thread(self.device)
            return
        threads = torch.get_num_threads()
        try:
            with create_cpu_worker_pool(threads if self.device.type == "cpu" else 1, torch.set_num_threads) as pool:
                yield pool
        finally:
            torch.set_num_threads(threads)  # a worker's setting also becomes the default for new threads


@functools.cache
def _get_device_thread(device: torch.device) -> Executor:
    """Return the one thread that runs networks on `device`.

    cuDNN keeps its plans per thread, and a graph has one buffer for its input and one for its output.
    """
    return ThreadPoolExecutor(1, thread_name_prefix=f"posenet-{device}")


def _cast_weights_to_half(module: nn.Module) -> dict[nn.Parameter, Tensor]:
    """Cast in place the weights that autocast would cast on every call. Return their float32 values, on the CPU.

    Custom modules are skipped, since they may disable autocast.
    """
    float32_weights = {}
    if type(module) in (nn.Conv2d, nn.Linear):
        for parameter in module.parameters():
            if parameter.dtype == torch.float32:  # a shared layer is reached twice
                float32_weights[parameter], parameter.data = parameter.data.cpu(), parameter.data.half()
    elif type(module).__module__.partition(".")[0] in ("posenet", "timm", "torch"):
        for child in module.children():
            float32_weights |= _cast_weights_to_half(child)
    return float32_weights


def _build_sparse_levels(head: Head) -> list[Level]:
    def read_layer(name: str) -> Layer:
        return Layer.from_convolution(*(head.get_parameter(f"{name}.{key}").numpy() for key in ("weight", "bias")))

    if not can_run_sparsely(head):
        return []
    return [Level.from_layers(stride, read_layer, head.output_type.coding) for stride in head.strides]


def rank_anchor_outputs(boxes: Tensor, scores: Tensor, keypoints: Tensor) -> Tensor:
    """Return (B, A, values) rows, sorted by descending score. It never synchronises, so it can be captured."""
    top_scores, order = scores.amax(2, keepdim=True).sort(1, descending=True)  # NaN comes first
    values = torch.cat([boxes, scores, keypoints.flatten(2)], 2).take_along_dim(order, 1)
    return torch.cat([top_scores, order.float(), values], 2)


def select_passing_outputs(ranked: Tensor, keypoint_count: int, min_score: float) -> list[AnchorOutputs]:
    """Copy to the host only the rows above `min_score` or with a NaN score, and return them in anchor order."""
    counts = (ranked.shape[1] - (ranked[..., 0] <= min_score).sum(1)).tolist()
    rows = ranked[:, : max(counts)].cpu().numpy()
    return [_unpack_rows(image_rows[:count], keypoint_count) for image_rows, count in zip(rows, counts, strict=True)]


def _unpack_rows(rows: np.ndarray, keypoint_count: int) -> AnchorOutputs:
    rows = rows[rows[:, 1].argsort()]
    return rows[:, 2:6], rows[:, 6 : -3 * keypoint_count], rows[:, -3 * keypoint_count :].reshape(-1, keypoint_count, 3)


def fuse_convolutions(module: nn.Module, dtype: torch.dtype = torch.float32) -> None:
    """Run each convolution and its activation as one oneDNN call. Submodules remain, since blocks may access them."""
    for unit in module.modules() if is_fusion_supported() else ():
        if type(unit) is ConvNormAct and _can_fuse(unit):
            conv, activation = unit.conv, FUSED_ACTIVATIONS[type(unit.activation)]
            geometry = conv.padding, conv.stride, conv.dilation, conv.groups
            unit.forward = _FusedConv(conv.weight, conv.bias, geometry, activation, dtype)  # type: ignore[method-assign]


@functools.cache
def is_fusion_supported() -> bool:
    """Return whether this is an x86 CPU on which the private oneDNN operators exist and give a correct result."""
    if not torch.backends.mkldnn.is_available() or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return False
    weight, geometry = torch.ones(1, 1, 1, 1), ((0, 0), (1, 1), (1, 1), 1)
    try:
        output = _FusedConv(weight, torch.ones(1), geometry, "relu", torch.float32)(torch.tensor([[[[-3.0, 2.0]]]]))
    except AttributeError, RuntimeError, TypeError:
        return False
    return output.flatten().tolist() == [0, 3]


def _can_fuse(unit: ConvNormAct) -> bool:
    """Return False if a plugin has replaced or patched a layer of `unit`."""
    return (
        (type(unit.conv), type(unit.norm)) == (nn.Conv2d, nn.Identity)
        and type(unit.activation) in FUSED_ACTIVATIONS
        and unit.conv.padding_mode == "zeros"
        and not isinstance(unit.conv.padding, str)
        and "forward" not in vars(unit)
        and is_unpatched(*unit.children())
    )


class _FusedConv:
    """Calls the operators that torch.compile emits for a CPU, without its compile time or its need for a compiler."""

    def __init__(self, weight: Tensor, bias: Tensor | None, geometry: Any, activation: str, dtype: torch.dtype) -> None:
        self.weight, self.bias = weight, None if bias is None else bias.to(dtype)
        self.geometry, self.activation, self.dtype = geometry, activation, dtype
        self.packed_weight: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        ops = torch.ops.mkldnn
        if self.packed_weight is None:  # the layout is optimal for the first input's shape, and valid for any
            self.packed_weight = ops._reorder_convolution_weight(self.weight.to(self.dtype), *self.geometry, x.shape)
        arguments = self.packed_weight, self.bias, *self.geometry, self.activation
        return ops._convolution_pointwise(x.to(self.dtype), *arguments, [], "")
