"""Downcasts that the compiler cannot skip, and the check of an op's floating-point arguments."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

STORAGE = ("float32", "bfloat16", "float16")


def dtype_of(name: str) -> jnp.dtype:
    """Returns the dtype with a format's name.

    e4m3 is the variant that hardware has, which reaches 448 and has no infinity.
    """
    return jnp.dtype(jnp.float8_e4m3fn if name == "float8_e4m3" else name)


def downcast(x: ArrayLike, name: str) -> jax.Array:
    """Returns `x.astype(name)`, in a form whose rounding the compiler cannot skip."""
    x = jnp.asarray(x)
    if x.dtype == dtype_of(name) or name == "float32":
        return x.astype(dtype_of(name))
    if name == "bfloat16":  # XLA may keep excess precision between two conversions
        x = jax.lax.reduce_precision(x.astype(jnp.float32), exponent_bits=8, mantissa_bits=7)
        return x.astype(jnp.bfloat16)
    return jax.lax.optimization_barrier(x.astype(dtype_of(name)))  # keeps subnormals, unlike that


def rounded_matmul(
    spec: str, a: jax.Array, b: jax.Array, dtype: DTypeLike, addend: jax.Array | None = None
) -> jax.Array:
    """Returns `einsum(spec + "->MN", a, b) + addend`, summed in float32 and rounded to `dtype`."""
    matmul = functools.partial(jnp.einsum, f"{spec}->MN")
    name = jnp.dtype(dtype).name

    def plus(out: jax.Array) -> jax.Array:
        return out if addend is None else out + jnp.atleast_2d(addend).astype(out.dtype)

    def then_round(a: jax.Array, b: jax.Array) -> jax.Array:
        return downcast(plus(matmul(a, b, preferred_element_type=jnp.float32)), name)

    def in_one(a: jax.Array, b: jax.Array) -> jax.Array:
        """Leaves it to cuBLAS to sum in float32, add and round, which saves a pass over memory."""
        out = plus(matmul(a, b))
        return out if name == "bfloat16" else jax.lax.optimization_barrier(out)

    if name == "float32" or a.dtype != name:
        return then_round(a, b)
    return jax.lax.platform_dependent(a, b, cuda=in_one, default=then_round)


def storage_name(argument: str, dtype: DTypeLike) -> str:
    """Returns the name of `dtype`, and raises unless it is float32, bfloat16 or float16."""
    if (name := jnp.dtype(dtype).name) not in STORAGE:
        raise TypeError(f"{argument} must be float32, bfloat16 or float16, got {name}")
    return name


def floats(argument: str, x: ArrayLike, shape: tuple[int | str, ...] | None = None) -> jax.Array:
    """Returns `x` as a checked float array. A letter in `shape` stands for any size but 0."""
    x = jnp.asarray(x)
    storage_name(argument, x.dtype)
    if shape is None:
        if not x.ndim or not x.shape[-1]:
            raise ValueError(f"{argument} needs a last axis that is not empty, got shape {x.shape}")
    elif x.ndim != len(shape) or not all(
        size > 0 if isinstance(want, str) else size == want
        for want, size in zip(shape, x.shape, strict=True)
    ):
        wanted = str(shape).replace("'", "")
        raise ValueError(f"{argument} must have shape {wanted}, got {x.shape}")
    return x
