"""The mesh that the step is mapped over, and arrays that may span processes."""

import contextlib
import dataclasses
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding

from sunformer.errors import UserError

CHIP, GROUP = "chip", "group"
DATA = (CHIP, GROUP)  # the batch is split over both: chips, and the core groups in each


@dataclasses.dataclass
class MeshConfig:
    data: int | None = None  # default: every accelerator, or one CPU device a process
    chips: int = 1  # above 1, collectives run inside each chip and then between chips


def simulate_devices(count: int | None, processes: int = 1) -> None:
    """Splits the CPU into devices, unless JAX has started. Other platforms are not affected."""
    if count is not None and count > processes:
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", -(-count // processes))


def make_mesh(config: MeshConfig) -> Mesh:
    """Takes the same number of devices from each process."""
    processes, platform = jax.process_count(), jax.default_backend()
    count = config.data or (processes if platform == "cpu" else jax.device_count())
    if count % processes:
        raise UserError(f"mesh.data={count} must be a multiple of the {processes} processes")
    if count % config.chips:
        raise UserError(f"mesh.chips={config.chips} must divide mesh.data={count}")
    if count > jax.device_count():
        raise UserError(
            f"mesh.data={count}, but JAX has {jax.device_count()} {platform} devices; lower it"
            + ("" if platform == "cpu" else ", or simulate them with JAX_PLATFORMS=cpu")
        )
    devices = [jax.local_devices(process)[: count // processes] for process in range(processes)]
    return Mesh(np.array(devices).reshape(config.chips, -1), DATA)


def to_host(x: Any) -> np.ndarray:
    """A copy of the whole array. If it is split over processes, all of them must call this."""
    if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated):
        x = multihost_utils.process_allgather(x, tiled=True)
    return np.array(x)


def from_host(x: np.ndarray, sharding: NamedSharding) -> jax.Array:
    """Each process places its own part of an array that all of them have."""
    return jax.make_array_from_callback(x.shape, sharding, lambda index: np.array(x[index]))
