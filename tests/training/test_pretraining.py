"""Whole runs with the recipe's parts: groups of parameters, the average, and a mixture."""

import chex
import jax
import numpy as np
import pytest

import sunformer
from sunformer.checkpoints.manager import Checkpoints
from sunformer.checkpoints.workdir import read_metrics
from sunformer.config.files import load_config
from sunformer.errors import UserError
from sunformer.jobs.prepare import initial_state, prepare
from sunformer.precision.scaling import blank_stats
from sunformer.training import snapshot
from sunformer.trees import by_name

STEADY = {"optimizer__schedule": "constant", "optimizer__warmup_steps": 0}
RECIPE = STEADY | {"model__family": "nanochat", "optimizer__name": "muon"}


@pytest.mark.parametrize("name", ["adamw", "muon", "lion"])
def test_groups_have_their_own_rate_and_decay(small_config, name):
    def first_update(**settings):
        config = small_config(**STEADY, optimizer__name=name, **settings)
        trainer = prepare(config).trainer()
        ones = jax.tree.map(lambda x: np.ones(x.shape, "f"), trainer.model_def.shapes)
        rule = trainer.optimizer.scaling

        def update():
            state = rule.init(ones)
            return rule.update(ones, state, ones, stats=blank_stats(state))[0]

        return by_name(jax.jit(update)())

    plain = first_update(optimizer__weight_decay=0.0)
    grouped = first_update(
        optimizer__rate_multipliers="*embedding=3, position_embedding=0",
        optimizer__weight_decays={"blocks/*/mlp": 0, "final_norm/gain": 2},
    )
    rate = 5e-3
    for path, factor, decay in (
        ("token_embedding/table", 3, 0.1),
        ("position_embedding/table", 0, 0.1),
        ("blocks/0/attention/qkv/kernel", 1, 0.1),
        ("blocks/0/mlp/out/kernel", 1, 0),
        ("blocks/0/mlp_norm/gain", 1, 0),
        ("final_norm/gain", 1, 2),
    ):
        want = factor * (plain[path] - rate * decay)
        np.testing.assert_allclose(grouped[path], want, rtol=1e-4, err_msg=path)


@pytest.mark.parametrize("field", ["optimizer__rate_multipliers", "optimizer__weight_decays"])
def test_a_pattern_that_matches_nothing_is_refused(small_config, field):
    with pytest.raises(UserError, match="'wte' matches no parameter"):
        prepare(small_config(**{field: "wte=2"})).trainer()


def test_a_table_in_toml_keeps_its_order_and_its_dots(tmp_path):
    (tmp_path / "a.toml").write_text('[data.mixture]\n"b.txt" = 3\n"a/*.bin" = 0.5\n')
    assert load_config(str(tmp_path / "a.toml")).data.mixture == "b.txt=3,a/*.bin=0.5"


def test_the_average_is_the_debiased_mean_of_the_steps_weights(small_config):
    job = prepare(small_config(**STEADY, optimizer__ema_decay=0.5))
    trainer, history = job.trainer(), []
    state = initial_state(job, trainer)
    for step in range(3):
        state, _ = trainer.step(state, *trainer.inputs(job.dataset.train, step))
        history.append(jax.tree.map(np.copy, snapshot.to_arrays(trainer, state)))
    name = "weights/blocks/0/mlp/out/kernel"
    want = np.average([arrays[name] for arrays in history], 0, [1, 2, 4])
    np.testing.assert_allclose(history[-1][f"average/{name}"], want, atol=1e-7)


@pytest.mark.slow
def test_validation_and_every_reader_of_a_run_use_the_average(small_config, tmp_path, text_file):
    same = RECIPE | {"data__validation_path": str(text_file), "data__tokenizer": "bpe:270"}
    sunformer.train(small_config(**same, train__steps=3), run := tmp_path / "run")
    summary = sunformer.train(None, run, overrides={"optimizer.ema_decay": 0.9, "train.steps": 9})
    arrays = Checkpoints(run).load(9).arrays
    assert arrays["average/steps"] == 6

    sunformer.export(run, out=tmp_path / "hf", format="hf")
    name = "blocks/0/mlp/out/kernel"
    for model in map(sunformer.load_model, (run, tmp_path / "hf")):
        np.testing.assert_array_equal(model.weights[name], arrays[f"average/weights/{name}"])
    assert not np.allclose(model.weights[name], arrays[f"weights/{name}"])

    np.save(tmp_path / "val.npy", model.tokenizer.encode(text_file.read_text()))
    loss = sunformer.evaluate(model, text=tmp_path / "val.npy")["loss"]
    assert loss == pytest.approx(summary["val_loss"], abs=0.02)  # in other windows


@pytest.mark.slow
def test_a_mixture_is_logged_by_source_and_resumes_on_another_mesh(small_config, tmp_path):
    np.save(tmp_path / "cycle.npy", np.arange(900) % 7)
    same = RECIPE | {"data__mixture": {tmp_path / "text.txt": 3, tmp_path / "cycle.npy": 1}}
    same |= {"data__path": "", "data__tokenizer": "byte", "optimizer__ema_decay": 0.5}
    summary = sunformer.train(small_config(**same, train__steps=6), tmp_path / "one")
    meshes = {"mesh__data": 3}, {"mesh__data": 2, "mesh__tensor": 2, "mesh__fsdp": True}
    for steps, mesh in zip((3, 6), meshes, strict=True):
        moved = sunformer.train(
            small_config(**same, **mesh, train__steps=steps), tmp_path / "moved"
        )

    by_source = summary["val_loss_by_source"]
    assert summary["val_loss"] == pytest.approx(
        0.75 * by_source["text.txt"] + 0.25 * by_source["cycle.npy"]
    )
    assert moved["val_loss_by_source"] == pytest.approx(by_source, rel=1e-4)
    got, want = (read_metrics(tmp_path / run) for run in ("moved", "one"))
    assert [x["loss"] for x in got] == pytest.approx([x["loss"] for x in want], rel=1e-5)
    assert want[-1]["val_loss_by_source"] == by_source
    got, want = (Checkpoints(tmp_path / run).load(6).arrays for run in ("moved", "one"))
    chex.assert_trees_all_close(got, want, rtol=1e-3, atol=1e-4)
