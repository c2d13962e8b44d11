"""Trains only the rows of the token embedding that the data names.

The others would have gradients and moments of 0. In a small classifier they are half of the
weights, and the optimizer's pass over them a quarter of the step. They go without weight decay.
"""

import jax
import jax.numpy as jnp
import numpy as np

from sunformer.batch import AnyBatch, Batch
from sunformer.data.batches import Split
from sunformer.data.packing import Packed
from sunformer.models.architecture import Architecture
from sunformer.training.losses import Metrics
from sunformer.training.state import TrainState
from sunformer.training.step import Step
from sunformer.trees import map_named

TABLE = "token_embedding/table"
LEAST_SPARED = 1_000_000  # weights


def named_rows(a: Architecture, split: Split) -> np.ndarray | None:
    """Returns the sorted ids that a step may read, or None if that would spare too little."""
    has_lm_head = not (a.labels or a.embeds) or a.encoder_layers  # which reads them all
    if has_lm_head or not isinstance(split, Packed):
        return None
    is_named = np.zeros(a.vocab_size, bool)
    is_named[split.tokens] = True
    is_named[: (a.pad_token or 0) + 1] = True  # so that padding keeps its id
    spared = np.count_nonzero(~is_named)
    pays = spared > a.vocab_size / 2 and spared * a.width >= LEAST_SPARED
    return np.flatnonzero(is_named).astype(np.int32) if pays else None


def on_named_rows(step: Step, rows: np.ndarray) -> Step:
    """Wraps a step so that it sees only those rows of the table, and of the table's moments."""
    new_ids = np.zeros(rows[-1] + 1, np.int32)
    new_ids[rows] = np.arange(len(rows))

    def take(name: str, whole: jax.Array) -> jax.Array:
        return whole[..., rows, :] if name.endswith(TABLE) else whole

    def put(name: str, whole: jax.Array, part: jax.Array) -> jax.Array:
        return (
            whole.at[..., rows, :].set(part, unique_indices=True) if name.endswith(TABLE) else part
        )

    def wrapped(state: TrainState, batch: AnyBatch, stop: jax.Array) -> tuple[TrainState, Metrics]:
        assert isinstance(batch, Batch)
        renumbered = batch._replace(inputs=jnp.asarray(new_ids)[batch.inputs])
        parts, metrics = step(map_named(take, state), renumbered, stop)
        return map_named(put, state, parts), metrics

    return wrapped
