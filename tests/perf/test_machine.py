import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from sunformer.perf import machine


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Lays out /proc/self/cgroup and the files under /sys/fs/cgroup."""

    def lay_out(membership, files):
        for name, text in (files | {"membership": membership}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
        monkeypatch.setattr(machine, "_GROUPS", tmp_path)

    return lay_out


@pytest.mark.parametrize(
    ("membership", "files", "wanted"),
    [
        ("0::/", {"memory.max": 5000}, 5000),
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 7000}, 7000),
        ("0::/job", {"job/memory.max": "max", "other/memory.max": 1}, None),
        ("4:memory:/docker/a1\n0::/", {"memory/memory.limit_in_bytes": 6000}, 6000),
        ("4:memory:/a\n1:cpu:/b", {"memory/a/memory.limit_in_bytes": 2**63 - 4096}, None),
    ],
)
def test_memory_is_the_least_of_the_hosts_and_its_groups(container, membership, files, wanted):
    container(membership, files)
    assert machine.available_memory_bytes() == (wanted or psutil.virtual_memory().total)


@pytest.mark.parametrize(
    ("membership", "files", "wanted"),
    [
        ("0::/pod/a", {"pod/a/cpu.max": "max 100000", "pod/cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "20000 100000"}, 1),
        ("0::/", {"cpu.max": "9900000 100000"}, 64),
        ("2:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": 400, "cpu/cpu.cfs_period_us": 100}, 4),
        ("2:cpu,cpuacct:/a", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100}, 64),
    ],
)
def test_threads_follow_a_cpu_quota(container, monkeypatch, membership, files, wanted):
    container(membership, files)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    monkeypatch.setattr(os, "environ", {})
    assert machine.core_count() == wanted
    machine.follow_cpu_quota()
    assert os.environ == ({machine.THREADS: str(wanted)} if wanted < 64 else {})


UNDER_A_QUOTA = """
import os, sys
import jax, sunformer
from sunformer.perf import machine

def set_threads(name, count):
    jax.config.update("jax_num_cpu_devices", devices)  # which fails once JAX has started
    print(name, count)
    raise SystemExit

os.sched_getaffinity = lambda _: set(range(64))
machine._MEMBERSHIP, machine._GROUPS = machine.Path("membership"), machine.Path()
sunformer.train, sunformer.load_model, sunformer.evaluate, sunformer.predict, sunformer.export
assert machine.THREADS not in os.environ
os.environ.setdefault = lambda *x: set_threads(*x) if x[0] == machine.THREADS else None
for devices, call in enumerate(sys.argv[1:], start=1):
    try:
        eval("sunformer." + call)
    except SystemExit:
        pass
"""


def test_python_follows_a_cpu_quota_before_jax_starts(container, tmp_path):
    container("0::/", {"cpu.max": "300000 100000"})
    model = str(Path(__file__).parents[1] / "training/stored/version2")
    calls = [
        "train('tiny', 'run')",
        f"load_model({model!r})",
        f"evaluate({model!r}, 'data')",
        f"predict({model!r}, 'data', 'out')",
        f"export({model!r}, 'out')",
    ]
    command = [sys.executable, "-c", UNDER_A_QUOTA, *calls]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines() == [f"{machine.THREADS} 3"] * len(calls)
