"""The one evaluation loop, for a run's validation and for `eval`."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import jax
import numpy as np
from flax import nnx

from sunformer.batch import AnyBatch, row_keys
from sunformer.tasks.base import LossContext, Task
from sunformer.trees import Tree

B = TypeVar("B", bound=AnyBatch)


def score_batch(
    task: Task, model: nnx.Module, batch: AnyBatch, models: dict[str, nnx.Module]
) -> Tree:
    """Runs `task.score` without dropout. The caller compiles this, for its mesh or its policy."""
    return task.score(model, batch, LossContext(False, row_keys(batch), {}, models))


def collect_scores(score: Callable[[B], Tree], batches: Iterable[B]) -> list[Tree]:
    """Scores each batch, and brings the results to the host for `task.metrics`."""
    return [jax.tree.map(np.asarray, score(batch)) for batch in batches]
