"""Weight names and keypoint coding of the YOLO heads. The ONNX backend imports this, so it must not import torch."""

import re

from posenet.config.schema import Settings

SPARSE_TOWERS = ("box", "keypoints")
TOWER_WEIGHT = re.compile(r"network\.head\.stride(\d+)\.(box|keypoints)\.")  # in an exported graph
HEATMAP_WEIGHT = "network.head.heatmaps.output.weight"


class KeypointCoding(Settings, frozen=True):
    """A keypoint's offset from its anchor point is `gain * logit + shift` strides."""

    gain: float
    shift: float


YOLOV8_CODING, YOLO26_CODING = KeypointCoding(2.0, -0.5), KeypointCoding(1.0, 0.0)


def list_tower_layer_names(stride: int) -> list[list[str]]:
    """Return each sparse tower's layer paths in the head: two 3x3 convolutions, each followed by SiLU, and a 1x1."""
    return [[f"stride{stride}.{tower}.{layer}" for layer in ("0.conv", "1.conv", "2")] for tower in SPARSE_TOWERS]
