"""What fine-tuning chooses where the user sets nothing, and what the terminal shows."""

import csv
import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import sunformer
from sunformer.checkpoints.manager import Checkpoints
from sunformer.cli.results import print_result
from sunformer.config.fields import ModelConfig
from sunformer.config.files import load_config
from sunformer.jobs.defaults import fine_tuning_rates
from sunformer.jobs.prepare import prepare
from sunformer.models.families import from_scratch
from sunformer.training import embedding_rows

CLASSES = tuple(map(str, range(77)))


def rates(family, width, head, **settings):
    base = from_scratch(ModelConfig(family=family, width=width, vocab_size=8))
    config = load_config("finetune", {k.replace("__", "."): x for k, x in settings.items()})
    return list(fine_tuning_rates(config, dataclasses.replace(base, **head), base).values())


def test_the_rates_follow_the_job():
    lora = {"adapted": ("blocks/0/mlp/out",)}
    assert rates("bert", 384, {"labels": CLASSES}) == [1e-4, 1e-2]
    assert rates("bert", 768, {"labels": CLASSES[:2]}) == [5e-5, 2e-4]
    assert rates("gpt2", 384, {"labels": CLASSES}) == [5e-5, 5e-5]
    assert rates("gpt2", 384, {}) == [5e-5]
    assert rates("llama", 384, lora, train__steps=10) == [3e-3]
    assert rates("llama", 384, lora, train__steps=10_000) == [2e-4]
    assert rates("bert", 384, {"labels": CLASSES}, optimizer__learning_rate=3e-5) == []


def test_a_head_that_starts_fresh_for_another_scale_gets_a_new_heads_rates():
    base = from_scratch(ModelConfig(family="bert", width=384, vocab_size=8))
    base, config = dataclasses.replace(base, labels=("score",)), load_config("finetune")
    rescaled = dataclasses.replace(base, score_std=1000.0)
    assert list(fine_tuning_rates(config, rescaled, base).values()) == [1e-4, 2e-4]
    assert list(fine_tuning_rates(config, base, base).values()) == [5e-5]


def test_a_heads_rate_needs_a_head(small_config):
    with pytest.raises(sunformer.UserError, match="needs a head with labels"):
        prepare(small_config(optimizer__head_learning_rate=0.1))


def table(path, lengths):
    with path.open("w", newline="") as file:
        rows = [(f"{n:03}".ljust(size, "ab"[n % 2]), "AB"[n % 2]) for n, size in enumerate(lengths)]
        csv.writer(file).writerows([("text", "label"), *rows])
    return str(path)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    settings = {"model.family": "bert", "model.layers": 1, "model.width": 16, "train.steps": 1}
    settings |= {"model.seq_len": 2048, "train.eval_every": 0, "task": "masked_token"}
    settings |= {"data.path": table(folder / "texts.csv", [9] * 20), "data.ignore_columns": "*"}
    sunformer.train("tiny", folder / "run", overrides=settings)
    return str(folder / "run")


@pytest.mark.parametrize(
    ("lengths", "given", "seq_len", "longest", "passes"),
    [
        ([10] * 40, {}, 128, 11, 1),
        ([100] * 39 + [600], {}, 640, 601, 1),
        ([10] * 399 + [900], {}, 256, 256, 1),  # one record would decide every row's length
        ([2000] * 40, {"train.batch_size": 16}, 1024, 1024, 8),
        ([300] * 40, {"model.seq_len": 128}, 128, 128, 1),
    ],
)
def test_the_length_fits_the_records(base, tmp_path, lengths, given, seq_len, longest, passes):
    path = table(tmp_path / "data.csv", lengths)
    settings = {"model.pretrained": base, "data.path": path, "data.validation_path": path}
    job = prepare(load_config("finetune", settings | given))
    assert job.config.model.seq_len == seq_len
    assert job.dataset.train.lengths.max() == longest
    assert job.config.train.micro_batches == passes


def test_rows_hold_several_records_of_like_length(base, tmp_path):
    path = table(tmp_path / "data.csv", np.random.default_rng(0).integers(50, 100, 400))
    split = prepare(load_config("finetune", {"model.pretrained": base, "data.path": path})).dataset
    assert split.train.lengths.sum() > 0.85 * split.train.row_count * split.train.length


def test_a_head_has_its_own_rate_and_a_resumed_run_keeps_both(base, tmp_path, command):
    path, run = table(tmp_path / "data.csv", [150] + [20] * 39), tmp_path / "run"
    settings = {"model.pretrained": base, "data.path": path, "train.steps": 1}
    settings |= {"optimizer.weight_decay": 0, "train.eval_every": 0}
    first = sunformer.train("finetune", run, overrides=settings)
    rate, head_rate = (first["chosen"][f"optimizer.{x}learning_rate"] for x in ("", "head_"))
    after, before = Checkpoints(run).load(1).arrays, Checkpoints(Path(base)).load(1).arrays
    gain = "weights/blocks/0/mlp_norm/gain"
    # Adam's first step has the length of the rate, and a new bias starts at 0.
    assert abs(after[gain] - before[gain]).max() == pytest.approx(rate, rel=0.05)
    assert abs(after["weights/head/projection/bias"]).max() == pytest.approx(head_rate, rel=0.05)
    assert head_rate > 10 * rate

    second = sunformer.train("finetune", run, overrides=settings | {"train.steps": 2})
    assert second["chosen"] == first["chosen"]

    out = tmp_path / "wrong.jsonl"
    flags = f"--model={run}", f"--data={path}"
    found = command("predict", *flags, f"--out={out}", "--mistakes")
    metrics = command("eval", *flags)
    wrong = list(map(json.loads, out.read_text().splitlines()))
    assert len(wrong) == found["mistakes"] == round(40 * (1 - metrics["accuracy"])) > 0
    assert len(wrong) == sum(x["count"] for x in metrics["commonest_confusions"])
    for row in wrong:
        assert row["expected"] == "AB"[(row["row"] - 1) % 2] != row["label"]
        assert row["probability"] == max(row["probabilities"].values())

    right = tmp_path / "right.csv"
    right.write_text(f"text,label\n{wrong[0]['text']},{wrong[0]['label']}\n")
    sunformer.predict(run, right, tmp_path / "none.csv", mistakes=True)
    header = "row,expected,label,probability,probability_A,probability_B\n"
    assert (tmp_path / "none.csv").read_text() == header


def test_only_the_embedding_rows_that_the_data_names_are_trained(base, tmp_path, monkeypatch):
    monkeypatch.setattr(embedding_rows, "LEAST_SPARED", 0)
    settings = {"model.pretrained": base, "data.path": table(tmp_path / "data.csv", [20] * 40)}
    settings |= {"train.steps": 3, "train.eval_every": 0, "optimizer.weight_decay": 1.0}
    for level in ("O1", "O2"):
        sunformer.train("finetune", tmp_path / level, overrides=settings | {"boost": level})
    want, got = (Checkpoints(tmp_path / level).load(3).arrays for level in ("O1", "O2"))

    name = f"weights/{embedding_rows.TABLE}"
    first = Checkpoints(Path(base)).load(1).arrays[name]
    is_trained = (got[name] != first).any(1)
    assert is_trained[[*b"ab0123456789"]].all()
    assert not is_trained[ord("c")]
    assert (want[name][ord("c")] != first[ord("c")]).any()  # it decayed
    want[name] = np.where(is_trained[:, None], want[name], first)
    for key, x in want.items():
        np.testing.assert_allclose(got[key], x, rtol=1e-4, atol=1e-6, err_msg=key)


def test_calibrate_takes_the_head_that_training_would(base, tmp_path, command):
    path, out = table(tmp_path / "data.csv", [20] * 40), tmp_path / "policy.json"
    flags = f"--model={base}", f"--data={path}", f"--out={out}", "--batches=1"
    command("calibrate", *flags, "--dtype=int8", "--budget=1e-6")
    settings = {"model.pretrained": base, "data.path": path, "precision.policy": str(out)}
    formats = prepare(load_config("finetune", settings)).trainer().model_def.formats
    assert "head/norm" not in formats  # which the masked LM's head had
    assert formats["head/projection"].forward == "float32"


def test_a_terminal_gets_a_table_and_a_pipe_json(capsys, monkeypatch):
    confusions = [{"label": "a\x1b[2J", "predicted": "b", "count": 3}]
    result = {"accuracy": 0.51234, "by_class": {"a": {"f1": 1}}, "commonest_confusions": confusions}
    print_result(result)
    assert json.loads(capsys.readouterr().out) == result
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    print_result(result)
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert lines[0] == ["accuracy", "0.5123"]
    assert lines[1:] == [[], ["mistakes", "label", "predicted"], ["3", r"'a\x1b[2J'", "'b'"]]


@pytest.mark.parametrize(
    ("records", "held_out", "given", "batch_size", "validations"),
    [
        (40, 10, {}, 4, 1),
        (300, 10, {}, 8, 1),
        (40, 10, {"train.batch_size": 16}, 16, 1),
        (40, 10, {"train.steps": 5}, 16, 1),
        (800, 10, {"train.epochs": 10}, 16, 2),
        (800, 10, {"train.epochs": 10, "train.patience": 2}, 16, 10),
        (800, 800, {"train.epochs": 20, "train.patience": 2}, 16, 3),  # each costs a third of one
    ],
)
def test_the_batch_and_the_validations_fit_the_data(
    base, tmp_path, records, held_out, given, batch_size, validations
):
    settings = {"model.pretrained": base, "data.path": table(tmp_path / "a.csv", [31] * records)}
    settings["data.validation_path"] = table(tmp_path / "b.csv", [31] * held_out)
    train = prepare(load_config("finetune", settings | given)).config.train
    assert train.batch_size == batch_size
    assert len(range(0, train.steps, train.eval_every)) == validations


def test_a_resumed_run_keeps_its_batch_and_its_validations(base, tmp_path):
    settings = {"model.pretrained": base, "data.path": table(tmp_path / "data.csv", [20] * 40)}
    stored = []
    for epochs in (4, 21):  # for which a new run would choose others
        sunformer.train("finetune", tmp_path / "run", overrides=settings | {"train.epochs": epochs})
        train = json.loads((tmp_path / "run/config.json").read_text())["train"]
        stored.append((train["batch_size"], train["eval_every"]))
    assert stored[0] == stored[1]
    assert stored[0][0] == 4


def test_the_event_writer_imports_no_pytorch(tmp_path):
    pytest.importorskip("torch")
    program = (
        "import pathlib, sys; from sunformer.checkpoints.workdir import MetricsLog; "
        "MetricsLog(pathlib.Path(sys.argv[1]), 0).close(); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path]).strip() == b"False"
