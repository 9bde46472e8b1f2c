"""Convolution, BatchNorm and activation: the basic layer of all blocks."""

from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

NORM_EPS = 1e-3


class ConvNormAct(nn.Module):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel: int = 1,
        stride: int = 1,
        dilation: int = 1,
        groups: int = 1,
        activation: type[nn.Module] = nn.SiLU,
    ) -> None:
        super().__init__()
        padding = dilation * (kernel // 2)
        self.conv = nn.Conv2d(in_channels, out_channels, kernel, stride, padding, dilation, groups, bias=False)
        self.norm: nn.BatchNorm2d | nn.Identity = nn.BatchNorm2d(out_channels, eps=NORM_EPS, momentum=0.03)
        self.activation = activation(inplace=True) if activation in (nn.SiLU, nn.ReLU) else activation()

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.norm(self.conv(x)))

    def fuse_batch_norm(self) -> None:
        """Fuse the BatchNorm into the convolution for inference, unless either is customized."""
        is_standard = type(self).forward is ConvNormAct.forward and type(self.conv) is nn.Conv2d
        if is_standard and type(self.norm) is nn.BatchNorm2d and is_unpatched(self.conv, self.norm):
            self.conv, self.norm = fuse_conv_bn_eval(self.conv, self.norm), nn.Identity()


def is_unpatched(*modules: nn.Module) -> bool:
    """Return whether `modules` and their submodules have no forward hook and no per-instance `forward`."""
    layers = (layer for module in modules for layer in module.modules())
    return not any(layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer) for layer in layers)
