import multiprocessing
import os
import signal
import sys
import time
from types import ModuleType

import joblib.externals.loky  # noqa: F401 (it registers its start method)
import psutil
import pytest
import torch

from posenet.data.loader import _describe_worker_exit, map_in_workers
from posenet.errors import UserError

UNGUARDED_SCRIPT = """
import os, resource, torch

with open(__file__ + ".runs", "a") as runs:
    runs.write("once")

def make_batch(step):
    if step == 2:  # shared memory is a file, so this limit exhausts it
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    return (torch.full((1000,), step), torch.tensor(os.getpid()))
"""


@pytest.fixture
def use_joblib_start_method():
    method = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("loky", force=True)
    yield
    multiprocessing.set_start_method(method, force=True)


@pytest.mark.slow
def test_worker_runs_in_unguarded_script_under_joblib_and_reports_exhausted_shared_memory(
    tmp_path, monkeypatch, use_joblib_start_method, capfd
):
    script, main = tmp_path / "script.py", ModuleType("__main__")
    script.write_text(UNGUARDED_SCRIPT)
    main.__file__ = str(script)
    exec(UNGUARDED_SCRIPT, vars(main))
    monkeypatch.setitem(sys.modules, "__main__", main)

    stream = map_in_workers(main.make_batch, range(4), workers=1, pin_memory=False)
    (first, worker), (second, _) = next(stream), next(stream)
    assert (first[0], second[0]) == (0, 1) and worker != os.getpid()
    assert (tmp_path / "script.py.runs").read_text() == "once"
    assert sys.modules["__main__"] is main and multiprocessing.get_start_method() == "loky"
    with pytest.raises(UserError, match=r"^A loader worker ran out of shared memory.*--shm-size[^\n]*$"):
        next(stream)
    assert not psutil.pid_exists(int(worker))
    assert "Traceback" not in capfd.readouterr().err


def test_killed_worker_raises_a_one_line_error_at_the_next_fetch(capfd):
    stream = map_in_workers(lambda _: torch.tensor(os.getpid()), range(100), workers=1, pin_memory=False)
    worker = psutil.Process(int(next(stream)))
    worker.kill()
    while worker.status() != psutil.STATUS_ZOMBIE:  # as in a step, where torch's signal handler would raise
        time.sleep(0.05)
    time.sleep(0.2)
    with pytest.raises(UserError, match=r"^A loader worker was killed.*memory.*workers=[^\n]*$"):
        list(stream)
    assert "Traceback" not in capfd.readouterr().err
    assert callable(signal.getsignal(signal.SIGCHLD))  # torch's handler is restored for other loaders


@pytest.mark.slow
def test_workers_stop_while_the_traceback_of_a_failed_fetch_is_retained():
    stream = map_in_workers(lambda step: torch.tensor(os.getpid() // (1 - step)), range(4), workers=1, pin_memory=False)
    worker_pid = int(next(stream))
    with pytest.raises(ZeroDivisionError) as error_info:
        next(stream)
    assert error_info.tb is not None and not psutil.pid_exists(worker_pid)


@pytest.mark.parametrize(
    ("exit_code", "cause"), [(-signal.SIGBUS, "shared memory"), (-signal.SIGSEGV, "SIGSEGV"), (3, "exit status 3")]
)
def test_worker_exit_message_names_the_cause(exit_code, cause):
    assert cause in _describe_worker_exit(exit_code)
