"""Metrics on cases that are small enough to work out, and entities against seqeval."""

import math
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from sunformer.data.packing import Packed
from sunformer.tasks.registry import task_named

ONE = np.zeros(4, int)


def label_scores(task, logits, truth, labels, groups):
    """A task's report, where `groups` are equal for one sentence's words or one query's texts."""
    each = np.arange(len(truth))
    split = mock.Mock(Packed, labels=truth, text_keys=groups, members=each, owners=each)
    return task_named(task).report([(logits, slice(None))], split, SimpleNamespace(labels=labels))


def test_classes():
    logits, truth = np.eye(4)[[0, 0, 1, 2]], np.array([0, 1, 1, 1])
    scores = label_scores("classification", logits, truth, "abcd", ONE)
    assert scores["accuracy"] == 0.5
    assert scores["macro_f1"] == pytest.approx((2 / 3 + 1 / 2 + 0) / 3)  # d is nowhere
    assert scores["matthews"] == pytest.approx((2 * 4 - 5) / math.sqrt((16 - 6) * (16 - 10)))
    assert scores["by_class"]["b"] == {"precision": 1, "recall": 1 / 3, "f1": 0.5, "support": 3}
    assert scores["loss"] == pytest.approx(math.log(3 + math.e) - 0.5)
    assert scores["majority_baseline"] == 0.75
    assert scores["confusions"]["b"] == {"a": 1, "b": 1, "c": 1, "d": 0}


def test_several_labels():
    logits, truth = np.array([[1.0, 1], [1, -1], [-1, -1]]), np.array([[1, 1], [0, 1], [0, 0]])
    scores = label_scores("multi_label", logits, truth, "ab", ONE[:3])
    assert (scores["accuracy"], scores["micro_f1"]) == pytest.approx((2 / 3, 2 / 3))
    alone = label_scores("multi_label", logits[:, :1], truth[:, :1], "a", ONE[:3])
    assert alone["by_class"] == {"a": scores["by_class"]["a"]}


def test_scores_and_ranks():
    logits, truth = np.array([[1.0], [2], [3], [10]]), np.array([[1.0], [2], [3], [4]])
    scores = label_scores("regression", logits, truth, ["score"], ONE)
    assert [scores[x] for x in ("loss", "rmse", "mae", "spearman")] == [9, 3, 1.5, 1]
    assert scores["pearson"] == pytest.approx(14 / math.sqrt(50 * 5))
    truth, queries = np.array([[1.0], [0], [0], [1]]), np.array([7, 5, 7, 5])
    scores = label_scores("ranking", logits, truth, ["score"], queries)
    assert (scores["mrr"], scores["roc_auc"]) == (0.75, 0.5)


@pytest.mark.parametrize("task", ["multi_label", "regression", "ranking"])
@pytest.mark.parametrize("logit", [0, np.nan, -np.inf])
def test_one_example_and_a_run_that_diverged_raise_nothing(task, logit):
    scores = label_scores(task, np.full((1, 1), logit), np.zeros((1, 1)), ["a"], ONE[:1])
    assert math.isfinite(scores["loss"]) == (logit == 0)


@pytest.mark.parametrize("places", ["BI", "BIES"])
def test_entities_are_those_of_seqeval(places):
    seqeval = pytest.importorskip("seqeval.metrics", reason="needs the extra `peers`")
    labels, rng = ["O", *(f"{x}-{kind}" for x in places for kind in "xy")], np.random.default_rng(0)
    truth, other = rng.integers(len(labels), size=(2, 600))
    guess = np.where(rng.random(600) < 0.8, truth, other)
    logits, groups = np.eye(len(labels))[guess], np.arange(600) // 6
    scores = label_scores("token_classification", logits, truth, labels, groups)
    sentences = [np.array(labels)[x].reshape(-1, 6).tolist() for x in (truth, guess)]
    want = seqeval.classification_report(*sentences, output_dict=True)
    assert scores["entity_f1"] == pytest.approx(want["micro avg"]["f1-score"])
    assert scores["by_entity"]["y"]["recall"] == pytest.approx(want["y"]["recall"])
