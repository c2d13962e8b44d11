"""The mesh that the step is mapped over, and arrays that may span processes."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding

from sunformer.errors import UserError
from sunformer.parallel.axes import ALL


@dataclasses.dataclass(frozen=True)
class MeshConfig:
    data: int | None = (
        None  # default: what the others leave of the accelerators, or of the processes
    )
    chips: int = 1  # above 1, collectives run inside each chip and then between chips
    tensor: int = 1
    sequence: int = 1
    expert: int = 1
    fsdp: bool = False  # the data axis shards the weights too

    @property
    def per_replica(self) -> int:
        return self.tensor * self.sequence * self.expert

    @property
    def devices(self) -> int:
        """At least this many."""
        return (self.data or 1) * self.per_replica


def simulate_devices(count: int | None, processes: int = 1) -> None:
    """Splits the CPU into devices, unless JAX has started. Other platforms are not affected."""
    if count is not None and count > processes:
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", -(-count // processes))


def settled_mesh(config: MeshConfig) -> MeshConfig:
    """With `data` known."""
    present = jax.process_count() if jax.default_backend() == "cpu" else jax.device_count()
    return dataclasses.replace(config, data=config.data or max(present // config.per_replica, 1))


def make_mesh(config: MeshConfig, order: Sequence[int] | None = None) -> Mesh:
    """Takes the same number of devices from each process, in `order` or by rank."""
    config, processes, platform = settled_mesh(config), jax.process_count(), jax.default_backend()
    count = config.devices
    asked = f"mesh.data={count}" if count == config.data else f"the mesh's size, {count},"
    if count % processes:
        raise UserError(
            f"{asked} must be a multiple of the {processes} processes; set mesh.data to fit"
        )
    if (config.data or 1) % config.chips:
        raise UserError(f"mesh.chips={config.chips} must divide mesh.data={config.data}")
    if count > jax.device_count():
        raise UserError(
            f"{asked} is more than JAX's {jax.device_count()} {platform} devices; lower it"
            + ("" if platform == "cpu" else ", or simulate them with JAX_PLATFORMS=cpu")
        )
    devices = [jax.local_devices(rank)[: count // processes] for rank in order or range(processes)]
    sizes = config.chips, -1, config.expert, config.sequence, config.tensor
    return Mesh(np.array(devices).reshape(sizes), ALL)


def on_host() -> contextlib.AbstractContextManager[Any]:
    """For JAX's work on whole arrays, which an accelerator may have no room for."""
    with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS may leave out the CPU
        return jax.default_device(jax.local_devices(backend="cpu")[0])
    return contextlib.nullcontext()


def to_host(x: Any) -> np.ndarray:
    """A copy of the whole array. If it is split over processes, all of them must call this."""
    if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated):
        x = multihost_utils.process_allgather(x, tiled=True)
    return np.array(x)


def from_host(x: np.ndarray, sharding: NamedSharding) -> jax.Array:
    """Each process places its own part of an array that all of them have."""
    return jax.make_array_from_callback(x.shape, sharding, lambda index: np.array(x[index]))
