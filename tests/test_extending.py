"""Run the examples in docs/extending.md verbatim."""

import contextlib
import re
import shlex
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import posenet
from posenet.checkpoints.storage import load_checkpoint
from posenet.data.transforms.base import TRANSFORMS
from posenet.exporting.verify import draw_sample_images
from posenet.inference.backends.base import load_backend
from posenet.losses.criterion import TERMS
from posenet.models.registry import BACKBONES, BLOCKS, HEADS
from tests.support import (
    CHECKOUT,
    assert_same_poses,
    get_error_message,
    read_history_without_timings,
    run_command,
    write_coco,
)

PAGE = (CHECKOUT / "docs/extending.md").read_text()
FILES = dict(re.findall(r"^`(mine/\S+)`[^\n]*:\n\n```\w+\n(.*?)```", PAGE, re.S | re.M))
COMMANDS = [shlex.split(line) for line in re.findall(r"^    python train.py ((?!-m).*)", PAGE, re.M)]
OVERRIDES = [argument for command in COMMANDS for argument in command if "=" in argument]
PLUGINS = [argument.removeprefix("plugins=") for argument in OVERRIDES if argument.startswith("plugins=")]
COMPONENT_OVERRIDES = [argument for argument in OVERRIDES if not argument.startswith("plugins=")]


@contextlib.contextmanager
def isolate_plugins():
    with contextlib.ExitStack() as stack:
        for registry in (BACKBONES, BLOCKS, HEADS, TERMS, TRANSFORMS):
            stack.enter_context(mock.patch.dict(registry))
        stack.enter_context(mock.patch.object(sys, "path", list(sys.path)))
        yield
    for plugin in PLUGINS:
        sys.modules.pop(Path(plugin).stem, None)


@pytest.mark.slow
def test_documented_plugins_train_resume_evaluate_and_export(tiny_options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    assert len(PLUGINS) == 4
    plugins = f"plugins={','.join(PLUGINS)}"
    arguments = ["--config-dir", "mine", plugins, *tiny_options, *COMPONENT_OVERRIDES, "epochs=2"]

    with isolate_plugins():
        run_command("train", *arguments, "out=uninterrupted")
        with (
            mock.patch.object(
                TRANSFORMS["shear"], "matrix", autospec=True, side_effect=TRANSFORMS["shear"].matrix
            ) as shear,
            mock.patch("posenet.training.callbacks.MetricsFile.on_epoch_end", side_effect=KeyboardInterrupt),
            pytest.raises(SystemExit),
        ):
            run_command("train", *arguments, "out=run")
    assert {call.args[0].max_shear for call in shear.call_args_list} == {0.3}
    assert "plugins=" in get_error_message("train", "resume=run")

    with isolate_plugins():
        run_command("train", "resume=run", plugins)
        history = read_history_without_timings(Path("run"))
        assert history == read_history_without_timings(Path("uninterrupted"))
        assert all(row["train/limbs"] > 0 and torch.tensor(row["val/limbs"]).isfinite() for row in history)
        network = load_checkpoint(Path("run/last.pt")).network
        assert [type(module).__name__ for module in (network.backbone, network.head)] == ["PlainBackbone", "SharedHead"]

    with isolate_plugins():
        metrics = posenet.evaluate("run/last.pt", plugins=PLUGINS, nms="box")
        assert metrics["coco"]["bbox"]["AP"] == pytest.approx(history[-1]["box/AP"])
        exported = posenet.export("run/last.pt", precision="fp32", static=True)
        images = draw_sample_images(1, (64, 64))
        (expected,) = load_backend(Path("run/last.pt"), "cpu", "auto")(images, -1)
    (actual,) = load_backend(exported, "cpu", "auto")(images, -1)
    assert_same_poses(actual, expected, pixels=0.01)


@pytest.mark.parametrize("keypoint_count", [1, 4])
def test_limb_term_trains_on_skeleton_without_edges(keypoint_count, tiny_network, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("limb_term.py").write_text(FILES["mine/limb_term.py"])
    data = write_coco(tmp_path, names=[f"point{index}" for index in range(keypoint_count)])
    options = [*tiny_network, f"data={data}", "imgsz=64", "epochs=1", "device=cpu", "terms.limbs={}", "out=run"]
    with isolate_plugins():
        run_command("train", "plugins=limb_term.py", *options)
    loss = read_history_without_timings(Path("run"))[0]["train/limbs"]
    assert loss > 0 if keypoint_count > 1 else loss == 0
