"""Checkpoints are rejected if the source of their plugins has changed since training."""

import csv
import sys
from pathlib import Path
from unittest import mock

import pytest

import posenet
from posenet.checkpoints.storage import ALLOW_CHANGED_PLUGINS_VARIABLE, hash_factories
from posenet.config.plugins import hash_module, import_plugins
from posenet.losses.criterion import TERMS
from posenet.models.registry import BLOCKS
from tests.support import edit_json, get_error_message, run_command, write_coco

BLOCK = """
from torch import nn
from posenet.models.registry import BLOCKS
from scaling_helper import FACTOR

class Scaling(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 1)

    def forward(self, x):
        return x + FACTOR * self.conv(x)

BLOCKS["scaling"] = Scaling
"""
TERM = """
from torch import nn
from posenet.losses.criterion import TERMS

class Constant(nn.Module):
    def forward(self, output, batch, positives):
        return batch.progress * 0 + 1

TERMS["constant"] = lambda context: Constant()
"""
TRAIN = ["--config-dir", ".", "data=labels.json", "scale=n", "imgsz=64", "epochs=1", "device=cpu"]
PLUGIN = "plugins=scaling_block.py"


@pytest.fixture(autouse=True)
def plugin_project(tmp_path, monkeypatch, disable_report_page):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    write_coco(tmp_path)
    files = {"scaling_block.py": BLOCK, "scaling_helper.py": "FACTOR = 0.1", "constant_term.py": TERM}
    files |= {"patching.py": "RATE = 1", "block/scaling.yaml": "{name: scaling, site: neck.p3}"}
    Path("block").mkdir()
    for name, text in files.items():
        Path(name).write_text(text)
    with mock.patch.dict(BLOCKS), mock.patch.dict(TERMS):
        yield
    for name in files:
        sys.modules.pop(Path(name).stem, None)
    import_plugins([])


def edit_file(name, old, new):
    assert old in Path(name).read_text()
    Path(name).write_text(Path(name).read_text().replace(old, new))


def import_and_hash():
    import_plugins("scaling_block.py")
    return hash_factories({"block": BLOCKS["scaling"], "dwr": BLOCKS["dwr"]})


def test_hash_covers_code_and_local_imports_but_not_comments():
    original = import_and_hash()
    assert original == {"block": "dc0faaa32aad1283"}  # checkpoints store it, so it must not change between releases
    edit_file("scaling_block.py", "class Scaling", "# A comment.\n\nclass Scaling")
    assert import_and_hash() == original
    edit_file("scaling_helper.py", "0.1", "0.25")
    assert hash_module("scaling_block") == original["block"]  # the code that is loaded
    assert import_and_hash() != original
    assert sys.modules["scaling_block"].FACTOR == 0.25


def test_notebook_class_is_hashed_by_its_methods():
    def hash_class(factor):
        namespace = {"__name__": "__main__"}
        exec(f"class Block:\n    def forward(self, x):\n        return x * {factor}", namespace)
        return hash_factories({"block": namespace["Block"]})

    assert hash_class(0.5) == hash_class(0.5) != hash_class(0.25)


@pytest.mark.slow
def test_every_command_rejects_weights_whose_block_was_edited(monkeypatch):
    run_command("train", *TRAIN, PLUGIN, "block=scaling", "out=run")
    Path("run/best.pt").rename("copy.pt")
    edit_file("scaling_block.py", "x + FACTOR", "x - FACTOR")
    for command, *overrides in (
        ("evaluate", "ckpt=copy.pt", "data=labels.json"),
        ("export", "ckpt=copy.pt"),
        ("predict", "ckpt=copy.pt", "source=0.jpg"),
        ("train", "resume=run", "epochs=2"),
        ("train", *TRAIN, "teacher=copy.pt"),
    ):
        assert "plugin source of block has changed" in get_error_message(command, *overrides, PLUGIN)
    with pytest.raises(posenet.UserError, match=ALLOW_CHANGED_PLUGINS_VARIABLE):
        posenet.load("copy.pt")
    run_command("train", *TRAIN, PLUGIN, "init=copy.pt", "out=again")
    posenet.load("again/best.pt")
    monkeypatch.setenv(ALLOW_CHANGED_PLUGINS_VARIABLE, "1")
    posenet.load("copy.pt")


@pytest.mark.slow
def test_sweep_retrains_only_jobs_with_edited_plugin(capsys):
    sweep = ["-m", *TRAIN, PLUGIN, "block=none,scaling", "out=sweep"]
    run_command("train", *sweep)
    edit_file("scaling_helper.py", "0.1", "0.25")
    edit_json(Path("sweep/block-none/inputs.json"), lambda inputs: inputs["provenance"].update(version="0.0.1"))
    capsys.readouterr()
    run_command("train", *sweep)
    output = capsys.readouterr().out
    assert output.count("Already finished") == 1 and "block-none\nIt was trained by posenet 0.0.1" in output
    assert len(list(Path().glob("sweep/block-scaling*/best.pt"))) == 2
    with Path("sweep/report.csv").open(encoding="utf-8") as file:
        rows = [(row["seeds"], "has changed" in row["problems"]) for row in csv.DictReader(file)]
    assert rows == [("1", False), ("1", False), ("0", True)]


@pytest.mark.slow
def test_edited_term_blocks_resume_and_edited_patch_also_blocks_evaluation():
    plugins = "plugins=constant_term.py,patching.py"
    run_command("train", *TRAIN, plugins, "terms.constant={}", "out=run")
    edit_file("constant_term.py", "+ 1", "+ 2")
    assert "term.constant has changed" in get_error_message("train", "resume=run", "epochs=2", plugins)
    posenet.load("run/best.pt")
    del sys.modules["patching"]
    assert "with the plugin patching" in get_error_message("train", "resume=run", "plugins=constant_term.py")
    edit_file("patching.py", "1", "2")
    assert "plugins.patching has changed" in get_error_message("evaluate", "ckpt=run/best.pt", plugins)
