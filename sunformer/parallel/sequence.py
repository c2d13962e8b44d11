"""Sequence parallelism: each device has part of every row, and keys pass round a ring.

A row is cut into 2N chunks, and device d has chunks d and 2N - 1 - d. Under causality every device
then has the same work at every hop. The backward pass goes round again and saves nothing by hop, so
memory falls as 1/N.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from sunformer.ops.attention import fused
from sunformer.ops.attention.plan import plan_by_platform
from sunformer.ops.attention.problem import Operands, Options, Softmax
from sunformer.ops.tiles import Tiles
from sunformer.parallel import axes
from sunformer.parallel.axes import SEQUENCE
from sunformer.trees import Tree

Hops = jax.Array | int
Keys = tuple[jax.Array, jax.Array, jax.Array | None, jax.Array | None]  # k, v, segments and bias
Residuals = tuple[Operands, Softmax]


def _chunk_size(length: int) -> int:
    return -(-length // (2 * axes.size(SEQUENCE)))


def _chunks(hops: Hops = 0) -> jax.Array:
    """The two chunks of the device that is `hops` behind this one."""
    count = axes.size(SEQUENCE)
    device = (axes.index(SEQUENCE) - hops) % count
    return jnp.stack([device, 2 * count - 1 - device])


def local_columns(x: Tree) -> Tree:
    """This device's part of rows (B, T), which are first padded with zeros to whole chunks."""
    if x is None or axes.size(SEQUENCE) == 1:
        return x
    size = _chunk_size(x.shape[1])
    columns = (size * _chunks()[:, None] + jnp.arange(size)[None]).ravel()
    return jnp.take(x, columns, axis=1, mode="fill", fill_value=0)


def by_device(x: np.ndarray, count: int) -> np.ndarray:
    """On the host: the `local_columns` of each of so many devices, side by side."""
    padding = [(0, 0), (0, -x.shape[1] % (2 * count)), *[(0, 0)] * (x.ndim - 2)]
    chunks = np.split(np.pad(x, padding), 2 * count, axis=1)
    return np.concatenate([chunks[n] for device in range(count) for n in (device, ~device)], 1)


def local_places(places: jax.Array, length: int) -> tuple[jax.Array, jax.Array]:
    """For places in whole rows: where each is among this device's columns, and whether it is."""
    if axes.size(SEQUENCE) == 1:
        return places, jnp.ones(places.shape, bool)
    (chunk, inside), (first, second) = jnp.divmod(places, _chunk_size(length)), _chunks()
    return inside + _chunk_size(length) * (chunk == second), (chunk == first) | (chunk == second)


def ring_attention(
    operands: Operands, options: Options, fusion: str, backend: str, tiles: Tiles | None
) -> jax.Array:
    """Self-attention over the whole rows, from `local_columns` of them. A bias must be by key."""
    options = dataclasses.replace(options, default_offsets=False)
    if operands.bias is not None:
        operands = operands._replace(
            bias=jnp.broadcast_to(operands.bias, (len(operands.q), *operands.bias.shape[1:]))
        )
    pairs = jax.eval_shape(lambda x: _pairs(x, _keys_of(x), 0), operands)
    plans = plan_by_platform(pairs, options, fusion, backend, tiles).items()
    return _attend(operands, options, tuple(plans))


# Each hop is one call of the fused kernel on 4B examples: both query chunks by both key chunks.


def _spread(x: Tree, of_keys: bool, axis: int = 1) -> Tree:
    if x is None:
        return None
    halves = jnp.split(x, 2, axis)
    return jnp.concatenate([halves[n % 2 if of_keys else n // 2] for n in range(4)])


def _collected(x: jax.Array, of_keys: bool) -> jax.Array:
    """The transpose of `_spread`, in float32."""
    halves = x.reshape(2, 2, -1, *x.shape[1:]).sum(0 if of_keys else 1, jnp.float32)
    return jnp.concatenate(list(halves), axis=1)


def _keys_of(operands: Operands) -> Keys:
    return operands.k, operands.v, operands.k_segments, operands.bias


def _pairs(operands: Operands, keys: Keys, hops: Hops) -> Operands:
    (rows, length, *_), (k, v, segments, bias) = operands.q.shape, keys
    starts = jnp.stack([_chunks().repeat(2), jnp.tile(_chunks(hops), 2)], axis=1) * (length // 2)
    return Operands(
        q=_spread(operands.q, False),
        k=_spread(k, True),
        v=_spread(v, True),
        bias=_spread(bias, True, axis=3),
        offsets=starts.repeat(rows, axis=0),
        q_segments=_spread(operands.q_segments, False),
        k_segments=_spread(segments, True),
        mask=None,
        seeds=None if operands.seeds is None else jnp.tile(operands.seeds, (4, 1)),
    )


def _passed_on(tree: Tree) -> Tree:
    count = axes.size(SEQUENCE)
    return jax.lax.ppermute(tree, SEQUENCE, [(n, (n + 1) % count) for n in range(count)])


def _merged(a: Softmax, b: Softmax) -> Softmax:
    """The online softmax, for the same queries over two sets of keys."""
    peak = jnp.maximum(a.peak, b.peak)
    weights = [jnp.where(x.peak == -jnp.inf, 0, jnp.exp(x.peak - peak + x.logsum)) for x in (a, b)]
    total = jnp.where(peak == -jnp.inf, 1, weights[0] + weights[1])
    first, second = ((x / total).swapaxes(1, 2)[..., None] for x in weights)
    return Softmax(first * a.out + second * b.out, peak, jnp.log(total))


def _forward(
    operands: Operands, options: Options, plans: fused.Plans
) -> tuple[jax.Array, Residuals]:
    def for_key_chunk(found: Softmax, number: int) -> Softmax:
        def joined(x: jax.Array, axis: int) -> jax.Array:
            return jnp.concatenate(list(x.reshape(2, 2, -1, *x.shape[1:])[:, number]), axis)

        return Softmax(*map(joined, found, (1, 2, 2)))

    def hop(hops: jax.Array, carry: tuple[Softmax, Keys]) -> tuple[Softmax, Keys]:
        so_far, keys = carry
        found = fused.forward(_pairs(operands, keys, hops), options, plans)
        return _merged(
            _merged(so_far, for_key_chunk(found, 0)), for_key_chunk(found, 1)
        ), _passed_on(keys)

    B, T, H, _ = operands.q.shape
    nothing = Softmax(
        jnp.zeros(operands.q.shape),
        jnp.full((B, H, T), -jnp.inf, jnp.float32),
        jnp.zeros((B, H, T)),
    )
    result, _ = jax.lax.fori_loop(0, axes.size(SEQUENCE), hop, (nothing, _keys_of(operands)))
    result = result._replace(out=result.out.astype(operands.q.dtype))
    return result.out, (operands, result)


def _backward(
    options: Options, plans: fused.Plans, residuals: Residuals, d_out: jax.Array
) -> tuple[Operands]:
    """Given the whole row's log-sum-exp, each pair's gradient stands alone."""
    operands, result = residuals
    saved = Softmax(*(_spread(x, False, axis) for x, axis in zip(result, (1, 2, 2), strict=True)))

    def hop(hops: jax.Array, carry: Tree) -> Tree:
        dq, (keys, dk, dv) = carry
        arrays = _pairs(operands, keys, hops), saved, _spread(d_out, False), None
        found = fused.backward(arrays, options, plans, False)
        onward = keys, dk + _collected(found.dk, True), dv + _collected(found.dv, True)
        return dq + _collected(found.dq, False), _passed_on(onward)  # and home after the last hop

    dq, dk, dv = (jnp.zeros(x.shape) for x in operands[:3])
    dq, (_, dk, dv) = jax.lax.fori_loop(
        0, axes.size(SEQUENCE), hop, (dq, (_keys_of(operands), dk, dv))
    )
    return (Operands(*(x.astype(d_out.dtype) for x in (dq, dk, dv)), *[None] * 6),)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _attend(operands: Operands, options: Options, plans: fused.Plans) -> jax.Array:
    return _forward(operands, options, plans)[0]


_attend.defvjp(_forward, _backward)
