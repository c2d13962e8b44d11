"""Transformers and PEFT as contenders."""

from collections.abc import Sequence

import numpy as np

from experiments.contender import Contender
from third_party import hub_training as theirs

Arrays = Sequence[np.ndarray]  # a batch's inputs, targets and weights


def classifier(
    name: str, examples: list[theirs.Features], classes: int, size: int, steps: int
) -> Contender:
    """All the data is sorted by length. A turn takes batches from evenly spaced places in that."""
    trainer = theirs.Trainer(
        theirs.with_head(name, "classification", classes), theirs.Recipe(999, 5e-5)
    )
    batches = theirs.by_length(examples, size)
    chosen = [batches[int((n + 0.5) * len(batches) / steps)] for n in range(steps)]

    def turn() -> float:
        for batch in chosen:
            trainer.step(theirs.padded(batch))
        return sum(len(x["input_ids"]) for batch in chosen for x in batch)

    return Contender(turn)


def adapters(
    name: str, rank: int, rate: float, train: list[Arrays], test: list[Arrays], steps: int
) -> Contender:
    trainer = theirs.Trainer(theirs.with_adapters(name, rank), theirs.Recipe(len(train), rate))
    batches = iter(train)

    def turn() -> float:
        for _ in range(steps):
            trainer.step(theirs.windows(*next(batches)))
        return steps * train[0][0].size

    def loss() -> float:
        losses = [trainer.outputs(theirs.windows(*x)).loss.item() for x in test]
        return float(np.average(losses, weights=[x[2].sum() for x in test]))

    return Contender(turn, loss)
