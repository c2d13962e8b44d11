"""The paged KV cache and paged attention. A block table lists each sequence's slots.

Sequences that start alike list the same slots, a beam takes over its parent's list, and a sequence
that ends leaves its slots to the next. So nothing in the cache is moved, and nothing is padded.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from sunformer.config.fields import KernelConfig
from sunformer.ops import int8, native
from sunformer.ops.attention import attention
from sunformer.ops.attention.mods import MaskMod, ScoreMod, reindexed
from sunformer.ops.backends import attention_options, backend_for
from sunformer.ops.dispatch import NATIVE, XLA, Choice, Kernels, choose, default_platform
from sunformer.ops.dtypes import downcast

Mods = tuple[MaskMod | None, ScoreMod | None]


class KVCache(NamedTuple):
    """One layer's cached keys and values. XLA updates it in place if its caller donates it."""

    k: Array  # (K, slots, E), as is v
    v: Array
    scales: Array | None  # (2, K, slots), in int8

    @classmethod
    def empty(cls, heads: int, slots: int, size: int, dtype: str) -> "KVCache":
        k, v = (jnp.zeros((heads, slots, size), dtype) for _ in "kv")
        return cls(k, v, jnp.zeros((2, heads, slots), jnp.float32) if dtype == "int8" else None)

    @property
    def rotates_keys(self) -> bool:
        """Returns whether keys get a Hadamard rotation before they are quantized to int8.

        Keys have a few large features, which would leave the others few of int8's levels.
        """
        return self.scales is not None and self.k.shape[2] % int8.ROTATION == 0


class BlockTable(NamedTuple):
    """The cache slots of each sequence, and how many of them each new token attends to.

    Token t sees the first `ends[t]` slots in row `rows[t]` of the table. Padding sees none.
    """

    table: Array  # (rows, S)
    rows: Array  # (T,), as is ends
    ends: Array

    @classmethod
    def of(cls, *arrays: np.ndarray) -> "BlockTable":
        """Builds one from int32 copies, since the host may write while the device still reads."""
        return cls._make(np.array(x, np.int32) for x in arrays)

    def last_slots(self, cache: KVCache) -> Array:
        """Returns the last slot that each token sees, (T,), or one past the cache for padding."""
        return jnp.where(self.ends > 0, self.table[self.rows, self.ends - 1], cache.k.shape[1])


def _choice(op: str, kernels: KernelConfig) -> Choice:
    """Chooses the kernels of a cache op. Any back end but native runs its masked attention."""
    name = backend_for(kernels, "attention")
    return choose(op, name if name in ("auto", "native") else "xla")


def store(
    cache: KVCache,
    k: Float[Array, "T K E"],
    v: Float[Array, "T K E"],
    block_table: BlockTable,
    kernels: KernelConfig,
) -> KVCache:
    """Returns the KV cache with each token's key and value written to the last slot it sees."""
    return _store(cache, k, v, block_table, _choice("paged_store", kernels))


@functools.partial(jax.jit, static_argnums=4)
def _store(cache: KVCache, k: Array, v: Array, block_table: BlockTable, choice: Choice) -> KVCache:
    new = block_table.last_slots(cache), k.astype(jnp.float32), v.astype(jnp.float32)
    return choice.forward(cache, *new)


def attend(
    q: Float[Array, "T H E"],
    cache: KVCache,
    block_table: BlockTable,
    kernels: KernelConfig,
    *,
    scale: float,
    window: int | None = None,
    bias: Float[Array, "H S"] | None = None,
    mods: Mods = (None, None),
) -> Float[Array, "T H E"]:
    """Returns paged attention of the queries over the KV cache, in float32.

    `window` and `bias` count back from the last slot that a token sees. The mask and score
    functions get a token's row of the table, and positions in that sequence.
    """
    width = block_table.table.shape[1]
    static = scale, min(window or width, width), kernels
    arrays = q.astype(jnp.float32), cache, block_table, bias
    if any(mods):
        return _attend_on_xla(*arrays, *static, mods)
    return _choice("paged_attention", kernels).run(lambda x, *a: x.forward(*a, *static), *arrays)


def _rotated(x: Array) -> Array:
    return int8.rotate(x.reshape(-1, x.shape[-1])).reshape(x.shape)


def _store_on_xla(cache: KVCache, slots: Array, k: Array, v: Array) -> KVCache:
    new = jnp.stack([_rotated(k) if cache.rotates_keys else k, v]).swapaxes(1, 2)
    if (scales := cache.scales) is None:
        new = downcast(new, cache.k.dtype.name)
    else:
        values, new_scales = int8.quantize(new.reshape(-1, new.shape[-1]))
        scales = scales.at[:, :, slots].set(new_scales.reshape(new.shape[:-1]), mode="drop")
        new = values.reshape(new.shape)
    k, v = (x.at[:, slots].set(y, mode="drop") for x, y in zip(cache[:2], new, strict=True))
    return KVCache(k, v, scales)


class _Keys(NamedTuple):
    """The slots that the tokens attend over, as a batch (B, T) of queries with S keys each."""

    slots: Array | None  # (B, S), or None for the whole cache
    distance: Array  # (B, T, S): back from the token's last slot, or -1 if it does not see the key


def _own_keys(block_table: BlockTable, window: int) -> _Keys:
    """Gives each token its own last `window` slots, as an example by itself."""
    table, rows, ends = block_table
    back = jnp.arange(window - 1, -1, -1)[None]
    columns = ends[:, None] - 1 - back
    return _Keys(table[rows[:, None], columns.clip(0)], jnp.where(columns >= 0, back, -1)[:, None])


def _shared_keys(block_table: BlockTable, window: int, slots: int) -> _Keys:
    """Gives all the tokens the whole cache, as one example."""
    table, rows, ends = block_table
    back = ends[:, None] - 1 - jnp.arange(table.shape[1])[None]
    seen = jnp.where((back >= 0) & (back < window), table[rows], slots)
    unseen = jnp.full((len(rows), slots), -1)
    return _Keys(None, unseen.at[jnp.arange(len(rows))[:, None], seen].set(back, mode="drop")[None])


def _read(x: Array, scales: Array | None, slots: Array | None) -> Array:
    """Returns the cache's keys or values at those slots, (B, S, K, E), and dequantizes them."""

    def take(x: Array) -> Array:
        return x[:, None] if slots is None else x[:, slots]

    values = take(x) if scales is None else take(x) * take(scales)[..., None]
    return jnp.moveaxis(values, 0, 2)


def _attend_on_xla(
    q: Array,
    cache: KVCache,
    block_table: BlockTable,
    bias: Array | None,
    scale: float,
    window: int,
    kernels: KernelConfig,
    mods: Mods = (None, None),
) -> Array:
    """Runs paged attention as masked attention.

    In decoding on an accelerator, each token gathers its own row's slots. A longer chunk of prefill
    would copy a row once for each of its tokens, so it attends over the whole cache in place.
    """
    block_table = jax.tree.map(jnp.asarray, block_table)
    rows, width = block_table.table.shape
    cache_slots = cache.k.shape[1]
    if len(q) <= rows and window < cache_slots and default_platform() != "cpu":
        slots, distance = _own_keys(block_table, window)
    else:
        slots, distance = _shared_keys(block_table, window, cache_slots)
    k_scales, v_scales = (None, None) if cache.scales is None else cache.scales
    k, v = _read(cache.k, k_scales, slots), _read(cache.v, v_scales, slots)
    if cache.rotates_keys:
        q = _rotated(q) / int8.ROTATION
    B, T, _ = distance.shape

    def by_position(b: Array, h: Array, query: Array, key: Array) -> tuple[Array, ...]:
        token = b * T + query
        i = jnp.maximum(block_table.ends[token] - 1, 0)
        return block_table.rows[token], h, i, i - distance[b, query, key].clip(0)

    y = attention(
        downcast(q, k.dtype.name).reshape(B, T, *q.shape[1:]),
        k,
        v,
        mask=(distance >= 0)[:, None],
        bias=None if bias is None else bias[:, width - 1 - distance.clip(0)].swapaxes(0, 1),
        scale=scale,
        q_offset=0 if any(mods) else None,
        mask_mod=reindexed(mods[0], by_position),
        score_mod=reindexed(mods[1], by_position),
        **attention_options(kernels),
    )
    return y.reshape(q.shape).astype(jnp.float32)


def _store_on_native(cache: KVCache, slots: Array, k: Array, v: Array) -> KVCache:
    aliases = {n: n for n, x in enumerate(cache) if x is not None}
    written = native.call("SunformerStore", [*cache, slots, k, v], cache._asdict(), aliases)
    return cache._replace(**written)


def _attend_on_native(
    q: Array,
    cache: KVCache,
    block_table: BlockTable,
    bias: Array | None,
    scale: float,
    window: int,
    _: KernelConfig,
) -> Array:
    operands = [*cache, q, *block_table, bias]
    return native.call(
        "SunformerAttendPaged", operands, {"y": q}, scale=np.float32(scale), window=np.int64(window)
    )["y"]


XLA.register("paged_store", Kernels(_store_on_xla))
NATIVE.register("paged_store", Kernels(_store_on_native))
XLA.register("paged_attention", Kernels(_attend_on_xla))
NATIVE.register("paged_attention", Kernels(_attend_on_native))
