"""amax: the largest magnitude in some arrays, which loss scaling measures all through a step."""

import functools

import jax
import jax.numpy as jnp

from sunformer.ops import native
from sunformer.ops.dispatch import NATIVE, XLA, Choice, Kernels, choose
from sunformer.ops.dtypes import STORAGE
from sunformer.ops.sharding import as_rows, is_on_one_device, vary_like


def amax(*arrays: jax.Array) -> jax.Array:
    """Returns the arrays' largest magnitude as float32, or NaN if any is. It has no gradient."""
    given = [x if x.dtype.name in STORAGE else x.astype(jnp.float32) for x in arrays if x.size]
    given = jax.lax.stop_gradient(given)
    if not (given and is_on_one_device()):
        return reference(*given)
    return _run(choose("largest", "auto"), *given)


def reference(*arrays: jax.Array) -> jax.Array:
    """Computes amax in plain JAX, on the bits: as integers, NaNs sort above infinity."""
    bits = (jax.lax.bitcast_convert_type(x.astype(jnp.float32), jnp.int32) for x in arrays)
    peaks = ((x & 0x7FFFFFFF).max() for x in bits)
    peak = functools.reduce(jnp.maximum, peaks, jnp.int32(0))
    return jax.lax.bitcast_convert_type(peak, jnp.float32)


def _on_native(*arrays: jax.Array) -> jax.Array:
    # Shaped as the other kernels take them, so that XLA makes no second copy.
    rows = [as_rows(jnp.atleast_1d(x)) for x in arrays]
    results = {"peak": jax.ShapeDtypeStruct((), jnp.float32)}
    return vary_like(native.call("SunformerLargest", rows, results)["peak"], arrays)


XLA.register("largest", Kernels(reference))
NATIVE.register("largest", Kernels(_on_native))


@functools.partial(jax.jit, static_argnums=0)
def _run(choice: Choice, *arrays: jax.Array) -> jax.Array:
    return choice.forward(*vary_like(arrays, arrays))
