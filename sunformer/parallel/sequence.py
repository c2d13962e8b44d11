"""Sequence (context) parallelism by ring attention: keys and values pass round the devices.

A row is cut into 2N chunks, and device d has chunks d and 2N - 1 - d (zigzag sharding). Under a
causal mask every device then has the same work at every hop. The backward pass goes round again and
saves nothing by hop, so memory falls as 1/N.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from sunformer.ops.attention import fused
from sunformer.ops.attention.plan import plan_by_platform
from sunformer.ops.attention.problem import Operands, Options, Softmax, Wanted
from sunformer.ops.attention.scores import merge_softmax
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
    """Returns the indices of the two chunks of the device that is `hops` behind this one."""
    count = axes.size(SEQUENCE)
    device = (axes.index(SEQUENCE) - hops) % count
    return jnp.stack([device, 2 * count - 1 - device])


def _column_indices(length: int) -> jax.Array:
    size = _chunk_size(length)
    return (size * _chunks()[:, None] + jnp.arange(size)[None]).ravel()


def local_columns(x: Tree) -> Tree:
    """Takes this device's part of rows (B, T), after padding them with zeros to whole chunks."""
    if x is None or axes.size(SEQUENCE) == 1:
        return x
    return jnp.take(x, _column_indices(x.shape[1]), axis=1, mode="fill", fill_value=0)


def whole_rows(x: jax.Array, length: int, positions: jax.Array | None) -> jax.Array:
    """All-gathers values (B, P, ...) at the `local_columns`, or at the `local_positions`."""
    if axes.size(SEQUENCE) == 1:
        return x
    if positions is None:
        blank = jnp.zeros((len(x), length, *x.shape[2:]), x.dtype)
        part = blank.at[:, _column_indices(length)].set(x, mode="drop")
    else:
        is_here = local_positions(positions, length)[1]
        part = jnp.where(jnp.expand_dims(is_here, range(2, x.ndim)), x, 0)
    return jax.lax.psum(part, SEQUENCE)


def by_device(x: np.ndarray, count: int) -> np.ndarray:
    """Reorders columns on the host, so that each device's `local_columns` are contiguous."""
    padding = [(0, 0), (0, -x.shape[1] % (2 * count)), *[(0, 0)] * (x.ndim - 2)]
    chunks = np.split(np.pad(x, padding), 2 * count, axis=1)
    return np.concatenate([chunks[n] for device in range(count) for n in (device, ~device)], 1)


def local_positions(positions: jax.Array, length: int) -> tuple[jax.Array, jax.Array]:
    """Finds positions of whole rows among this device's columns, and says which are there."""
    if axes.size(SEQUENCE) == 1:
        return positions, jnp.ones(positions.shape, bool)
    chunk, inside = jnp.divmod(positions, _chunk_size(length))
    first, second = _chunks()
    return inside + _chunk_size(length) * (chunk == second), (chunk == first) | (chunk == second)


def ring_attention(
    operands: Operands, options: Options, fusion: str, backend: str, tiles: Tiles | None
) -> jax.Array:
    """Computes self-attention over whole rows from their `local_columns`.

    A bias must be by key. A mask is from the local queries to all of a row's keys, in its order.
    """
    if operands.has_mods:
        raise ValueError("ring attention takes no mask_mod or score_mod; set mesh.sequence=1")
    options = dataclasses.replace(options, default_offsets=False)
    pair = jax.eval_shape(lambda x: _pair(x, _keys_of(x), 0, 0, 0), operands)
    plans = plan_by_platform(pair, options, fusion, backend, tiles).items()
    return _attend(operands, options, tuple(plans))


# Each hop takes both query chunks by both key chunks, in turn. One call for all four pairs would
# need every array twice, and the compiler keeps such copies from one pass to the other.
_SOFTMAX_AXES = 1, 2, 2  # where each of its arrays has the queries


def _half(x: Tree, index: Hops, axis: int = 1) -> Tree:
    if x is None:
        return None
    size = x.shape[axis] // 2
    return jax.lax.dynamic_slice_in_dim(x, index * size, size, axis)


def _with_half(x: jax.Array, half: jax.Array, index: Hops, axis: int = 1) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(x, half, index * half.shape[axis], axis)


def _softmax_half(whole: Softmax, index: Hops) -> Softmax:
    return Softmax(*(_half(x, index, axis) for x, axis in zip(whole, _SOFTMAX_AXES, strict=True)))


def _for_each_pair(function: Callable[[Hops, Hops, Tree], Tree], carry: Tree) -> Tree:
    return jax.lax.fori_loop(0, 4, lambda n, carry: function(n // 2, n % 2, carry), carry)


def _keys_of(operands: Operands) -> Keys:
    return operands.k, operands.v, operands.k_segments, operands.bias


def _pair(operands: Operands, keys: Keys, hops: Hops, query: Hops, key: Hops) -> Operands:
    """Returns the operands of one local query chunk and one chunk of the keys from `hops` back."""
    rows, length = operands.q.shape[:2]
    k, v, segments, bias = keys
    starts = jnp.stack([_chunks()[query], _chunks(hops)[key]]) * (length // 2)
    mask = _half(operands.mask, query, axis=2)
    if mask is not None:
        mask = jnp.take(mask, starts[1] + jnp.arange(length // 2), 3, mode="fill", fill_value=False)
    return operands._replace(
        q=_half(operands.q, query),
        k=_half(k, key),
        v=_half(v, key),
        bias=_half(bias, key, axis=3),
        offsets=jnp.broadcast_to(starts, (rows, 2)),
        q_segments=_half(operands.q_segments, query),
        k_segments=_half(segments, key),
        mask=mask,
    )


def _send_to_next(tree: Tree) -> Tree:
    count = axes.size(SEQUENCE)
    return jax.lax.ppermute(tree, SEQUENCE, [(n, (n + 1) % count) for n in range(count)])


def _forward(
    operands: Operands, options: Options, plans: fused.Plans
) -> tuple[jax.Array, Residuals]:
    def hop(hops: jax.Array, carry: tuple[Softmax, Keys]) -> tuple[Softmax, Keys]:
        def add(query: Hops, key: Hops, so_far: Softmax) -> Softmax:
            partial = fused.forward(_pair(operands, carry[1], hops, query, key), options, plans)
            halves = merge_softmax(_softmax_half(so_far, query), partial)
            return Softmax(*map(_with_half, so_far, halves, [query] * 3, _SOFTMAX_AXES))

        return _for_each_pair(add, carry[0]), _send_to_next(carry[1])

    B, T, H, _ = operands.q.shape
    empty = Softmax(
        jnp.zeros(operands.q.shape),
        jnp.full((B, H, T), -jnp.inf, jnp.float32),
        jnp.zeros((B, H, T)),
    )
    result, _ = jax.lax.fori_loop(0, axes.size(SEQUENCE), hop, (empty, _keys_of(operands)))
    result = result._replace(out=result.out.astype(operands.q.dtype))
    return result.out, (operands, result)


def _backward(
    options: Options, plans: fused.Plans, residuals: Residuals, d_out: jax.Array
) -> tuple[Operands]:
    """Computes dq, dk and dv in a second trip round the ring.

    Given the whole row's log-sum-exp, each pair of chunks has an independent gradient.
    """
    operands, result = residuals

    def hop(hops: jax.Array, carry: Tree) -> Tree:
        dq, (keys, dk, dv) = carry

        def add(query: Hops, key: Hops, sums: Tree) -> Tree:
            pair = _pair(operands, keys, hops, query, key)
            saved = _softmax_half(result, query)
            grads = fused.backward(
                (pair, saved, _half(d_out, query), None), options, plans, Wanted()
            )
            each = zip(sums, grads, (query, key, key), strict=False)
            return tuple(_with_half(x, _half(x, index) + new, index) for x, new, index in each)

        dq, dk, dv = _for_each_pair(add, (dq, dk, dv))
        return dq, _send_to_next((keys, dk, dv))  # and home after the last hop

    # Plain zeros would be made at the start of the step, for every layer at once.
    dq, dk, dv = (jnp.zeros(x.shape) * d_out[0, 0, 0, 0] for x in operands[:3])
    dq, (_, dk, dv) = jax.lax.fori_loop(
        0, axes.size(SEQUENCE), hop, (dq, (_keys_of(operands), dk, dv))
    )
    return (Operands(*(x.astype(d_out.dtype) for x in (dq, dk, dv)), *[None] * 6),)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _attend(operands: Operands, options: Options, plans: fused.Plans) -> jax.Array:
    return _forward(operands, options, plans)[0]


_attend.defvjp(_forward, _backward)
