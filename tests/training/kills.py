"""A training process that signals itself at an exact point, so that no test depends on timing."""

import itertools
import os
import signal
import sys
from pathlib import Path

import torch._dynamo  # noqa: F401 - optimisers import it on first use, which takes seconds

import posenet.experiments.sweep  # noqa: F401
from posenet.training.step import TrainStep
from tests.support import CHECKOUT, run_command


def signal_before_call(owner, method_name, call_counter, call_index, signal_number):
    method = getattr(owner, method_name)

    def count_and_call(*arguments):
        if next(call_counter) == call_index:
            signal.raise_signal(signal_number)
        return method(*arguments)

    setattr(owner, method_name, count_and_call)


def train_until_killed(overrides, event_index):
    """An event is a step, or the fsync or rename of a file. None kills halfway through writing last.pt."""
    write_bytes, call_counter = Path.write_bytes, itertools.count()

    def write_half(path, content):
        if path.name != ".last.partial.pt":
            return write_bytes(path, content)
        write_bytes(path, content[: len(content) // 2])
        return signal.raise_signal(signal.SIGKILL)

    if event_index is None:
        Path.write_bytes = write_half
    for owner, method_name in ((TrainStep, "__call__"), (os, "fsync"), (Path, "replace")):
        signal_before_call(owner, method_name, call_counter, event_index, signal.SIGKILL)
    run_command("train", *overrides)


def build_signalled_command(signal_number, step_index, overrides):
    """Return a command line that trains, and receives the signal before the process's step `step_index`."""
    code = f"import sys; sys.path.insert(0, {str(CHECKOUT)!r}); from tests.training.kills import main; main()"
    return [sys.executable, "-c", code, str(int(signal_number)), str(step_index), *overrides]


def main():
    signal_number, step_index, *overrides = sys.argv[1:]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell job inherits SIG_IGN
    signal_before_call(TrainStep, "__call__", itertools.count(), int(step_index), int(signal_number))
    run_command("train", *overrides)
