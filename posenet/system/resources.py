"""The CPU cores and memory available to this process, and the tuning of its memory management."""

import atexit
import ctypes
import gc
import math
import os
import platform
import sys
from pathlib import Path

CGROUP_ROOT, CGROUP_MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # mallopt parameters
NANOBIND_PACKAGES = frozenset({"onnx", "triton"})


def count_usable_cores() -> int:
    """Return the core count within the CPU affinity (Slurm, taskset) and the cgroup quotas (containers)."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = map(str.split, _read_cgroup_files("", "cpu.max"))
    return min([core_count, *(math.ceil(int(quota) / int(period)) for quota, period in quotas if quota != "max")])


def get_available_bytes() -> int:
    """Return the free memory, within the limits of the container or batch job and of `ulimit -v`."""
    import psutil  # deferred, since most commands do not need it

    process = psutil.Process()
    usage = process.memory_info()
    headrooms = [psutil.virtual_memory().available, *(limit - usage.rss for limit in read_memory_limits())]
    if psutil.LINUX and (address_limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        headrooms.append(address_limit - usage.vms)
    return max(min(headrooms), 0)


def read_memory_limits() -> list[int]:
    """Return the memory limits, in bytes, of this process's cgroup and of its ancestors."""
    limits = _read_cgroup_files("", "memory.max") + _read_cgroup_files("memory", "memory.limit_in_bytes")
    return [int(limit) for limit in limits if limit.isdigit()]


def _read_cgroup_files(controller: str, file_name: str) -> list[str]:
    """Return the content of `file_name` in this process's cgroup and its ancestors. `controller` is "" in cgroup v2."""
    lines = CGROUP_MEMBERSHIP.read_text().splitlines() if CGROUP_MEMBERSHIP.exists() else []
    groups = [Path(path.lstrip("/")) for _, name, path in (line.split(":", 2) for line in lines) if name == controller]
    paths = [CGROUP_ROOT / controller / level / file_name for group in groups for level in (group, *group.parents)]
    return [path.read_text().strip() for path in paths if os.access(path, os.R_OK)]


def tune_allocator() -> None:
    """Make glibc retain freed memory. By default it unmaps large arrays, and the page faults slow prediction."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 32 * 2**20)  # the maximum
        libc.mallopt(M_TRIM_THRESHOLD, 512 * 2**20)


def raise_gc_threshold() -> None:
    """Collect garbage less often. The default threshold traverses torch's objects many times during its import."""
    gc.set_threshold(50_000)
    atexit.register(_skip_final_collection)


def _skip_final_collection() -> None:
    """Spare the interpreter's exit a traversal of every object, unless nanobind would report them as leaked."""
    if NANOBIND_PACKAGES.isdisjoint(sys.modules):
        gc.freeze()
