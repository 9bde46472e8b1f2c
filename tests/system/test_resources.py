import pytest

from posenet.system import resources


@pytest.fixture
def write_cgroups(tmp_path, monkeypatch):
    def write_files(membership, files):
        for name, content in (files | {"membership": membership}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    return write_files


@pytest.mark.parametrize("path", ["cpu.max", "job/cpu.max"])
@pytest.mark.parametrize(("quota", "expected"), [("max 100000", 6), ("250000 100000", 3), ("900000 100000", 6)])
def test_affinity_and_cgroup_quota_limit_the_core_count(write_cgroups, monkeypatch, path, quota, expected):
    write_cgroups("0::/job/step", {path: quota})
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(6)), raising=False)
    assert resources.count_usable_cores() == expected


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 1000}),
        ("3:cpu:/other\n2:memory:/job/step", {"memory/job/memory.limit_in_bytes": 1000}),
    ],
    ids=["v2", "v1"],
)
def test_ancestor_cgroup_limits_the_available_memory(write_cgroups, membership, files):
    write_cgroups(membership, files)
    assert resources.read_memory_limits() == [1000]
    assert resources.get_available_bytes() == 0
