"""Compare the fast paths on a device with the eager ones, time them beside Ultralytics, and write one report.

Each task is a process. Several warm up concurrently, as the cores and the GPU's memory allow, and each is timed while
the others are suspended. It needs no network and no installed posenet.
"""

import argparse
import contextlib
import json
import os
import platform
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import torch
from inputs import prepare_inputs
from rival import ProcessRunner
from tasks import READY_FILE, RESULT_FILE, RIVAL, START_FILE, list_tasks

from posenet.system.resources import count_usable_cores

EXCLUSIVE_TIMEOUT_SECONDS = 90
GPU_BYTES_PER_TASK = 6e9


class TaskProcess:
    def __init__(self, task, directory, inputs, environment):
        self.task, self.directory, self.start_time = task, directory, time.monotonic()
        directory.mkdir()
        request = json.dumps([task.function, inputs | task.options])
        with (directory / "log.txt").open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, Path(__file__).with_name("tasks.py"), request],
                cwd=directory,
                env=environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def send_signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)  # the group includes loader and compiler workers

    def is_done(self):
        return self.process.poll() is not None or (self.directory / RESULT_FILE).exists()

    def run_exclusively(self, others, deadline):
        for other in others:
            other.send_signal(signal.SIGSTOP)
        (self.directory / START_FILE).touch()
        while not self.is_done() and time.monotonic() < deadline:
            time.sleep(0.1)
        for other in others:
            other.send_signal(signal.SIGCONT)

    def finish(self):
        """End the process, and return its outcome."""
        is_done = self.is_done()
        if is_done:
            time.sleep(0.05)  # the result file is being closed
        self.send_signal(signal.SIGKILL)
        self.process.wait()
        print(f"{self.task.name}: ended after {time.monotonic() - self.start_time:.0f} s", flush=True)
        if (self.directory / RESULT_FILE).exists():
            return json.loads((self.directory / RESULT_FILE).read_text())
        log = (self.directory / "log.txt").read_text(errors="replace")[-3000:]
        return {"error": "failed" if is_done else "timed out", "log": log}


def select_next_task(pending, running, core_count, max_task_count):
    """Return the first pending task that fits beside the `running` ones, or None."""
    free_cores = core_count - sum(task.core_count for task in running)
    fitting = (task for task in pending if not running or task.core_count <= free_cores)
    return next(fitting, None) if len(running) < max_task_count else None


def run_tasks(tasks, start_process, max_task_count, deadline):
    """Yield (task, outcome) as each task ends."""
    pending, running = list(tasks), []
    try:
        while (pending or running) and time.monotonic() < deadline:
            while task := select_next_task(
                pending, [each.task for each in running], count_usable_cores(), max_task_count
            ):
                pending.remove(task)
                running.append(start_process(task))
            for process in list(running):
                if is_ready := (process.directory / READY_FILE).exists():
                    others = [other for other in running if other is not process]
                    process.run_exclusively(others, min(deadline, time.monotonic() + EXCLUSIVE_TIMEOUT_SECONDS))
                if is_ready or process.is_done():
                    running.remove(process)
                    yield process.task, process.finish()
            time.sleep(0.1)
        yield from ((process.task, process.finish()) for process in running)
        yield from ((task, {"error": "not started", "log": "Raise --minutes."}) for task in pending)
    finally:
        for process in running:
            process.send_signal(signal.SIGKILL)


def format_report(outcomes, inputs, device_name, seconds):
    """`outcomes` maps tasks to results. That of a timed task is its images per second in each round."""
    versions = f"torch {torch.__version__}, Python {platform.python_version()}, {count_usable_cores()} cores"
    lines = [
        f"# {device_name}\n",
        f"{versions}. {inputs['images']} at {inputs['imgsz']} px, batch {inputs['batch']}. It took {seconds:.0f} s.\n",
        "| check | result |\n|---|---|",
    ]
    for task, outcome in outcomes.items():
        if not task.variant:
            lines.append(f"| {task.workload} | {outcome.get('error') or 'passed: ' + outcome['result']} |")
    lines.append(f"\n| workload | variant | images per second: median (range) | ratio to {RIVAL}' best |")
    lines.append("|---|---|---|---|")
    timed = {task: outcome for task, outcome in outcomes.items() if task.variant}
    medians = {task: statistics.median(outcome["result"]) for task, outcome in timed.items() if "result" in outcome}
    for task, outcome in sorted(timed.items(), key=lambda item: item[0].name):
        rivals = [value for other, value in medians.items() if other.name.startswith(f"{task.workload}: {RIVAL}")]
        rounds = outcome.get("result")
        cell = f"{medians[task]:,.0f} ({min(rounds):,.0f} to {max(rounds):,.0f})" if rounds else outcome["error"]
        ratio = f"{medians[task] / max(rivals):.2f}" if rivals and rounds else ""
        lines.append(f"| {task.workload} | {task.variant} | {cell} | {ratio} |")
    for task, outcome in outcomes.items():
        if "error" in outcome:
            lines.append(f"\n## {task.name}: {outcome['error']}\n\n{textwrap.indent(outcome['log'], '    ')}")
    return "\n".join(lines) + "\n"


def parse_arguments():
    parser = argparse.ArgumentParser("gpu_check", description=__doc__)
    parser.add_argument("--assets", default="", help="without real data, prediction is skipped and drawings are used")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--out", type=Path, default=Path("gpu-check.md"))
    parser.add_argument("--minutes", type=float, default=9)
    parser.add_argument("--only", default="", help="run the tasks whose names contain this text")
    parser.add_argument("--skip", type=re.compile, help="skip the tasks whose names match this regular expression")
    parser.add_argument("--at-once", type=int, help="maximum number of concurrent tasks")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA device. --device=cpu runs the tasks at a small size.")
    if arguments.assets and not Path(arguments.assets, "data/coco-mini").is_dir():
        parser.error(f"{arguments.assets} has no data/coco-mini. See docs/development.md.")
    return arguments


def main():
    start_time, arguments = time.monotonic(), parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # tasks have their own sessions, so we must end them
    deadline = start_time + 60 * arguments.minutes - 10  # the imports are already over
    gpu = torch.cuda.get_device_properties(0) if arguments.device == "cuda" else None
    max_task_count = arguments.at_once or (max(int(gpu.total_memory / GPU_BYTES_PER_TASK), 1) if gpu else 2)
    tasks = [
        task
        for task in list_tasks(arguments.device, bool(arguments.assets))
        if arguments.only in task.name and not (arguments.skip and arguments.skip.search(task.name))
    ]
    outcomes = {}
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        inputs = prepare_inputs(directory, arguments.assets, arguments.device)
        environment = ProcessRunner(directory).environment | {"TORCHINDUCTOR_COMPILE_THREADS": "4"}

        def start_process(task):
            return TaskProcess(task, directory / f"task{tasks.index(task)}", inputs, environment)

        for task, outcome in run_tasks(tasks, start_process, max_task_count, deadline):
            outcomes[task] = outcome
            report = format_report(outcomes, inputs, gpu.name if gpu else "CPU", time.monotonic() - start_time)
            arguments.out.write_text(report, encoding="utf-8")
    failure_count = sum("error" in outcome for outcome in outcomes.values())
    print(f"{len(outcomes) - failure_count} of {len(tasks)} tasks passed. The report is {arguments.out}")
    sys.exit(bool(failure_count) or not outcomes)


if __name__ == "__main__":
    main()
