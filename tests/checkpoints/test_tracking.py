"""What a run records about itself."""

import json
import shutil
import subprocess

import jax
import pytest
from tensorboardX.proto.plugin_hparams_pb2 import HParamsPluginData
from tensorboardX.writer import FileWriter

from sunformer.checkpoints import provenance as module
from sunformer.checkpoints.provenance import provenance, read_starts, record_start
from sunformer.checkpoints.workdir import MetricsLog, read_metrics
from sunformer.jobs.user_hooks import flat_metrics


def git(*arguments):
    identity = "-c", "user.name=A", "-c", "user.email=a@example.org", "-c", "commit.gpgsign=false"
    return subprocess.check_output(["git", *identity, *arguments], text=True).strip()


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_the_commit_and_whether_it_is_dirty(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    monkeypatch.setattr(module, "_CHECKOUT", installed := tmp_path / "site-packages")
    installed.mkdir()
    assert provenance()["commits"] == {}
    git("init", "-q")
    assert provenance()["commits"] == {}

    (tmp_path / "model.py").write_text("1")
    git("add", "model.py")
    git("commit", "-qm", "First")
    git("remote", "add", "origin", "https://me:hunter2@example.org/private.git")
    (tmp_path / "untracked").touch()
    clean = {"commit": git("rev-parse", "HEAD"), "dirty": False}
    assert provenance()["commits"] == {"project": clean}
    assert not any(x in json.dumps(provenance()) for x in ("hunter2", "private", str(tmp_path)))

    (tmp_path / "model.py").write_text("2")
    monkeypatch.setattr(module, "_CHECKOUT", tmp_path)
    dirty = clean | {"dirty": True}
    assert provenance()["commits"] == {"project": dirty, "sunformer": dirty}
    monkeypatch.setenv("PATH", "")
    assert provenance()["commits"] == {}


def test_each_attempt_keeps_the_earlier_ones_even_if_they_cannot_be_read(tmp_path, caplog):
    assert read_starts(tmp_path) == []
    record_start(tmp_path, 0)
    with (tmp_path / "provenance.jsonl").open("a") as file:
        file.write('{"format_version": 2}\n[]\n{}\n{"cut sh')
    record_start(tmp_path, 7)
    starts = read_starts(tmp_path)
    assert [(x["step"], x["versions"]["jax"]) for x in starts] == [
        (0, jax.__version__),
        (7, jax.__version__),
    ]
    assert "needs a newer sunformer" in caplog.text
    assert len((tmp_path / "provenance.jsonl").read_text().splitlines()) == 6


def test_tensorboard_gets_the_settings(tmp_path, monkeypatch):
    stored = {"format_version": 3, "model": {"width": 8, "bias": True}, "boost": "O2"}
    (tmp_path / "config.json").write_text(json.dumps(stored))
    values = {}
    monkeypatch.setattr(
        FileWriter, "add_summary", lambda _, x, *rest: values.update({v.tag: v for v in x.value})
    )
    MetricsLog(tmp_path, 0).close()
    content = values["_hparams_/session_start_info"].metadata.plugin_data.content
    shown = HParamsPluginData.FromString(content).session_start_info.hparams
    assert (shown["model.width"].number_value, shown["boost"].string_value) == (8, "O2")
    assert shown["model.bias"].bool_value
    assert b'"model.width": 8' in values["settings/text_summary"].tensor.string_val[0]


def test_a_tracker_gets_flat_finite_numbers_under_names_that_it_takes():
    by_class = {"a=b": 1, "a:b": 2, "..": 3, "é": 4, "x" * 300: 5, "x" * 301: 6}
    flat = flat_metrics({"step": 1, "loss": float("nan"), "load": [7, 8], "f1": by_class})
    short = {name: x for name, x in flat.items() if len(name) != 250}
    by_class = {"f1/a_3Db": 1, "f1/a_3Ab": 2, "f1/_2E.": 3, "f1/é": 4}
    assert (short, len(flat)) == (by_class | {"load/0": 7, "load/1": 8}, 8)


def test_a_run_that_starts_again_has_step_0_once(tmp_path):
    for val_loss in (3.0, 4.0):
        log = MetricsLog(tmp_path, 0)
        log.write({"step": 0, "val_loss": val_loss})
        log.close()
    assert read_metrics(tmp_path) == [{"step": 0, "val_loss": 4.0}]
