"""Reads a job's size, this process's rank and the coordinator's address from its scheduler.

Slurm, MPI, torchrun, Kubeflow, SkyPilot, Kubernetes and Ray Train each say these in their own way.
"""

import importlib.util
import os
import socket
import sys
from typing import TYPE_CHECKING, NamedTuple

from sunformer.errors import UserError

if TYPE_CHECKING:
    from ray.train import TrainContext

LOOPBACK = "127.0.0.1"
_DEFAULT_PORT = 8476
_COORDINATOR, _PORT = "JAX_COORDINATOR_ADDRESS", "JAX_COORDINATOR_PORT"
_JOB_INDEX = "JOB_COMPLETION_INDEX"
_ALONE = "or set JAX_NUM_PROCESSES=1 if each is a run of its own"


class Rendezvous(NamedTuple):
    """Where a job's processes meet. What is None is left to JAX's detection."""

    world_size: int | None
    rank: int | None = None
    coordinator: str | None = None  # HOST:PORT
    detection: str | None = "deactivate"  # JAX's `cluster_detection_method`
    address: str | None = None  # this host's, where the scheduler gives it
    local_rank: int | None = None  # on its host; None if no other process there shares its GPUs


class _Variables(NamedTuple):
    """The names of the environment variables that a scheduler sets for each process."""

    size: str
    rank: str
    local_rank: str | None = None


_SLURM = _Variables("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID")
_OPEN_MPI = _Variables("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK")
_MPICH = _Variables("PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID")
_TORCH = _Variables("WORLD_SIZE", "RANK", "LOCAL_RANK")
_JAX = _Variables("JAX_NUM_PROCESSES", "JAX_PROCESS_ID")  # as Kubeflow's JAX runtime sets them
_SKYPILOT = _Variables("SKYPILOT_NUM_NODES", "SKYPILOT_NODE_RANK")


def announces_several() -> bool:
    """Returns whether the environment says that this process has peers. It raises nothing."""
    return _innermost() is not None


def find_rendezvous() -> Rendezvous:
    """Returns where to meet the other processes, and refuses an environment that does not say.

    All workers of Ray Train must call it.
    """
    if _is_told_to_be_alone():
        return Rendezvous(1)
    if context := ray_train_context():
        return _from_ray_train(context)
    names = _innermost()
    if names is None:
        return _without_a_size()

    count = _whole_number(names.size, least=1)
    if names == _JAX and not os.environ.get(names.rank) and _JOB_INDEX in os.environ:
        names = names._replace(rank=_JOB_INDEX)
    rank = _rank(names, count)
    local_rank = None
    if names.local_rank and (names != _TORCH or names.local_rank in os.environ):
        local_rank = _whole_number(names.local_rank) if names.local_rank in os.environ else 0
    known = Rendezvous(count, rank, local_rank=local_rank)

    if names == _SLURM:
        return known._replace(detection="slurm")
    if os.environ.get(_COORDINATOR):
        return known._replace(coordinator=_given_coordinator())
    if names in (_OPEN_MPI, _MPICH):
        return _from_mpi(known)
    if names == _TORCH:
        return _from_torchrun(known)
    if names == _SKYPILOT:
        return _from_skypilot(known)
    raise UserError(_nowhere_to_meet(names.size, _COORDINATOR + "=HOST:PORT"))


def _is_told_to_be_alone() -> bool:
    return os.environ.get(_JAX.size) == "1"


def _innermost() -> _Variables | None:
    """Returns the variables of what started this process as one of several, if anything did.

    Launchers nest, and the inner one counts: torchrun may run under srun or SkyPilot, mpirun may
    start its daemons with srun, and srun may set PMI_SIZE.
    """
    if _is_told_to_be_alone():
        return None
    launchers = [_OPEN_MPI, _SLURM, _MPICH]
    if _MPICH.local_rank in os.environ:
        launchers = [_OPEN_MPI, _MPICH, _SLURM]
    if "TORCHELASTIC_RUN_ID" in os.environ:
        launchers = [_TORCH]
    launcher = [x for x in launchers if x.size in os.environ][:1]
    candidates = [*launcher, _JAX, _TORCH, _SKYPILOT]
    return next((x for x in candidates if os.environ.get(x.size, "") not in ("", "1")), None)


def _without_a_size() -> Rendezvous:
    """Leaves an indexed Job to JAX, which asks Kubernetes. Any other process is alone."""
    if _JOB_INDEX in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ:
        if "KUBERNETES_SERVICE_HOST" in os.environ and importlib.util.find_spec("kubernetes"):
            return Rendezvous(None, detection=None)
        raise UserError(
            "this pod of an indexed Job cannot ask Kubernetes for the others; install `jax[k8s]`, "
            f"or set {_JAX.size} and {_COORDINATOR}, {_ALONE}"
        )
    if os.environ.get(_JAX.rank):
        raise UserError(f"{_JAX.rank} is set without {_JAX.size}; set that too")
    return Rendezvous(1)


def _from_mpi(known: Rendezvous) -> Rendezvous:
    if "OMPI_MCA_orte_hnp_uri" in os.environ:  # of Open MPI 4
        return known._replace(detection="ompi")
    if importlib.util.find_spec("mpi4py"):
        return Rendezvous(known.world_size, detection="mpi4py", local_rank=known.local_rank)
    raise UserError(
        f"this mpirun does not tell its {known.world_size} processes where to meet; install "
        f"mpi4py, or set {_COORDINATOR}=HOST:PORT for all of them, to rank 0's host and a free port"
    )


def _from_torchrun(known: Rendezvous) -> Rendezvous:
    host = os.environ.get("MASTER_ADDR")
    if not (host and os.environ.get("MASTER_PORT")):
        raise UserError(_nowhere_to_meet(_TORCH.size, "MASTER_ADDR and MASTER_PORT"))
    port = _whole_number("MASTER_PORT", least=1)
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return known._replace(coordinator=_at(host, port))
    port += 1  # torchrun's own store listens on MASTER_PORT
    if os.environ.get("LOCAL_WORLD_SIZE") == str(known.world_size):
        return known._replace(coordinator=_at(LOOPBACK, port), address=LOOPBACK)
    return known._replace(coordinator=_at(host, port))


def _from_skypilot(known: Rendezvous) -> Rendezvous:
    addresses = os.environ.get("SKYPILOT_NODE_IPS", "").split()
    if len(addresses) != known.world_size:
        raise UserError(_nowhere_to_meet(_SKYPILOT.size, "SKYPILOT_NODE_IPS to each one's address"))
    coordinator = _at(addresses[0], _DEFAULT_PORT)
    return known._replace(coordinator=coordinator, address=addresses[known.rank or 0])


def ray_train_context() -> "TrainContext | None":
    """Returns Ray Train's context, if this is one of its workers."""
    if "ray.train" not in sys.modules:
        return None
    try:
        return sys.modules["ray.train"].get_context()
    except (RuntimeError, DeprecationWarning):  # which Ray raises in a driver, and in Ray Tune
        return None


def _from_ray_train(context: "TrainContext") -> Rendezvous:
    """Has rank 0 name a free port. JaxTrainer starts `jax.distributed` only on accelerators."""
    count = context.get_world_size() or 1
    if count == 1:
        return Rendezvous(1)
    from ray.train.collective import broadcast_from_rank_zero
    from ray.util import get_node_ip_address

    address = get_node_ip_address()
    coordinator = broadcast_from_rank_zero(_at(address, free_port()))
    return Rendezvous(count, context.get_world_rank(), coordinator, address=address)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


def _at(host: str, port: int) -> str:
    """Returns HOST:PORT. JAX_COORDINATOR_PORT replaces the port, as in JAX's own detection."""
    if os.environ.get(_PORT):
        port = _whole_number(_PORT, least=1)
    is_ipv6 = ":" in host and not host.startswith("[")
    return f"[{host}]:{port}" if is_ipv6 else f"{host}:{port}"


def _given_coordinator() -> str:
    given = os.environ[_COORDINATOR]
    if given.rpartition(":")[2].isdecimal() and ":" in given:
        return given
    if not os.environ.get(_PORT):
        raise UserError(f"{_COORDINATOR} must be HOST:PORT, got {given!r}")
    return _at(given, _DEFAULT_PORT)


def _rank(names: _Variables, count: int) -> int:
    if not os.environ.get(names.rank):
        raise UserError(
            f"{names.size}={count} announces several processes, but not which one this is; "
            f"set {names.rank} for each, {_ALONE}"
        )
    rank = _whole_number(names.rank)
    if rank >= count:
        raise UserError(f"{names.rank}={rank} must be below {names.size}={count}; ranks start at 0")
    return rank


def _whole_number(name: str, least: int = 0) -> int:
    text = os.environ[name].strip()
    if not text.isdecimal() or int(text) < least:
        raise UserError(f"{name} must be a whole number of at least {least}, got {text!r}")
    return int(text)


def _nowhere_to_meet(size: str, remedy: str) -> str:
    return (
        f"{size}={os.environ[size]} announces several processes, but not where they meet; "
        f"set {remedy} for all of them, {_ALONE}"
    )
