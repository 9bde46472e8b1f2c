"""A successful command ends with its result, without warnings or leak reports on stderr."""

import subprocess
import sys

import pytest

from tests.support import CHECKOUT


@pytest.mark.slow
def test_successful_commands_write_nothing_to_stderr(tiny_options, tmp_path):
    commands = [
        ["train", *tiny_options, "epochs=1", "out=run"],
        ["export", "ckpt=run/best.pt"],
        ["evaluate", "ckpt=run/best.onnx", "out=scores"],
        ["predict", "ckpt=run/best.pt", "source=scores/predictions.png"],
    ]
    for name, *overrides in commands:
        command = [sys.executable, CHECKOUT / f"{name}.py", *overrides]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert (name, result.returncode, result.stderr) == (name, 0, "")
