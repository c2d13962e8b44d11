"""Times a linear layer's matmuls in each format, on this machine."""

import functools
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np

from sunformer.ops.linear import linear
from sunformer.perf.timing import alternate
from sunformer.precision.error_observers import Shape

_ROUNDS, _TURN_SECONDS = 5, 0.01


def _compile_matmuls(shape: Shape, format: str, products: slice) -> Callable[[], object]:
    """Returns a compiled call that runs some of a linear layer's three matmuls.

    Operands are as a preset holds them: activations are bfloat16, unless all is float32.
    """
    rng = np.random.default_rng(0)
    dtype = "float32" if format == "float32" else "bfloat16"
    x, dy = (jnp.asarray(rng.standard_normal((shape.rows, n), "f"), dtype) for n in shape[1:3])
    sizes = shape[1:3][:: -1 if shape.transposed else 1]
    kernel = jnp.asarray(rng.standard_normal(sizes, "f"), dtype if format == dtype else "float32")

    @jax.jit
    def run(x: jax.Array, kernel: jax.Array, dy: jax.Array) -> tuple[jax.Array, ...]:
        layer = functools.partial(linear, transposed=shape.transposed, products=(format,) * 3)
        y, vjp = jax.vjp(layer, x, kernel)
        return (y, *vjp(dy))[products]  # the compiler drops the others

    compiled = run.lower(x, kernel, dy).compile()
    return lambda: jax.block_until_ready(compiled(x, kernel, dy))


def seconds(shape: Shape, formats: Iterable[str], product: int | None = None) -> dict[str, float]:
    """Times one matmul, or all three, in each format. Formats alternate, to share the noise."""
    products = slice(3) if product is None else slice(product, product + 1)
    calls = {format: _compile_matmuls(shape, format, products) for format in formats}
    timings = alternate(calls, _ROUNDS, turn_seconds=_TURN_SECONDS, settle_seconds=0)
    first = next(iter(timings.values()))
    return {format: first.seconds / x.speedup_over(first) for format, x in timings.items()}
