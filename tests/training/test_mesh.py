"""Every axis of the mesh against one device."""

import json

import chex
import jax
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file

import sunformer
from sunformer.checkpoints.manager import Checkpoints
from sunformer.checkpoints.workdir import read_metrics
from sunformer.errors import UserError
from sunformer.jobs.prepare import prepare
from sunformer.jobs.train import train
from sunformer.models.families import FAMILIES
from sunformer.training import snapshot
from sunformer.training.trainer import make_trainer
from sunformer.trees import by_name

EXPERTS = {"model__experts": 4, "model__experts_per_token": 2}
MODELS = {
    "gpt2": {"model__bias": True, "model__vocab_size": 257, "model__remat": True},
    "experts": EXPERTS | {"model__bias": True},
    "llama": {"model__family": "llama", "model__kv_heads": 2, "model__seq_len": 18},
    "bloom": {"model__family": "bloom"},
    "gptj": {"model__family": "gptj", "train__micro_batches": 2},
    "bert": {"model__family": "bert"},
    "classifier": {"model__family": "distilbert", "data__label_column": "label"},
    "gemma3": {"model__family": "gemma3", "model__kv_heads": 2},
    "several": {"model__family": "bert", "data__label_column": "several", "data__pair_column": "b"},
    "mpnet": {"model__family": "mpnet"},
    "modernbert": {
        "model__family": "modernbert",
        "model__window": 3,
        "data__label_column": "label",
    },
    "t5": {"model__family": "t5"},
    "nanochat": {"model__family": "nanochat", "model__softcap": 2.0, "model__window": 5},
}
SLOW = pytest.mark.slow
_alone = {}


def on(**sizes):
    return {f"mesh__{axis}": size for axis, size in sizes.items()}


RATE = 1024.0  # so that rounding the weights loses little of the gradient
SGD = {"optimizer__name": "sgd", "optimizer__learning_rate": RATE, "optimizer__warmup_steps": 0}
SGD |= {"optimizer__weight_decay": 0.0, "optimizer__max_grad_norm": 0.0}


def first_step(config):
    """Its metrics, and the gradient by name, from how far plain SGD moved the weights."""
    trainer = (job := prepare(config)).trainer()
    rng = np.random.default_rng(0)
    weights = {
        k: 0.3 * rng.standard_normal(x.shape, "f")
        for k, x in by_name(trainer.model_def.shapes).items()
    }
    before = trainer.evaluate(state := trainer.init(weights), job.dataset.validation)
    before.pop("commonest_confusions", None)
    state, metrics = trainer.step(state, *trainer.inputs(job.dataset.train, 0))
    arrays = snapshot.to_arrays(trainer, state)
    gradient = {name: (x - arrays[f"weights/{name}"]) / RATE for name, x in weights.items()}
    momentum = {name: arrays[f"optimizer/0/trace/{name}"] for name in weights}
    assert_same_gradient(momentum, gradient)
    np.testing.assert_allclose(metrics["grad_norm"], optax.tree.norm(gradient), rtol=1e-4)
    return jax.device_get((before, metrics["loss"], metrics.get("load"))), gradient


def assert_same_gradient(got, want):
    """Each parameter's by its own size, so that a factor on a small one shows too."""
    for name, x in want.items():
        np.testing.assert_allclose(got[name], x, 0, 1e-4 * abs(x).max() + 1e-9, err_msg=name)


@pytest.mark.parametrize(
    ("model", "mesh"),
    [
        ("gpt2", on(data=2, tensor=2, sequence=2, fsdp=True)),
        ("experts", on(expert=2, tensor=2, sequence=2)),
        pytest.param("gpt2", on(tensor=4), marks=SLOW),
        pytest.param("gpt2", on(sequence=8), marks=SLOW),
        pytest.param("gpt2", on(data=8, fsdp=True) | {"optimizer__collective": "ring"}, marks=SLOW),
        pytest.param("experts", on(expert=4), marks=SLOW),
        pytest.param("experts", on(data=2, expert=4, fsdp=True), marks=SLOW),
        pytest.param("llama", on(tensor=2, sequence=4), marks=SLOW),
        pytest.param("bloom", on(tensor=4, sequence=2), marks=SLOW),
        pytest.param(
            "gptj", on(data=2, tensor=4) | {"optimizer__collective": "replicated"}, marks=SLOW
        ),
        pytest.param("bert", on(data=2, tensor=2, sequence=2), marks=SLOW),
        pytest.param("classifier", on(tensor=2, sequence=3), marks=SLOW),
        pytest.param("several", on(data=2, sequence=2), marks=SLOW),
        pytest.param("gemma3", on(tensor=2, sequence=2), marks=SLOW),
        pytest.param("nanochat", on(tensor=2, sequence=2), marks=SLOW),
        pytest.param("mpnet", on(tensor=2), marks=SLOW),
        pytest.param("modernbert", on(tensor=2, sequence=3), marks=SLOW),
        pytest.param("t5", on(data=2, tensor=4, fsdp=True), marks=SLOW),
    ],
    ids=lambda x: (
        x if isinstance(x, str) else ",".join(f"{k.split('__')[1]}={v}" for k, v in x.items())
    ),
)
def test_loss_and_gradient_match_one_device(small_config, tmp_path, monkeypatch, model, mesh):
    same = {"model__heads": 4, "model__dropout": 0.1, "data__validation_fraction": 0.01} | MODELS[
        model
    ]
    if model == "modernbert":  # as the published ones do
        monkeypatch.setitem(FAMILIES[model].traits, "classifier_pooling", "mean")
    if "data__label_column" in same:
        rows = (
            {"text": str(n**3), "b": "x", "label": n % 3, "several": [n % 3, 5]} for n in range(99)
        )
        rows = (json.dumps(row) + "\n" for row in rows)
        (tmp_path / "rows.jsonl").write_text("".join(rows))
        same["data__path"] = str(tmp_path / "rows.jsonl")
    if model not in _alone:
        _alone[model] = first_step(small_config(**same, **SGD))
    metrics, gradient = first_step(small_config(**same, **SGD, **mesh))
    chex.assert_trees_all_close(metrics, _alone[model][0], rtol=1e-5)
    assert_same_gradient(gradient, _alone[model][1])


@pytest.mark.slow
def test_a_run_with_everything_resumes_on_another_mesh(small_config, tmp_path):
    same = EXPERTS | {"precision__policy": "float16", "model__vocab_size": 257, "train__steps": 4}
    same |= {"train__micro_batches": 2}
    first = small_config(
        **same, **on(data=2, expert=2, tensor=2, fsdp=True), optimizer__offload=True
    )
    assert train(first, tmp_path, profile=True)["skipped_steps"] == 0
    saved, record = Checkpoints(tmp_path).load(4), read_metrics(tmp_path)[-1]
    assert np.sum(record["load"]) == pytest.approx(1)
    assert "dropped" not in record
    assert saved.arrays["optimizer/mu/token_embedding/table"].shape == (257, 16)
    for mesh in ({}, on(data=3, sequence=2), on(expert=4, tensor=2)):
        trainer = make_trainer(small_config(**same, **mesh))
        state = snapshot.from_arrays(trainer, saved.arrays)
        np.testing.assert_equal(snapshot.to_arrays(trainer, state), saved.arrays)


@SLOW
def test_experts_generate_calibrate_export_and_train_on(small_config, command, text_file, tmp_path):
    train(small_config(**EXPERTS), tmp_path / "run")
    model = f"--model={tmp_path}/run"
    assert command("generate", model, "--prompt=1", "--max_new_tokens=3")
    assert command("calibrate", model, f"--data={text_file}", f"--out={tmp_path}/p", "--batches=1")
    command("export", model, "--format=stablehlo", f"--out={tmp_path}/out")
    program = jax.export.deserialize(bytearray((tmp_path / "out/model.jaxexport").read_bytes()))
    tokens = np.int32([[49, 32, 116]])
    got = program.call(load_file(tmp_path / "out/weights.safetensors"), tokens, 1 + 0 * tokens)
    np.testing.assert_allclose(
        got, sunformer.load_model(tmp_path / "run").logits(tokens), atol=1e-5
    )

    job = prepare(small_config(model__pretrained=str(tmp_path / "run"), model__z_weight=0.5))
    assert (job.architecture.experts_per_token, job.architecture.z_weight) == (2, 0.5)


def test_fresh_weights_do_not_depend_on_the_mesh(small_config):
    setups = (
        make_trainer(small_config(model__vocab_size=257, **x))
        for x in ({}, on(data=3, tensor=2, fsdp=True))
    )
    weights = (x.sharding.unshard_weights(x.init().params) for x in setups)
    chex.assert_trees_all_close(*weights, rtol=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (on(tensor=3), "mesh.tensor=3 does not divide the model's 2 heads.*it can be 1, 2$"),
        (on(expert=3) | EXPERTS, "4 experts; it can be 1, 2, 4"),
        (on(sequence=2) | {"model__family": "t5"}, "can only be 1 with t5"),
        (on(sequence=2) | {"boost": "O0"}, "needs our fused attention"),
        (on(data=2, fsdp=True) | {"boost": "O0"}, "needs a sharded optimizer"),
    ],
)
def test_a_mesh_that_does_not_fit_is_refused(small_config, changes, message):
    with pytest.raises(UserError, match=message):
        make_trainer(small_config(model__vocab_size=256, **changes))
