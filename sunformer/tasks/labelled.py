"""What the tasks with a head of their own share: a few outputs for each text, or for each word."""

import dataclasses
import json
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sunformer.batch import Batch
from sunformer.data.batches import Split
from sunformer.data.encoding import Encoder, Example, TextTokens
from sunformer.data.images import ImageSplit
from sunformer.data.labels import NO_LABEL
from sunformer.data.packing import Collator, Packed, Row, Targets
from sunformer.data.readers import Notes
from sunformer.data.records import Record
from sunformer.data.tokenizers import Tokenizer
from sunformer.errors import UserError, argument
from sunformer.files import JsonObject
from sunformer.models.architecture import Architecture, ProblemType, without_head
from sunformer.models.transformer import Transformer
from sunformer.tasks.base import Labelled, Loss, LossContext, Task
from sunformer.trees import Tree

_UNIT = 8  # the number of a row's gathered positions is a multiple of this


class Prediction(NamedTuple):
    """A record's examples, and what makes its answer from their logits, each (P, labels)."""

    examples: list[Example]
    answer: Callable[[list[np.ndarray]], JsonObject]


class LabelTask(Task):
    """A task whose head gives a few outputs for each text.

    A subclass names the `outputs`, and defines `target` and `losses`. It may define `evaluate` and
    `answer`. The head reads an encoder's first token, or a decoder's last.
    """

    outputs: ClassVar[tuple[str, ...]] = ()
    per_token: ClassVar[bool] = False  # the head reads each word's first token
    problem_type: ClassVar[ProblemType] = None
    reads_pairs = True
    reads_words = True
    has_softmax = False

    def target(self, record: Record) -> Sequence[float]:
        """Returns the numbers that `losses` and `evaluate` get for a record."""
        raise NotImplementedError

    def losses(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        """Returns each example's loss (...,), from logits (..., outputs) and its targets.

        Padding has targets of 0, whose loss must be finite too.
        """
        raise NotImplementedError

    def evaluate(self, logits: np.ndarray, targets: np.ndarray) -> JsonObject:
        """Returns the metrics beside the loss, from the logits and targets of N examples."""
        return {}

    def answer(self, logits: np.ndarray, labels: Sequence[str]) -> JsonObject:
        """Returns what `predict` writes for one text, from its logits (outputs,)."""
        return dict(zip(labels, logits.tolist(), strict=True))

    # The rest builds a whole task from those.

    def label(self, record: Record) -> str:
        """Returns a record's label as one string, which `targets` reads."""
        try:
            target = self.target(record)
            if np.ndim(target) != 1:
                raise ValueError(f"it must be a list of numbers, got {target!r:.80}")
            return json.dumps([float(x) for x in target], allow_nan=False)
        except (ArithmeticError, TypeError, ValueError) as error:  # such as a cell of text
            raise UserError(f"{type(self).__name__}.target: {error}") from None

    def targets(self, found: Sequence[str], a: Architecture) -> Targets:
        targets = [json.loads(label) for label in found]
        lengths = sorted({len(target) for target in targets})
        if len(lengths) > 1:
            raise UserError(
                f"{type(self).__name__}.target must give as many numbers for each record, and "
                f"gave {lengths[0]} and {lengths[-1]}"
            )
        return np.array(targets, np.float32)

    def dummy_targets(self, found: Sequence[str], a: Architecture) -> Targets | None:
        return np.zeros((len(found), len(a.labels)), np.float32)

    def describe(self, example: Example, tokenizer: Tokenizer) -> str:
        return f"{tokenizer.spelled(example.tokens.tolist())} ⟦{example.label}⟧"

    def encode(
        self, record: Record, tokens: TextTokens, encoder: Encoder, notes: Notes, with_labels: bool
    ) -> Iterator[Example]:
        label = self.label(record) if with_labels else record.label or ""
        example = encoder.model_input(record, tokens, notes)
        if len(example.tokens):
            yield example._replace(label=label)

    def collator(self, a: Architecture, tokenizer: Tokenizer) -> Collator:
        return LabelCollator(a.causal, len(a.labels), a.per_token, a.pools)

    def with_head(
        self, a: Architecture, data: Sequence[Labelled], exact_labels: bool
    ) -> Architecture:
        known = a.labels if a.per_token == self.per_token else ()
        if len(known) == 1 and self.has_classes and a.problem_type != self.problem_type:
            known = ()  # a score is no class
        labels = self.output_names(known, data, exact_labels)
        head = a if a.problem_type == self.problem_type else without_head(a)
        return dataclasses.replace(
            head,
            labels=labels,
            per_token=self.per_token,
            problem_type=self.problem_type,
            custom_task=self._custom_name,
        )

    def output_names(
        self, known: tuple[str, ...], data: Sequence[Labelled], exact_labels: bool
    ) -> tuple[str, ...]:
        """Names the head's outputs. If they are the `known` ones, a pretrained head is kept."""
        if not self.outputs:
            raise UserError(f"the task {self.name} needs `outputs`, a name for each of its head's")
        if taken := sorted({"row", "file", "text", "pair"} & set(self.outputs)):
            raise UserError(f"`predict` writes {taken[0]!r} itself; give that output another name")
        return tuple(self.outputs)

    def loss(self, model: Transformer, batch: Batch, context: LossContext) -> Loss:
        logits, auxiliary = model.forward(jnp.asarray(batch.inputs), **context.model_options(batch))
        losses = self.losses(logits.astype(jnp.float32), jnp.asarray(batch.targets))
        weights = self._weights(losses, batch)
        return Loss((losses * weights).sum(), weights.sum(), auxiliary=auxiliary)

    def _weights(self, losses: jax.Array, batch: Batch) -> jax.Array:
        """A batch has a weight for each target, and a task may give one loss for all of them."""
        weights = jnp.asarray(batch.weights)
        if losses.shape not in (weights.shape, weights.shape[:2]):
            raise UserError(f"losses gave the shape {losses.shape}, and not {weights.shape[:2]}")
        return weights if losses.ndim == weights.ndim else weights[..., 0]

    def weight(self, model: Transformer, batch: Batch, context: LossContext) -> ArrayLike:
        return super().weight(model, batch, context) if self.is_custom else batch.weights.sum()

    def score(self, model: Transformer, batch: Tree, context: LossContext) -> Tree:
        """Keeps every logit, since the metrics are no sums."""
        logits, _ = model.forward(jnp.asarray(batch.inputs), packing=batch.packing)
        scores = logits.astype(jnp.float32), jnp.asarray(batch.is_predicted())
        return jax.tree.map(context.gather, scores)

    def metrics(self, scores: list[Tree], split: Split, a: Architecture | None) -> JsonObject:
        assert isinstance(split, Packed | ImageSplit)
        assert a is not None
        logits = joined_logits(scores)
        with warnings.catch_warnings(action="ignore"):  # of constant scores, and of absent classes
            loss = self.mean_loss(logits, split.labels)
            return {"loss": loss} | self.split_metrics(np.nan_to_num(logits), split, a.labels)

    def mean_loss(self, logits: np.ndarray, targets: np.ndarray) -> float:
        """Returns the unweighted loss of N examples, on the host."""
        losses = self.losses(jnp.asarray(logits, jnp.float32), jnp.asarray(targets))
        return float(np.mean(np.asarray(losses), dtype=float))

    def split_metrics(
        self, logits: np.ndarray, split: Packed | ImageSplit, labels: Sequence[str]
    ) -> JsonObject:
        """As `evaluate`, for a task that needs the labels' names or the examples' groups."""
        metrics = self.evaluate(logits, split.labels)
        for name, x in metrics.items():
            if np.ndim(x):
                raise UserError(
                    f"{type(self).__name__}.evaluate must give one number for each metric, and "
                    f"{name!r} has the shape {np.shape(x)}"
                )
        return jax.tree.map(float, metrics)

    def blank_metrics(self, split: Split, a: Architecture | None) -> JsonObject:
        assert isinstance(split, Packed | ImageSplit)
        assert a is not None
        blank = np.zeros((len(split.labels), len(a.labels)))
        return self.metrics([(blank, slice(None))], split, a)

    def prediction(
        self, record: Record, a: Architecture, encoder: Encoder, notes: Notes
    ) -> Prediction:
        """Says what `predict` runs the model on for a record, and how it makes the answer."""
        self.check_record(record, encoder)
        example = encoder.whole(record, notes)
        return Prediction([example], lambda logits: self.answer(logits[0][0], a.labels))


def joined_logits(scores: list[Tree]) -> np.ndarray:
    """Returns the logits (N, outputs) that are no padding, from the scores of a split's batches."""
    return np.concatenate([logits[is_real] for logits, is_real in scores]).astype(float)


def single_label(record: Record, task: Task) -> str:
    """Returns a record's one label, and refuses a list or none."""
    if record.labels is not None:
        raise UserError(f"the label is a list, and the task {task.name} takes one; try multi_label")
    if not record.label:
        raise UserError(f"{NO_LABEL}; each record needs one, in the {argument('label_column')}")
    return record.label


@dataclasses.dataclass(frozen=True)
class LabelCollator(Collator):
    outputs: int
    per_token: bool
    marks_pairs: bool  # whether `scored` tells the texts of a pair apart, for their token types

    def has_token_types(self, scored: np.ndarray) -> bool:
        return self.marks_pairs and not scored.all()

    def label_counts(self, scored: np.ndarray, starts: np.ndarray) -> np.ndarray:
        if self.per_token:
            return np.add.reduceat(scored, starts, dtype=np.int64)
        return np.ones(len(starts), np.int64)

    def gathered(self, length: int, most_labels: int) -> int:
        return _UNIT * math.ceil(most_labels / _UNIT)

    def predictions(self, lengths: np.ndarray, label_counts: np.ndarray) -> np.ndarray:
        return label_counts

    def fill(self, row: Row, examples: Sequence[Example], targets: np.ndarray) -> None:
        tokens = np.concatenate([x.tokens for x in examples])
        scored = np.concatenate([x.scored for x in examples])
        row.inputs[: len(tokens)] = tokens
        if row.packing.types is not None:
            row.packing.types[: len(tokens)] = ~scored

        # Each word's first token, or else the one of each example that sees all its others.
        lengths = np.array([len(x.tokens) for x in examples])
        ends = np.cumsum(lengths)
        pooled = ends - 1 if self.causal else ends - lengths
        positions = np.flatnonzero(scored) if self.per_token else pooled
        row.packing.gather_positions[: len(targets)] = positions
        row.targets[: len(targets)] = targets
        row.weights[: len(targets)] = 1
