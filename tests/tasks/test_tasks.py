"""The tasks with labels, from a user's file to metrics, predictions and an export."""

import json
import logging

import numpy as np
import pytest

import sunformer
from sunformer.checkpoints.manager import Checkpoints
from sunformer.checkpoints.workdir import read_metrics
from sunformer.errors import UserError
from sunformer.jobs.prepare import prepare

rng = np.random.default_rng(0)
WORDS = [rng.choice(list("abcd"), rng.integers(2, 5)).tolist() for _ in range(120)]
TAGS = {"a": "B-x", "b": "I-x", "c": "O", "d": "B-y"}
# For each task: a record from a few letters, its settings, and the metric that it must reach.
TASKS = {
    "classification": (
        lambda x: {"text": "".join(x), "b": x[0], "label": x[0] in "ab"},
        {"data__pair_column": "b"},
        "matthews",
    ),
    "multi_label": (lambda x: {"text": "".join(x), "labels": sorted({*x})}, {}, "micro_f1"),
    "regression": (
        lambda x: {"text": "".join(x), "label": x.count("a") / 2},
        {"task": "regression"},
        "pearson",
    ),
    "ranking": (
        lambda x: {"text": "".join(x[1:]), "b": x[0], "label": int(x[0] == "a")},
        {"task": "ranking", "data__pair_column": "b"},
        "roc_auc",
    ),
    "token_classification": (
        lambda x: {"tokens": x, "tags": [TAGS[w] for w in x]},
        {},
        "entity_f1",
    ),
}
LEARNING = {"train__steps": 120, "optimizer__learning_rate": 0.01, "train__batch_size": 16}


@pytest.fixture
def config(small_config, tmp_path):
    def make(task, rows=None, /, **changes):
        record, settings, _ = TASKS[task]
        lines = (json.dumps(x) + "\n" for x in rows or map(record, WORDS))
        (path := tmp_path / "rows.jsonl").write_text("".join(lines))
        files = {"data__path": str(path), "data__validation_path": str(path)}
        return small_config(**{"model__family": "bert"} | files | settings | changes)

    return make


@pytest.mark.parametrize("task", TASKS)
def test_a_task_is_learned_and_every_command_agrees(task, config, tmp_path):
    metric, run, rows = TASKS[task][2], tmp_path / "run", tmp_path / "rows.jsonl"
    summary = sunformer.train(config(task, **LEARNING), run)
    assert summary["task"] == task
    assert summary[f"val_{metric}"] > 0.8 > (read_metrics(run)[0][f"val_{metric}"] or 0)

    sunformer.export(run, tmp_path / "hf")
    model = sunformer.load_model(tmp_path / "hf")
    scores = sunformer.evaluate(model, rows)
    if model.task.has_classes:
        found = sunformer.predict(model, rows, tmp_path / "wrong.jsonl", mistakes=True)
        share = found["mistakes"] / found["rows"]  # a text is wrong if any of its words is
        assert share >= 1 - scores["accuracy"] - 1e-6
        assert model.task.per_token or share == pytest.approx(1 - scores["accuracy"])
        assert bool(share) == (scores["accuracy"] < 1)
    assert model.task.name == task
    assert scores["loss"] == pytest.approx(summary["val_loss"], rel=1e-3)
    assert scores[metric] == pytest.approx(summary[f"val_{metric}"], rel=1e-4)

    sunformer.predict(model, rows, out := tmp_path / "out.jsonl")
    found, given = ([json.loads(x) for x in p.read_text().splitlines()] for p in (out, rows))
    agrees = {
        "classification": lambda x, y: x["label"] == str(y["label"]) and x["pair"] == y["b"],
        "multi_label": lambda x, y: np.mean(
            [(k in x["labels"]) == (k in y["labels"]) for k in TAGS]
        ),
        "regression": lambda x, y: abs(x["score"] - y["label"]) < 0.25,
        "ranking": lambda x, y: (x["score"] > 0) == y["label"],
        "token_classification": lambda x, y: (x["words"], x["labels"]) == (y["tokens"], y["tags"]),
    }[task]
    assert np.mean(list(map(agrees, found, given))) > 0.75


@pytest.mark.parametrize(
    ("task", "setting", "want"),
    [
        ("classification", "balanced", {0: 4 / 6, 1: 4 / 2}),
        ("classification", "1=5", {0: 1, 1: 5}),
        ("ranking", "balanced", {0: 1, 1: 3}),
    ],
)
def test_class_weights_weigh_training_and_not_validation(task, setting, want, config):
    rows = [{"text": f"a{n}", "b": "b", "label": int(n % 4 == 0)} for n in range(16)]
    data = prepare(config(task, rows, train__class_weights=setting)).dataset
    batch = data.train.get_batch(0, 0)
    real = batch.weights > 0
    assert dict(zip(batch.targets[real], batch.weights[real], strict=True)) == pytest.approx(want)
    assert {*next(data.validation.eval_batches(4)).weights.flat} == {0, 1}


@pytest.mark.parametrize(("family", "offset"), [("bert", 5e6), ("gpt2", 0)])
@pytest.mark.slow
def test_regression_is_as_good_in_any_units(config, tmp_path, family, offset):
    def run(name, scale, offset):
        rows = [{"text": "".join(x), "label": offset + scale * x.count("a")} for x in WORDS]
        settings = config("regression", rows, model__family=family, **LEARNING)
        return sunformer.train(settings, tmp_path / name)["val_rmse"]

    ordinary, prices = run("ordinary", 0.5, 0), run("prices", 2.0**16, offset)
    assert prices / 2**17 == pytest.approx(ordinary, abs=0.01)
    assert ordinary < np.std([0.5 * x.count("a") for x in WORDS]) * 2 / 3

    sunformer.export(tmp_path / "prices", tmp_path / "hf")
    assert "score_" not in (tmp_path / "hf/config.json").read_text()
    scores = sunformer.evaluate(tmp_path / "hf", tmp_path / "rows.jsonl")
    assert scores["rmse"] == pytest.approx(prices, rel=0.01)


@pytest.mark.slow
def test_a_metric_chooses_the_best_checkpoint_and_ends_the_run(config, tmp_path):
    """The lowest F1 counts as best here, so an early evaluation stays so."""
    settings = {"train__eval_every": 10, "train__patience": 2, "train__best_metric": "-micro_f1"}
    settings = config("multi_label", checkpoint__keep=1, **LEARNING | settings)
    summary = sunformer.train(settings, run := tmp_path / "run")
    f1 = {x["step"]: x["val_micro_f1"] for x in read_metrics(run)[1:] if "val_loss" in x}
    best = min(f1, key=f1.get)
    assert summary["best"] == {"step": best, "-micro_f1": f1[best]}
    assert summary["steps"] == best + 20 < 120
    assert Checkpoints(run).steps() == [best, best + 20]
    assert Checkpoints(run).ranked_steps()[0] == best
    assert sunformer.train(settings, run) == summary  # it is finished
    assert sunformer.train(None, run, overrides={"train.patience": 3})["steps"] >= best + 30


@pytest.mark.slow
def test_a_head_is_kept_for_its_own_labels_and_replaced_for_others(config, tmp_path, caplog):
    sunformer.train(config("regression", train__steps=1), run := tmp_path / "run")
    for task, changes, is_fresh in (
        ("regression", {"task": "auto"}, False),
        ("token_classification", {}, True),
    ):
        caplog.clear()
        caplog.set_level(logging.INFO, "sunformer")
        settings = config(task, model__pretrained=str(run), train__steps=1, **changes)
        assert sunformer.train(settings, tmp_path / task)["task"] == task
        assert ("The head starts fresh" in caplog.text) == is_fresh


@pytest.mark.parametrize(
    ("task", "row", "changes", "message"),
    [
        ("classification", {}, {"data__pair_column": "c"}, "line 1: there is no column 'c'"),
        ("classification", {"label": ["a"]}, {}, "line 121: the label is a list"),
        ("classification", {}, {"train__best_metric": "f2"}, "'f2' is not a metric.*macro_f1"),
        ("classification", {}, {"train__class_weights": "yes=2"}, "labels are 'False', 'True'"),
        ("classification", {}, {"task": "masked_token"}, "takes no pair_column"),
        ("regression", {"label": "3,5"}, {}, "line 121: the label '3,5' must be a number"),
        ("regression", {"label": "inf"}, {}, "must be a number"),
        ("regression", {}, {"train__class_weights": "balanced"}, "needs classes"),
        ("ranking", {"label": 3}, {}, "from 0 to 1; for others, set task=regression"),
        ("multi_label", {"labels": ["a", None]}, {}, "line 121: .* an entry that is no label"),
        ("token_classification", {"tags": ["O"]}, {}, "line 121: there are . words and 1 labels"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_workdir(
    task, row, changes, message, config, tmp_path
):
    rows = list(map(TASKS[task][0], WORDS))
    with pytest.raises(UserError, match=message):
        sunformer.train(config(task, [*rows, rows[0] | row], **changes), tmp_path / "run")
    assert not (tmp_path / "run").exists()
