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
