"""A batch, as the data gives it and as a model and a task take it."""

from typing import NamedTuple, TypeAlias

import jax
import numpy as np

Rows: TypeAlias = np.ndarray | jax.Array  # made on the host, and traced in the step


class Packing(NamedTuple):
    """What goes with tokens (B, T): packed segments, an encoder's input, token types, patches.

    It is empty if each row is one whole example to be predicted.
    """

    segments: Rows | None = None  # (B, T): an example is a run of one id
    gather_positions: Rows | None = None  # (B, P): the only positions that the head reads
    source: Rows | None = None  # (B, S): an encoder's tokens
    source_segments: Rows | None = None  # (B, S), with the ids of `segments`
    types: Rows | None = None  # (B, T): 1 in the second text of a pair
    # (B, T, pixels): of images, after the class token's column. On a mesh, this device's columns.
    patches: Rows | None = None
    # (B, T), for prefix sharing in a decoder: 0 in an example's prefix, then 1 in one continuation
    # of it, and then 2 in another, which is computed as if the first were not there.
    branches: Rows | None = None


class Batch(NamedTuple):
    """Rows of tokens, with their targets, loss weights and dropout keys."""

    inputs: Rows  # int32 (B, T)
    targets: Rows  # int32 (B, P), where P is T unless `packing` gathers positions
    weights: Rows  # float32 (B, P): 1 for what is predicted, and 0 for the rest
    keys: Rows  # uint32 (B, 2): each row's dropout key
    packing: Packing = Packing()

    def is_predicted(self) -> Rows:
        """Returns the loss mask (B, P), which is False for padding."""
        weights = self.weights if self.weights.ndim == 2 else self.weights[..., 0]
        return weights > 0

    def real_tokens(self) -> tuple[Rows | int, Rows]:
        """Counts the tokens that are not padding: in an encoder's rows, and in the model's own."""
        segments, source = self.packing.segments, self.packing.source_segments
        if self.packing.patches is not None and segments is None:
            return 0, (self.weights > 0).sum() * self.inputs.shape[1]
        real = (self.weights if segments is None else segments) > 0
        return (0 if source is None else (source > 0).sum()), real.sum()


class Examples(NamedTuple):
    """A batch of a user's own data."""

    arrays: dict[str, Rows]
    keys: Rows  # uint32 (B, 2)
    repeats: Rows  # float32 (B,): how often each example is in the batch


AnyBatch: TypeAlias = Batch | Examples


def row_keys(batch: AnyBatch) -> jax.Array:
    """Returns each row's dropout key as a typed JAX key (B,)."""
    return jax.random.wrap_key_data(jax.numpy.asarray(batch.keys))
