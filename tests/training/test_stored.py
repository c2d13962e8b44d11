"""Workdirs of earlier format versions. Their figures come from the release that wrote them."""

import json
import shutil
from pathlib import Path

import pytest

from sunformer import Policy, load_model
from sunformer.analysis.history import read_history
from sunformer.checkpoints.workdir import read_metrics

FOUR_MORE_STEPS = "--config.train.steps=24", "--config.train.log_every=1"


def last_losses(workdir):
    return [record["loss"] for record in read_metrics(workdir)[-4:]]


def test_version_1_resumes_and_serves_as_a_model(command, tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("stored"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    flags = "--model=version1", "--prompt=1,", "--max_new_tokens=5"
    text = command("generate", *flags)
    command("export", "--model=version1", "--out=hf")
    assert len(text) == 5 + 1
    assert command("generate", *flags, "--model=hf") == text

    assert command("eval", flags[0], "--text=squares.csv")["text_tokens"] == 1244  # still as text

    summary = command("train", "--workdir=version1", *FOUR_MORE_STEPS)
    assert last_losses(Path("version1")) == pytest.approx(
        [2.454311, 2.426668, 2.439803, 2.439831], abs=2e-5
    )
    assert summary["val_loss"] == pytest.approx(2.40686, abs=1e-4)  # 2.40915 before these steps


def test_version_2_resumes_and_its_policy_and_cluster_files_are_read(command, version2):
    report = command("report", "version2")
    assert (report["faults"], report["goodput"] > 0) == (1, True)
    history = read_history(version2)
    assert [event["event"] for event in history.events] == ["fault", "restart"]
    assert [status.step for status in history.ranks.statuses.values()] == [20, 20]
    assert (history.plan.order, history.plan.links.bandwidth.shape) == ([0, 1], (2, 2))
    assert Policy.load(version2 / "policy.json") == Policy(
        "float16", {"blocks/0/mlp/out": {"compute": "float32"}}
    )

    flags = "--workdir=version2", "--config.data.path=squares.csv", *FOUR_MORE_STEPS
    assert command("train", *flags)["val_loss"] == pytest.approx(2.41885, abs=2e-4)  # from 2.42104
    assert last_losses(version2) == pytest.approx(
        [2.458409, 2.433427, 2.442696, 2.455286], abs=2e-4
    )
    before = json.loads((version2 / "config.json").read_text())["before"]
    assert before == [{"step": 20, "settings": {"train.steps": 20, "train.log_every": 10}}]


def test_version_3_keeps_its_frozen_weights_and_an_export_of_version_1_loads(
    command, tmp_path, monkeypatch
):
    shutil.copytree(Path(__file__).with_name("stored"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    assert command("eval", "--model=export1", "--text=squares.csv")["loss"] == pytest.approx(
        2.423405
    )
    shutil.rmtree("export1")  # on which the run was fine-tuned
    assert command("eval", "--model=version3", "--text=squares.csv")["loss"] == pytest.approx(
        2.422918
    )

    command("train", "--workdir=version3", "--config.data.path=squares.csv", *FOUR_MORE_STEPS)
    want = [2.416235, 2.454647, 2.450269, 2.447427]
    assert last_losses(Path("version3")) == pytest.approx(want, abs=2e-5)
    assert command("eval", "--model=version3", "--text=squares.csv")["loss"] < 2.43


def test_experts_of_version_2_keep_their_gates_and_their_offloaded_state(
    command, tmp_path, monkeypatch
):
    shutil.copytree(Path(__file__).with_name("stored"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    command("train", "--workdir=experts2", "--config.data.path=squares.csv", *FOUR_MORE_STEPS)
    want = [2.463276, 2.399561, 2.420885, 2.448414]
    assert last_losses(Path("experts2")) == pytest.approx(want, abs=2e-5)
    assert load_model("experts2").architecture.gate_scale == 1
