"""A workdir that is used again, or was tampered with, and runs that cannot end well."""

import contextlib
import json
import shutil
import signal
import subprocess
import sys

import pytest

from sunformer.checkpoints.workdir import MetricsLog, read_metrics, refuse_overwriting
from sunformer.errors import UserError
from sunformer.jobs import reporting
from sunformer.perf import machine
from sunformer.training import diagnosis
from sunformer.training.trainer import make_trainer

AGAIN = "train", "--workdir=version2", "--config.data.path=squares.csv"
SMALL = "--config=tiny --config.model.layers=1 --config.model.width=8 --config.model.seq_len=8"


@pytest.fixture
def refusal(command, capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            command(*arguments)
        assert stop.value.code == 2
        return capsys.readouterr().err.splitlines()[-1]

    return run


def files(workdir):
    return {x.name: x.read_bytes() for x in workdir.glob("*.json*")}


def test_a_finished_run_keeps_its_settings_even_if_they_were_deleted(command, version2, caplog):
    before = files(version2)
    (version2 / "config.json").unlink()
    (version2 / "policy.json").unlink()
    changes = "--config.train.log_every=3", "--config.checkpoint.keep=5"
    assert command(*AGAIN, *changes) == json.loads(before["summary.json"])
    for name, text in files(version2).items():
        assert text == before[name] or json.loads(text) == json.loads(before[name])
    assert "not repeated with the new checkpoint.keep, train.log_every" in caplog.text


@pytest.mark.parametrize(
    "change", ["optimizer.learning_rate=0.5", "train.seed=9", "precision.policy=bfloat16"]
)
def test_a_finished_run_gives_no_result_for_other_settings(refusal, version2, change):
    before = files(version2)
    line = refusal(*AGAIN, f"--config.{change}")
    assert f"finished run with a different {change.partition('=')[0]}" in line
    assert files(version2) == before


def test_a_cut_summary_is_made_again(command, version2, caplog, monkeypatch):
    (version2 / "summary.json").write_text('{"task": "next_')
    monkeypatch.setattr(reporting, "write_sample", lambda *_: None)  # these two would compile
    monkeypatch.setattr(reporting, "summary", lambda loop, *_: {"steps": loop.step})
    assert command(*AGAIN) == json.loads((version2 / "summary.json").read_text()) == {"steps": 20}
    assert "summary.json, which is damaged" in caplog.text


@pytest.mark.parametrize("field", ["batch_size", "seed"])
def test_epochs_refuse_what_would_lose_their_place_in_the_data(refusal, version2, field):
    line = refusal(*AGAIN, "--config.train.epochs=2", f"--config.train.{field}=16")
    assert f"train.{field} (" in line
    assert "skip or repeat data" in line


def test_the_results_outlive_the_checkpoints(refusal, version2):
    before = files(version2)
    shutil.rmtree(version2 / "checkpoints")
    (version2 / ".lock").touch()
    assert "no checkpoint to go on from" in refusal(*AGAIN)
    assert files(version2) == before


def test_the_records_of_steps_that_are_taken_again_are_kept(version2):
    first, second = read_metrics(version2)
    MetricsLog(version2, 10).close()
    assert read_metrics(version2) == [first]
    assert json.loads((version2 / "metrics.retaken.jsonl").read_text()) == second


@pytest.mark.parametrize("name", ["metrics.jsonl", "cluster/../config.json", "cluster/2/started"])
def test_a_report_takes_the_place_of_no_file_of_a_run(refusal, version2, name):
    before = (version2 / name).read_bytes()
    assert "is part of the run" in refusal("report", "version2", f"--out=version2/{name}")
    assert (version2 / name).read_bytes() == before


@pytest.mark.parametrize("line", [b"{}", b"[1]", b"\xff", b'{"step": 1, "loss": "low"}'])
def test_a_line_that_is_no_record_is_named_before_anything_changes(refusal, version2, line):
    with (version2 / "metrics.jsonl").open("ab") as file:
        file.write(line + b"\n")
    before = files(version2)
    assert "metrics.jsonl, line 3" in refusal("report", "version2")
    assert "metrics.jsonl, line 3" in refusal(*AGAIN, "--config.train.steps=30")
    assert files(version2) == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--workdir=gs://bucket/run", "not a URL (gs://)"),
        ("--config.train.epochs=1e308", "train.epochs must be positive and below 2**31"),
        ("--config.train.epochs=2e9", "is over 2**31 steps"),
        ("--config.train.batch_size=1000000000000", "raise train.micro_batches"),
        ("--config.model.width=1048576", "use a smaller model"),
    ],
)
def test_what_cannot_work_is_refused_with_nothing_left(
    refusal, text_file, monkeypatch, flags, message
):
    monkeypatch.chdir(text_file.parent)
    assert message in refusal("train", *SMALL.split(), "--config.data.path=text.txt", flags)
    assert list(text_file.parent.iterdir()) == [text_file]


def test_a_containers_limit_counts(refusal, text_file, tmp_path, monkeypatch):
    (tmp_path / "membership").write_text("0::/\n")
    (tmp_path / "memory.max").write_text("20000\n")
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(machine, "_GROUPS", tmp_path)
    flags = f"--config.data.path={text_file}", f"--workdir={tmp_path}/run"
    assert "its container has 20.0 kB" in refusal("train", *SMALL.split(), *flags)


@pytest.mark.slow
def test_a_short_run_that_diverges_says_so_each_time(refusal, text_file, tmp_path):
    flags = ["train", *SMALL.split(), f"--config.data.path={text_file}", "--config.train.steps=6"]
    flags += [f"--workdir={tmp_path}/run", "--config.optimizer.learning_rate=30"]
    assert "the run diverged" in (line := refusal(*flags))
    assert refusal(*flags) == line
    assert not (tmp_path / "run/summary.json").exists()


@pytest.mark.parametrize(
    ("losses", "val_loss", "diverged"),
    [
        ([0.7, 0.001], 30, False),  # overfitted
        ([0.7, 0.9], 1.1, False),  # learned nothing
        ([9, 9.5], 9.2, False),  # began far worse than a guess
        ([1e-5, 1e-5], 3.7, False),  # was trained already, and is sure of one mistake
        ([], 30, False),
        ([0.7, 0.7], 30, True),  # in its only step
        ([0.7, float("nan")], 30, True),
        ([0.7, 0.1], float("nan"), True),
    ],
)
def test_divergence_is_told_from_poor_training(small_config, losses, val_loss, diverged):
    trainer = make_trainer(small_config(model__vocab_size=2))
    with pytest.raises(UserError, match="diverged") if diverged else contextlib.nullcontext():
        diagnosis.check_outcome(trainer, losses, val_loss)


def test_ctrl_c_before_the_first_step_leaves_no_workdir(command, text_file, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "sunformer.jobs.resolve.initial_state", lambda *_: signal.raise_signal(signal.SIGINT)
    )
    with pytest.raises(SystemExit, match="130"):
        command(
            "train", *SMALL.split(), f"--config.data.path={text_file}", f"--workdir={tmp_path}/a"
        )
    assert not (tmp_path / "a").exists()


@pytest.mark.processes
def test_ctrl_c_while_jax_is_imported_gets_one_line(tmp_path):
    (tmp_path / "jax.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)\n")
    command = [sys.executable, "-m", "sunformer", "train"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (130, "sunformer: interrupted\n")


def test_a_folder_named_checkpoints_does_not_make_its_parent_a_run(tmp_path):
    (run := tmp_path / "checkpoints" / "run").mkdir(parents=True)
    for name in (".lock", "config.json", "report.html"):
        (run / name).touch()
    refuse_overwriting(run / "report.html")
    with pytest.raises(UserError, match="is part of the run"):
        refuse_overwriting(run / "config.json")
