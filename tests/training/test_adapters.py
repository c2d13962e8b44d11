"""Low-rank adapters and frozen weights: what trains, what is stored, and what is refused."""

import json
import re
import shutil

import huggingface_hub
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import sunformer
from sunformer.analysis.footprint import Footprint
from sunformer.checkpoints.manager import Checkpoints
from sunformer.checkpoints.model_source import ModelSource, Usage
from sunformer.checkpoints.workdir import read_metrics
from sunformer.config.fields import ModelConfig
from sunformer.config.files import load_config
from sunformer.data.tokenizers import ByteTokenizer
from sunformer.errors import UserError
from sunformer.jobs.export import write_folder
from sunformer.jobs.prepare import initial_state, prepare
from sunformer.models.families import from_scratch
from sunformer.models.hub.weights import weight_shapes
from sunformer.ops import native
from sunformer.trees import by_name


@pytest.fixture
def config(text_file, tmp_path):
    """Of adapters on a small Llama with random weights."""
    a, rng = (
        from_scratch(ModelConfig(1, 64, 2, 1, 16, 256, family="llama")),
        np.random.default_rng(0),
    )
    weights = {k: rng.normal(len(x) == 1, 0.1, x).astype("f") for k, x in weight_shapes(a).items()}
    write_folder(
        ModelSource("", a, lambda _: weights, ByteTokenizer(), {}, Usage()), "hf", tmp_path / "base"
    )

    def make(**changes):
        settings = {"model.pretrained": str(tmp_path / "base"), "model.lora_rank": 2}
        settings |= {"data.path": str(text_file), "model.seq_len": 16, "train.batch_size": 2}
        settings |= {"train.steps": 6, "train.log_every": 1, "train.sample_tokens": 0}
        settings |= {"optimizer.learning_rate": 0.02, "data.validation_fraction": 0.01}
        return load_config(
            "finetune", settings | {k.replace("__", "."): x for k, x in changes.items()}
        )

    return make


def stored_weights(run):
    arrays = Checkpoints(run).load(Checkpoints(run).steps()[-1]).arrays
    return {name.partition("/")[2] for name in arrays if name.startswith("weights/")}, arrays


@pytest.mark.slow
def test_adapters_alone_are_stored_and_every_form_gives_the_runs_loss(config, text_file, tmp_path):
    settings = {"model__lora_targets": "q_proj, attention/v,mlp/out", "model__lora_alpha": 5}
    settings |= {"data__validation_path": str(text_file), "train__sample_tokens": 2}
    summary = sunformer.train(config(**settings), run := tmp_path / "run")
    assert summary["val_loss"] < read_metrics(run)[0]["val_loss"] - 0.2
    names, arrays = stored_weights(run)
    assert names == {f"blocks/0/{x}/lora_{y}" for x in ("attention/qkv", "mlp/out") for y in "ab"}
    assert arrays["weights/blocks/0/attention/qkv/lora_b"].shape == (2, 64 + 32)
    assert not [
        name
        for name, x in arrays.items()
        if x.ndim > 1 and "lora_" not in name and "scal" not in name
    ]

    for format in ("hf", "peft"):
        sunformer.export(run, tmp_path / format, format=format)
    for model in (run, tmp_path / "hf", tmp_path / "peft"):
        loss = sunformer.evaluate(model, text=text_file, window=16, stride=15)["loss"]
        assert loss == pytest.approx(summary["val_loss"], abs=0.02)
    want = ModelSource.from_hub(str(tmp_path / "hf")).weights()
    np.testing.assert_equal(ModelSource.from_hub(str(tmp_path / "peft")).merged().weights(), want)

    more = {"model__pretrained": str(tmp_path / "peft"), "model__lora_rank": None}
    sunformer.train(config(**more | settings), again := tmp_path / "again")
    assert read_metrics(again)[0]["val_loss"] == pytest.approx(summary["val_loss"], abs=1e-6)
    sunformer.export(again, tmp_path / "second", format="peft")
    second = json.loads((tmp_path / "second/adapter_config.json").read_text())
    assert second["base_model_name_or_path"] == str(tmp_path / "base")
    with pytest.raises(UserError, match="lora_rank is not that of the model's own adapters"):
        prepare(config(**more | {"model__lora_rank": 3}))


@pytest.mark.slow
def test_a_run_resumes_exactly_on_a_moved_base_and_refuses_a_changed_one(config, tmp_path):
    settings = {"model__lora_dropout": 0.3, "precision__frozen": "int8", "checkpoint__every": 3}
    sunformer.train(config(**settings), run := tmp_path / "run")
    unbroken = stored_weights(run)[1]
    shutil.rmtree(run / "checkpoints/6")
    (tmp_path / "base").rename(moved := tmp_path / "moved")
    with pytest.raises(UserError, match=r"needs its base model.*set model\.pretrained"):
        sunformer.load_model(run)
    sunformer.train(config(**settings, model__pretrained=str(moved)), run)
    np.testing.assert_equal(stored_weights(run)[1], unbroken)
    sunformer.load_model(run)

    tensors = load_file(moved / "model.safetensors")
    tensors["model.norm.weight"] = tensors["model.norm.weight"] + 1e-6
    save_file(tensors, moved / "model.safetensors")
    for use in (sunformer.load_model, lambda run: sunformer.train(None, run)):
        with pytest.raises(
            UserError, match=r"base model .* has changed .* final_norm/gain differs"
        ):
            use(run)


@pytest.mark.slow
def test_a_finished_run_follows_its_base_and_notices_its_config(config, tmp_path):
    run = tmp_path / "run"
    summary = sunformer.train(config(train__steps=1), run)
    moved = (tmp_path / "base").rename(tmp_path / "moved")
    assert sunformer.train(None, run, overrides={"model.pretrained": str(moved)}) == summary
    assert sunformer.load_model(run).source.base == str(moved)

    stored = json.loads((moved / "config.json").read_text())
    (moved / "config.json").write_text(json.dumps(stored | {"transformers_version": "9"}))
    sunformer.load_model(run)
    (moved / "config.json").write_text(json.dumps(stored | {"rms_norm_eps": 0.1}))
    for use in (sunformer.load_model, lambda run: sunformer.train(None, run)):
        with pytest.raises(UserError, match=r"has changed .* rms_norm_eps in its config\.json"):
            use(run)


@pytest.mark.slow
def test_a_run_fetches_the_revision_that_it_began_with(config, tmp_path, monkeypatch):
    first = shutil.copytree(tmp_path / "base", tmp_path / "first")
    second = shutil.copytree(first, tmp_path / "second")
    tensors = load_file(first / "model.safetensors")
    save_file({k: x + 1 for k, x in tensors.items()}, second / "model.safetensors")
    branch = {"main": first}
    hub = {
        "hf_hub_download": lambda _, file: branch["main"] / file,
        "snapshot_download": lambda _, revision, **__: tmp_path / revision,
        "list_repo_files": lambda *_, **__: ["config.json"],
    }
    for name, function in hub.items():
        monkeypatch.setattr(huggingface_hub, name, function)

    run = tmp_path / "run"
    sunformer.train(config(train__steps=1, model__pretrained="someone/model"), run)
    before = sunformer.load_model(run).source.weights()
    branch["main"] = second
    np.testing.assert_equal(sunformer.load_model(run).source.weights(), before)
    sunformer.export(run, tmp_path / "peft", format="peft")
    assert json.loads((tmp_path / "peft/adapter_config.json").read_text())["revision"] == "first"


@pytest.mark.parametrize("dtype", ["int8", pytest.param("bfloat16", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_adapters_on_a_run_keep_its_weights_unrounded(config, tmp_path, dtype):
    base = tmp_path / "pretrained"
    sunformer.train(config(train__steps=1, model__lora_rank=None), base)
    settings = config(model__pretrained=str(base), precision__frozen=dtype, checkpoint__every=3)
    run = tmp_path / "run"
    sunformer.train(settings, run)
    unbroken = stored_weights(run)[1]
    shutil.rmtree(run / "checkpoints/6")
    sunformer.train(settings, run)
    np.testing.assert_equal(stored_weights(run)[1], unbroken)
    exported = sunformer.load_model(run).source.weights()
    for name, x in sunformer.load_model(base).source.weights().items():
        np.testing.assert_array_equal(exported[name], x)


@pytest.mark.slow
def test_a_run_that_starts_from_another_outlives_it(config, tmp_path):
    sunformer.train(config(train__steps=1), first := tmp_path / "first")
    sunformer.train(config(train__steps=1, model__pretrained=str(first)), tmp_path / "second")
    shutil.rmtree(first)
    assert "model.safetensors" in sunformer.export(tmp_path / "second", tmp_path / "hf")["files"]


def test_the_estimate_of_memory_knows_how_frozen_weights_are_held(config):
    trainer = prepare(config(precision__frozen="int8")).trainer()
    state, parts = trainer.state_shapes(), Footprint(trainer).parts(trainer.sharding.layout, 0)
    trained, frozen = (
        sum(y.size * y.dtype.itemsize for y in jax.tree.leaves(x))
        for x in (state.params, state.frozen)
    )
    assert (parts["weights"], parts["gradients"]) == (trained + frozen, trained)


def second_step(config):
    trainer = (job := prepare(config)).trainer()
    state, inputs = initial_state(job, trainer), trainer.inputs(job.dataset.train, 0)
    held = sum(x.nbytes for x in jax.tree.leaves(state.frozen))
    metrics = trainer.step(trainer.step(state, *inputs)[0], *inputs)[1]
    return float(metrics["loss"]), float(metrics["grad_norm"]), held


@pytest.mark.parametrize(
    ("changes", "error", "share"),
    [
        ({"precision__frozen": "bfloat16"}, 2**-8, 0.51),
        ({"precision__frozen": "int8"}, 0.01, 0.36),
        pytest.param(
            {"precision__frozen": "int8", "precision__policy": "int8"},
            0.03,
            0.36,
            marks=pytest.mark.slow,
        ),
        pytest.param(
            {"precision__frozen": "bfloat16", "precision__policy": "float16"},
            0.01,
            0.51,
            marks=pytest.mark.slow,
        ),
        pytest.param(
            {"mesh__data": 2, "mesh__fsdp": True, "model__remat": True},
            1e-5,
            1,
            marks=pytest.mark.slow,
        ),
        pytest.param({"mesh__sequence": 2}, 1e-5, 2, marks=pytest.mark.slow),
    ],
)
def test_narrow_frozen_weights_and_meshes_give_the_same_steps(config, changes, error, share):
    *want, wide = second_step(config(model__lora_dropout=0.2))
    *got, held = second_step(config(model__lora_dropout=0.2, **changes))
    assert got == pytest.approx(want, rel=error)
    assert held <= share * wide


def test_dropout_changes_training(config):
    assert second_step(config(model__lora_dropout=0.5)) != second_step(config())


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"precision__policy": "float16", "precision__loss_scale": "layer"},
        {"kernels__loss_chunk": 8},
    ],
)
def test_a_frozen_weight_gets_no_gradient_product(config, changes):
    if not native.library():
        pytest.skip("needs the native kernels")
    job = prepare(config(model__lora_rank=None, train__frozen="*/mlp, head", **changes))
    trainer = job.trainer()
    assert [x for x in by_name(trainer.sharding.shapes) if "mlp/" in x or "head" in x] == []
    text = (
        trainer.step.lower(trainer.state_shapes(), *trainer.inputs(job.dataset.train, 0))
        .compile()
        .as_text()
    )
    results = set(
        re.findall(r"= \(?\w+\[(\d+,\d+)\].*custom_call_target=\S*SunformerMultiply", text)
    )
    assert "64,128" in results  # the gradient of qkv's kernel
    assert not results & {"64,256", "256,64"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model__lora_targets": "q,dense"}, r"'dense' matches no layer; they are blocks/\*/atten"),
        ({"train__frozen": "blocks/7"}, "train.frozen pattern 'blocks/7' matches no parameter"),
        ({"model__lora_rank": None, "model__lora_alpha": 4}, "no effect without model.lora_rank"),
        ({"model__pretrained": None}, "set model.pretrained too"),
        ({"mesh__tensor": 2}, "needs mesh.tensor=1"),
        ({"mesh__sequence": 2, "precision__frozen": "int8"}, "goes with mesh.data alone"),
    ],
)
def test_a_mistake_gets_one_line(config, changes, message, tmp_path):
    with pytest.raises(UserError, match=message):
        sunformer.train(config(**changes), tmp_path / "run")
    assert not (tmp_path / "run").exists()
