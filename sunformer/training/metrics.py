"""The metrics of each task with labels, from a head's logits, by scikit-learn and SciPy."""

import warnings
from collections.abc import Sequence

import numpy as np

from sunformer.data.words import are_entity_tags, entities
from sunformer.files import JsonObject
from sunformer.models.architecture import Task


def label_scores(
    task: Task, logits: np.ndarray, truth: np.ndarray, labels: Sequence[str], groups: np.ndarray
) -> JsonObject:
    """For N places that were read: logits (N, outputs), and a class or a row of targets for each.

    `groups` (N,) are equal for the words of a sentence, or for the texts ranked for one query. A
    metric that the data leaves undefined is NaN.
    """
    logits = logits.astype(float)
    with warnings.catch_warnings(action="ignore"):  # of constant scores, and of absent classes
        loss, finite = {"loss": float(_losses(task, logits, truth).mean())}, np.nan_to_num(logits)
        if task in ("regression", "ranking"):
            ranks = _ranks(finite[:, 0], truth[:, 0], groups) if task == "ranking" else {}
            return loss | (ranks or _errors(finite[:, 0], truth[:, 0])) | _agreement(finite, truth)
        if task == "multi_label":
            return loss | _flags(finite > 0, truth > 0, labels)
        found = loss | _classes(guess := finite.argmax(1), truth, labels)
        if task == "token_classification" and are_entity_tags(labels):
            found |= _entities(np.array(labels)[guess], np.array(labels)[truth], groups)
        return found


def _losses(task: Task, logits: np.ndarray, truth: np.ndarray) -> np.ndarray:
    from scipy import special

    if task == "regression":
        return (logits - truth) ** 2
    if truth.ndim == 2:
        return np.logaddexp(0, logits) - truth * logits
    return -special.log_softmax(logits, axis=1)[np.arange(len(truth)), truth]


def _averages(guess: np.ndarray, truth: np.ndarray, names: dict[int, str]) -> JsonObject:
    """Over the classes in `names`, which are those that are true or predicted somewhere."""
    from sklearn.metrics import precision_recall_fscore_support as scores

    def of(average: str | None) -> tuple[np.ndarray, ...]:
        if not names:
            return (np.array(np.nan) if average else np.zeros(0),) * 4
        return scores(truth, guess, labels=list(names), average=average, zero_division=0)

    fields, each = ("precision", "recall", "f1", "support"), np.transpose(of(None)).tolist()
    found = {
        f"{average}_{field}": float(x)
        for average in ("micro", "macro")
        for field, x in zip(fields[:3], of(average), strict=False)
    }
    rows = (dict(zip(fields, [*row[:3], int(row[3])], strict=True)) for row in each)
    return found | {"by_class": dict(zip(names.values(), rows, strict=True))}


def _classes(guess: np.ndarray, truth: np.ndarray, labels: Sequence[str]) -> JsonObject:
    from sklearn.metrics import matthews_corrcoef

    found = _averages(guess, truth, {int(n): labels[n] for n in np.union1d(guess, truth)})
    own = {"accuracy": float((guess == truth).mean()), "matthews": matthews_corrcoef(truth, guess)}
    return own | {name: x for name, x in found.items() if not name.startswith("micro")}


def _flags(guess: np.ndarray, truth: np.ndarray, labels: Sequence[str]) -> JsonObject:
    names = {n: labels[n] for n in np.flatnonzero((guess | truth).any(0)).tolist()}
    guess, truth = (np.pad(x, ((0, 0), (0, 1))) for x in (guess, truth))  # one would be classes
    return {"accuracy": float((guess == truth).all(1).mean())} | _averages(guess, truth, names)


def _entities(guess: np.ndarray, truth: np.ndarray, groups: np.ndarray) -> JsonObject:
    """An entity is right if its kind and both its ends are."""
    breaks = np.flatnonzero(np.diff(groups)) + 1
    guessed, true = (
        {span[1:]: span[0] for span in entities(np.insert(x, breaks, "O").tolist())}
        for x in (guess, truth)
    )
    kinds, spans = sorted({*guessed.values(), *true.values()}), [*(guessed | true)]
    numbers = {kind: number for number, kind in enumerate(kinds)}
    both = [np.array([numbers.get(x.get(span, ""), -1) for span in spans]) for x in (guessed, true)]
    found = _averages(both[0], both[1], dict(enumerate(kinds)))
    totals = {f"entity_{x}": found[f"micro_{x}"] for x in ("precision", "recall", "f1")}
    return totals | {"by_entity": found["by_class"]}


def _errors(scores: np.ndarray, truth: np.ndarray) -> JsonObject:
    errors = abs(scores - truth)
    return {"rmse": float(np.sqrt((errors**2).mean())), "mae": float(errors.mean())}


def _agreement(scores: np.ndarray, truth: np.ndarray) -> JsonObject:
    from scipy import stats

    kinds = {"pearson": stats.pearsonr, "spearman": stats.spearmanr}
    both = scores[:, 0], truth[:, 0]
    return {k: float(x(*both).statistic) if len(truth) > 1 else np.nan for k, x in kinds.items()}


def _ranks(scores: np.ndarray, truth: np.ndarray, queries: np.ndarray) -> JsonObject:
    """A text is relevant from 0.5 on. A query counts if it has texts of both kinds."""
    from sklearn import metrics

    relevant, order = truth >= 0.5, np.lexsort((truth, -scores, queries))  # a tie is lost
    lists = np.split(relevant[order], np.flatnonzero(np.diff(queries[order])) + 1)
    reciprocals = [1 / (x.argmax() + 1) for x in lists if x.any() and not x.all()]
    kinds = {"roc_auc": metrics.roc_auc_score, "average_precision": metrics.average_precision_score}
    is_mixed = relevant.any() and not relevant.all()
    found = {k: float(x(relevant, scores)) if is_mixed else np.nan for k, x in kinds.items()}
    return found | {"mrr": float(np.mean(reciprocals))}
