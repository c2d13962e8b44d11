"""Communication channels: host threads that launch collectives, each on connections of its own.

Gloo runs one collective at a time on a set of connections, and between two the link idles until
both ends have woken. A second channel fills those gaps. XLA connects each order of devices by
itself, so the second channel's permutes run on the mirror image of the mesh.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import jax
import numpy as np
from jax.extend.core import JaxprEqn
from jax.sharding import Mesh, NamedSharding

MAIN, MIRROR = 0, 1
_Result = TypeVar("_Result")
_THREADS = [ThreadPoolExecutor(1, f"channel{number}") for number in (MAIN, MIRROR)]


def are_usable() -> bool:
    """Returns whether collectives may be launched from threads of their own.

    A CPU process with several devices runs their programs one at a time. Its threads could launch
    them in another order than its peers', and all would hang. An accelerator has streams instead.
    """
    is_alone = jax.process_count() == 1 or jax.local_device_count() == 1
    return jax.default_backend() == "cpu" and is_alone


def launch(channel: int, function: Callable[..., _Result], *arguments: object) -> Future[_Result]:
    """Calls `function` on a channel's thread, once all that was launched there has finished."""
    return _THREADS[channel].submit(function, *arguments)


def mirror_of(mesh: Mesh) -> Mesh:
    return Mesh(np.flip(mesh.devices), mesh.axis_names)


def moved_to(mesh: Mesh, x: jax.Array) -> jax.Array:
    """Returns each device's part of x as an array on another order of the devices, with no copy."""
    assert isinstance(x.sharding, NamedSharding)
    sharding = NamedSharding(mesh, x.sharding.spec)
    parts = [x.addressable_data(n) for n in range(len(mesh.local_devices))]
    return jax.make_array_from_single_device_arrays(x.shape, sharding, parts)


def mirrored(permute: JaxprEqn, mesh: Mesh) -> JaxprEqn:
    """Renumbers a `ppermute`, so that on the mirror of the mesh it joins the same devices."""
    (axis,) = permute.params["axis_name"]
    last = mesh.shape[axis] - 1
    pairs = tuple((last - source, last - target) for source, target in permute.params["perm"])
    return permute.replace(params=permute.params | {"perm": pairs})
