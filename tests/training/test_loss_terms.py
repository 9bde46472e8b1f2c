"""Custom loss terms and distillation in complete runs."""

import copy
import shutil
from dataclasses import replace

import msgspec
import pytest
import torch
from torch import nn

from posenet.checkpoints.storage import load_checkpoint, save_checkpoint
from posenet.errors import UserError
from posenet.losses.criterion import TERMS
from posenet.losses.distillation import match_teacher_poses
from posenet.structures.presets import COCO_NAMES
from posenet.structures.skeleton import COCO_SKELETON, Skeleton
from posenet.training.builder import build_teacher, build_trainer
from posenet.training.inputs import WeightFiles
from tests.losses.support import make_targets
from tests.support import build_settings, make_random_checkpoint, read_history_without_timings, run_command
from tests.training.support import assert_same_run, patch_before_step


class Brightness(nn.Module):
    """A loss term with parameters, a buffer and dropout, which reads the images and the feature maps."""

    def __init__(self, context, *, stride: int = 8):
        super().__init__()
        self.stride, self.regressor = stride, nn.Sequential(nn.Dropout(), nn.Linear(context.channels[stride], 1))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, output, batch, positives):
        self.calls += self.training
        predictions = self.regressor(output.maps[self.stride].mean((2, 3)))[:, 0]
        return (predictions - batch.images.mean((1, 2, 3))).square().mean()


@pytest.mark.slow
def test_custom_term_and_teacher_with_other_strides_resume_exactly(tiny_options, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(TERMS, "brightness", Brightness)
    teacher = tmp_path / "teacher.pt"
    save_checkpoint(teacher, make_random_checkpoint("model=yolo26", imgsz=64))
    options = [*tiny_options, "neck=efpn", "neck.rounds=1", "epochs=2", f"teacher={teacher}"]
    options += ["+terms.brightness={stride:16}", "+gains.brightness=2"]
    initial_weights = {}

    def record_state(step, number):
        if number == 0:
            initial_weights.update(copy.deepcopy(dict(step.criterion.named_parameters())))
        if number == 3:  # the first epoch is stored
            shutil.copytree(tmp_path / "uninterrupted", tmp_path / "interrupted")

    with monkeypatch.context() as patch:
        patch_before_step(patch, record_state)
        run_command("train", *options, f"out={tmp_path}/uninterrupted")
    assert "brightness" in capsys.readouterr().out
    run_command("train", f"resume={tmp_path}/interrupted")
    assert_same_run(tmp_path / "interrupted", tmp_path / "uninterrupted")
    row = read_history_without_timings(tmp_path / "uninterrupted")[-1]
    assert all(row[f"{split}/{name}"] > 0 for split in ("train", "val") for name in ("brightness", "teacher_maps"))

    with pytest.raises(UserError, match="added loss terms"):
        build_trainer(build_settings(*tiny_options), None, tmp_path / "uninterrupted/last.pt")
    teacher.unlink()
    monkeypatch.delitem(TERMS, "brightness")
    stored = load_checkpoint(tmp_path / "interrupted/last.pt").training["criterion"]
    assert stored["added.0.calls"] == 6 and len(initial_weights) == 6
    assert not any(torch.equal(stored[name], weight) for name, weight in initial_weights.items())
    assert sum(tensor.numel() for tensor in stored.values()) < 200_000  # the teacher's weights are not stored


def test_teacher_keypoints_are_matched_by_name(random_model, tmp_path):
    def load_teacher(path, skeleton):
        return build_teacher(build_settings(f"teacher={path}"), WeightFiles(), skeleton, torch.device("cpu"))

    checkpoint = load_checkpoint(random_model)
    reversed_info = msgspec.structs.replace(checkpoint.info, skeleton=Skeleton.from_names(COCO_NAMES[::-1]))
    save_checkpoint(tmp_path / "reversed.pt", replace(checkpoint, info=reversed_info))
    assert load_teacher(tmp_path / "reversed.pt", COCO_SKELETON).keypoint_indices == list(range(17))[::-1]
    with pytest.raises(UserError, match=r"no match for 1 of the data's 2 keypoints, such as tail"):
        load_teacher(random_model, Skeleton.from_names(("nose", "tail")))
    with pytest.raises(UserError, match="teacher: There is no checkpoint"):
        load_teacher(tmp_path / "missing.pt", COCO_SKELETON)


def test_each_instance_matches_teacher_pose_with_highest_iou_or_none():
    boxes = torch.tensor([[[0.0, 0, 40, 40], [0, 0, 40, 30], [50, 0, 90, 40], [0, 50, 40, 90]]])
    scores = torch.tensor([[[0.6], [0.9], [0.5], [0.01]]])
    keypoints = torch.arange(1.0, 5).view(1, 4, 1, 1).expand(1, 4, 17, 3)
    targets = make_targets([[50, 0, 90, 42], [0, 0, 40, 40], [0, 50, 40, 90], [70, 30, 99, 99]])
    assert match_teacher_poses(boxes, scores, keypoints, targets)[:, 0, 2].tolist() == [3, 1, 0, 0]
