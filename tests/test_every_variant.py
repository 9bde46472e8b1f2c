"""Every backbone, neck, head, block and loss, through a training step and an FP16 export."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

from posenet.data.loader import Batch
from posenet.exporting.tracing import export_onnx
from posenet.exporting.verify import draw_sample_images
from posenet.inference.backends.onnx_backend import OnnxBackend
from posenet.models.network import to_network_input
from posenet.structures.model_info import ModelInfo
from posenet.structures.skeleton import COCO_SKELETON
from posenet.structures.targets import Targets
from posenet.training.step import TrainStep
from tests.support import LOSS_OPTIONS, build_settings, build_test_network, list_group_choices, make_random_checkpoint

# The two backbones that neither paper compares are paired with one neck each.
PAIRS = [
    *((f"backbone={b}", f"neck={n}") for b in ("c2f", "emrf", "yolo11") for n in list_group_choices("neck")),
    ("backbone=yolo26", "neck=pan", "head=yolo26"),
    ("backbone=timm", "backbone.model=test_resnet", "neck=bifpn", "head=yolov8"),
]
PAIRS[2] += ("head=heatmap",)
BLOCKS = [
    (f"{group}={choice}",)
    for group in ("dwr", "ortho", "hferb", "mfeb")
    for choice in list_group_choices(group)
    if choice != "disabled"
]
# Each pair takes one of the losses and one of the blocks.
VARIANTS = [
    (*pair, *block, loss) for pair, block, loss in zip(PAIRS, itertools.cycle(BLOCKS), itertools.cycle(LOSS_OPTIONS))
]


# Each export takes seconds, so these cover every component once and not every pair.
EXPORTED = [VARIANTS[index] for index in (1, 2, 3, 4, 11, 12, 13)]


def test_variants_cover_every_choice():
    components = [f"{group}={choice}" for group in ("backbone", "neck", "head") for choice in list_group_choices(group)]
    assert set(itertools.chain(*EXPORTED)) >= {*components, *itertools.chain(*BLOCKS)}
    assert set(itertools.chain(*VARIANTS)) >= set(LOSS_OPTIONS)


@pytest.mark.parametrize("options", EXPORTED, ids=" ".join)
@pytest.mark.slow
def test_export_matches_network_outputs(options, tmp_path):
    """Compare with the unfused network, on images that the export's verification does not use."""
    checkpoint = make_random_checkpoint(*options, imgsz=128, norm_bias=3.0)
    network, path, images = checkpoint.network, tmp_path / "a.onnx", draw_sample_images(4, (128, 128))[2:]
    export_onnx(replace(checkpoint, network=network.to_fused().half().float()), path, "fp16", (1, 128, 128))
    backend = OnnxBackend(path)
    with torch.no_grad():
        maps = network.extract_features(to_network_input(torch.from_numpy(images)))
        expected = network.get_prediction_head(nms_free=False)(maps).decode()[2].numpy()
    between_images = np.abs(expected[0] - expected[1]).mean()
    for image, keypoints in zip(images, expected, strict=True):
        assert np.abs(backend(image[None], -1)[0].keypoints - keypoints).mean() < between_images / 10


@pytest.mark.parametrize("options", VARIANTS, ids=" ".join)
def test_training_step_gives_every_parameter_a_gradient(options):
    network, info = build_test_network("scale=n", *options), ModelInfo(COCO_SKELETON, ("person",), 128)
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.weight.data.fill_(1)  # a ResNet starts some at 0, which zeroes the first step's gradients
    settings = build_settings("scale=n", "recipe=yolov8", "amp=false", "schedule.warmup_epochs=0", *options)
    step = TrainStep(network, info, settings, 10, torch.device("cpu"), [])
    names_with_gradients = set()
    for name, parameter in network.named_parameters():
        parameter.register_hook(lambda gradient, name=name: names_with_gradients.add(name) if gradient.any() else None)
    # Initial boxes span 15 strides, or 4 in YOLO26, so each level is assigned one instance.
    half_sides = torch.tensor([[(2 if "head=yolo26" in options else 7.5) * stride] for stride in network.head.strides])
    count = len(half_sides)
    boxes = 64 + half_sides * torch.tensor([-1, -1, 1, 1])
    keypoints = torch.tensor([60.0, 70, 2]).repeat(count, 17, 1)
    targets = Targets(torch.arange(count), boxes, torch.zeros(count, dtype=torch.long), keypoints)
    step(Batch(torch.from_numpy(draw_sample_images(count, (128, 128))), targets), 0)
    assert step.meter.read().batches == 1  # the loss was finite
    assert names_with_gradients == dict(network.named_parameters()).keys()
