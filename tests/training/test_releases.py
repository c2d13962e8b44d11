"""Runs, exports and adapters that released commits wrote give the figures that they gave there.

stored/write.py made the files and the figures. be69fad wrote only runs: see test_stored.py.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import sunformer
from sunformer.checkpoints.manager import Checkpoints
from sunformer.checkpoints.workdir import read_metrics
from sunformer.models.hub.targets import chosen_targets, possible_targets
from sunformer.parallel.regions import loaded

STORED = Path(__file__).with_name("stored")
COMMITS = "473bf1b", "da231bf", "038d10d", "038d10d_gated", "038d10d_muon", "88b9fda"
FIGURES = {x: json.loads((STORED / x / "figures.json").read_text()) for x in COMMITS}

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="stored paths use /proc/self/cwd")


def cases(kind):
    return [(commit, name) for commit in COMMITS for name in FIGURES[commit][kind]]


@pytest.fixture(autouse=True)
def in_a_copy(commit, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / commit, tmp_path / commit))


@pytest.mark.parametrize(("commit", "name"), cases("opened"))
def test_it_opens_as_the_same_model(command, commit, name):
    want = FIGURES[commit]["opened"][name]
    if "loss" in want:
        loss = command("eval", f"--model={name}", "--text=squares.txt")["loss"]
        assert loss == pytest.approx(want["loss"], abs=1e-5)
        return
    command("predict", f"--model={name}", f"--data={want['data']}", "--out=rows.jsonl")
    rows = map(json.loads, Path("rows.jsonl").read_text().splitlines())
    for row, old_row in zip(rows, want["rows"], strict=True):
        for key, value in old_row.items():
            assert row[key] == pytest.approx(value, abs=1e-5), key


@pytest.mark.parametrize(("commit", "name"), cases("resumed"))
def test_one_of_several_processes_opens_the_same_arrays(commit, name):
    checkpoints = Checkpoints(Path(name))
    np.testing.assert_equal(loaded(checkpoints.open(20).arrays), checkpoints.load(20).arrays)


@pytest.mark.slow
@pytest.mark.parametrize(("commit", "name"), cases("resumed"))
def test_it_resumes_with_the_same_losses(command, commit, name):
    want = FIGURES[commit]["resumed"][name]
    more = "--config.train.steps=24", "--config.train.log_every=1"
    summary = command("train", f"--workdir={name}", *more)
    losses = [record["loss"] for record in read_metrics(Path(name))[-4:]]
    assert losses == pytest.approx(want["losses"], abs=2e-5)
    assert summary["val_loss"] == pytest.approx(want["val_loss"], abs=2e-5)

    stored = json.loads(Path(name, "config.json").read_text())
    assert (stored["format_version"], stored["optimizer"]["warmup_steps"]) == (7, 2)
    assert stored["before"] == [
        {"step": 20, "settings": {"train.steps": 20, "train.log_every": 10}}
    ]


@pytest.mark.parametrize("commit", ["038d10d_gated"])
def test_stored_names_of_a_gated_mlp_keep_their_layers(commit):
    model = sunformer.load_model("gated_lora", policy="policy.json")
    assert model.source.architecture.adapted == ("blocks/0/mlp/up",)
    narrow = [name for name, x in model.weights.items() if x.dtype == "bfloat16"]
    assert narrow == ["blocks/0/mlp/up/kernel"]

    (target,) = chosen_targets(model.architecture, "gate")  # as a new run means it
    assert possible_targets(model.architecture)[target].module.endswith("mlp.gate_proj")
