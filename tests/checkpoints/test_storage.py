import os
import subprocess
import sys

import pytest
import torch

from posenet.checkpoints.storage import load_checkpoint, read_checkpoint_bytes, save_checkpoint
from posenet.errors import UserError
from tests.support import make_random_checkpoint


@pytest.fixture(scope="module")
def checkpoint():
    return make_random_checkpoint("model=subway_lite", imgsz=64)


def test_save_and_load_round_trip_is_exact(checkpoint, tmp_path):
    save_checkpoint(tmp_path / "a.pt", checkpoint)
    loaded = load_checkpoint(tmp_path / "a.pt")
    assert loaded.info == checkpoint.info
    torch.testing.assert_close(loaded.network.state_dict(), checkpoint.network.state_dict(), rtol=0, atol=0)


def test_load_from_content_does_not_open_path(checkpoint, tmp_path):
    path = tmp_path / "a.pt"
    save_checkpoint(path, checkpoint)
    content = read_checkpoint_bytes(path)
    path.unlink()
    actual = load_checkpoint(path, content=content).network.state_dict()
    torch.testing.assert_close(actual, checkpoint.network.state_dict(), rtol=0, atol=0)
    with pytest.raises(UserError, match=r"a\.pt is corrupt"):
        load_checkpoint(path, content=content[:-100])
    with pytest.raises(UserError, match="no checkpoint file"):
        read_checkpoint_bytes(path)


@pytest.mark.slow
def test_checkpoint_loads_without_importing_posenet(trained_run):
    code = "import sys, torch; torch.load(sys.argv[1], weights_only=True); assert 'posenet' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, trained_run / "last.pt"], check=True)
    assert b"posenet." not in (trained_run / "last.pt").read_bytes()


def test_failed_write_preserves_existing_file(checkpoint, tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "a.pt").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        save_checkpoint(tmp_path / "a.pt", checkpoint)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize(
    "corrupt_bytes",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:5_000_000] + bytes(9) + data[5_000_009:],
    ],
    ids=["empty", "truncated", "bytes changed"],
)
def test_corrupt_file_is_rejected(checkpoint, tmp_path, corrupt_bytes):
    path = tmp_path / "a.pt"
    save_checkpoint(path, checkpoint)
    path.write_bytes(corrupt_bytes(path.read_bytes()))
    with pytest.raises(UserError, match=r"a\.pt is corrupt"):
        load_checkpoint(path)


def test_loading_does_not_call_pickled_functions(tmp_path):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    torch.save({"model": CreatesDirectory()}, tmp_path / "a.pt")
    with pytest.raises(UserError):
        load_checkpoint(tmp_path / "a.pt")
    assert not (tmp_path / "created").exists()


def test_newer_format_version_is_rejected(tmp_path):
    torch.save({"format": "posenet", "version": 99}, tmp_path / "a.pt")
    with pytest.raises(UserError, match="version 99, so upgrade"):
        load_checkpoint(tmp_path / "a.pt")
