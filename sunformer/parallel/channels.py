"""Communication channels: host threads that launch collectives, each on connections of its own.

Gloo runs one collective at a time on a set of connections, and between two the link idles until
both ends have woken. A second channel fills those gaps. XLA connects each order of devices by
itself, so the second channel runs on the mirror image of the mesh.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn
from jax.sharding import Mesh, NamedSharding

from sunformer.parallel.stages import collectives_in
from sunformer.precision.jaxpr_parts import jaxpr_of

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
    return _THREADS[channel].submit(lambda: jax.block_until_ready(function(*arguments)))


def mesh_of(channel: int, mesh: Mesh) -> Mesh:
    return mesh if channel == MAIN else Mesh(np.flip(mesh.devices), mesh.axis_names)


def moved_to(mesh: Mesh, x: jax.Array) -> jax.Array:
    """Returns each device's part of x as an array on another order of the devices, with no copy."""
    assert isinstance(x.sharding, NamedSharding)
    sharding = NamedSharding(mesh, x.sharding.spec)
    parts = [shard.data for shard in x.addressable_shards]
    return jax.make_array_from_single_device_arrays(x.shape, sharding, parts)


def can_mirror(equation: JaxprEqn) -> bool:
    """Returns whether an equation communicates only by `ppermute`, as a ring does."""
    return set(collectives_in(equation)) == {"ppermute"}


def mirrored(equation: JaxprEqn) -> JaxprEqn:
    """Rewrites an equation so that each device of the mirrored mesh does what it did on the mesh.

    Call it inside a `shard_map`, which knows the axes' sizes.
    """
    params = equation.params
    if equation.primitive.name not in ("axis_index", "ppermute"):
        return equation.replace(params={name: _mirrored_in(x) for name, x in params.items()})
    axis_name = params["axis_name"]
    last = jax.lax.axis_size(axis_name) - 1
    if equation.primitive.name == "ppermute":
        pairs = tuple((last - source, last - target) for source, target in params["perm"])
        return equation.replace(params=params | {"perm": pairs})
    index = jax.make_jaxpr(jax.jit(lambda: last - jax.lax.axis_index(axis_name)))()
    return index.eqns[0].replace(outvars=equation.outvars)


def _mirrored_in(parameter: Any) -> Any:
    """Mirrors the jaxprs in a parameter of an equation, such as a loop's body."""
    if type(parameter) is tuple:  # the branches of a `cond`
        return tuple(map(_mirrored_in, parameter))
    if not isinstance(parameter, Jaxpr | ClosedJaxpr):
        return parameter
    jaxpr = jaxpr_of(parameter)
    jaxpr = jaxpr.replace(eqns=list(map(mirrored, jaxpr.eqns)))
    return ClosedJaxpr(jaxpr, parameter.consts) if isinstance(parameter, ClosedJaxpr) else jaxpr
