"""Whole steps and runs in int8."""

import math

import jax
import optax
import pytest

import sunformer
from sunformer import Policy
from sunformer.checkpoints.manager import Checkpoints
from sunformer.checkpoints.workdir import read_metrics
from sunformer.jobs.prepare import prepare
from sunformer.jobs.train import train
from sunformer.precision import costs
from sunformer.training.guard import errors_by_format
from sunformer.training.int8_errors import ErrorMeter
from sunformer.training.trainer import make_trainer
from tests.training.test_mesh import EXPERTS, SGD, SLOW, first_step, on
from tests.training.test_step import loss_and_gradients

INT8 = {"precision__policy": "int8"}


@pytest.mark.parametrize(
    ("model", "mesh"),
    [
        ({"model__remat": True, "model__bias": True}, on(data=2, tensor=2, sequence=2)),
        pytest.param({}, on(data=4, fsdp=True) | {"optimizer__collective": "ring"}, marks=SLOW),
        pytest.param(EXPERTS | {"model__experts_per_token": 4}, on(expert=2), marks=SLOW),
        pytest.param({"model__family": "t5"}, on(tensor=2), marks=SLOW),
    ],
    ids=["axes", "ring", "experts", "t5"],
)
def test_on_any_mesh_the_gradient_is_off_by_rounding(small_config, model, mesh):
    same = SGD | model | {"data__validation_fraction": 0.01}
    (_, want_loss, _), want = first_step(small_config(**same))
    (_, loss, _), got = first_step(config := small_config(**same, **mesh, **INT8))
    assert loss == pytest.approx(want_loss, abs=0.01)
    assert 0.002 < optax.tree.norm(optax.tree.sub(got, want)) / optax.tree.norm(want) < 0.03

    trainer = (job := prepare(config)).trainer()
    measured = ErrorMeter(trainer).measure(trainer.init(), job.dataset.train, 0)
    errors = errors_by_format(measured, trainer.model_def.formats)["int8"]
    assert errors.keys() == {k for k, x in trainer.model_def.formats.items() if x.forward}
    assert all(0.002 < x < 0.03 for x in errors.values())


@pytest.mark.slow
def test_a_run_names_a_layer_that_drifts_and_calibration_cures_it(
    small_config, command, text_file, tmp_path, caplog, monkeypatch
):
    workdir, policy, layer = tmp_path / "run", tmp_path / "policy.json", "blocks/0/mlp/hidden"
    train(small_config(train__steps=2, **INT8), workdir)
    assert "int8's error" not in caplog.text
    assert max(read_metrics(workdir)[0]["int8_error"].values()) < 0.03

    saved = (checkpoints := Checkpoints(workdir)).load(2)
    saved.arrays["weights/blocks/0/mlp_norm/gain"][3] *= 3e3
    saved.arrays[f"weights/{layer}/kernel"][3] = 0
    checkpoints.save(
        saved._replace(step=3, info=saved.info | {"validation": {"val_loss": 0.0}}), keep=1
    )
    checkpoints.finish(keep=1)
    still = {"optimizer__learning_rate": 1e-9}
    train(small_config(train__steps=4, **INT8, **still), workdir)
    assert f"% in {layer} (from " in caplog.text

    times = {"int8": 1, "int8_hadamard": 2, "bfloat16": 3, "float32": 4}
    monkeypatch.setattr(costs, "cost", lambda shape, matmul, format: times[format])
    flags = f"--model={workdir}", f"--data={text_file}", f"--out={policy}", "--batches=1"
    assert command("calibrate", *flags, "--dtype=int8", "--budget=0.03")["promoted"] == [layer]
    assert Policy.load(policy).format(layer).forward == "bfloat16"
    train(small_config(train__steps=5, precision__policy=str(policy), **still), workdir)
    assert read_metrics(workdir)[-1]["int8_error"][layer] < 0.03


@SLOW
def test_a_model_trained_in_int8_generates_and_exports(small_config, command, tmp_path):
    summary = train(small_config(**INT8), run := tmp_path / "run")
    assert summary["loss_scale"] == "none"
    assert command(
        "generate", f"--model={run}", "--policy=int8", "--prompt=1", "--max_new_tokens=3"
    )
    assert command("export", f"--model={run}", "--format=hf", f"--out={tmp_path}/out")


def test_logits_for_any_objective_keep_their_gradient_out_of_int8(small_config):
    def gradient(**changes):
        trainer = (job := prepare(small_config(**changes))).trainer()
        weights, batch = trainer.init().params, job.dataset.train.get_batch(0, 0)
        weights["token_embedding"]["table"] += 0.1  # which cancels only if nothing is lost

        def loss(weights):
            logits = trainer.model_def.model(weights)(jax.numpy.asarray(batch.inputs))
            return optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets).mean()

        return jax.jit(jax.grad(loss))(weights)["final_norm"]["gain"]

    got, want = gradient(**INT8), gradient()
    assert optax.tree.norm(got - want) < 0.05 * optax.tree.norm(want)


@SLOW
def test_an_objective_that_passes_no_scales_is_watched_too(small_config, tmp_path):
    def objective(model, batch, context):
        losses = optax.softmax_cross_entropy_with_integer_labels(model(batch.inputs), batch.targets)
        return sunformer.Loss((losses * batch.weights).sum(), batch.weights.sum())

    config = small_config(train__steps=1, model__remat=True, **INT8)
    sunformer.train(config, tmp_path / "run", objective=objective)
    errors = read_metrics(tmp_path / "run")[0]["int8_error"]
    assert len(errors) == 5
    assert all(0.002 < x < 0.03 for x in errors.values())


def test_a_loss_kernel_of_ones_own_need_not_take_products(small_config):
    def loss(x, table, targets, weights, bias, dtype, chunk, tiles):
        pytest.fail("it cannot give a product its format")

    sunformer.Backend("no_products").register("linear_cross_entropy", loss)
    trainer = make_trainer(
        small_config(model__vocab_size=256, kernels__backend="no_products", **INT8)
    )
    assert loss_and_gradients(trainer)[0] == pytest.approx(math.log(256), abs=0.1)
