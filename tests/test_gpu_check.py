"""The parts of `make gpu-check` that need no device: its copy for Python 3.12, its environment and its scheduling."""

import ast
import os
import runpy
import sys
from pathlib import Path
from unittest import mock

from tests.support import CHECKOUT

ENTRY_POINT = runpy.run_path(str(CHECKOUT / "benchmarks/gpu_check/__main__.py"))


def test_copy_parses_as_python_3_12_with_postponed_annotations(tmp_path):
    paths = list(ENTRY_POINT["copy_for_older_python"](tmp_path).rglob("*.py"))
    assert len(paths) > 100
    for path in paths:
        source = path.read_text(encoding="utf-8")
        tree = ast.parse(source, str(path), feature_version=(3, 12))
        assert "from __future__ import annotations" in source or not any(
            isinstance(node, ast.FunctionDef | ast.ClassDef) for node in tree.body
        ), path


def test_tasks_inherit_the_callers_pythonpath(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", "relative_site")
    with mock.patch("subprocess.call") as call:
        ENTRY_POINT["run_check"](tmp_path)
    expected = [tmp_path, tmp_path / "benchmarks", Path("relative_site").absolute()]
    assert call.call_args.kwargs["env"]["PYTHONPATH"].split(os.pathsep) == list(map(str, expected))


def test_concurrent_tasks_fit_the_cores(monkeypatch):
    for directory in ("benchmarks", "benchmarks/gpu_check"):
        monkeypatch.syspath_prepend(CHECKOUT / directory)
    runner = runpy.run_path(str(CHECKOUT / "benchmarks/gpu_check/runner.py"))
    pending, running = runner["list_tasks"]("cuda", True), []
    for name in ("inputs", "rival", "tasks"):
        del sys.modules[name]
    while task := runner["select_next_task"](pending, running, 16, 100):
        running.append(pending.pop(pending.index(task)))
    assert sum(task.core_count for task in running) == 16
    assert 1 <= sum(task.workload.startswith("training") for task in running) <= 4
    assert runner["select_next_task"](pending, [], 1, 1) is pending[0]
