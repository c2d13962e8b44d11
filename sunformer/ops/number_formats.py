"""Number formats of a user's own, which are simulated: rounded by their function, run in float32.

A key for stochastic rounding is a hash of the matmul's two operands. So it is new at every step,
no state has to be kept or passed, and a resumed run is exact.
"""

import inspect
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp

from sunformer.errors import UserError
from sunformer.ops import dropout, int8, matmul
from sunformer.ops.derivatives import like
from sunformer.plugins import load_if_trusted

Rounding = Callable[..., jax.Array]  # of (x), or of (x, key)
BUILT_IN = (*matmul.FORMATS, "float8")
_RESERVED = {*BUILT_IN, "auto", "int4", "int8_unguarded", "pure_float16"}
_RESERVED |= {"float8_e4m3", "float8_e5m2"}
_REGISTERED: dict[str, Rounding] = {}


def register_format(name: str, rounding: Rounding) -> None:
    """Adds a format for matmuls' operands, which any policy can then name.

    It replaces an earlier one of that name.

    Args:
      rounding: a JAX function from a float32 matrix (rows, K) to its rounded values, in the same
        shape. K is the summed axis. If it has a parameter `key`, that gets a random key.
    """
    if not (isinstance(name, str) and name.isidentifier()):
        raise UserError(f"a format's name must be one word, such as 'mxfp4'; got {name!r}")
    if name in _RESERVED:
        raise UserError(f"{name!r} is the name of one of sunformer's formats; take another")
    _register(name, rounding)


def _register(name: str, rounding: Rounding) -> None:
    if not callable(rounding):
        raise UserError(f"the format {name!r} must be a function that rounds, got {rounding!r}")
    try:
        inspect.signature(rounding).bind(None, **_key_for(rounding, None))
    except TypeError as error:
        raise UserError(f"the format {name!r} must take (x) or (x, key): {error}") from None
    if _REGISTERED.get(name, rounding) is not rounding:
        jax.clear_caches()  # whose programs know a format by its name
    _REGISTERED[name] = rounding


def _key_for(rounding: Rounding, key: jax.Array | None) -> dict[str, jax.Array | None]:
    return {"key": key} if "key" in inspect.signature(rounding).parameters else {}


def is_custom(name: object) -> bool:
    """Returns whether `name` is a user's format. A trusted `module:name` is imported for that."""
    if not isinstance(name, str):
        return False
    if ":" in name and name not in _REGISTERED:
        _register(name, load_if_trusted("format", name))
    return name in _REGISTERED


def is_quantized(name: str | None) -> bool:
    """Returns whether a format is int8 or a user's. Those are calibrated by a matmul's error."""
    return name in int8.FORMATS or is_custom(name)


def custom_among(names: Iterable[str | None]) -> tuple[str, ...]:
    """Returns the distinct names that are a user's formats, in order of the alphabet."""
    return tuple(sorted({name for name in names if name and is_custom(name)}))


def simulation_notice(name: str) -> str:
    return f"{name} is simulated: its function rounds the operands, and they multiply in float32"


def round_to(name: str, x: jax.Array, key: jax.Array) -> jax.Array:
    """Rounds a float32 matrix (rows, K) by a user's format."""
    rounding = _REGISTERED[name]
    rounded = rounding(x, **_key_for(rounding, key))
    if getattr(rounded, "shape", None) != x.shape:
        got = getattr(rounded, "shape", type(rounded).__name__)
        raise UserError(f"the format {name!r} must return its operand's shape {x.shape}, got {got}")
    # A function that clips would hide an overflow, and the step would not be skipped.
    return jnp.where(jnp.isfinite(x), rounded.astype(jnp.float32), jnp.nan)


def _hash(x: jax.Array) -> jax.Array:
    """Hashes a float32 matrix to a uint32. Integer sums do not depend on their order."""
    bits = jax.lax.bitcast_convert_type(x, jnp.uint32)
    return dropout.random_bits(bits.sum(1), jnp.arange(len(x), dtype=jnp.uint32)).sum()


def round_operands(
    name: str, operands: tuple[jax.Array, jax.Array], summed_axes: tuple[int, int]
) -> tuple[jax.Array, jax.Array]:
    """Rounds a matmul's two matrices by a user's format. Derivatives pass straight through."""

    def rounded(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
        keys = jax.random.split(jax.random.fold_in(jax.random.key(_hash(a)), _hash(b)))
        a, b = (
            round_to(name, x, key) if axis else round_to(name, x.T, key).T
            for x, axis, key in zip((a, b), summed_axes, keys, strict=True)
        )
        return a, b

    wide = (x.astype(jnp.float32) for x in operands)
    return like(lambda *both: both, rounded, *wide)
