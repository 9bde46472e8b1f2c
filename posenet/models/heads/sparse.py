"""Sparse heads: running the box and keypoint towers only at the anchor points whose score exceeds a threshold."""

from collections.abc import Callable
from typing import TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from posenet.models.blocks.conv import ConvNormAct, is_unpatched
from posenet.models.family import FeatureMaps
from posenet.models.heads.base import Head
from posenet.models.heads.heatmap import Decoded, HeatmapHead, HeatmapOutput, snap_top_anchors
from posenet.models.heads.layout import SPARSE_TOWERS
from posenet.models.heads.output import HeadOutput, Yolo26Output
from posenet.models.heads.snapping import HEATMAP_STRIDE
from posenet.models.heads.yolo import TowerHead

# The sparse paths reimplement these methods, or assume how they are combined.
ASSUMED_METHODS = ("forward", "run_towers", "get_tower", "compute_heatmaps")


def can_run_sparsely(head: Head) -> TypeGuard[TowerHead]:
    """Return whether the fused `head` computes exactly what the sparse paths do. A plugin may override any of it."""
    reference_type = HeatmapHead if head.has_heatmaps else TowerHead
    return (
        isinstance(head, TowerHead)
        and all(getattr(type(head), name) is getattr(reference_type, name) for name in ASSUMED_METHODS)
        and head.output_type in ((HeatmapOutput,) if head.has_heatmaps else (HeadOutput, Yolo26Output))
        and head.strides == sorted(head.strides)
        and is_unpatched(head)
        and all(_is_standard_tower(head.get_tower(stride, name)) for stride in head.strides for name in SPARSE_TOWERS)
    )


def _is_standard_tower(tower: nn.Module) -> bool:
    if type(tower) is not nn.Sequential or [name for name, _ in tower.named_children()] != ["0", "1", "2"]:
        return False
    *hidden_layers, output_layer = tower
    return _is_standard_convolution(output_layer, 1) and all(
        type(layer) is ConvNormAct
        and (type(layer.norm), type(layer.activation)) == (nn.Identity, nn.SiLU)
        and _is_standard_convolution(layer.conv, 3)
        for layer in hidden_layers
    )


def _is_standard_convolution(layer: nn.Module, kernel: int) -> bool:
    return (
        type(layer) is nn.Conv2d
        and layer.bias is not None
        and (layer.kernel_size, layer.padding, layer.padding_mode) == ((kernel,) * 2, (kernel // 2,) * 2, "zeros")
        and (layer.stride, layer.dilation, layer.groups) == ((1, 1), (1, 1), 1)
    )


def decode_confident_anchors(
    head: TowerHead, maps: FeatureMaps, min_score: Tensor, get_mask: Callable[[int], Tensor | None] = lambda _: None
) -> Decoded:
    """Return `head(maps).decode()` at anchor points above `min_score`, and only scores elsewhere, in ONNX operators.

    `get_mask(stride)` returns the (B, 1, H, W) mask that is 0 in a static export's padding, or None.
    """
    levels = [_decode_level(head, maps[stride], stride, min_score, get_mask(stride)) for stride in head.strides]
    boxes, scores, keypoints = (torch.cat(outputs, 1) for outputs in zip(*levels, strict=True))
    if (heatmaps := head.compute_heatmaps(maps)) is None:
        return boxes, scores, keypoints
    return snap_top_anchors(heatmaps, boxes, scores, keypoints, get_mask(HEATMAP_STRIDE))


def _decode_level(
    head: TowerHead, features: Tensor, stride: int, min_score: Tensor, valid_mask: Tensor | None
) -> Decoded:
    """Run the towers on the 5x5 receptive field of each confident anchor point, and scatter the results."""
    batch_size, _, height, width = features.shape
    class_logits = head.get_tower(stride, "classes")(features).flatten(2).mT.float()
    scores = class_logits.sigmoid()
    if valid_mask is not None:
        scores = scores * valid_mask.flatten(2).mT
    # The first anchor point is always selected, because runtimes handle empty tensors differently.
    is_selected = (scores.amax(2).flatten() > min_score) | (torch.arange(batch_size * height * width) == 0)
    coordinates = is_selected.view(batch_size, height, width).nonzero()
    torch._check(coordinates.shape[0] > 0)
    batch_indices, rows, columns = coordinates.unbind(1)
    flat_indices = (batch_indices * height + rows) * width + columns
    offsets = torch.arange(-2, 3)
    y, x = rows[:, None, None] + offsets[:, None], columns[:, None, None] + offsets
    is_inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    patch_indices = (flat_indices[:, None, None] + offsets[:, None] * width + offsets) * is_inside
    mask = is_inside[:, None].to(features.dtype)
    if valid_mask is not None:
        mask = mask * F.embedding(patch_indices, valid_mask.reshape(-1, 1)).permute(0, 3, 1, 2).to(mask.dtype)
    patches = F.embedding(patch_indices, features.permute(0, 2, 3, 1).flatten(0, 2)).permute(0, 3, 1, 2) * mask

    grid = (torch.stack([columns, rows], 1) + 0.5) * stride, torch.full((1, 1), float(stride))
    box, keypoints = (_run_tower(head.get_tower(stride, name), patches, mask) for name in SPARSE_TOWERS)
    output = head.output_type(box.unflatten(1, (4, -1)), class_logits, keypoints.unflatten(1, (-1, 3)), *grid)

    def to_dense(values: Tensor) -> Tensor:
        dense = values.new_zeros(batch_size * height * width, *values.shape[1:]).index_put((flat_indices,), values)
        return dense.unflatten(0, (batch_size, height * width))

    return to_dense(output.boxes()), scores, to_dense(output.keypoints())


def _run_tower(tower: nn.Module, patches: Tensor, mask: Tensor) -> Tensor:
    def run_unpadded(layer: nn.Module, x: Tensor) -> Tensor:
        return F.silu(F.conv2d(x, layer.get_parameter("conv.weight"), layer.get_parameter("conv.bias")))

    first, second, last = tower.children()
    # The mask reproduces the zero padding of the dense tower's second layer.
    return last(run_unpadded(second, run_unpadded(first, patches) * mask[..., 1:-1, 1:-1])).flatten(1).float()
