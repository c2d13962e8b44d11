"""What a loaded model compiles. Each takes the model first. A warm start imports none of this."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from sunformer.batch import Packing
from sunformer.inference.decode_loop import STEPS_AT_ONCE, DecodeLoopArgs
from sunformer.models import decoding
from sunformer.models.decoding import AttentionMetadata, Tokens
from sunformer.models.transformer import Transformer
from sunformer.ops import sampling
from sunformer.ops.kv_cache import BlockTable, KVCache

logits, loss, remember = Transformer.__call__, Transformer.loss, decoding.encode


def logits_at(
    model: Transformer,
    tokens: Array,
    place: Array,
    source: Array | None,
    source_segments: Array | None,
) -> Array:
    """Returns the logits (B, V) after one `place` (B, 1) of each row, by a full forward pass."""
    segments = None if source is None else jnp.ones_like(tokens)
    return model(tokens, None, Packing(segments, place, source, source_segments))[:, 0]


def choose(model: Transformer, logits: Array, draws: Array, settings: Array, size: int) -> Array:
    """Samples a token for each row of logits."""
    backend = "xla" if model.head.projection.kernels.backend == "xla" else "auto"
    return sampling.choose(logits, draws, settings, size, backend)


def empty(model: Transformer, slots: int, source_slots: int) -> tuple[list[KVCache], list[KVCache]]:
    memories = decoding.empty_caches(model, source_slots, True) if source_slots else []
    return decoding.empty_caches(model, slots), memories


def read(
    model: Transformer, pools: list[KVCache], tokens: Tokens, view: BlockTable
) -> list[KVCache]:
    """The compiler drops what only the logits need."""
    return decoding.decode(model, pools, [], tokens, AttentionMetadata(view))[1]


def step(
    model: Transformer,
    pools: list[KVCache],
    memories: list[KVCache],
    tokens: Tokens,
    own: BlockTable,
    source: BlockTable | None,
) -> tuple[Array, list[KVCache]]:
    return decoding.decode(model, pools, memories, tokens, AttentionMetadata(own, source))


class _Progress(NamedTuple):
    steps: Array
    tokens: Array  # (rows,): those to feed next
    left: Array
    chosen: Array  # (STEPS_AT_ONCE, rows)
    pools: list[KVCache]


def sample(
    model: Transformer,
    pools: list[KVCache],
    memories: list[KVCache],
    turn: DecodeLoopArgs,
    last: Tokens,
    own: BlockTable,
    source: BlockTable | None,
    size: int,
) -> tuple[tuple[Array, Array], list[KVCache]]:
    """The tokens (STEPS_AT_ONCE, rows), and how many of them each row took."""
    draws, settings, left = map(jnp.asarray, (turn.draws, turn.settings, turn.left))

    def goes_on(now: _Progress) -> Array:
        return (now.steps < turn.steps) & ((now.left > 0).sum() > turn.fewest_rows)

    def advance(state: tuple[_Progress, Array]) -> tuple[_Progress, Array]:
        now, taken = state
        live = now.left > 0
        view = own._replace(ends=jnp.where(live, own.ends + taken, 0))
        logits, pools = step(model, now.pools, memories, now.tokens, view, source)
        tokens = choose(model, logits, draws[now.steps], settings, size)
        left = jnp.where(live & (tokens >= 0) & ~turn.is_stop[tokens], now.left - 1, 0)
        chosen = now.chosen.at[now.steps].set(tokens)
        return _Progress(now.steps + 1, tokens.clip(0), left, chosen, pools), taken + live

    blank = jnp.zeros((STEPS_AT_ONCE, len(last)), jnp.int32)
    start = _Progress(jnp.int32(0), last, left, blank, pools), blank[0]
    end, taken = jax.lax.while_loop(lambda state: goes_on(state[0]), advance, start)
    return (end.chosen, taken), end.pools
