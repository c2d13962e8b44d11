"""Real processes that only act. tests/cli/test_processes.py has ones that train."""

import json
import os
import sys
from pathlib import Path

import psutil
import pytest

from sunformer.cli.launch import mesh_flags, order_flags
from sunformer.cluster.launcher import Local
from sunformer.cluster.records import attempts, read_events
from sunformer.cluster.slurm import Slurm
from sunformer.cluster.supervisor import Rules, Supervisor
from sunformer.config.fields import MeshConfig

pytestmark = pytest.mark.processes

HERE = Path(__file__).parent


@pytest.fixture
def supervise(tmp_path):
    """Returns the exit status, and each event in a few words."""

    def supervise(launcher, script, fits=lambda _: True, **rules):
        command, workdir = [sys.executable, HERE / "actor.py", json.dumps(script)], tmp_path / "a b"
        status = Supervisor(launcher, lambda n: fits(n) and command, workdir, Rules(**rules)).run()
        pids = [json.loads(path.read_text())[1] for path in workdir.glob("cluster/*/act*")]
        left = [x for x in psutil.process_iter(["status"]) if x.pid in pids]
        assert all(x.info["status"] == psutil.STATUS_ZOMBIE for x in left)
        fields = ("event", "kind", "place", "processes")
        events = read_events(workdir)
        return status, [", ".join(str(x[k]) for k in fields if k in x) for x in events]

    return supervise


@pytest.fixture
def allocation(tmp_path, monkeypatch):
    (srun := tmp_path / "srun").write_text('#!/bin/sh\nexec "$PYTHON" "$SRUN" "$@"\n')
    srun.chmod(0o755)
    names = {"PYTHON": sys.executable, "SRUN": HERE / "srun.py", "SLURM_JOB_NUM_NODES": 3}
    for name, value in (names | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}).items():
        monkeypatch.setenv(name, str(value))


def test_a_slot_that_keeps_failing_is_left_out(supervise):
    script = {"slot 0": ["dies", "", "hangs", "dies"], "slot 2": ["", "raises"]}
    assert supervise(Local(3), script) == (
        0,
        [
            *("fault, dead process, slot 0", "restart, 3"),
            *("fault, dead process, slot 2", "restart, 3"),
            *("fault, hang outside communication, slot 0", "left out, slot 0", "restart, 2"),
        ],
    )


def test_restarts_are_bounded_and_the_culprits_output_is_shown(supervise, tmp_path, capfd):
    status, events = supervise(Local(2), {"slot 1": ["raises"] * 9}, max_restarts=1)
    assert (status, events[-1], len(attempts(tmp_path / "a b"))) == (1, "gave up", 2)
    assert "MemoryError" in read_events(tmp_path / "a b")[0]["output"][-1]
    assert "MemoryError: \ufffd[2J" in capfd.readouterr().err


def test_as_many_remain_as_fit_the_mesh(supervise):
    script = {"slot 1": ["dies"] * 9}
    assert supervise(Local(4), script, lambda n: n % 2 == 0, strikes=1)[1][-1] == "restart, 2"


def test_the_last_process_is_not_left_out(supervise):
    status, events = supervise(Local(1), {"slot 0": ["dies"] * 9}, max_restarts=2)
    assert (status, events.count("restart, 1")) == (137, 2)


@pytest.mark.parametrize(("act", "status"), [("refuses", 2), ("cannot start", 1)])
def test_a_mistake_is_not_retried_and_leaves_no_workdir(supervise, tmp_path, act, status):
    assert supervise(Local(2), {"slot 0": [act], "slot 1": [act]}) == (status, [])
    assert not list(tmp_path.iterdir())


def test_a_slow_slot_is_stopped_in_order_and_left_out(supervise):
    status, events = supervise(Local(3), {"slot 1": ["lags"] * 9}, slow_seconds=0.1)
    slow = "fault, slow compute, slot 1"
    assert (status, events) == (0, [slow, "restart, 3", slow, "left out, slot 1", "restart, 2"])


@pytest.mark.usefixtures("allocation")
def test_under_slurm_a_host_is_left_out_and_written_down(supervise, tmp_path):
    (path := tmp_path / "a b/cluster/exclude_hosts").parent.mkdir(parents=True)
    path.write_text("old\n")
    script = {"n1": ["dies", "lags"], "n0": ["", "", "hangs"]}
    status, events = supervise(Slurm(3), script, slow_seconds=0.1)
    assert status == 0
    assert events == [
        *("fault, dead process, n1", "restart, 3"),
        *("fault, slow compute, n1", "left out, n1", "restart, 2"),
        *("fault, hang outside communication, n0", "restart, 2"),
    ]
    assert "killed by SIGKILL" in read_events(tmp_path / "a b")[0]["evidence"]
    assert path.read_text() == "old,n1\n"


@pytest.mark.usefixtures("allocation")
def test_a_host_that_is_down_is_left_out_at_once_with_all_its_ranks(supervise, monkeypatch):
    monkeypatch.setenv("DOWN", "n2")
    events = ["fault, hang outside communication, n2", "left out, n2", "restart, 4"]
    assert supervise(Slurm(6), {"n2": ["hangs"]}) == (0, events)


@pytest.mark.usefixtures("allocation")
def test_what_srun_refuses_is_not_retried(supervise, monkeypatch):
    launcher = Slurm(3)
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", "2")
    assert supervise(launcher, {}) == (2, [])


@pytest.mark.parametrize(
    ("mesh", "count", "wanted"),
    [
        ({}, 3, []),
        ({"data": 4}, 4, []),
        ({"data": 8, "chips": 4}, 3, ["--config.mesh.data=6", "--config.mesh.chips=2"]),
        ({"chips": 2}, 3, ["--config.mesh.chips=1"]),
        ({"tensor": 2}, 3, None),
        ({"data": 2, "tensor": 2}, 2, ["--config.mesh.data=1"]),
    ],
)
def test_the_mesh_shrinks_with_the_processes(mesh, count, wanted):
    assert mesh_flags(MeshConfig(**mesh), 4, count) == wanted


def test_a_given_order_shrinks_too():
    assert [order_flags([1, 2, 0], 3, count) for count in (3, 2)] == [[], ["--order=1,0"]]
