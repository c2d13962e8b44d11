import re

import chex
import jax
import numpy as np
import optax
import pytest

from experiments.traffic import compiled_step
from sunformer.data.batches import Windows
from sunformer.jobs.prepare import prepare
from sunformer.training.groups import decays_of
from sunformer.training.loop import Loop
from sunformer.training.step import local_passes
from sunformer.training.trainer import make_trainer
from sunformer.training.update_rules import learning_rate, update_rule

TOKENS = np.random.default_rng(0).integers(256, size=500)
WINDOWS = Windows(TOKENS, 8, 16)


def loss_and_gradients(trainer):
    """Of the first batch, on one device, as the step hands them to the optimizer."""
    passes = local_passes(trainer.loss)

    def gradients(state, batch):
        return passes.gradients(state, batch, passes.counts(state, batch))

    mapped = jax.jit(trainer.mapped(gradients, jax.P(), jax.P()))
    metrics, grads, _ = mapped(trainer.init(), trainer.inputs(WINDOWS, 0)[0])
    return metrics["loss"], grads


def first_gradient(trainer):
    """Read back from Adam's first moment. Its update would hide a constant factor."""
    batch, stop = trainer.inputs(WINDOWS, 0)
    batch.weights[:3] = np.arange(16) < np.array([[1], [7], [0]])
    state, metrics = trainer.step(trainer.init(), batch, stop)
    mu = jax.tree.map(lambda x: x.whole(), optax.tree.get(trainer.optimizer_arrays(state), "mu"))
    return jax.device_get((metrics["loss"], metrics["grad_norm"], mu))


@pytest.mark.parametrize(
    ("pieces", "devices", "chips", "collective"),
    [(3, 1, 1, "auto"), (1, 8, 1, "xla"), (2, 3, 1, "replicated"), (1, 12, 2, "ring")],
)
def test_pieces_and_devices_give_the_gradient_of_the_whole(
    small_config, pieces, devices, chips, collective
):
    same = {"model__vocab_size": 256, "model__dropout": 0.1, "optimizer__max_grad_norm": 0.5}
    mesh = {"mesh__data": devices, "mesh__chips": chips, "optimizer__collective": collective}
    split = first_gradient(make_trainer(small_config(**same, **mesh, train__micro_batches=pieces)))
    whole = first_gradient(make_trainer(small_config(**same)))
    chex.assert_trees_all_close(split, whole, rtol=1e-4, atol=1e-8)
    assert whole[1] > 0.5
    assert optax.tree.norm(whole[2]) == pytest.approx(0.5 * (1 - 0.9), rel=1e-4)  # clipped


def test_evaluation_is_the_mean_over_every_token(small_config):
    trainer = make_trainer(small_config(model__vocab_size=256, model__dropout=0.5))
    state = trainer.init()
    params = jax.tree.map(lambda x: 5 * x, state.params)
    logits = jax.jit(lambda x: trainer.model_def.model(params)(x))(TOKENS[:48].reshape(3, 16))
    losses = -np.array(jax.nn.log_softmax(logits)).reshape(48, -1)[np.arange(40), TOKENS[1:41]]
    scores = trainer.evaluate(state._replace(params=params), Windows(TOKENS[:41], 8, 16))
    assert scores["loss"] == pytest.approx(losses.mean(), rel=1e-5)


def test_the_rate_warms_up_then_follows_a_cosine(small_config):
    rate = learning_rate(small_config(train__steps=2000, optimizer__learning_rate=1e-3))
    rates = [float(rate(step)) for step in (0, 100, 1050, 2000)]
    assert rates == pytest.approx([1e-3 / 101, 1e-3, 5.5e-4, 1e-4], rel=1e-4)


def test_only_matrices_decay(small_config):
    config = small_config(optimizer__warmup_steps=0)
    optimizer, _ = update_rule(config, decays_of(config.optimizer, []))
    params = {"kernel": np.ones((1, 1), np.float32), "gain": np.ones(1, np.float32)}
    updates, _ = optimizer.update(optax.tree.zeros_like(params), optimizer.init(params), params)
    assert (updates["kernel"].item(), updates["gain"].item()) == pytest.approx((-5e-4, 0))


def test_batches_fetched_ahead_for_an_accelerator_are_the_same(small_config, monkeypatch):
    trainer = (job := prepare(small_config(mesh__data=2))).trainer()
    plain, ahead = (Loop(trainer, job.dataset, trainer.init()) for _ in range(2))
    want = [metrics["loss"] for _, metrics in plain.run_until(5)]
    ahead.compiled()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert [metrics["loss"] for end in (2, 5) for _, metrics in ahead.run_until(end)] == want


def test_one_device_does_not_copy_its_gradients_to_sum_them(small_config):
    text = compiled_step(prepare(small_config()).trainer()).as_text()
    assert not re.search(r"\[256,16\].* all-reduce\(", text)  # the embedding's shape
    assert "[256,16]" in text
