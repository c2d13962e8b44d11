"""What a loaded model compiles, beside `models/decoding.py`. Each takes the module first."""

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from sunformer.batch import Packing
from sunformer.inference.decode_loop import STEPS_AT_ONCE, DecodeLoopArgs, SamplingRules
from sunformer.models import decoding
from sunformer.models.decoding import Tokens
from sunformer.ops import sampling
from sunformer.ops.kv_cache import BlockTable, KVCache

if TYPE_CHECKING:
    from sunformer.models.transformer import Transformer


def logits(model: "Transformer", tokens: Array, packing: Packing | None) -> Array:
    """Runs a full forward pass."""
    return model(tokens, None, packing)


def hidden_states(model: "Transformer", tokens: Array, packing: Packing | None) -> Array:
    """Runs a full forward pass, up to the head."""
    return model.hidden_states(tokens, None, packing)


def embed(model: "Transformer", tokens: Array, packing: Packing) -> Array:
    """Runs a full forward pass, and pools each text."""
    return model.embed(tokens, None, packing)[0]


def log_probs(
    model: "Transformer", hidden: Array, rows: Array, targets: Array
) -> tuple[Array, Array]:
    """Returns each target's log-probability, and the likeliest token in its place.

    `rows` has each target's row of the hidden states (P, D).
    """
    logits = model.head(hidden[None], model.table)[0].astype(jnp.float32)
    likeliest = logits.argmax(1)
    peaks = logits.max(1)
    log_sums = jnp.log(jnp.exp(logits - peaks[:, None]).sum(1))
    return logits[rows, targets] - peaks[rows] - log_sums[rows], likeliest[rows]


def sample(
    model: "Transformer", logits: Array, draws: Array, rules: SamplingRules, size: int
) -> Array:
    """Samples one of the first `size` tokens for each row."""
    backend = "xla" if model.head.projection.kernels.backend == "xla" else "auto"
    settings, min_p, penalty, is_seen = jax.tree.map(jnp.asarray, rules)
    if penalty is not None:
        logits = sampling.penalize_repeats(logits[:, :size], is_seen, penalty)
    return sampling.choose(logits, draws, settings, size, backend, min_p)


class _LoopState(NamedTuple):
    steps: Array
    tokens: Array  # (rows,): those to feed next
    left: Array  # (rows,): how many more each row may take
    taken: Array  # (rows,)
    chosen: Array  # (STEPS_AT_ONCE, rows)
    is_seen: Array | None  # (rows, V), with a repetition penalty
    caches: list[KVCache]


def decode_loop(
    model: "Transformer",
    caches: list[KVCache],
    cross_caches: list[KVCache],
    args: DecodeLoopArgs,
    last: Tokens,
    table: BlockTable,
    source_table: BlockTable | None,
    size: int,
) -> tuple[tuple[Array, Array], list[KVCache]]:
    """Decodes and samples several steps on the device.

    Returns the tokens (STEPS_AT_ONCE, rows) and how many of them each row took, and the caches.
    """
    draws, rules, left = jax.tree.map(jnp.asarray, (args.draws, args.rules, args.left))

    def goes_on(state: _LoopState) -> Array:
        return (state.steps < args.steps) & ((state.left > 0).sum() > args.min_live_rows)

    def advance(state: _LoopState) -> _LoopState:
        live = state.left > 0
        step_table = table._replace(ends=jnp.where(live, table.ends + state.taken, 0))
        logits, caches = decoding.decode(
            model, state.caches, cross_caches, state.tokens, step_table, source_table
        )
        is_seen = state.is_seen
        tokens = sample(model, logits, draws[state.steps], rules._replace(is_seen=is_seen), size)
        if is_seen is not None:
            is_seen = is_seen.at[jnp.arange(len(tokens)), tokens].set(True)
        left = jnp.where(live & (tokens >= 0) & ~args.is_stop[tokens], state.left - 1, 0)
        chosen = state.chosen.at[state.steps].set(tokens)
        taken = state.taken + live
        return _LoopState(state.steps + 1, tokens.clip(0), left, taken, chosen, is_seen, caches)

    blank = jnp.zeros((STEPS_AT_ONCE, len(last)), jnp.int32)
    start = _LoopState(jnp.int32(0), last, left, blank[0], blank, rules.is_seen, caches)
    end = jax.lax.while_loop(goes_on, advance, start)
    return (end.chosen, end.taken), end.caches
