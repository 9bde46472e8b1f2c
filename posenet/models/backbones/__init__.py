"""Backbones: modules with `forward(images) -> {stride: feature map}` and `channels`, their widths by stride."""
