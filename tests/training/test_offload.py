"""With offload a run is the same, and no program of its step holds the optimizer's state."""

import chex
import jax
import pytest

from experiments.traffic import device_bytes
from sunformer.jobs.prepare import prepare
from sunformer.training import snapshot
from sunformer.training.loop import Loop
from tests.training.test_mesh import SLOW, on


def after_three_steps(config):
    trainer = (job := prepare(config)).trainer()
    loop = Loop(trainer, job.dataset, trainer.init())
    metrics = [x for _, x in loop.run_until(3)]
    return loop.state, (metrics, snapshot.to_arrays(trainer, loop.state))


@pytest.mark.parametrize(
    "same",
    [
        {"precision__policy": "float16", "model__vocab_size": 257},
        pytest.param(on(data=3) | {"optimizer__weight_transport": "bfloat16"}, marks=SLOW),
        pytest.param({"optimizer__name": "adafactor", "train__frozen": "*/qkv/*"}, marks=SLOW),
    ],
    ids=["float16", "ring", "whole tensors"],
)
@pytest.mark.slow
def test_it_changes_no_loss_and_no_weight(small_config, same):
    state, got = after_three_steps(small_config(**same, optimizer__offload=True))
    chex.assert_trees_all_close(got, after_three_steps(small_config(**same))[1], atol=1e-7)
    assert {x.sharding.memory_kind for x in jax.tree.leaves(state.updater)} == {"pinned_host"}


def test_the_device_holds_the_weights_and_one_piece(small_config):
    configs = (small_config(model__width=64, optimizer__offload=x) for x in (True, False))
    offloaded, whole = (device_bytes(prepare(x).trainer()) for x in configs)
    assert offloaded.weights_and_state / whole.weights_and_state == pytest.approx(4.5 / 12, 0.02)
    assert offloaded.peak < 0.8 * whole.peak
