"""Runs calls as Ray tasks. Ray places them by their cores, GPUs and memory."""

import logging
import os
from collections.abc import Generator, Mapping
from concurrent import futures
from pathlib import Path

from sunformer.errors import UserError, argument
from sunformer.sweeps.calls import Failed, Lost, Outcome
from sunformer.sweeps.executor import Executor, Resources
from sunformer.sweeps.worker_process import Worker, worker_environment

_POLL_SECONDS = 1.0
log = logging.getLogger("sunformer")


class RayExecutor(Executor):
    """Uses the cluster that is named or already connected, or else starts one on loopback."""

    def __init__(self, resources: Resources, folder: Path) -> None:
        super().__init__(resources, folder)
        address = resources.address or os.environ.get("RAY_ADDRESS")
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        if not address:  # Ray reads this as it is imported
            os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        try:
            import ray
        except ImportError:
            raise UserError("the executor ray needs the extra: pip install '.[ray]'") from None
        self._is_ours = not ray.is_initialized()
        if not self._is_ours:
            return
        quiet = {"logging_level": logging.WARNING, "log_to_driver": True}
        if not address:
            _require_loopback(ray.util.get_node_ip_address())
            ray.init("local", include_dashboard=False, **quiet)
            return
        try:
            ray.init(address, **quiet)
        except (ConnectionError, ValueError) as error:
            raise UserError(f"cannot reach a Ray cluster at {address}: {error}") from None

    def _attempt(
        self, paths: Mapping[int, Path], memory_bytes: int
    ) -> Generator[tuple[int, Outcome], None, None]:
        import ray

        resources = self.resources
        cpus, gpus = resources.cpus or 1, resources.gpus or 0
        asked = {"CPU": cpus, "GPU": gpus, "memory": memory_bytes}
        if self._is_ours and not (resources.address or os.environ.get("RAY_ADDRESS")):
            _require_room(asked, ray.cluster_resources())
        task = ray.remote(_call_on_node).options(
            num_cpus=cpus, num_gpus=gpus, memory=memory_bytes or None, max_retries=0
        )
        waiting, running = list(paths), {}
        try:
            while waiting or running:
                while waiting and len(running) < (resources.quota or len(paths)):
                    index = waiting.pop(0)
                    running[task.remote(paths[index], cpus, gpus, resources.priority)] = index
                for reference in ray.wait(list(running), timeout=_POLL_SECONDS)[0]:
                    yield running.pop(reference), _outcome(reference)
        finally:
            for reference in running:
                ray.cancel(reference)
            ray.wait(list(running), num_returns=len(running))

    def close(self) -> None:
        import ray

        if self._is_ours:
            ray.shutdown()


def _require_loopback(address: str) -> None:
    if address not in ("127.0.0.1", "::1"):
        raise UserError(
            f"Ray was imported already, and would listen on {address}; call ray.init yourself, "
            f"name a cluster with {argument('address')}, or use the executor local"
        )


def _require_room(asked: Mapping[str, float], present: Mapping[str, float]) -> None:
    """Refuses a task that would wait for ever, on a cluster that cannot grow."""
    for name, amount in asked.items():
        if amount > present.get(name, 0):
            raise UserError(
                f"each run needs {name} of {amount:g}, and Ray has {present.get(name, 0):g} here; "
                f"ask for less, or name a cluster with {argument('address')}"
            )


def _outcome(reference: object) -> Outcome:
    import ray

    try:
        return ray.get(reference)
    except ray.exceptions.TaskCancelledError:
        return Failed("its Ray task was cancelled")
    except ray.exceptions.RayTaskError as error:
        return Failed(f"its Ray node could not start it: {error.cause!r}", str(error))
    except ray.exceptions.RayError as error:
        is_node_gone = isinstance(error, ray.exceptions.NodeDiedError)
        return Lost(f"Ray lost it ({type(error).__name__})", is_preempted=is_node_gone)


def _call_on_node(path: Path, cpus: int, gpus: float, priority: int) -> Outcome:
    """Makes a call in a worker of ours, which saves if the node is drained or the task cancelled.

    Ray's own worker would give it no time to, and may have started JAX for another task.
    """
    if not path.exists():
        return Failed(f"a Ray node cannot see {path.parent}; use a folder that all nodes share")
    worker = Worker(worker_environment(cpus, gpus), priority)
    try:
        with futures.ThreadPoolExecutor(1) as thread:
            outcome = thread.submit(worker.call, path)
            try:
                while not futures.wait([outcome], _POLL_SECONDS).done and not _is_draining():
                    pass
            finally:
                worker.interrupt()
        return outcome.result()
    finally:
        worker.close()


def _is_draining() -> bool:
    """Returns whether this node is being pre-empted. Ray has no public way to ask."""
    import ray
    from ray._private.state import state

    return ray.get_runtime_context().get_node_id() in state.get_draining_nodes()
