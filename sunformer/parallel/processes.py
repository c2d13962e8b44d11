"""Multi-host start-up: joins processes by `jax.distributed`, under a launcher or scheduler."""

import functools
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
from sunformer.parallel.schedulers import LOOPBACK, Rendezvous, announces_several, find_rendezvous
from sunformer.perf.allocator import keep_larger_blocks
from sunformer.perf.gpu_share import follow_gpu_share
from sunformer.perf.machine import follow_cpu_quota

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


def has_peers() -> bool:
    """Returns whether this is one of several processes, without starting JAX."""
    if launch := Launch.own():
        return launch.processes > 1
    return jax.distributed.is_initialized() or announces_several()


def start(devices: int | None) -> None:
    """Joins the other processes, if any, with `devices` between them. Call it before JAX starts.

    If the program has called `jax.distributed.initialize` itself, that is the job.
    """
    follow_cpu_quota()
    follow_gpu_share()
    if jax.distributed.is_initialized():
        simulate_devices(devices)  # to count the processes would start JAX
    elif not _join(devices):
        return
    # On JAX 0.12, collectives pair up only between programs that are equal down to their source
    # locations, and the first process gets to the step by other calls than the rest.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    keep_larger_blocks()
    broadcast(None)  # connects now: Gloo gives up on a first meeting after 30 seconds


def _join(devices: int | None) -> bool:
    """Starts `jax.distributed`, unless this process is alone. Returns whether it did."""
    if launch := Launch.own():
        threading.Thread(target=_end_with_launcher, daemon=True).start()
        place = Rendezvous(
            launch.processes, launch.rank, launch.coordinator, address=launch.address
        )
    else:
        place = find_rendezvous()
    simulate_devices(devices, place.world_size or 1)
    gpus = _local_gpus(-(-(devices or 1) // (place.world_size or 1)), place.local_rank)
    if place.world_size == 1:
        if gpus:
            for platform in ("cuda", "rocm"):
                jax.config.update(f"jax_{platform}_visible_devices", ",".join(map(str, gpus)))
        return False

    _keep_standard_output_for_results()
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    if place.address:
        _keep_gloo_on(place.address)
    is_on_one_address = launch or place.address == LOOPBACK
    try:
        jax.distributed.initialize(
            coordinator_address=place.coordinator,
            num_processes=place.world_size,
            process_id=place.rank,
            local_device_ids=gpus,
            cluster_detection_method=place.detection,
            coordinator_bind_address=place.coordinator if is_on_one_address else None,
        )
    except Exception as error:  # Kubernetes's client raises many kinds
        if place.world_size:
            raise
        cause = " ".join(str(error).split()).partition(". ")[0][:200]
        raise UserError(
            f"JAX could not find this indexed Job's other pods ({cause}); give it a headless "
            "service and the right to read pods and jobs, as examples/kubernetes/ does, or set "
            "JAX_NUM_PROCESSES=1 if each pod is a run of its own"
        ) from None
    if place.world_size and jax.process_count() != place.world_size:
        raise UserError(
            f"{place.world_size} processes were started, but {jax.process_count()} joined; "
            "is mpi4py built for another MPI than mpirun's?"
        )
    return True


def _local_gpus(needed: int, local_rank: int | None) -> list[int] | None:
    """Returns this process's indices among its visible GPUs, or None to let JAX choose.

    JAX would take the one at the local rank, which a task that sees only its own does not have.
    """
    if launch := Launch.own():
        indices = range(launch.slot * needed, (launch.slot + 1) * needed)
        return list(indices) if launch.slots > 1 else None
    get = os.environ.get
    if local_rank is None or get("JAX_LOCAL_DEVICE_IDS"):
        return None
    by_type = get("SLURM_GPUS_PER_TASK", "").split(",")  # such as 2, or a100:2
    per_task = sum(int(x.rpartition(":")[2] or 0) for x in by_type)
    if "TORCHELASTIC_RUN_ID" in os.environ:  # the task is torchrun, whose processes share them
        per_task //= int(get("LOCAL_WORLD_SIZE", 1))
    count = max(needed, per_task)
    first = count * local_rank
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


def in_any(value: bool) -> bool:
    """Returns whether `value` is true in any process. All must call this."""
    if jax.process_count() == 1:
        return value
    return bool(multihost_utils.process_allgather(np.int32(value)).any())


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
