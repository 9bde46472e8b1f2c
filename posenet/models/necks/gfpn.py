"""GFPN, the generalized feature pyramid (Jiang et al., 2022), in DAMO-YOLO's five-node form."""

import torch
from torch import Tensor, nn

from posenet.models.blocks.conv import ConvNormAct
from posenet.models.family import Channels, Family, FeatureMaps
from posenet.models.necks.pan import require_levels, upsample_2x


class Node(nn.Module):
    """Fuses a feature map with downsampled `finer` maps and an upsampled `coarser` map."""

    def __init__(self, family: Family, stride: int, width: int, finer: tuple[int, ...] = (), coarser: int = 0) -> None:
        super().__init__()
        self.down = nn.ModuleList(ConvNormAct(channels, channels, 3, 2) for channels in finer)
        self.fusion = family.build_fusion_block(width + sum(finer) + coarser, stride)

    def forward(self, lateral: Tensor, finer: tuple[Tensor, ...] = (), coarser: Tensor | None = None) -> Tensor:
        maps = [lateral, *(down(x) for down, x in zip(self.down, finer, strict=True))]
        return self.fusion(torch.cat(maps if coarser is None else [*maps, upsample_2x(coarser)], 1))


class Gfpn(nn.Module):
    def __init__(self, family: Family, inputs: Channels) -> None:
        super().__init__()
        self.channels = widths = {stride: family.width(stride) for stride in (8, 16, 32)}
        self.level_modules = {16: "top_down_p4", 8: "p3"}
        require_levels(inputs, list(widths))
        self.top_down_p5 = Node(family, 32, inputs[32], finer=(inputs[16],))
        self.top_down_p4 = Node(family, 16, inputs[16], finer=(inputs[8],), coarser=widths[32])
        self.p3 = Node(family, 8, inputs[8], coarser=widths[16])
        self.p4 = Node(family, 16, widths[16], finer=(widths[8],))
        self.p5 = Node(family, 32, widths[32], finer=(widths[16], widths[16]))

    def forward(self, maps: FeatureMaps) -> FeatureMaps:
        top_down_p5 = self.top_down_p5(maps[32], finer=(maps[16],))
        top_down_p4 = self.top_down_p4(maps[16], finer=(maps[8],), coarser=top_down_p5)
        p3 = self.p3(maps[8], coarser=top_down_p4)
        p4 = self.p4(top_down_p4, finer=(p3,))
        return {8: p3, 16: p4, 32: self.p5(top_down_p5, finer=(top_down_p4, p4))}
