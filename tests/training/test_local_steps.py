"""Runs whose groups take steps by themselves."""

import re

import jax
import numpy as np
import pytest

import sunformer
from sunformer.checkpoints.arrays import weights_in
from sunformer.checkpoints.manager import Checkpoints
from sunformer.errors import UserError
from sunformer.jobs.prepare import prepare
from sunformer.jobs.train import train
from sunformer.training import snapshot
from sunformer.training.loop import Loop
from sunformer.training.updater import Updater

LOCAL = {"mesh__data": 2, "optimizer__local_steps": 6, "optimizer__fragments": 2}
TWO_LEVELS = LOCAL | {"mesh__data": 4, "mesh__chips": 2}


def loop_at(config, end):
    trainer = (job := prepare(config)).trainer()
    loop = Loop(trainer, job.dataset, trainer.init())
    list(loop.run_until(end))
    return loop


def arrays_of(loop):
    return jax.tree.map(np.array, snapshot.to_arrays(loop.trainer, loop.state))


@pytest.mark.parametrize(
    "changes",
    [
        LOCAL,
        pytest.param(
            TWO_LEVELS | {"precision__policy": "bfloat16", "optimizer__name": "adafactor"},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            LOCAL | {"mesh__tensor": 2, "optimizer__name": "muon"}, marks=pytest.mark.full
        ),
    ],
)
def test_a_resume_between_two_exchanges_is_exact(small_config, changes):
    loop = loop_at(small_config(**changes), 10)
    unbroken = arrays_of(loop)
    loop.state, loop.step = loop.trainer.init(), 0
    for end in (3, 7, 10):
        list(loop.run_until(end))
        loop.state = snapshot.from_arrays(loop.trainer, resumed := arrays_of(loop))
    np.testing.assert_equal(resumed, unbroken)


def test_a_groups_devices_step_as_one_and_nothing_crosses_between_groups(small_config):
    exact = {"optimizer__outer_bits": "*=32", "optimizer__fragments": 1, "model__experts": 2}
    one, two = (loop_at(small_config(**x | exact), 7) for x in (LOCAL, TWO_LEVELS))
    want = arrays_of(one)
    for name, x in arrays_of(two).items():
        np.testing.assert_allclose(x, want[name], rtol=1e-3, atol=2e-5, err_msg=name)
    first, second = (want[f"groups/{n}/weights/token_embedding/table"] for n in range(2))
    assert abs(first - second).max() > 1e-3
    collective = re.compile(r" (all-\w+|reduce-scatter|collective-permute)\(")
    assert collective.search(two.compiled().program.as_text())
    assert not collective.search(one.compiled().program.as_text())


def test_the_first_outer_step_is_nesterovs_on_the_groups_mean_change(small_config):
    outer = {"optimizer__outer_learning_rate": 0.5, "optimizer__outer_momentum": 0.2}
    whole = {"optimizer__fragments": 1, "optimizer__outer_bits": "*=32"}
    loop = loop_at(small_config(**LOCAL | outer | whole), 0)
    name = "weights/blocks/0/mlp/out/kernel"
    start = arrays_of(loop)[name]
    list(loop.run_until(6))
    arrays = arrays_of(loop)
    moved = np.mean([arrays[f"groups/{n}/{name}"] for n in (0, 1)], 0) - start
    np.testing.assert_allclose(arrays[name] - start, 0.5 * 1.2 * moved, atol=1e-7)


def test_another_number_of_groups_goes_on_from_their_mean(small_config):
    arrays = arrays_of(loop_at(small_config(**LOCAL), 7))
    name = "blocks/0/mlp/out/kernel"
    own = [
        arrays[f"groups/{n}/weights/{name}"] + arrays[f"groups/{n}/correction/{name}"]
        for n in (0, 1)
    ]

    def resumed(**changes):
        trainer = prepare(small_config(**changes)).trainer()
        return snapshot.to_arrays(trainer, snapshot.from_arrays(trainer, arrays))

    three = resumed(**LOCAL | {"mesh__data": 3})
    for key in (f"weights/{name}", f"outer/momentum/{name}", f"groups/1/optimizer/mu/{name}"):
        assert arrays[key].any()
        np.testing.assert_array_equal(three[key], arrays[key])
    np.testing.assert_array_equal(three[f"groups/2/weights/{name}"], np.mean(own, 0))
    np.testing.assert_array_equal(resumed()[f"weights/{name}"], np.mean(own, 0))


@pytest.mark.slow
def test_the_model_is_the_shared_weights_with_all_that_was_learned(small_config, tmp_path):
    seen = {}
    config = small_config(**LOCAL | {"optimizer__local_steps": 50, "train__log_every": 10})
    summary = train(config, tmp_path, hooks=[lambda step, _, weights: seen.update(weights)])
    arrays = Checkpoints(tmp_path).load(10).arrays
    np.testing.assert_equal(seen, weights_in(arrays))
    loop = loop_at(small_config(), 0)
    assert summary["val_loss"] < loop.validate()["loss"] - 0.3  # though no exchange was due
    loop.state = loop.trainer.init(sunformer.load_model(str(tmp_path)).source.weights())
    assert loop.validate()["loss"] == pytest.approx(summary["val_loss"], abs=1e-5)


def test_a_later_group_that_skips_every_step_ends_the_run(small_config, monkeypatch):
    def overflowing(_, grads):
        return jax.tree.map(lambda x: x / (1 - jax.lax.axis_index("chip")), grads)

    monkeypatch.setattr(Updater, "summed_over_copies", overflowing)
    loop = loop_at(small_config(**LOCAL, train__steps=99), 0)
    with pytest.raises(UserError, match="in a row: group 1's loss or gradients are not finite"):
        list(loop.run_until(40))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mesh__fsdp": True}, "local_steps cannot go with mesh.fsdp"),
        ({"optimizer__ema_decay": 0.9}, "local_steps cannot go with optimizer.ema_decay"),
        ({"optimizer__outer_bits": "*=5"}, "must be 4, 8, 16 or 32"),
        ({"train__patience": 1, "train__eval_every": 5}, "no exchange has changed"),
        ({"optimizer__transport": "int8"}, "outer_bits says"),
        ({"train__batch_size": 1}, "leave none for the last of 2 groups"),
        ({"optimizer__local_steps": None}, "no effect without optimizer.local_steps"),
    ],
)
def test_what_cannot_work_is_refused(small_config, changes, message):
    with pytest.raises(UserError, match=message):
        prepare(small_config(**LOCAL | changes)).trainer()
