"""The tasks of the check, and the entry point of the process that runs one of them in its working directory."""

import importlib
import json
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import torch

from posenet.system.resources import raise_gc_threshold, tune_allocator

RIVAL = "Ultralytics"
READY_FILE, START_FILE, RESULT_FILE = "ready", "start", "result.json"
LOADER_CORES = 4  # of a task that starts loader workers; they are idle while it waits


@dataclass(frozen=True)
class Task:
    workload: str
    variant: str  # empty for a check
    function: str  # as module.name
    options: dict = field(default_factory=dict, compare=False)
    core_count: int = 1  # reserved while the task runs

    @property
    def name(self):
        return f"{self.workload}: {self.variant or 'check'}"


def list_tasks(device, has_assets):
    """Return the tasks in starting order. Those that compile take minutes, so they start first."""
    is_cuda = device == "cuda"
    checks = [
        ("compiled steps equal eager ones", "check_compiled_steps", {"compile": True}, True),
        ("ee_yolov8 trains, evaluates and exports, compiled", "check_commands", {"compile": True}, has_assets),
        ("replayed steps equal eager ones", "check_replayed_steps", {}, is_cuda),
        ("every model's step is captured", "check_captured_models", {}, is_cuda),
        ("uploaded and jittered batches equal the loader's", "check_uploads", {}, True),
        ("16-bit losses are near float32's", "check_mixed_precision", {}, True),
        ("a resumed run equals an uninterrupted one", "check_resuming", {}, True),
        ("replayed predictions equal eager ones", "check_replayed_predictions", {}, has_assets and is_cuda),
        ("prediction keeps the CPU's AP", "check_accuracy", {"exported": False}, has_assets),
        ("an FP16 export keeps the CPU's AP", "check_accuracy", {"exported": True}, has_assets),
    ]
    tasks = [Task(name, "", f"checks.{function}", options) for name, function, options, applies in checks if applies]
    libraries = {"posenet": "throughput.time_posenet", RIVAL: "throughput.time_ultralytics"}
    graph_variants = [("posenet", ", graphs", {"graphs": True})] if is_cuda else []
    for scale in "ns" if is_cuda else "n":
        variants = [(library, "", {}) for library in libraries] + graph_variants
        variants += [("posenet", ", graphs, Muon", {"recipe": "default", "graphs": True})]
        variants += [
            (library, ", compiled", {"compile": True, "graphs": True}) for library in libraries if scale == "n"
        ]
        for library, suffix, overrides in variants:
            options = {"scale": scale, "compile": False, "graphs": False, "recipe": "yolov8"} | overrides
            function = f"{libraries[library]}_training"
            tasks.append(Task(f"training yolov8{scale}", library + suffix, function, options, LOADER_CORES))
    for workload in ("image", "video", "evaluation") if has_assets else ():
        for library, suffix, overrides in [(library, "", {}) for library in libraries] + graph_variants:
            tasks.append(
                Task(workload, library + suffix, f"{libraries[library]}_{workload}", {"graphs": False} | overrides)
            )
    return sorted(tasks, key=lambda task: not task.options.get("compile"))


def wait_until_exclusive(device):
    """Report that the warm-up is over, and return once the runner has suspended every other task."""
    get_synchronized_time(device)
    Path(READY_FILE).touch()
    while not Path(START_FILE).exists():
        time.sleep(0.05)


def get_synchronized_time(device):
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


if __name__ == "__main__":
    function, options = json.loads(sys.argv[1])
    module_name, function_name = function.split(".")
    if "posenet" in function_name:  # as the commands do
        tune_allocator()
        raise_gc_threshold()
    result = getattr(importlib.import_module(module_name), function_name)(SimpleNamespace(**options))
    Path(RESULT_FILE).write_text(json.dumps({"result": result}))
