"""Ties timestamps to a step's passes, so that a straggler is told from the devices that wait."""

from sunformer.parallel.timestamps import Phase, timestamp
from sunformer.training.state import TrainState
from sunformer.training.step import LocalPasses
from sunformer.trees import Tree


def with_timestamps(passes: LocalPasses) -> LocalPasses:
    """Marks the start and end of each pass. The sums after them absorb the wait for a straggler."""

    def count(state: TrainState, *inputs: Tree) -> Tree:
        return timestamp(Phase.WAITING, passes.counts(state, *inputs))

    def gradients(state: TrainState, *inputs: Tree) -> Tree:
        return timestamp(Phase.WAITING, passes.gradients(state, *timestamp(Phase.COMPUTE, inputs)))

    return LocalPasses(count, gradients)
