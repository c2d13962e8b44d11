"""How processes find each other, and their cores and GPUs. No test here has a GPU."""

import importlib.util
import os
import signal
import socket
import subprocess
import sys
import time

import jax
import numpy as np
import pytest

from sunformer.cli import main, report
from sunformer.cluster import launcher, links
from sunformer.cluster.launcher import Local
from sunformer.cluster.supervisor import Rules, Supervisor
from sunformer.errors import LOST_CONTACT_STATUS, TRACEBACK_STATUS, UserError
from sunformer.parallel import processes
from sunformer.perf import machine

SLURM = {"SLURM_STEP_NUM_TASKS": 4, "SLURM_PROCID": 3, "SLURM_LOCALID": 1}
OPEN_MPI = {"OMPI_COMM_WORLD_SIZE": 4, "OMPI_COMM_WORLD_RANK": 3, "OMPI_COMM_WORLD_LOCAL_RANK": 1}
MPICH = {"PMI_SIZE": 4, "PMI_RANK": 3, "MPI_LOCALRANKID": 1}
DAEMONS = {"SLURM_STEP_NUM_TASKS": 2, "SLURM_PROCID": 1, "SLURM_LOCALID": 0}  # mpirun's, by srun


@pytest.fixture
def started(monkeypatch):
    """Returns what `start` tells JAX, under these variables. Nothing connects."""

    def start(variables, devices=None, mpi4py=None):
        told = {}
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", {name: str(x) for name, x in variables.items()})
            patch.setattr(importlib.util, "find_spec", lambda _: mpi4py)
            patch.setattr(jax.distributed, "initialize", lambda *_, **named: told.update(named))
            patch.setattr(jax.config, "update", told.__setitem__)
            patch.setattr(jax, "process_count", processes.process_count)
            for name in ("_keep_standard_output_for_results", "_end_with_launcher"):
                patch.setattr(processes, name, lambda: None)
            for name in ("_keep_gloo_on", "broadcast"):
                patch.setattr(processes, name, lambda _: None)
            processes.start(devices)
        return told

    return start


@pytest.mark.parametrize("mpi", [OPEN_MPI, MPICH, DAEMONS | OPEN_MPI, DAEMONS | MPICH])
def test_mpirun_makes_one_job_or_is_refused(started, mpi):
    told = started(mpi | {"JAX_COORDINATOR_ADDRESS": "127.0.0.1:1"})
    assert (told["num_processes"], told["process_id"], told["local_device_ids"]) == (4, 3, [1])
    assert started(mpi, mpi4py=True)["cluster_detection_method"] == "mpi4py"
    with pytest.raises(UserError, match="install mpi4py, or set JAX_COORDINATOR_ADDRESS"):
        started(mpi)


@pytest.mark.parametrize(
    "variables", [SLURM | {"PMI_SIZE": 4}, OPEN_MPI | {"OMPI_MCA_orte_hnp_uri": "1;tcp://a:1"}]
)
def test_what_jax_detects_is_left_to_it(started, variables):
    assert "cluster_detection_method" not in started(variables)


@pytest.mark.parametrize(
    ("variables", "devices", "wanted"),
    [
        ({"CUDA_VISIBLE_DEVICES": "0,1"}, None, [1]),  # the host's tasks share them
        ({"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, 8, [2, 3]),
        ({"CUDA_VISIBLE_DEVICES": "5"}, None, [0]),  # it is bound to its own
        ({"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_GPUS_PER_TASK": "a100:2"}, None, [0, 1]),
        ({"CUDA_VISIBLE_DEVICES": "0,1,2,3", "SLURM_GPUS_PER_TASK": 2}, None, [2, 3]),  # unbound
        ({"JAX_LOCAL_DEVICE_IDS": "7"}, None, None),
    ],
)
def test_a_slurm_task_takes_its_own_gpus(started, variables, devices, wanted, caplog):
    assert started(SLURM | variables, devices)["local_device_ids"] == wanted
    assert "may share" not in caplog.text


def test_a_task_that_may_share_a_gpu_says_so(started, caplog):
    started(SLURM | {"CUDA_VISIBLE_DEVICES": "0,1,2", "SLURM_GPUS_PER_TASK": 2})
    assert "sees 3 GPUs" in caplog.text


def test_a_slot_takes_its_own_gpus_even_when_it_is_the_last(started):
    def slot(number, count, slots):
        return processes.Launch(0, count, number, "127.0.0.1", "127.0.0.1:1", slots).environment()

    assert started(slot(0, 2, 2))["local_device_ids"] == [0]
    assert started(slot(2, 2, 3), devices=4)["local_device_ids"] == [4, 5]
    assert started(slot(0, 1, 2))["jax_cuda_visible_devices"] == "0"
    assert "jax_cuda_visible_devices" not in started(slot(0, 1, 1))


@pytest.mark.parametrize(
    ("cause", "status"),
    [
        ("remote process exited or there was a network error", LOST_CONTACT_STATUS),
        ("unhandled system error (run with NCCL_DEBUG=INFO for details)", LOST_CONTACT_STATUS),
        ("invalid usage (run with NCCL_DEBUG=WARN for details)", TRACEBACK_STATUS),
    ],
)
def test_a_peer_that_nccl_loses_is_lost_contact(command, monkeypatch, cause, status):
    def fail(_):
        raise RuntimeError(f"INTERNAL: NCCL operation ncclGroupEnd() failed: {cause}.")

    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    monkeypatch.setattr(report, "run", fail)
    monkeypatch.setattr(main.os, "_exit", sys.exit)
    with pytest.raises(SystemExit) as stop:
        command("report")
    assert stop.value.code == status


@pytest.mark.parametrize(
    ("count", "wanted"),
    [
        (2, [[0, 4, 1, 5], [2, 6, 3, 7]]),
        (3, [[0, 4], [1, 5], [2, 6]]),
        (8, [[0], [4], [1], [5], [2], [6], [3], [7]]),
    ],
)
def test_slots_get_whole_cores(tmp_path, monkeypatch, count, wanted):
    for cpu in range(8):
        (folder := tmp_path / f"cpu{cpu}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}\n")
    given = []
    monkeypatch.setattr(machine, "_CPUS", tmp_path, raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, x: given.append(x), raising=False)
    for slot in range(count):
        with launcher._pinned_to_cores(slot, count):
            assert given[-1] == wanted[slot]


def test_a_link_is_blamed_only_if_it_is_slow_every_time():
    rounds, calls = links.pairings(4), []

    def measure(numbers):
        calls.append(numbers)
        seconds = np.full((2, 4, 4), np.inf)
        for a, b in (pair for n in numbers for pair in rounds[n]):
            held_up = (a, b) == (0, 1) or ((a, b) == (2, 0) and len(calls) < 4)
            seconds[:, a, b] = 1e-4, 1e-2 if held_up else 5e-4
        return seconds

    assert links.blame(links.confirmed(measure, rounds)).links == [(0, 1)]
    assert list(map(len, calls)) == [6, 2, 2, 2, 1]


@pytest.mark.processes
@pytest.mark.parametrize("answers", [True, False])
def test_ctrl_c_does_not_wait_for_a_stopped_rank(tmp_path, caplog, answers):
    """Like real ones, these ranks leave only once all have had the signal. None is in a step."""
    script = f"""
import json, os, pathlib, signal, time
folder, rank = pathlib.Path(os.environ["SUNFORMER_ATTEMPT"]), os.environ["SUNFORMER_LAUNCH"][1]
signal.signal(signal.SIGINT, lambda *_: (folder / f"saw{{rank}}").touch())
if rank == "1" and not {answers}:
    signal.signal(signal.SIGINT, lambda *_: time.sleep(60))
while len(list(folder.glob("saw*"))) < 2:
    status = dict(time=time.time(), pid=os.getpid(), phase="evaluating")
    (folder / rank).write_text(json.dumps(status))
    (folder / rank).replace(folder / f"rank{{rank}}.json")
    time.sleep(0.02)
raise SystemExit(130)
"""
    asked = []

    def stop_one_and_interrupt(ranks, _):
        if all(rank.status for rank in ranks) and not asked:
            asked.append(time.monotonic())
            os.kill(ranks[1].status.pid, signal.SIGSTOP)
            signal.raise_signal(signal.SIGINT)
        assert not asked or time.monotonic() < asked[0] + 10
        return []

    command, rules = [sys.executable, "-c", script], Rules(stall_seconds=2)
    assert (
        Supervisor(Local(2), lambda _: command, tmp_path, rules, stop_one_and_interrupt).run()
        == 130
    )
    assert ("no heartbeat from rank 1" in caplog.text) != answers


@pytest.mark.processes
@pytest.mark.skipif(sys.platform != "linux", reason="needs 127.0.0.2, and threads' names")
def test_jaxlib_still_takes_gloos_address_and_the_number_of_threads():
    """Neither is a documented setting of JAX's."""
    script = """
import pathlib, sys, jax, psutil
from sunformer.parallel.processes import _keep_gloo_on
_keep_gloo_on("127.0.0.2")
jax.distributed.initialize(
    sys.argv[1], 1, 0, cluster_detection_method="deactivate", coordinator_bind_address=sys.argv[1]
)
jax.devices("cpu")
names = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
print(sum("Eigen" in name for name in names))
print(*(x.laddr.ip for x in psutil.Process().net_connections()))
"""
    with socket.create_server(("127.0.0.1", 0)) as free:
        command = [sys.executable, "-c", script, f"127.0.0.1:{free.getsockname()[1]}"]
    variables = os.environ | {machine.THREADS: "5"}
    threads, *addresses = subprocess.check_output(command, env=variables, text=True).split()
    assert {x.removeprefix("::ffff:") for x in addresses} == {"127.0.0.1", "127.0.0.2"}
    assert threads == "5"
