"""Several processes as one JAX program: under `sunformer launch`, Slurm or MPI."""

import functools
import json
import os
import signal
import sys
import threading
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from sunformer.parallel.mesh import simulate_devices

LOOPBACK = "127.0.0.1"
_LAUNCH = "SUNFORMER_LAUNCH"
_SCHEDULER_COUNTS = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE")  # set by srun and mpirun


class Launch(NamedTuple):
    """What the launcher tells a process that it starts on its own machine."""

    rank: int
    processes: int
    slot: int  # which accelerator is its own
    address: str
    coordinator: str  # an address and a port

    def environment(self) -> dict[str, str]:
        return {_LAUNCH: json.dumps(self)}

    @classmethod
    def own(cls) -> "Launch | None":
        return cls(*json.loads(os.environ[_LAUNCH])) if _LAUNCH in os.environ else None


def process_count() -> int:
    """How many processes were started together. It does not start JAX."""
    if launch := Launch.own():
        return launch.processes
    return max(int(os.environ.get(name, 1)) for name in _SCHEDULER_COUNTS)


def start(devices: int | None) -> None:
    """Joins the other processes, if any, with `devices` between them. Call it before JAX starts."""
    count = process_count()
    simulate_devices(devices, count)
    if launch := Launch.own():
        threading.Thread(target=_end_with_launcher, daemon=True).start()
    if count == 1:
        if launch and launch.slot:  # the others were left out, and their accelerators with them
            jax.config.update("jax_cuda_visible_devices", str(launch.slot))
        return
    _keep_standard_output_for_results()
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    # On JAX 0.12, collectives pair up only between programs that are equal down to their source
    # locations, and the first process gets to the step by other calls than the rest.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    if launch:
        _keep_gloo_on(launch.address)
        jax.distributed.initialize(
            launch.coordinator,
            count,
            launch.rank,
            local_device_ids=launch.slot,
            cluster_detection_method="deactivate",
            coordinator_bind_address=launch.coordinator,
        )
    else:
        jax.distributed.initialize()
    from_first(None)  # connects now: Gloo gives up on a first meeting after 30 seconds


def _keep_standard_output_for_results() -> None:
    """Gloo prints its progress there, so that descriptor is pointed at standard error."""
    sys.stdout.flush()
    sys.stdout = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)


def _end_with_launcher() -> None:
    """The launcher holds our standard input open for as long as it lives."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGKILL)


def _keep_gloo_on(address: str) -> None:
    """Gloo listens on the host name's address, and JAX has no setting that says otherwise."""
    from jaxlib import _jax

    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname=address
    )


def is_first() -> bool:
    """Whether this is the process that logs and writes files."""
    return jax.process_index() == 0


def from_first(value: Any) -> Any:
    """The first process's `value`, which JSON must be able to hold. The others wait for it."""
    if jax.process_count() == 1:
        return value
    encoded = np.frombuffer(json.dumps(value).encode(), np.uint8)
    size = int(multihost_utils.broadcast_one_to_all(np.int32(encoded.size)))
    received = multihost_utils.broadcast_one_to_all(np.resize(encoded, size))
    return json.loads(np.asarray(received, np.uint8).tobytes())
