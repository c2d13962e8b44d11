"""A linear layer: three matrix products that sum in float32, with the bias in the same passes."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from sunformer.ops import native
from sunformer.ops.backends import Backend, as_rows, present
from sunformer.ops.dtypes import floats, narrow, storage_name
from sunformer.ops.sharding import Arrays, sharded_like, vary_like
from sunformer.ops.tiles import Tiles, product_tiles

_AXES = {"x": "BK", "dx": "BK", "y": "BN", "dy": "BN", "kernel": "KN", "d_kernel": "KN"}
_AXES |= {"bias": "N", "d_bias": "N"}


@dataclasses.dataclass(frozen=True)
class Multiplier:
    """Matrix products on one back end."""

    backend: Backend
    tiles: tuple[int, int]

    @classmethod
    def choose(cls, backend: str, tiles: Tiles | None, dtype: str) -> "Multiplier":
        chosen = Backend.named(backend)
        return cls(chosen, product_tiles(tiles, native.is_paired(chosen.isa, dtype)))

    def __call__(
        self,
        on_native: bool,
        spec: str,
        a: jax.Array,
        b: jax.Array,
        dtype: Any = jnp.float32,
        *,
        bias: jax.Array | None = None,
        addend: jax.Array | None = None,
        sums: bool = False,
    ) -> Arrays:
        """`out = einsum(spec + "->MN", a, b) + bias + addend`, and `sums`, of b's K axis."""
        left, right = spec.split(",")
        if not on_native:
            out = jnp.einsum(f"{spec}->MN", a, b, preferred_element_type=jnp.float32)
            out = out if bias is None else out + bias[None]
            out = narrow(out if addend is None else out + addend, jnp.dtype(dtype).name)
            total = b.sum(right.index("K"), jnp.float32) if sums else None
            return present({"out": out, "sums": total})
        M, N = a.shape[left.index("M")], b.shape[right.index("N")]
        results = {
            "out": jax.ShapeDtypeStruct((M, N), dtype),
            "sums": jax.ShapeDtypeStruct((N,), jnp.float32) if sums else None,
        }
        return self.backend.call(
            "SunformerMultiply",
            [a, b, bias, addend],
            results,
            None if addend is None else {3: 0},
            a_transposed=left == "KM",
            b_transposed=right == "NK",
            rows=np.int64(self.tiles[0]),
            depth=np.int64(self.tiles[1]),
        )


class Dtypes(NamedTuple):
    operands: str
    backward: str  # the operands of the two backward products
    x: str
    y: str


def linear(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    dtype: DTypeLike | None = None,
    out_dtype: DTypeLike | None = None,
    gradient_dtype: DTypeLike | None = None,
    backend: str = "auto",
    tiles: Tiles | None = None,
) -> jax.Array:
    """`x @ kernel + bias`, summed in float32. Each gradient has the dtype of its argument.

    Args:
      x: (..., K), in float32, bfloat16 or float16.
      kernel, bias: (K, N) and (N,), in any of those.
      dtype: x and the kernel are rounded to this, and saved in it. Defaults to x's.
      out_dtype: of the result (..., N). Defaults to `dtype`.
      gradient_dtype: of the operands of the two backward products. Defaults to `dtype`.
      backend: "xla", "native", or "auto" for native on a CPU.
      tiles: the most rows and depth that the native kernel holds in cache.
    """
    x = floats("x", x)
    kernel = floats("kernel", kernel, (x.shape[-1], "N"))
    bias = None if bias is None else floats("bias", bias, kernel.shape[1:])
    operands = storage_name("dtype", dtype or x.dtype)
    dtypes = Dtypes(
        operands,
        storage_name("gradient_dtype", gradient_dtype or operands),
        x.dtype.name,
        storage_name("out_dtype", out_dtype or operands),
    )
    return _run(x, kernel, bias, dtypes, Multiplier.choose(backend, tiles, operands))


@functools.partial(jax.jit, static_argnums=(3, 4))  # so that like layers share one trace
def _run(x: jax.Array, kernel: Any, bias: Any, dtypes: Dtypes, multiply: Multiplier) -> jax.Array:
    def run(x: jax.Array, *weights: Any) -> jax.Array:
        arrays = as_rows(x), *jax.tree.map(lambda w: w.astype(jnp.float32), weights)
        y = _linear(*vary_like(arrays, arrays), dtypes, multiply)
        return y.reshape(*x.shape[:-1], y.shape[1])

    return sharded_like(run, x)(x, kernel, bias)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def _linear(x: Any, kernel: Any, bias: Any, dtypes: Dtypes, multiply: Multiplier) -> jax.Array:
    return _forward(x, kernel, bias, dtypes, multiply)[0]


def _forward(x: Any, kernel: Any, bias: Any, dtypes: Dtypes, multiply: Multiplier) -> Any:
    def product(on_native: bool, a: Arrays) -> Arrays:
        y = multiply(on_native, "MK,KN", a["x"], a["kernel"], dtypes.y, bias=a.get("bias"))
        return {"y": y["out"]}

    saved = {"x": narrow(x, dtypes.operands), "kernel": narrow(kernel, dtypes.operands)}
    y = _on_backend(multiply, product, saved | {"bias": bias})["y"]
    return y, (saved, None if bias is None else ())


def _backward(dtypes: Dtypes, multiply: Multiplier, residuals: Any, dy: jax.Array) -> Any:
    saved, has_bias = residuals[0], residuals[1] is not None

    def products(on_native: bool, a: Arrays) -> Arrays:
        dx = multiply(on_native, "MK,NK", a["dy"], a["kernel"], dtypes.x)["out"]
        by_weights = multiply(on_native, "KM,KN", a["x"], a["dy"], sums=has_bias)
        return present({"dx": dx, "d_kernel": by_weights["out"], "d_bias": by_weights.get("sums")})

    arrays = {name: narrow(x, dtypes.backward) for name, x in (saved | {"dy": dy}).items()}
    gradients = _on_backend(multiply, products, arrays)
    return gradients["dx"], gradients["d_kernel"], gradients.get("d_bias")


def _on_backend(multiply: Multiplier, function: Any, arrays: dict[str, Any]) -> Arrays:
    on_xla, on_native = (functools.partial(function, x) for x in (False, True))
    return multiply.backend.run(on_xla, on_native, arrays, _AXES)


_linear.defvjp(_forward, _backward)
