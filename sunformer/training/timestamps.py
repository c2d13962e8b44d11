"""Ties timestamps to the stages of a step, so that a slow device is told from those that wait."""

from sunformer.parallel.timestamps import Phase, timestamp
from sunformer.training.state import TrainState
from sunformer.training.step import Stages
from sunformer.trees import Tree


def with_timestamps(stages: Stages) -> Stages:
    """The sums between the stages take the wait for the slowest device out of the transfer."""

    def weigh(state: TrainState, *inputs: Tree) -> Tree:
        return timestamp(Phase.WAITING, stages.weigh(state, *inputs))

    def gradients(state: TrainState, *inputs: Tree) -> Tree:
        return timestamp(Phase.WAITING, stages.gradients(state, *timestamp(Phase.COMPUTE, inputs)))

    def update(state: TrainState, *inputs: Tree) -> Tree:
        state, metrics = stages.update(state, *timestamp(Phase.TRANSFER, inputs))
        return state._replace(params=timestamp(Phase.DONE, state.params)), metrics

    return Stages(weigh, gradients, update)
