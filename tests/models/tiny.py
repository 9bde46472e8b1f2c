"""A minimal plugin backbone and neck, for tests that need a fast export."""

import torch
from torch import nn

from posenet.checkpoints.storage import Checkpoint
from posenet.models.network import NetworkSpec, PoseNetwork
from posenet.models.registry import BACKBONES, NECKS
from posenet.structures.model_info import ModelInfo
from posenet.structures.skeleton import COCO_SKELETON
from tests.support import calibrate_batch_norm, make_synthetic_inputs


class TinyBackbone(nn.Module):
    def __init__(self, family):
        super().__init__()
        self.channels = {8: 8, 16: 16}
        self.fine = nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.ReLU(inplace=True))
        self.coarse = nn.Conv2d(8, 16, 2, 2)

    def forward(self, images):
        fine = self.fine(images)
        return {8: fine, 16: self.coarse(fine)}


class NoNeck(nn.Identity):
    def __init__(self, family, channels):
        super().__init__()
        self.channels = channels


def make_tiny_checkpoint(monkeypatch, head="yolov8", blocks=None, classes=("person",)):
    monkeypatch.setitem(BACKBONES, "tiny", TinyBackbone)
    monkeypatch.setitem(NECKS, "none", NoNeck)
    torch.manual_seed(0)
    spec = NetworkSpec("yolov8", "n", {"name": "tiny"}, {"name": "none"}, blocks or {}, {"name": head})
    network = calibrate_batch_norm(PoseNetwork(spec, len(classes), 17), make_synthetic_inputs(4, (64, 64)))
    return Checkpoint(network, ModelInfo(COCO_SKELETON, classes, 64))
