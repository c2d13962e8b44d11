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
from jaxlib import xla_client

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
KUBEFLOW = {"JAX_NUM_PROCESSES": 4, "JAX_PROCESS_ID": 3, "JAX_COORDINATOR_ADDRESS": "a:1"}
INDEXED = {"JOB_COMPLETION_INDEX": 3, "KUBERNETES_SERVICE_HOST": "127.0.0.1"}
SKYPILOT = {"SKYPILOT_NUM_NODES": 4, "SKYPILOT_NODE_RANK": 3, "SKYPILOT_NODE_IPS": "a\nb\nc\nd"}
TORCH = {"WORLD_SIZE": 4, "RANK": 3, "MASTER_ADDR": "a", "MASTER_PORT": 29500}
TORCHRUN = TORCH | {"TORCHELASTIC_RUN_ID": "none", "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 2}


@pytest.fixture
def started(monkeypatch):
    """Returns what `start` tells JAX, under these variables. Nothing connects."""

    def start(variables, devices=None, installed=None):
        told = {}
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", {name: str(x) for name, x in variables.items()})
            patch.setattr(importlib.util, "find_spec", lambda _: installed)
            patch.setattr(jax.distributed, "initialize", lambda *_, **named: told.update(named))
            patch.setattr(jax.config, "update", told.__setitem__)
            patch.setattr(jax, "process_count", lambda: told["num_processes"])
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
    assert started(mpi, installed=True)["cluster_detection_method"] == "mpi4py"
    with pytest.raises(UserError, match="install mpi4py, or set JAX_COORDINATOR_ADDRESS"):
        started(mpi)


@pytest.mark.parametrize(
    ("variables", "method"),
    [
        (SLURM | {"PMI_SIZE": 4}, "slurm"),
        (SLURM | TORCH | {"RANK": 0}, "slurm"),  # as a batch script exports them for PyTorch
        (OPEN_MPI | {"OMPI_MCA_orte_hnp_uri": "1;tcp://a:1"}, "ompi"),
        (INDEXED, None),
    ],
)
def test_what_jax_detects_is_left_to_it(started, variables, method):
    told = started(variables, installed=True)
    assert (told["cluster_detection_method"], told["coordinator_address"]) == (method, None)


@pytest.mark.parametrize(
    ("variables", "coordinator", "gpus"),
    [
        (KUBEFLOW, "a:1", None),
        (KUBEFLOW | INDEXED | {"JOB_COMPLETION_INDEX": 0}, "a:1", None),
        (KUBEFLOW | INDEXED | {"JAX_PROCESS_ID": ""}, "a:1", None),
        (KUBEFLOW | {"JAX_COORDINATOR_ADDRESS": "a", "JAX_COORDINATOR_PORT": 2}, "a:2", None),
        (KUBEFLOW | {"SLURM_STEP_NUM_TASKS": 1}, "a:1", None),
        (SKYPILOT, "a:8476", None),
        (SKYPILOT | {"JAX_COORDINATOR_PORT": 2}, "a:2", None),
        (TORCH, "a:29500", None),  # a PyTorchJob's pod has all its GPUs
        (TORCH | {"MASTER_ADDR": "fd00::1"}, "[fd00::1]:29500", None),
        (TORCHRUN, "a:29501", [1]),
        (TORCHRUN | {"LOCAL_WORLD_SIZE": 4}, "127.0.0.1:29501", [1]),
        (TORCHRUN | DAEMONS | {"SLURM_GPUS_PER_TASK": 4}, "a:29501", [2, 3]),
        (TORCHRUN | SKYPILOT | {"SKYPILOT_NODE_RANK": 0}, "a:29501", [1]),
    ],
)
def test_a_schedulers_variables_make_one_job(started, variables, coordinator, gpus):
    told = started(variables)
    assert (told["num_processes"], told["process_id"]) == (4, 3)
    assert (told["coordinator_address"], told["local_device_ids"]) == (coordinator, gpus)
    assert told["cluster_detection_method"] == "deactivate"
    is_local = coordinator.startswith("127")
    assert told["coordinator_bind_address"] == (coordinator if is_local else None)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (KUBEFLOW | {"JAX_COORDINATOR_ADDRESS": ""}, "where they meet; set JAX_COORDINATOR_ADD"),
        (KUBEFLOW | {"JAX_COORDINATOR_ADDRESS": "a"}, "must be HOST:PORT"),
        (KUBEFLOW | {"JAX_PROCESS_ID": ""}, "which one this is; set JAX_PROCESS_ID"),
        (KUBEFLOW | {"JAX_PROCESS_ID": 4}, "must be below JAX_NUM_PROCESSES=4"),
        (KUBEFLOW | {"JAX_NUM_PROCESSES": "$(N)"}, "JAX_NUM_PROCESSES must be a whole number"),
        ({"JAX_PROCESS_ID": 1}, "without JAX_NUM_PROCESSES"),
        (TORCH | {"MASTER_ADDR": ""}, "where they meet; set MASTER_ADDR"),
        (SKYPILOT | {"SKYPILOT_NODE_IPS": "a"}, "where they meet; set SKYPILOT_NODE_IPS"),
        (INDEXED, "install `jax.k8s.`"),
    ],
)
def test_several_processes_that_cannot_meet_are_refused(started, variables, message):
    with pytest.raises(UserError, match=message):
        started(variables)


@pytest.mark.parametrize(
    "variables",
    [
        {"RANK": 8},
        {"WORLD_SIZE": 1, "RANK": 0},
        {"SKYPILOT_NUM_NODES": 1},
        *(x | {"JAX_NUM_PROCESSES": 1} for x in (SLURM, INDEXED, TORCHRUN)),
    ],
)
def test_one_process_joins_nothing(started, variables):
    assert "num_processes" not in started(variables)


def test_after_the_users_own_initialize_programs_lose_their_source_locations(started, monkeypatch):
    """With them, JAX 0.12 pairs no collectives between ranks that got there by other calls."""
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    assert started(KUBEFLOW) == {"jax_traceback_in_locations_limit": 0}


FRACTION, OLD_FRACTION = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
KAI = {"GPU_PORTION": "0.5", "RUNAI_NUM_OF_GPUS": "0.5"}


@pytest.mark.parametrize(
    ("variables", "fraction"),
    [
        (KAI, 0.375),
        ({"RUNAI_NUM_OF_GPUS": "0.2"}, 0.15),
        ({"RUNAI_NUM_OF_GPUS": "8"}, None),
        (KAI | {OLD_FRACTION: "0.9"}, 0.375),  # as an image sets it
        (KAI | {FRACTION: "0.45"}, 0.45),
        (KAI | {"RUNAI_PROJECT": "a"}, None),  # where JAX sees only the share
        (KAI | {"RUNAI_PROJECT": "a", "SUNFORMER_GPU_SHARE": "0.5"}, 0.375),  # a sweep in that pod
        (KAI | {"SUNFORMER_GPU_SHARE": "0.5"}, 0.1875),
    ],
)
def test_jaxs_pool_keeps_to_a_share_of_a_gpu(monkeypatch, variables, fraction):
    monkeypatch.setattr(os, "environ", dict(variables))
    for _ in range(2):
        processes.start(None)
        assert xla_client.generate_pjrt_gpu_plugin_options().get("memory_fraction") == fraction


def test_a_share_that_is_no_number_is_refused(started):
    with pytest.raises(UserError, match="GPU_PORTION must be a share"):
        started({"GPU_PORTION": "50%"})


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
