"""SIGTERM at each stage of a run. Steps and signals between processes are in tests/cli/ too."""

import json
import pickle
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from sunformer.checkpoints.manager import Checkpoints
from sunformer.cluster.launcher import Local
from sunformer.cluster.records import Attempt
from sunformer.config.files import to_json
from sunformer.jobs import signals
from sunformer.jobs.signals import Interrupted
from sunformer.jobs.train import train
from sunformer.training.loop import Loop
from tests.training.test_run import without_times


def test_a_validation_that_is_cut_short_is_done_on_resuming(small_config, tmp_path, monkeypatch):
    config = small_config(train__eval_every=5, train__log_every=3, checkpoint__keep=5)
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    summary = train(config, whole)
    validate, cuts = Loop.validate, [0, 5, 5, 10]

    def signal_and_validate(loop, before_batch):
        if loop.step in cuts:
            cuts.remove(loop.step)
            signal.raise_signal(signal.SIGTERM)
        return validate(loop, before_batch)

    monkeypatch.setattr(signals, "VALIDATION_SECONDS", 0)
    monkeypatch.setattr(Loop, "validate", signal_and_validate)
    for step, logged in ((None, []), (5, [0, 3]), (None, [0, 3]), (10, [0, 3, 5, 6, 9])):
        with pytest.raises(Interrupted) as stop:
            train(config, parts)
        assert pickle.loads(pickle.dumps(stop.value)).step == step
        assert [x["step"] for x in without_times(parts)] == logged
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL

    assert train(config, parts)["val_loss"] == summary["val_loss"]
    assert without_times(parts) == without_times(whole)
    for step in (5, 10):
        got, want = (Checkpoints(x).load(step) for x in (parts, whole))
        np.testing.assert_equal(got.arrays, want.arrays)
        assert got.info["validation"] == want.info["validation"]
    assert not got.info["unlogged"]


# One rank signals itself at a stage, which in `compile` then never returns to Python.
PROGRAM = """
import os, signal, sys, time, jax
from sunformer.cli.main import start
from sunformer.jobs import signals
from sunformer.training.loop import Loop

stage, victim = sys.argv.pop(1), int(sys.argv.pop(1))
signals.PATIENCE_SECONDS, signals.VALIDATION_SECONDS = 1 if stage == "compile" else 100, 0
validate = Loop.validate

def compile_for_ever(loop):
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # so no handler runs here
    if jax.process_index() == victim:
        os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(1000)

def signal_and_validate(loop, before_batch):
    if loop.step == 5 and jax.process_index() == victim:
        os.kill(os.getpid(), signal.SIGTERM)
    return validate(loop, before_batch)

if stage == "compile":
    Loop.compiled = compile_for_ever
else:
    Loop.validate = signal_and_validate
import sunformer.cli.main
sunformer.cli.main.restart_with_huge_pages = bool
start()
"""


@pytest.mark.processes
@pytest.mark.parametrize(("stage", "victim", "saved"), [("compile", 1, []), ("validate", 1, [5])])
def test_sigterm_to_one_rank_ends_all_with_143(small_config, tmp_path, stage, victim, saved):
    config, workdir = small_config(train__eval_every=5), tmp_path / "run"
    (tmp_path / "settings.json").write_text(json.dumps(to_json(config)))
    flags = f"--config={tmp_path}/settings.json", f"--workdir={workdir}"
    command = [sys.executable, "-c", PROGRAM, stage, str(victim), "train", *flags]
    with Local(2).running(command, Attempt.begin(workdir, time.time())) as job:
        deadline = time.monotonic() + 200
        while None in job.exit_statuses() and time.monotonic() < deadline:
            time.sleep(0.1)
        assert job.exit_statuses() == [143, 143]
    assert Checkpoints(workdir).steps() == saved

    summary = train(None, workdir)  # on one device, which the run's own config must allow
    assert (summary["steps"], summary["devices"]) == (10, 1)
    assert [x["step"] for x in without_times(workdir) if "val_loss" in x] == [0, 5, 10]


@pytest.mark.processes
def test_sigterm_during_the_imports_waits_for_the_run(tmp_path):
    program = """
import signal, sunformer.cli.main as main
main.restart_with_huge_pages = lambda: signal.raise_signal(signal.SIGTERM)
main.start()
"""
    command = [sys.executable, "-c", program, "train", "--config=tiny", "--workdir=run"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.stderr == "sunformer: stopped before taking a step, with nothing to save\n"
    assert (done.returncode, list(tmp_path.iterdir())) == (143, [])


def test_a_worker_of_ray_train_waits_to_be_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(signals, "ray_train_context", object)
    monkeypatch.setattr(signals, "is_draining", lambda: True)
    monkeypatch.setattr(signals, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(signals, "RAY_TRAIN_SECONDS", 0.6)
    ends = []
    monkeypatch.setattr(signals.Preemption, "_end_process", lambda _: ends.append(True))
    preemption = signals.Preemption(tmp_path)

    def run():
        with preemption.watching():
            while not preemption.is_asked():
                time.sleep(0.01)
            preemption.check()

    start = time.monotonic()
    with pytest.raises(Interrupted):
        run()
    assert time.monotonic() - start >= 0.6
    assert not ends
