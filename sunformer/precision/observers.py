"""Observers: arrays whose cotangents carry measurements out of the backward pass.

JAX adds up the cotangents of a value's uses, and training adds them over micro-batches and devices.
So every measurement is a count, and a maximum travels as a count in the bin of its exponent.
"""

import dataclasses
import enum
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from sunformer.ops.amax import amax
from sunformer.ops.sharding import vary_like
from sunformer.trees import Tree

Result = TypeVar("Result")

GLOBAL = "global"  # the name of the scale on the whole loss


class Slot(enum.IntEnum):
    """What the first entries of a scale's cotangent count. The bins of headroom follow."""

    OVERFLOW = 0  # gradients that were not finite inside the branch
    INHERITED = 1  # gradients that were not finite before they reached it
    FORWARD = 2  # outputs that were not finite, from inputs that were
    FLUSHED = 3  # sampled entries that rounding made 0
    SAMPLED = 4  # sampled entries that were not 0 before


LEAST_HEADROOM, BINS = -24, 64
# Layers know their format, and count headroom in the first bins. Markers have to assume one, and
# count in the second, which are read only where no layer has reported.
LAYER_BINS, MARKER_BINS = len(Slot), len(Slot) + BINS
SLOTS = MARKER_BINS + BINS
_SAMPLE = 4096  # entries of a gradient in which flushing is counted


def count(slot: Slot, amount: ArrayLike) -> jax.Array:
    """Returns statistics of shape (SLOTS,) with `amount` in one slot and 0 elsewhere."""
    return jnp.where(jnp.arange(SLOTS) == slot, jnp.asarray(amount, jnp.float32), 0)


def reports_fault(stats: jax.Array) -> jax.Array:
    """Returns whether to skip the step, even if the markers have left its gradients finite."""
    return (stats[:, Slot.OVERFLOW] > 0).any() | (stats[0, Slot.FORWARD] > 0)


def _exponent(x: jax.Array) -> jax.Array:
    """Returns a float32's exponent field: 127 + floor(log2 |x|), 0 for zero, 255 if not finite."""
    return jax.lax.bitcast_convert_type(x, jnp.int32) >> 23 & 0xFF


@functools.partial(jax.jit, static_argnums=(1, 2))
def range_counts(peak: jax.Array, dtype: DTypeLike, first_bin: int = LAYER_BINS) -> jax.Array:
    """Counts how many doublings the amax `peak` has left in `dtype`, or an overflow if none."""
    limit = float(jnp.finfo(dtype).max)
    headroom = jnp.clip(_exponent(limit / peak) - 127 - LEAST_HEADROOM, 0, BINS - 1)
    in_bin = (jnp.arange(SLOTS) == first_bin + headroom) & (peak > 0) & (peak < jnp.inf)
    return in_bin + count(Slot.OVERFLOW, ~jnp.isfinite(peak.astype(dtype).astype(jnp.float32)))


@functools.partial(jax.jit, static_argnums=1)
def flush_counts(gradient: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Counts the entries that underflow to 0 in `dtype`, among evenly spaced rows."""
    rows = gradient.reshape(-1, gradient.shape[-1] if gradient.ndim else 1)
    sample = jnp.abs(rows[:: gradient.size // _SAMPLE | 1])  # an odd stride visits all positions
    lost = (sample > 0) & (sample <= float(jnp.finfo(dtype).smallest_subnormal) / 2)
    return count(Slot.SAMPLED, (sample > 0).sum()) + count(Slot.FLUSHED, lost.sum())


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scale:
    """One branch's loss scale, or a stack of them for `scan`. Hand it to `sunformer.branch`."""

    slots: jax.Array  # (..., SLOTS), each holding the scale
    usage: jax.Array | None = None  # (...); only a marker gives it a cotangent, which shows its use

    @property
    def value(self) -> jax.Array:
        return self.slots[..., 0]

    def __getitem__(self, index: ArrayLike | slice) -> "Scale":
        if self.slots.ndim == 1:
            raise IndexError("this is a single scale; declare the branch with a count to index it")
        if isinstance(index, int | np.integer) and not -len(self.slots) <= index < len(self.slots):
            raise IndexError(f"there are {len(self.slots)} scales, and no scale {index}")
        return jax.tree.map(lambda x: x[index], self)

    def observe(self, gradient: jax.Array, dtype: DTypeLike) -> "Scale":
        """Returns a cotangent with the amax and underflow of a float32 gradient in `dtype`."""
        return Scale(range_counts(amax(gradient), dtype) + flush_counts(gradient, dtype))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RangeObserver:
    """An observer that takes whole histograms of a layer's exponents. Too slow for training."""

    counts: jax.Array  # (3, 256): input, output and gradient, by float32's exponent field

    @classmethod
    def blank(cls) -> "RangeObserver":
        return cls(jnp.zeros((3, 256), jnp.float32))

    def watch(self, source: jax.Array, output: jax.Array) -> jax.Array:
        """Returns `output`, and measures it, its source and its gradient."""
        return _watch(vary_like(self, output), source, output)


def _histogram(x: jax.Array) -> jax.Array:
    return jnp.bincount(_exponent(x.astype(jnp.float32)).ravel(), length=256).astype(jnp.float32)


@jax.custom_vjp
def _watch(observer: RangeObserver, source: jax.Array, output: jax.Array) -> jax.Array:
    return output


_watch.defvjp(
    lambda _, source, output: (output, (_histogram(source), _histogram(output))),
    lambda forward, g: (RangeObserver(jnp.stack([*forward, _histogram(g)])), None, g),
)

Observer = Scale | RangeObserver
Observers = Mapping[str, Observer] | None  # by the path of a layer or a branch


def observer_for(observers: Observers, path: str) -> Observer | None:
    """Returns the observer of a layer, or of the nearest branch around it, or the global one."""
    if observers is None:
        return None
    while path and path not in observers:
        path = path.rpartition("/")[0]
    return observers.get(path or GLOBAL)


def call_with_observers(
    function: Callable[..., Result], observers: Observers, /, *args: Tree, **kwargs: Tree
) -> Result:
    """Calls `function` with the observers as `scales=` if it takes that, or else after `args`."""
    signature, wrapper = (inspect.signature(function, follow_wrapped=x) for x in (True, False))
    try:
        signature.bind(*args, **kwargs, scales=observers)
        by_keyword = True
    except TypeError:  # a decorator may supply what is missing, or take the keyword itself
        by_keyword = "scales" in {*signature.parameters, *wrapper.parameters}
    if by_keyword:
        return function(*args, **kwargs, scales=observers)
    return function(*args, observers, **kwargs)
