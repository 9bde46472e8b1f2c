import shutil

import pytest
import torch

from posenet.checkpoints.storage import load_checkpoint
from tests.support import get_error_message, read_history_without_timings, run_command
from tests.training.support import build_step, patch_before_step


@pytest.mark.parametrize(("factor", "reason"), [(torch.nan, "no longer finite"), (1e8, "the loss grew")])
def test_diverged_epoch_is_not_saved(tiny_options, tmp_path, monkeypatch, capsys, factor, reason):
    def corrupt_weights(step, number):
        if number == 4:
            step.network.head.stride8.classes[2].weight.data.mul_(factor)

    patch_before_step(monkeypatch, corrupt_weights)
    message = get_error_message("train", *tiny_options, f"out={tmp_path}")
    assert reason in message and f"resume={tmp_path} optimizer.lr=0.001" in message
    assert "Continue with" not in capsys.readouterr().out
    stored = load_checkpoint(tmp_path / "last.pt").training
    assert len(stored["history"]) == 1
    assert stored["network"]["head.stride8.classes.2.weight"].abs().max() < 1


def test_single_overflow_skips_one_update(tiny_options, tmp_path, monkeypatch, capsys):
    hooks = []

    def overflow_once(step, number):
        if number == 1:
            hooks.append(step.network.backbone.stem.register_forward_hook(lambda _, __, x: x * torch.inf))
        elif hooks:
            hooks.pop().remove()

    patch_before_step(monkeypatch, overflow_once)
    run_command("train", *tiny_options, "epochs=1", f"out={tmp_path}")
    assert "Skipped 1 updates" in capsys.readouterr().out
    assert all(value.isfinite().all() for value in load_checkpoint(tmp_path / "last.pt").network.state_dict().values())


@pytest.mark.slow
def test_divergence_hint_fixes_high_learning_rate_with_frozen_statistics(tiny_options, random_model, tmp_path):
    data = [option for option in tiny_options if option.startswith("data")]
    options = [*data, f"init={random_model}", "recipe=default", "imgsz=64", "batch=2", "epochs=2", "loaded.lr_share=1"]
    options += ["loaded.update_statistics=false", "val_every=2"]
    message = get_error_message("train", *options, f"out={tmp_path}/first")
    hint = message.split("Start a new run with: ")[1].splitlines()[0].split()
    assert "loaded.update_statistics=true" in hint
    run_command("train", *options[:-2], *hint, f"out={tmp_path}/second")
    assert read_history_without_timings(tmp_path / "second")[-1]["train/visibility"] < 1


@pytest.mark.parametrize(
    ("option", "updated"),
    [("seed=0", []), ("loaded.lr_share=1", ["backbone", "head"]), ("loaded.at_full_rate=[head]", ["head"])],
)
def test_pretrained_statistics_are_frozen_only_at_low_learning_rate(option, updated):
    network = build_step(option, pretrained=["backbone", "head"]).network
    norms = {"backbone": network.backbone.stem.norm, "head": network.head.stride8.box[0].norm}
    assert [name for name, norm in norms.items() if norm.training] == updated


def test_resume_rejects_diverged_checkpoint_of_earlier_release(trained_run, tmp_path):
    directory = shutil.copytree(trained_run, tmp_path / "run")
    content = torch.load(directory / "last.pt")
    for key in ("hidden", "first_loss"):
        del content["training"][key]
    content["training"]["criterion"] = {"box_loss.mean_loss": torch.ones(())}
    for row in content["training"]["history"]:
        row["train/visibility"] = 1e11
    torch.save(content, directory / "last.pt")
    message = get_error_message("train", f"resume={directory}")
    assert "last.pt contains the diverged epoch" in message and "resume=" not in message
