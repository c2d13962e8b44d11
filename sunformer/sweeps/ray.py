"""Runs calls as Ray tasks. Ray places them by their cores, GPUs and memory."""

import contextlib
import importlib.util
import logging
import os
import secrets
import site
import sys
import tempfile
from collections.abc import Generator, Iterator, Mapping
from concurrent import futures
from pathlib import Path
from typing import TYPE_CHECKING

from sunformer.cluster.ray_drain import is_draining
from sunformer.errors import UserError, argument
from sunformer.sweeps.calls import Failed, Lost, Outcome
from sunformer.sweeps.executor import Executor, Resources
from sunformer.sweeps.worker_process import Worker, worker_environment

if TYPE_CHECKING:
    from ray import ObjectRef

_POLL_SECONDS = 1.0


class RayExecutor(Executor):
    """Uses the cluster that is named or already connected, or else starts one on loopback."""

    def __init__(self, resources: Resources, folder: Path) -> None:
        super().__init__(resources, folder)
        self._undo = contextlib.ExitStack()
        self._home = str(Path.home())
        self._starts_cluster = False
        if importlib.util.find_spec("ray") is None:
            raise UserError("the executor ray needs the extra: pip install '.[ray]'")
        if "ray" in sys.modules and sys.modules["ray"].is_initialized():
            return
        with contextlib.ExitStack() as undo:
            undo.enter_context(_variables({"RAY_USAGE_STATS_ENABLED": "0"}))
            if address := resources.address or os.environ.get("RAY_ADDRESS"):
                _connect(address)
            else:
                self._starts_cluster = True
                _start_on_loopback(undo)
            undo.callback(sys.modules["ray"].shutdown)
            self._undo = undo.pop_all()

    def _attempt(
        self, paths: Mapping[int, Path], memory_bytes: int
    ) -> Generator[tuple[int, Outcome], None, None]:
        import ray

        resources = self.resources
        cpus, gpus = resources.cpus or 1, resources.gpus or 0
        asked = {"CPU": cpus, "GPU": gpus, "memory": memory_bytes}
        if self._starts_cluster:
            _require_room(asked, ray.cluster_resources())
        task = ray.remote(_call_on_node).options(
            num_cpus=cpus, num_gpus=gpus, memory=memory_bytes or None, max_retries=0
        )
        environment = worker_environment(cpus, gpus)
        if self._starts_cluster:
            environment["HOME"] = self._home
        waiting = list(paths)
        running: dict[ObjectRef, int] = {}
        try:
            while waiting or running:
                while waiting and len(running) < (resources.quota or len(paths)):
                    index = waiting.pop(0)
                    running[task.remote(paths[index], environment, resources.priority)] = index
                for reference in ray.wait(list(running), timeout=_POLL_SECONDS)[0]:
                    yield running.pop(reference), _outcome(reference)
        finally:
            for reference in running:
                ray.cancel(reference)
            ray.wait(list(running), num_returns=len(running))

    def close(self) -> None:
        self._undo.close()


def _connect(address: str) -> None:
    import ray

    try:
        ray.init(address, logging_level=logging.WARNING)
    except (ConnectionError, ValueError) as error:
        raise UserError(f"cannot reach a Ray cluster at {address}: {error}") from None


def _start_on_loopback(undo: contextlib.ExitStack) -> None:
    """Starts a Ray that listens on loopback, takes a token that only we have, and asks no cloud."""
    loopback = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # which Ray reads as it is imported
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    undo.enter_context(_variables(loopback | token))
    import ray

    address = ray.util.get_node_ip_address()
    if address not in ("127.0.0.1", "::1"):
        raise UserError(
            f"Ray was imported already, and would listen on {address}; call ray.init yourself, "
            f"name a cluster with {argument('address')}, or use the executor local"
        )
    home = Path(undo.enter_context(tempfile.TemporaryDirectory()))
    with _variables(without_cloud_lookups(home)):
        ray.init("local", include_dashboard=False, logging_level=logging.WARNING)


def without_cloud_lookups(home: Path) -> dict[str, str]:
    """Fills a home folder for a Ray head, and returns the variables that point it there.

    Even with its usage statistics off, a head asks the clouds' metadata addresses where it is,
    unless its home has an autoscaler's config.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {"HOME": str(home), "PYTHONUSERBASE": site.getuserbase(), "RAY_USAGE_STATS_ENABLED": "0"}


@contextlib.contextmanager
def _variables(values: Mapping[str, str]) -> Iterator[None]:
    """Sets environment variables for the length of the block."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _require_room(asked: Mapping[str, float], present: Mapping[str, float]) -> None:
    """Refuses a task that would wait for ever, on a cluster that cannot grow."""
    for name, amount in asked.items():
        if amount > present.get(name, 0):
            raise UserError(
                f"each run needs {name} of {amount:g}, and Ray has {present.get(name, 0):g} here; "
                f"ask for less, or name a cluster with {argument('address')}"
            )


def _outcome(reference: "ObjectRef") -> Outcome:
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


def _call_on_node(path: Path, environment: Mapping[str, str], priority: int) -> Outcome:
    """Makes a call in a worker of ours, which saves if the node is drained or the task cancelled.

    Ray's own worker would give it no time to, and may have started JAX for another task.
    """
    if not path.exists():
        return Failed(f"a Ray node cannot see {path.parent}; use a folder that all nodes share")
    worker = Worker(environment, priority)
    try:
        with futures.ThreadPoolExecutor(1) as thread:
            outcome = thread.submit(worker.call, path)
            try:
                while not futures.wait([outcome], _POLL_SECONDS).done and not is_draining():
                    pass
            finally:
                worker.interrupt()
        return outcome.result()
    finally:
        worker.close()
