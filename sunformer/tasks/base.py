"""The interface of a task: its data, its head, its loss, its metrics and its predictions."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from sunformer.batch import AnyBatch, Batch, Examples, row_keys
from sunformer.config.fields import Config
from sunformer.data.batches import Split
from sunformer.data.cache import Tokenized, tokenize_records
from sunformer.data.encoding import (
    Encoder,
    Example,
    Keyed,
    TextTokens,
    highlight_spans,
    keyed,
    runs,
)
from sunformer.data.images import Decoded
from sunformer.data.packing import Collator, Targets
from sunformer.data.readers import Notes
from sunformer.data.records import Record
from sunformer.data.sources import Source
from sunformer.data.streams import batched
from sunformer.data.tokenizers import Tokenizer
from sunformer.errors import UserError
from sunformer.files import JsonObject
from sunformer.models.architecture import Architecture, without_head
from sunformer.models.auxiliary import Auxiliary
from sunformer.parallel import axes
from sunformer.parallel.axes import BATCH
from sunformer.precision.observers import Observer
from sunformer.trees import Tree

Labelled = Tokenized | Decoded  # a source's examples, with the labels that occur in them
DEFINED: dict[str, type["Task"]] = {}  # every subclass that has been imported, by name
_RECORDS_AT_ONCE = 256  # for the tokenizer


class Loss(NamedTuple):
    """What a loss function returns. Training minimises `total / weight` over the global batch.

    Attributes:
      total: a scalar, summed over the examples or tokens that the function was given.
      weight: how many those are.
      metrics: more sums, which are divided by the same weight and logged.
      auxiliary: the layers' own mean losses, such as an MoE router's, which are minimised too.
    """

    total: ArrayLike
    weight: ArrayLike
    metrics: Mapping[str, ArrayLike] = {}
    auxiliary: Auxiliary | None = None


class LossContext(NamedTuple):
    """A loss function's third argument.

    Attributes:
      keys: (B,) random keys, one for each row. They depend on the seed and the step alone.
      scales: each marked branch's loss scale, if there are any. Read it with `get`.
      models: the task's frozen `models` by name, such as a teacher.
      token_counts: in training, the step's real tokens in an encoder's rows and in the model's.
      micro_batches: how many the rows are to be run in, if the task `couples_examples`.
    """

    training: bool
    keys: jax.Array
    scales: Mapping[str, Observer]
    models: Mapping[str, nnx.Module] = {}
    token_counts: jax.Array | None = None
    micro_batches: int = 1

    def gather(self, x: jax.Array) -> jax.Array:
        """All-gathers the rows of x, in the batch's order. Gradients go back to their device."""
        return axes.all_gather(x, BATCH)

    def model_options(self, batch: Tree) -> dict[str, Tree]:
        """Returns what `model.forward` and its like take after the tokens, for `Loss.auxiliary`."""
        options = {"keys": None, "packing": batch.packing, "scales": self.scales or None}
        if not self.training:
            return options
        training = {"keys": self.keys, "real": batch.is_predicted()}
        return options | training | {"token_counts": self.token_counts}

    def in_micro_batches(
        self, method: Callable[..., tuple[jax.Array, Auxiliary]], batch: Batch
    ) -> tuple[jax.Array, Auxiliary]:
        """Calls `model.forward` or its like on all the rows, with one micro-batch's activations.

        The backward pass computes each micro-batch again, as gradient caching (GradCache) does.
        """

        def run(piece: Batch) -> tuple[jax.Array, Auxiliary]:
            options = self._replace(keys=row_keys(piece)).model_options(piece)
            return method(jax.numpy.asarray(piece.inputs), **options)

        if self.micro_batches == 1:
            return run(batch)
        pieces = jax.tree.map(lambda x: x.reshape(self.micro_batches, -1, *x.shape[1:]), batch)
        outputs, auxiliaries = jax.lax.map(jax.checkpoint(run, prevent_cse=False), pieces)
        return outputs.reshape(-1, *outputs.shape[2:]), jax.tree.map(
            lambda x: x.sum(0), auxiliaries
        )


class Task:
    """A task. Subclass this or `LabelTask`, and give the class to `sunformer.train(task=...)`.

    Attributes:
      columns: those that each record needs beside its text. They are in `record.columns`.
      text_column: the column of the text, if the user names none.
      models: hub names or folders of frozen models, which the loss gets in `context.models`.
    """

    name: ClassVar[str]
    columns: ClassVar[tuple[str, ...]] = ()
    text_column: ClassVar[str | None] = None
    models: Mapping[str, str] = {}
    rate_factor: ClassVar[float] = 1.0  # of the default learning rate in fine-tuning

    reads_running_text: ClassVar[bool] = False  # as one stream, where a file has no records
    reads_targets: ClassVar[bool] = False  # a completion or a translation
    reads_chats: ClassVar[bool] = False
    reads_pairs: ClassVar[bool] = False
    reads_words: ClassVar[bool] = False
    reads_class_names: ClassVar[bool] = True  # in place of their numbers, if a file has both
    has_classes: ClassVar[bool] = False
    has_softmax: ClassVar[bool] = True  # over its logits
    # Whether its loss compares a batch's examples. It then gets all of a device's micro-batches.
    couples_examples: bool = False
    batch_size: ClassVar[int] = 16  # for fine-tuning, unless the user sets one

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = f"{cls.__module__}:{cls.__qualname__}"
        DEFINED[cls.name] = cls

    @property
    def is_custom(self) -> bool:
        return ":" in self.name

    def default_settings(self, config: Config, a: Architecture) -> JsonObject:
        """Returns values by dotted name for a new run that starts from `a`, or refuses the run."""
        return {}

    # The data

    def tokenize(self, source: Source, encoder: Encoder, *, with_labels: bool = True) -> Tokenized:
        """Encodes all of a source. Ours are cached, but a custom task's code may have changed."""
        key = None if self.is_custom else [self.name, with_labels]

        def examples(records: Iterable[Record], notes: Notes) -> Iterator[Keyed]:
            return self.examples(records, encoder, notes, with_labels=with_labels)

        columns = self.columns_of(source) if with_labels else ()
        return tokenize_records(source, encoder, examples, key, columns)

    def columns_of(self, source: Source) -> Sequence[str]:
        """Returns the columns of a source to put in `record.columns`."""
        return self.columns

    def examples(
        self, records: Iterable[Record], encoder: Encoder, notes: Notes, *, with_labels: bool = True
    ) -> Iterator[Keyed]:
        """Yields each record's examples, with the keys that link duplicates."""
        for group in batched(self._with_text(records, encoder, notes), _RECORDS_AT_ONCE):
            for record, tokens in zip(group, self.tokens(group, encoder, notes), strict=True):
                try:
                    found = list(self.encode(record, tokens, encoder, notes, with_labels))
                except UserError as error:
                    raise UserError(f"{record.where}: {error}") from None
                if not found:
                    notes["records with nothing to predict were passed over"] += 1
                yield from (keyed(example, record) for example in found)

    def tokens(self, records: list[Record], encoder: Encoder, notes: Notes) -> list[TextTokens]:
        """Tokenizes each record's text, and its target or pair, with no special tokens."""
        return encoder.tokens(records, notes)

    def encode(
        self, record: Record, tokens: TextTokens, encoder: Encoder, notes: Notes, with_labels: bool
    ) -> Iterable[Example]:
        """Makes a record's examples, none longer than `encoder.seq_len`."""
        raise NotImplementedError

    def reference(self, record: Record) -> str | None:
        """Returns the text that the model should generate for a record, if there is one."""
        return record.target if self.reads_targets else None

    def check_record(self, record: Record, encoder: Encoder) -> None:
        """Refuses a record with a part that this task has no place for."""
        if isinstance(record.text, list) and not self.reads_chats:
            fault = "a chat needs a decoder, and is for the task next_token alone"
        elif record.pair is not None and not self.reads_pairs:
            fault = f"the task {self.name} takes no pair_column; join the texts by a template"
        elif record.words is not None and not self.reads_words:
            fault = "a list of words needs a task with labels, and a chat a role for each message"
        else:
            return
        raise UserError(f"{record.where}: {fault}")

    def _with_text(
        self, records: Iterable[Record], encoder: Encoder, notes: Notes
    ) -> Iterator[Record]:
        for record in records:
            self.check_record(record, encoder)
            if not self.reads_targets:
                record = record._replace(target=None)
            others = (x.strip() for x in (self.reference(record), record.pair) if x is not None)
            if str(record.text or "").strip() and all(others):
                yield record
            else:
                notes["records with an empty text or target were passed over"] += 1

    def collator(self, a: Architecture, tokenizer: Tokenizer) -> Collator:
        """Returns what turns a packed row of examples into inputs and targets."""
        raise NotImplementedError

    def targets(self, found: Sequence[str], a: Architecture) -> Targets | None:
        """Returns what the head is to give for each label that was `found`, if it has labels."""
        return None

    def dummy_targets(self, found: Sequence[str], a: Architecture) -> Targets | None:
        """Returns targets of the right shape for data without labels, on which to calibrate."""
        return None

    def describe(self, example: Example, tokenizer: Tokenizer) -> str:
        """Spells an example for `sunformer data`, with ⟦ ⟧ around what carries the loss."""
        spans = [(start, end, "") for start, end in runs(example.scored)]
        return highlight_spans(tokenizer, example.tokens, spans)

    def class_weights(self, setting: str, a: Architecture, targets: np.ndarray) -> np.ndarray:
        """Returns a weight for each class, from `train.class_weights` and the training targets."""
        raise UserError(f"train.class_weights needs classes, and the task {self.name} has none")

    # The head

    def for_model(self, a: Architecture, hub_files: Mapping[str, JsonObject]) -> Architecture:
        """Returns the architecture with what its files say about this task, before any data."""
        return without_head(a) if a.embeds else a

    def with_head(
        self, a: Architecture, data: Sequence[Labelled], exact_labels: bool
    ) -> Architecture:
        """Returns the architecture with this task's head. `data` has the training's first."""
        return dataclasses.replace(without_head(a), custom_task=self._custom_name)

    def with_new_scale(
        self, a: Architecture, pretrained: Architecture | None, train: Labelled
    ) -> Architecture:
        """Fits the head's output scale to the targets, when a run begins."""
        return a

    @property
    def _custom_name(self) -> str | None:
        return self.name if self.is_custom else None

    # The loss. Each method gets one device's rows, whole along the sequence and tensor axes.

    def loss(self, model: Tree, batch: Tree, context: LossContext) -> Loss:
        """Returns the loss summed over these rows, and its weight."""
        raise NotImplementedError

    def weight(self, model: Tree, batch: Tree, context: LossContext) -> ArrayLike:
        """Returns `loss(...).weight`. The compiler drops all that this does not need."""
        return self.loss(model, batch, context).weight

    def loss_unit(self, a: Architecture | None) -> float:
        """Returns what the loss is divided by for its gradient. It is logged undivided."""
        return 1.0

    def chance_loss(self, a: Architecture) -> float:
        """Returns the loss of a uniform guess, far above which a run has diverged."""
        return math.inf

    # Validation

    def score(self, model: Tree, batch: AnyBatch, context: LossContext) -> Tree:
        """Returns what `metrics` needs of a whole batch, alike on every device."""
        loss = self.loss(model, batch, context)
        repeats = batch.repeats[0] if isinstance(batch, Examples) else 1
        sums = {"loss": loss.total, **loss.metrics}, loss.weight
        return axes.psum(jax.tree.map(lambda x: x / repeats, sums), BATCH)

    def metrics(self, scores: list[Tree], split: Split, a: Architecture | None) -> JsonObject:
        """Returns the metrics of a split from the scores of its batches, with `loss` among them."""
        sums, weight = jax.tree.map(lambda *x: np.sum(x, dtype=float), *scores)
        return {name: float(x / weight) if weight else np.nan for name, x in sums.items()}

    def report(self, scores: list[Tree], split: Split, a: Architecture) -> JsonObject:
        """Returns what `eval` prints: the metrics, and any details."""
        return self.metrics(scores, split, a)

    def blank_metrics(self, split: Split, a: Architecture | None) -> JsonObject | None:
        """Returns metrics with the right names, if those are known without running the model."""
        return None
