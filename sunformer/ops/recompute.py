"""Like `jax.checkpoint`, in a form that JAX 0.10 does not optimise away on a CPU."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from sunformer.ops.backends import Backend, as_rows
from sunformer.ops.sharding import is_on_one_device, vary_like


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def recomputed(
    function: Callable[..., jax.Array], stored: str, backend: Backend, x: jax.Array, *rest: Any
) -> jax.Array:
    """`function(x, *rest)`, which saves only its arguments. `stored` must hold x exactly."""
    return function(x, *rest)


def _forward(function: Any, stored: str, _: Backend, x: jax.Array, *rest: Any) -> Any:
    return function(x, *rest), (x.astype(stored), x[:0], rest)


def _backward(function: Any, _: str, backend: Backend, saved: Any, g: jax.Array) -> Any:
    x, like, rest = saved
    x = _after(as_rows(x), as_rows(g), backend).reshape(x.shape)
    return jax.vjp(function, x.astype(like.dtype), *rest)[1](g)


recomputed.defvjp(_forward, _backward)


def _after(x: jax.Array, earlier: jax.Array, backend: Backend) -> jax.Array:
    """x, in its own place, as a value that the compiler cannot have before `earlier`."""

    def on_xla(*both: jax.Array) -> jax.Array:
        return jax.lax.optimization_barrier(both)[0]

    def on_native(*both: jax.Array) -> jax.Array:
        return vary_like(backend.call("SunformerPass", [*both], {"x": both[0]}, {0: 0})["x"], both)

    if backend.isa is None or not is_on_one_device():
        return on_xla(x, earlier)
    return jax.lax.platform_dependent(x, earlier, cpu=on_native, default=on_xla)
