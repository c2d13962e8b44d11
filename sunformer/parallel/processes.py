"""Multi-host start-up: joins processes by `jax.distributed`, under our launcher, Slurm or MPI."""

import functools
import importlib.util
import json
import logging
import os
import re
import signal
import sys
import threading
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from sunformer.errors import UserError
from sunformer.parallel.mesh import simulate_devices
from sunformer.perf.allocator import keep_larger_blocks
from sunformer.perf.machine import follow_cpu_quota

LOOPBACK = "127.0.0.1"
_LAUNCH = "SUNFORMER_LAUNCH"
# NCCL's ncclRemoteError and ncclSystemError. Its other errors are this process's own.
_LOST_CONTACT = re.compile(r"Gloo|NCCL.*(remote process exited|unhandled system error)", re.DOTALL)


class Launch(NamedTuple):
    """What the launcher tells a process that it starts on its own machine."""

    rank: int
    processes: int
    slot: int  # which accelerators are its own
    address: str
    coordinator: str  # an address and a port
    slots: int  # with those that were left out

    def environment(self) -> dict[str, str]:
        return {_LAUNCH: json.dumps(self)}

    @classmethod
    def own(cls) -> "Launch | None":
        """Returns what the launcher told this process, or None if it did not start it."""
        return cls(*json.loads(os.environ[_LAUNCH])) if _LAUNCH in os.environ else None


class _Scheduler(NamedTuple):
    """The names of the environment variables that a scheduler sets for each process."""

    size: str
    rank: str
    local_rank: str  # among those on its host


_SLURM = _Scheduler("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID")
_OPEN_MPI = _Scheduler("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK")
_MPICH = _Scheduler("PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID")


def _scheduler() -> _Scheduler | None:
    """Detects Slurm or MPI. mpirun may start its daemons with srun, and srun may set PMI_SIZE."""
    order = (_MPICH, _SLURM) if _MPICH.local_rank in os.environ else (_SLURM, _MPICH)
    return next((x for x in (_OPEN_MPI, *order) if x.size in os.environ), None)


def process_count() -> int:
    """Returns how many processes were started together, without starting JAX."""
    if launch := Launch.own():
        return launch.processes
    return int(os.environ[scheduler.size]) if (scheduler := _scheduler()) else 1


def start(devices: int | None) -> None:
    """Joins the other processes, if any, with `devices` between them. Call it before JAX starts."""
    follow_cpu_quota()
    if jax.distributed.is_initialized():
        return
    count, launch = process_count(), Launch.own()
    simulate_devices(devices, count)
    if launch:
        threading.Thread(target=_end_with_launcher, daemon=True).start()
    gpus = _local_gpus(-(-(devices or 1) // count))
    if count == 1:
        if gpus:
            for platform in ("cuda", "rocm"):
                jax.config.update(f"jax_{platform}_visible_devices", ",".join(map(str, gpus)))
        return
    rendezvous = _rendezvous_arguments(count)
    _keep_standard_output_for_results()
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    # On JAX 0.12, collectives pair up only between programs that are equal down to their source
    # locations, and the first process gets to the step by other calls than the rest.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    if launch:
        _keep_gloo_on(launch.address)
    jax.distributed.initialize(local_device_ids=gpus, **rendezvous)
    keep_larger_blocks()
    if jax.process_count() != count:
        raise UserError(
            f"{count} processes were started, but {jax.process_count()} joined; "
            "is mpi4py built for another MPI than mpirun's?"
        )
    broadcast(None)  # connects now: Gloo gives up on a first meeting after 30 seconds


def _rendezvous_arguments(count: int) -> dict[str, Any]:
    """Returns the arguments with which `jax.distributed.initialize` finds the other processes."""
    explicit = {"num_processes": count, "cluster_detection_method": "deactivate"}
    if launch := Launch.own():
        where = dict.fromkeys(
            ("coordinator_address", "coordinator_bind_address"), launch.coordinator
        )
        return explicit | where | {"process_id": launch.rank}
    scheduler = _scheduler()
    if scheduler in (None, _SLURM) or "OMPI_MCA_orte_hnp_uri" in os.environ:  # of Open MPI 4
        return {}
    if scheduler and os.environ.get("JAX_COORDINATOR_ADDRESS"):
        return explicit | {"process_id": int(os.environ[scheduler.rank])}
    if importlib.util.find_spec("mpi4py"):
        return {"cluster_detection_method": "mpi4py"}
    raise UserError(
        f"this mpirun does not tell its {count} processes where to meet; install mpi4py, or set "
        "JAX_COORDINATOR_ADDRESS=HOST:PORT for all of them, to rank 0's host and a free port"
    )


def _local_gpus(needed: int) -> list[int] | None:
    """Returns this process's indices among its visible GPUs, or None to let JAX choose.

    JAX would take the one at the local rank, which a task that sees only its own does not have.
    """
    if launch := Launch.own():
        indices = range(launch.slot * needed, (launch.slot + 1) * needed)
        return list(indices) if launch.slots > 1 else None
    scheduler, get = _scheduler(), os.environ.get
    if not scheduler or process_count() == 1 or get("JAX_LOCAL_DEVICE_IDS"):
        return None
    by_type = get("SLURM_GPUS_PER_TASK", "").split(",")  # such as 2, or a100:2
    count = max(needed, sum(int(x.rpartition(":")[2] or 0) for x in by_type))
    first = count * int(get(scheduler.local_rank, 0))
    visible = get("CUDA_VISIBLE_DEVICES") or get("ROCR_VISIBLE_DEVICES")
    visible_count = len(visible.split(",")) if visible else first + count
    if count < visible_count < first + count:  # right only if each group of tasks has its own
        logging.getLogger("sunformer").warning(
            "This task sees %d GPUs, too few for the tasks before it on its host, and may share "
            "one with them; bind %d to each, as with srun --gpus-per-task",
            visible_count,
            count,
        )
    return sorted({index % visible_count for index in range(first, first + count)})


def is_lost_contact(error: Exception) -> bool:
    """Returns whether a collective failed because a peer has gone. JAX raises several kinds."""
    return bool(_LOST_CONTACT.search(str(error)))


def _keep_standard_output_for_results() -> None:
    """Points descriptor 1, where Gloo prints, at standard error, and reopens `sys.stdout`."""
    sys.stdout.flush()
    sys.stdout = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)


def _end_with_launcher() -> None:
    """Kills this process once the launcher, which holds our standard input open, has gone."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGKILL)


def _keep_gloo_on(address: str) -> None:
    """Patches jaxlib so that Gloo listens on `address`, not the host name's. JAX has no setting."""
    from jaxlib import _jax

    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname=address
    )


def is_rank_zero() -> bool:
    """Returns whether this is the process that logs and writes files."""
    return jax.process_index() == 0


def broadcast(value: Any) -> Any:
    """Broadcasts rank 0's `value`, which JSON must be able to hold. The others wait for it."""
    if jax.process_count() == 1:
        return value
    encoded = np.frombuffer(json.dumps(value).encode(), np.uint8)
    size = int(multihost_utils.broadcast_one_to_all(np.int32(encoded.size)))
    received = multihost_utils.broadcast_one_to_all(np.resize(encoded, size))
    return json.loads(np.asarray(received, np.uint8).tobytes())


def all_gather(value: Any) -> list[Any]:
    """Returns every process's `value`, which JSON must be able to hold, by rank."""
    if jax.process_count() == 1:
        return [value]
    encoded = json.dumps(value).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(encoded))).max())
    padded = encoded.ljust(1 << longest.bit_length())  # so that few sizes are compiled
    rows = multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))
    return [json.loads(row.tobytes()) for row in rows]
