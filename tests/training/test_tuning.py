import json

import chex
import pytest

from sunformer.config.files import load_config
from sunformer.data.batches import stream_work
from sunformer.jobs.train import train
from sunformer.models.families import from_scratch
from sunformer.perf.timing import Timing
from sunformer.training import boost, efficiency
from sunformer.training.trainer import make_trainer
from sunformer.tuning import search as tuning
from tests.training.test_step import WINDOWS, loss_and_gradients


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def test_o1_has_the_mathematics_of_o0(small_config):
    def gradients(level):
        trainer = make_trainer(small_config(boost=level, model__vocab_size=256, model__bias=True))
        if level == "O0":
            inputs = trainer.state_shapes(), *trainer.inputs(WINDOWS, 0)
            assert "Sunformer" not in trainer.step.lower(*inputs).as_text()
        return loss_and_gradients(trainer)

    chex.assert_trees_all_close(gradients("O1"), gradients("O0"), rtol=1e-4, atol=1e-7)


def test_an_explicit_setting_overrides_the_level(small_config, monkeypatch):
    monkeypatch.setattr(boost, "half_format", lambda: "bfloat16")  # as on an accelerator
    assert boost.settle(small_config(boost="O2"))[0].precision.policy == "bfloat16"
    config, chosen = boost.settle(small_config(boost="O2", precision__policy="float32"))
    assert (config.precision.policy, chosen) == ("float32", {"optimizer.warmup_steps": 1})
    config, _ = boost.settle(small_config(boost="O0", optimizer__collective="ring"))
    assert (config.optimizer.collective, config.kernels.attention_fusion) == ("ring", "none")


def test_winners_are_cached_used_and_kept_by_the_run(small_config, tmp_path, monkeypatch, caplog):
    def last_wins(calls, rounds, **_):
        return {name: Timing([1 - i / 10]) for i, name in enumerate(calls)}

    monkeypatch.setattr(tuning, "alternate", last_wins)
    monkeypatch.setattr(tuning, "CONTESTS", {"loss": tuning.CONTESTS["loss"]})
    same, workdir = {"train__batch_size": 16, "model__vocab_size": 256}, tmp_path / "run"
    assert tuning.choose(make_trainer(small_config(**same))) == {}
    chosen = train(small_config(boost="O3", **same), workdir)["chosen"]
    assert chosen["kernels.loss_chunk"] == 128
    assert tuning.choose(make_trainer(small_config(**same))) == {"kernels.loss_chunk": 128}
    assert tuning.choose(make_trainer(small_config(boost="O0", **same))) == {}
    assert tuning.choose(make_trainer(small_config(model__width=32, **same))) == {}
    assert tuning.choose(make_trainer(small_config(precision__policy="bfloat16", **same))) == {}
    assert json.loads((workdir / "config.json").read_text())["kernels"]["loss_chunk"] == 128
    assert load_config(str(workdir / "config.json")).kernels.loss_chunk is None

    (entry,) = (tmp_path / "cache/sunformer/tuning").iterdir()
    whole = entry.read_text()
    for damaged in (
        whole[:50],
        "[]",
        whole.replace("128", "-1"),
        whole.replace("kernels.loss_chunk", "train.steps"),
    ):
        caplog.clear()
        entry.write_text(damaged)
        assert tuning.choose(make_trainer(small_config(**same))) == {}
        assert "damaged tuning cache" in caplog.text

    entry.write_text(whole.replace("128", "64"))
    assert train(small_config(boost="O3", train__steps=12, **same), workdir)["chosen"] == chosen


@pytest.mark.slow
def test_every_contest_runs(small_config):
    config = small_config(model__vocab_size=256, model__seq_len=128, mesh__data=2)
    assert all(len(times) > 1 for times in tuning.tune(make_trainer(config)).milliseconds.values())


def test_flops_leave_out_masked_scores_and_hfu_adds_recomputation():
    model = from_scratch(load_config("shakespeare_char", {"model.vocab_size": 65}).model)
    weights, scores = 4 * 12 * 128**2 + 65 * 128, 4 * 128 * (64 + 1) / 2
    assert efficiency.step_flops(model, stream_work(1, 64)) / 64 == 6 * weights + 12 * scores
    everything = efficiency.Recomputed(True, True, True)
    assert (
        efficiency.step_flops(model, stream_work(1, 64), everything) / 64
        == 8 * weights + 18 * scores
    )
