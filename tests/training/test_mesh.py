"""Every axis of the mesh against one device, and the layer of experts."""

import json

import chex
import jax
import numpy as np
import optax
import pytest
from flax import nnx
from safetensors.numpy import load_file

import sunformer
from experiments.traffic import compiled_step
from sunformer.errors import UserError
from sunformer.jobs.prepare import prepare
from sunformer.jobs.train import train
from sunformer.models.architecture import ModelConfig
from sunformer.models.experts import Experts
from sunformer.models.families import from_scratch
from sunformer.models.layers import FeedForward
from sunformer.store.checkpoints import Checkpoints
from sunformer.store.workdir import read_metrics
from sunformer.training import snapshot
from sunformer.training.setup import make_setup
from sunformer.trees import by_name

EXPERTS = {"model__experts": 4, "model__experts_per_token": 2, "model__capacity_factor": 4.0}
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
    "t5": {"model__family": "t5"},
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
    setup = (job := prepare(config)).setup()
    rng = np.random.default_rng(0)
    weights = {
        k: 0.3 * rng.standard_normal(x.shape, "f") for k, x in by_name(setup.network.shapes).items()
    }
    before = setup.evaluate(state := setup.init(weights), job.dataset.validation)
    state, metrics = setup.step(state, *setup.inputs(job.dataset.train, 0))
    arrays = snapshot.to_arrays(setup.placement, state)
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
        pytest.param("t5", on(data=2, tensor=4, fsdp=True), marks=SLOW),
    ],
    ids=lambda x: (
        x if isinstance(x, str) else ",".join(f"{k.split('__')[1]}={v}" for k, v in x.items())
    ),
)
def test_loss_and_gradient_match_one_device(small_config, tmp_path, model, mesh):
    same = {"model__heads": 4, "model__dropout": 0.1, "data__validation_fraction": 0.01} | MODELS[
        model
    ]
    if model in ("classifier", "several"):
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
    assert (np.sum(record["load"]), record["dropped"]) == pytest.approx((1, 0))
    assert saved.arrays["optimizer/mu/token_embedding/table"].shape == (257, 16)
    for mesh in ({}, on(data=3, sequence=2), on(expert=4, tensor=2)):
        setup = make_setup(small_config(**same, **mesh))
        state = snapshot.from_arrays(setup.placement, setup.network.policy, saved.arrays)
        np.testing.assert_equal(snapshot.to_arrays(setup.placement, state), saved.arrays)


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


def test_evaluation_gives_what_training_would_without_drops():
    experts = layer(Experts, experts=4, experts_per_token=2, capacity_factor=4.0)
    got, want = jax.jit(lambda x: (experts(x)[0], experts(x, real=x[..., 0] < 9)[0]))(X)
    np.testing.assert_allclose(got, want, atol=1e-6)


def test_fresh_weights_do_not_depend_on_the_mesh(small_config):
    setups = (
        make_setup(small_config(model__vocab_size=257, **x))
        for x in ({}, on(data=3, tensor=2, fsdp=True))
    )
    weights = (x.placement.unshard_weights(x.init().params) for x in setups)
    chex.assert_trees_all_close(*weights, rtol=1e-6)


def test_offload_leaves_only_the_working_copy_on_the_device(small_config):
    config = small_config(
        model__vocab_size=16, model__width=64, precision__policy="bfloat16", optimizer__offload=True
    )
    setup = make_setup(config)
    sizes = {}
    for x, where in zip(
        *map(jax.tree.leaves, (setup.state_shapes(), compiled_step(setup).output_shardings[0])),
        strict=True,
    ):
        sizes[where.memory_kind] = sizes.get(where.memory_kind, 0) + x.size * x.dtype.itemsize
    assert sizes["pinned_host"] / sum(sizes.values()) == pytest.approx(12 / 14, abs=0.02)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (on(tensor=3), "mesh.tensor=3 does not divide the model's 2 heads.*it can be 1, 2$"),
        (on(expert=3) | EXPERTS, "4 experts; it can be 1, 2, 4"),
        (on(sequence=2) | {"model__family": "t5"}, "can only be 1 with an encoder"),
        (on(sequence=2) | {"boost": "O0"}, "needs our fused attention"),
        (on(data=2, fsdp=True) | {"boost": "O0"}, "needs a sharded optimizer"),
    ],
)
def test_a_mesh_that_does_not_fit_is_refused(small_config, changes, message):
    with pytest.raises(UserError, match=message):
        make_setup(small_config(model__vocab_size=256, **changes))


def layer(kind, **changes):
    a = from_scratch(ModelConfig(width=8, heads=1, vocab_size=1, bias=True, **changes))
    made = kind(a, rngs=nnx.Rngs(0))
    made.out.kernel[...] /= made.out.kernel[...].std()
    return made


X = np.random.default_rng(0).normal(size=(2, 12, 8)).astype("f")


def test_one_expert_is_the_dense_layer():
    dense, single = layer(FeedForward), layer(Experts, experts=1)
    for name in ("hidden", "out"):
        getattr(single, name).kernel[...] = getattr(dense, name).kernel[...][None]
    got = jax.jit(jax.value_and_grad(lambda x: (single(x, real=x[..., 0] < 9)[0] ** 2).sum()))(X)
    want = jax.jit(jax.value_and_grad(lambda x: (dense(x) ** 2).sum()))(X)
    chex.assert_trees_all_close(got, want, rtol=1e-5, atol=1e-8)


def test_padding_changes_neither_routing_nor_its_losses():
    experts = layer(Experts, experts=4, experts_per_token=2, capacity_factor=0.8)
    run = jax.jit(lambda x, real: experts(x, real=real))
    real, padded = np.arange(24).reshape(1, 24) % 2 == 1, X.reshape(1, 24, 8)
    (got, with_padding), (want, alone) = (
        run(padded, real),
        run(padded[real][None], np.ones((1, 12), bool)),
    )
    chex.assert_trees_all_close((got[real], with_padding), (want[0], alone), rtol=1e-5, atol=1e-8)
    assert alone.metrics["dropped"] == np.maximum(alone.metrics["load"] - 5 / 2, 0).sum() > 0
    # The router is nearly uniform, so the balance loss is about 1, and the z loss log(4) squared.
    assert alone.loss / 12 == pytest.approx(0.05 + 1e-3 * np.log(4) ** 2, rel=0.05)
