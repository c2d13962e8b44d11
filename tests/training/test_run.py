import json
import os
import signal

import numpy as np
import pytest

from sunformer.checkpoints.manager import Checkpoint, Checkpoints
from sunformer.checkpoints.provenance import read_starts
from sunformer.checkpoints.restoring import load_best
from sunformer.checkpoints.workdir import MetricsLog, claim, read_metrics
from sunformer.config.files import load_config
from sunformer.errors import UserError
from sunformer.jobs.signals import Interrupted
from sunformer.jobs.train import train
from sunformer.training import snapshot
from sunformer.training.trainer import make_trainer


def without_times(workdir):
    return [{k: x for k, x in each.items() if k != "seconds"} for each in read_metrics(workdir)]


@pytest.mark.parametrize(
    ("policy", "devices", "number"),
    [
        ("bfloat16", 1, signal.SIGINT),
        ("float16", 3, signal.SIGTERM),
        pytest.param("int8", 2, signal.SIGTERM, marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_a_resumed_run_equals_an_unbroken_one(
    small_config, tmp_path, monkeypatch, policy, devices, number
):
    config = small_config(model__dropout=0.1, precision__policy=policy, mesh__data=devices)
    whole = train(config, tmp_path / "whole")

    write = MetricsLog.write

    def write_then_signal(self, record):
        write(self, record)
        if record["step"] == 2:
            os.kill(os.getpid(), number)

    with monkeypatch.context() as patch:
        patch.setattr(MetricsLog, "write", write_then_signal)
        with pytest.raises(Interrupted, match="step 5"):
            train(config, tmp_path / "parts")
    assert train(config, tmp_path / "parts")["val_loss"] == whole["val_loss"]
    assert without_times(tmp_path / "parts") == without_times(tmp_path / "whole")
    tokens = [record["tokens_seen"] for record in read_metrics(tmp_path / "parts")]
    assert tokens == [step * config.train.batch_size * 16 for step in range(11)]
    np.testing.assert_equal(
        *(Checkpoints(tmp_path / x).load(10).arrays for x in ("whole", "parts"))
    )
    assert train(config, tmp_path / "whole") == whole  # nothing is left to do
    starts = [[x["step"] for x in read_starts(tmp_path / name)] for name in ("whole", "parts")]
    assert starts == [[0], [0, 5]]


@pytest.mark.slow
def test_a_run_resumes_on_any_devices_and_collective(small_config, tmp_path):
    def config(devices, collective, **changes):
        same = {"train__batch_size": 24, "precision__policy": "float16", "model__vocab_size": 256}
        return small_config(mesh__data=devices, optimizer__collective=collective, **same, **changes)

    train(config(4, "ring"), tmp_path / "run")
    saved = Checkpoints(tmp_path / "run").load(10)
    assert saved.arrays["optimizer/mu/blocks/0/mlp/out/kernel"].shape == (64, 16)
    for devices, collective in ((1, "auto"), (3, "xla"), (8, "ring")):
        trainer = make_trainer(config(devices, collective))
        state = snapshot.from_arrays(trainer, saved.arrays)
        np.testing.assert_equal(snapshot.to_arrays(trainer, state), saved.arrays)
    master = state.optimizer.inner_state.inner_state.master["blocks"][0]["mlp"]["out"]["kernel"]
    assert master.addressable_data(0).size == 64 * 16 / 8
    assert train(config(3, "replicated", train__steps=12), tmp_path / "run")["steps"] == 12


@pytest.mark.slow
def test_a_damaged_checkpoint_is_passed_over_and_kept(small_config, tmp_path, caplog):
    config, workdir = small_config(checkpoint__every=5), tmp_path / "run"
    first = train(config, workdir)
    for path in (workdir / "checkpoints/10/arrays").rglob("d/*"):
        os.truncate(path, path.stat().st_size // 2)
    assert load_best(workdir).step == 5
    assert train(config, workdir)["val_loss"] == first["val_loss"]
    assert "Checkpoint 10 is damaged" in caplog.text
    assert [record["step"] for record in read_metrics(workdir)] == list(range(11))
    assert len(list(workdir.glob("checkpoints/10.damaged-*"))) == 1


def test_a_changed_model_or_text_is_refused(small_config, text_file, tmp_path):
    workdir = tmp_path / "run"
    train(small_config(), workdir)
    before = (workdir / "config.json").read_text()
    with pytest.raises(UserError, match=r"model.width \(16, now 32\)"):
        train(small_config(model__width=32), workdir)
    text_file.write_text(text_file.read_text().upper())
    with pytest.raises(UserError, match=r"the text in data\.path"):
        train(small_config(), workdir)
    assert (workdir / "config.json").read_text() == before


def test_the_newest_and_the_best_checkpoints_are_kept(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    for step, loss in enumerate([np.nan, 1.0, None, 2.0, None], start=1):
        checkpoints.save(Checkpoint(step, {"x": np.ones(2)}, {"val_loss": loss}), keep=2)
    checkpoints.finish(keep=2)
    assert (checkpoints.steps(), checkpoints.ranked_steps()) == ([2, 4, 5], [2, 4])


def test_a_workdir_is_not_shared_and_other_files_are_not_overwritten(small_config, tmp_path):
    with claim(tmp_path / "run"), pytest.raises(UserError, match="another run"):
        train(small_config(), tmp_path / "run")
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(UserError, match="is not a run"):
        train(small_config(), tmp_path)
    assert (tmp_path / "config.json").read_text() == "{}"


@pytest.mark.slow
def test_epochs_decide_the_steps(small_config, text_file, tmp_path):
    summary = train(small_config(train__epochs=0.5), tmp_path / "run")
    assert summary["steps"] == np.ceil(0.5 * 0.95 * text_file.stat().st_size / (8 * 16))
    assert (
        json.loads((tmp_path / "run/config.json").read_text())["train"]["steps"] == summary["steps"]
    )


@pytest.mark.slow
@pytest.mark.usefixtures("shakespeare")
def test_nanogpts_result_is_reproduced(tmp_path, is_full):
    """In short, a tenth of the steps must beat 3.35, the loss of the characters' frequencies."""
    steps, loss = (2000, 1.93) if is_full else (200, 2.7)
    assert (
        train(load_config("shakespeare_char", {"train.steps": steps}), tmp_path)["val_loss"] <= loss
    )
