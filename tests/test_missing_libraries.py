import os
import subprocess
import sys

import pytest

from tests.support import CHECKOUT


@pytest.mark.parametrize(
    "arguments",
    [
        ("-c", "import posenet"),
        *((f"{name}.py", "--help") for name in ("check", "train", "evaluate", "export", "predict", "report")),
    ],
)
def test_missing_libgl_error_names_package_to_install(tmp_path, arguments):
    (tmp_path / "cv2.py").write_text("raise ImportError('libGL.so.1: cannot open shared object file: No such file')")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    result = subprocess.run([sys.executable, *arguments], cwd=CHECKOUT, env=environment, capture_output=True, text=True)
    line = result.stderr.splitlines()[-1]
    assert result.returncode == 1
    assert all(word in line for word in ("libGL.so.1", "apt-get install libgl1", "opencv-python-headless"))
