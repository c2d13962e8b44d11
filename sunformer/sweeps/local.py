"""Runs calls on this machine, as many at once as its cores or GPUs and its memory allow."""

import dataclasses
import functools
import importlib.util
import logging
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Generator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

from sunformer.errors import UserError, argument
from sunformer.perf.machine import core_count, free_memory_bytes
from sunformer.sweeps.calls import Lost, Outcome, read_call
from sunformer.sweeps.executor import Executor, Resources
from sunformer.sweeps.worker_process import Worker, worker_environment

_ASK_JAX = "import jax; print(jax.default_backend(), jax.local_device_count())"
log = logging.getLogger("sunformer")


class Accelerators(NamedTuple):
    platform: str  # as JAX names it
    number: int


class Slot(NamedTuple):
    """One call's share of the machine."""

    cpus: int
    gpus: float | None  # None: any accelerator, whole
    visible: str | None = None  # which GPUs, as CUDA_VISIBLE_DEVICES names them

    def environment(self) -> dict[str, str]:
        visible = {"CUDA_VISIBLE_DEVICES": self.visible} if self.visible else {}
        cpus = None if self.cpus == core_count() else self.cpus
        return worker_environment(cpus, self.gpus) | visible


class LocalExecutor(Executor):
    """Keeps a worker for each slot, so that only a slot's first call pays for the imports."""

    def __init__(self, resources: Resources) -> None:
        super().__init__(resources, None)
        # By slot's number, with its slot and simulated devices, which a process cannot change.
        self._workers: dict[int, tuple[Worker, Slot, int]] = {}
        self._lock = threading.Lock()
        self._is_stopping = False

    def fix_threads(self, calls: int, memory_bytes: int) -> None:
        """Gives every later call the threads that each of so many gets, however few are left."""
        cpus = self._slots(calls, memory_bytes, devices=1)[0].cpus
        self.resources = dataclasses.replace(self.resources, cpus=cpus)

    def _slots(self, calls: int, memory_bytes: int, devices: int) -> list[Slot]:
        if memory_bytes:
            calls = min(calls, max(free_memory_bytes() // memory_bytes, 1))
        return plan_slots(self.resources, calls, core_count(), _accelerators(), devices)

    def _attempt(
        self, paths: Mapping[int, Path], memory_bytes: int
    ) -> Generator[tuple[int, Outcome], None, None]:
        devices = {index: read_call(path).devices for index, path in paths.items()}
        slots = self._slots(len(paths), memory_bytes, max(devices.values()))
        log.debug("Running %d at once, on %d cores each", len(slots), slots[0].cpus)
        for number in [x for x in self._workers if x >= len(slots)]:
            self._workers.pop(number)[0].close()
        idle = queue.SimpleQueue[int]()
        for number in range(len(slots)):
            idle.put(number)

        def call(index: int) -> Outcome:
            number = idle.get()
            try:
                worker = self._worker(number, slots[number], devices[index])
                return worker.call(paths[index]) if worker else Lost("the sweep was stopped")
            finally:
                idle.put(number)

        self._is_stopping = False
        with ThreadPoolExecutor(len(slots)) as threads:
            try:
                futures = {threads.submit(call, index): index for index in paths}
                for future in as_completed(futures):
                    yield futures[future], future.result()
            except BaseException:
                self._interrupt()
                raise

    def _worker(self, number: int, slot: Slot, devices: int) -> Worker | None:
        """Returns that slot's worker, which is started if need be, or None while stopping."""
        with self._lock:
            if self._is_stopping:
                return None
            if number in self._workers:
                worker, *started_for = self._workers[number]
                if worker.is_alive and started_for == [slot, devices]:
                    return worker
                worker.close()
            worker = Worker(slot.environment(), self.resources.priority)
            self._workers[number] = worker, slot, devices
            return worker

    def _interrupt(self) -> None:
        with self._lock:
            self._is_stopping = True
            for worker, *_ in self._workers.values():
                worker.interrupt()

    def close(self) -> None:
        self._interrupt()
        while self._workers:
            self._workers.popitem()[1][0].close()


def plan_slots(
    resources: Resources, most: int, cores: int, accelerators: Accelerators, devices: int
) -> list[Slot]:
    """Divides a machine into at most `most` slots, for calls that each use `devices`."""
    most = min(most, resources.quota or most)
    if resources.cpus:
        most = min(most, max(cores // resources.cpus, 1))
    gpus = resources.gpus
    if gpus is None and accelerators.platform == "gpu":
        gpus = devices
    if gpus is None and accelerators.platform != "cpu":  # a TPU serves one process
        return [Slot(resources.cpus or cores, None)]

    places: list[str | None] = [None] * cores
    if gpus:
        places = [*_gpu_places(gpus, accelerators.number if accelerators.platform == "gpu" else 0)]
    places = places[:most]
    cpus = resources.cpus or max(cores // len(places), 1)
    return [Slot(cpus, gpus or 0, visible) for visible in places]


def _gpu_places(gpus: float, present: int) -> list[str]:
    """Lists the GPUs of each slot. Shares go round the GPUs, so that few calls share none."""
    if gpus > present:
        raise UserError(
            f"each run needs {gpus:g} GPUs, and JAX finds {present} here; set {argument('gpus')}=0 "
            "to run on the CPU"
        )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",")[:present] if visible else [str(x) for x in range(present)]
    if gpus < 1:
        return names * int(1 / gpus)
    size = int(gpus)
    return [",".join(names[x : x + size]) for x in range(0, present - size + 1, size)]


@functools.cache
def _accelerators() -> Accelerators:
    """Asks JAX what it computes on, in another process, so that this one holds no accelerator."""
    if not any(importlib.util.find_spec(name) for name in ("jax_plugins", "libtpu")):
        return Accelerators("cpu", 1)
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    answer = subprocess.check_output([sys.executable, "-P", "-c", _ASK_JAX], env=environment)
    platform, number = answer.decode().split()[-2:]
    return Accelerators(platform, int(number))
