"""The mesh that the step is mapped over, and arrays that may span processes."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding

from sunformer.config.fields import MeshConfig
from sunformer.errors import UserError
from sunformer.parallel.axes import ALL
from sunformer.trees import Tree


def simulate_devices(count: int | None, processes: int = 1) -> None:
    """Splits the CPU into enough devices, unless JAX has started. It affects no other platform."""
    each = -(-(count or 1) // processes)
    if each > max(jax.config.values["jax_num_cpu_devices"], 1):
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", each)


def resolve_mesh(config: MeshConfig) -> MeshConfig:
    """Returns the config with `data` filled in, from the devices or CPU processes present."""
    present = jax.process_count() if jax.default_backend() == "cpu" else jax.device_count()
    return dataclasses.replace(config, data=config.data or max(present // config.per_replica, 1))


def local_groups(config: MeshConfig, processes: int) -> int:
    """Counts the groups of local steps: the chips, or else the processes, or else the replicas."""
    if config.chips > 1:
        return config.chips
    return math.gcd(config.data or 1, processes) if processes > 1 else config.data or 1


def in_a_group(config: MeshConfig) -> MeshConfig:
    """Returns the mesh of one of `config.chips` groups."""
    return dataclasses.replace(config, data=(config.data or 1) // config.chips, chips=1)


def make_mesh(config: MeshConfig, order: Sequence[int] | None = None) -> Mesh:
    """Builds the mesh, with equally many devices from each process, in `order` or by rank."""
    config = resolve_mesh(config)
    processes, platform = jax.process_count(), jax.default_backend()
    count = config.devices
    asked = f"mesh.data={count}" if count == config.data else f"the mesh's size, {count},"
    if count % processes:
        raise UserError(
            f"{asked} must be a multiple of the {processes} processes; set mesh.data to fit"
        )
    if (config.data or 1) % config.chips:
        raise UserError(f"mesh.chips={config.chips} must divide mesh.data={config.data}")
    if count > jax.device_count():
        setting = f"JAX_NUM_CPU_DEVICES={count}" if platform == "cpu" else "JAX_PLATFORMS=cpu"
        raise UserError(
            f"{asked} is more than JAX's {jax.device_count()} {platform} devices; lower it, or "
            f"simulate them with {setting} in the environment before JAX starts"
        )
    devices = [jax.local_devices(rank)[: count // processes] for rank in order or range(processes)]
    sizes = config.chips, -1, config.expert, config.sequence, config.tensor
    return Mesh(np.array(devices).reshape(sizes), ALL)


def local_positions(mesh: Mesh) -> list[int]:
    """Returns the indices in the flattened mesh of this process's devices."""
    return [n for n, x in enumerate(mesh.devices.flat) if x.process_index == jax.process_index()]


def on_host() -> contextlib.AbstractContextManager[object]:
    """Returns a context that runs JAX on the CPU, for arrays too large for an accelerator."""
    with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS may leave out the CPU
        return jax.default_device(jax.local_devices(backend="cpu")[0])
    return contextlib.nullcontext()


def is_key(x: Tree) -> bool:
    """Returns whether x is an array of PRNG keys, which NumPy cannot hold, or the shape of one."""
    is_jax = isinstance(x, jax.Array | jax.ShapeDtypeStruct)
    return is_jax and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def to_host(x: Tree, copy: bool | None = True) -> Tree:
    """Returns a whole array in NumPy. If it is sharded over processes, all must call this.

    With `copy=None` it may be a read-only view. While that lives, JAX donates a copy in its place.
    """
    if is_key(x):
        return jax.random.wrap_key_data(
            to_host(jax.random.key_data(x)), impl=jax.random.key_impl(x)
        )
    if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated):
        x = multihost_utils.process_allgather(x, tiled=True)
    return np.array(x, copy=copy)


def from_host(x: np.ndarray, sharding: NamedSharding) -> jax.Array:
    """Shards an array that every process has. Each puts its own part on its devices."""
    return jax.make_array_from_callback(x.shape, sharding, lambda index: np.array(x[index]))


def stack_on(sharding: NamedSharding, trees: Mapping[int, Tree], count: int | None = None) -> Tree:
    """Stacks a tree for each device into one sharded tree with a leading device axis.

    `trees` are by position on that axis, and need only be this process's. It has `count` entries:
    by default, the mesh's size. Lazy leaves are read one at a time.
    """

    def stack(*leaves: Tree) -> jax.Array:
        if is_key(leaves[0]):
            data = stack(*map(jax.random.key_data, leaves))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaves[0]))
        by_position = dict(zip(trees, leaves, strict=True))

        def entry(index: Tree) -> np.ndarray:
            return np.array(by_position[index[0].start or 0])[None]

        shape = count or sharding.mesh.size, *np.shape(leaves[0])
        return jax.make_array_from_callback(shape, sharding, entry)

    return jax.tree.map(stack, *trees.values())
