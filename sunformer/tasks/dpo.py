"""Direct preference optimization (DPO; Rafailov et al. 2023), on a chosen and a rejected answer.

A pair is one example, by prefix sharing: the tokens that both start with, the rest of the chosen,
which `scored` marks, and the rest of the rejected. What both start with cancels in the loss.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from sunformer.batch import Batch
from sunformer.config.fields import Config, TrainConfig
from sunformer.data.encoding import Encoder, Example, TextTokens, highlight_spans, runs
from sunformer.data.packing import Collator, Row
from sunformer.data.preferences import preference_tokens
from sunformer.data.readers import Notes
from sunformer.data.records import Record
from sunformer.data.tokenizers import Tokenizer
from sunformer.errors import UserError
from sunformer.files import JsonObject
from sunformer.models.adapters import with_lora_disabled
from sunformer.models.architecture import Architecture
from sunformer.tasks.base import Loss, LossContext, Task
from sunformer.trees import Tree


class DPO(Task):
    """Minimises -log sigmoid(chosen's reward - rejected's), averaged over the pairs.

    A reward is `beta` times the log of an answer's probability over the reference model's. With
    no `reference`, that is the model without its LoRA adapters.
    """

    name = "dpo"
    columns = ("chosen", "rejected")
    reads_chats = True
    rate_factor = 0.02

    def __init__(self, beta: float = TrainConfig.dpo_beta, reference: str | None = None) -> None:
        self.beta = beta
        self.models = {"reference": reference} if reference else {}

    def default_settings(self, config: Config, a: Architecture) -> JsonObject:
        """The reference is a frozen copy of the first weights, unless only new adapters train."""
        if not config.model.pretrained:
            raise UserError(
                "DPO tunes a model that has been trained; set model.pretrained, or learn the "
                "'chosen' answers with data.target_column"
            )
        if a.block:
            raise UserError("DPO's answers share their prompt, so it takes no block of your own")
        keeps_base = config.model.lora_rank and not (a.adapted or config.train.trainable)
        if keeps_base or config.train.dpo_reference:
            return {}
        return {"train.dpo_reference": config.model.pretrained}

    def encode(
        self, record: Record, tokens: TextTokens, encoder: Encoder, notes: Notes, with_labels: bool
    ) -> Iterator[Example]:
        if parts := preference_tokens(record, encoder, notes):
            is_chosen = np.repeat([False, True, False], [len(part) for part in parts])
            yield Example(encoder.join(*parts), is_chosen)

    def describe(self, example: Example, tokenizer: Tokenizer) -> str:
        spans = [(start, end, " (chosen)") for start, end in runs(example.scored)]
        rejected = [(end, len(example.tokens), " (rejected)") for _, end, _ in spans]
        return highlight_spans(tokenizer, example.tokens, spans + rejected)

    def collator(self, a: Architecture, tokenizer: Tokenizer) -> Collator:
        return _SharedPrefixCollator(causal=True)

    def loss(self, model: Tree, batch: Batch, context: LossContext) -> Loss:
        tokens, targets = jnp.asarray(batch.inputs), jnp.asarray(batch.targets)
        reference: Tree = context.models["reference"] if self.models else with_lora_disabled(model)
        before, _ = reference.log_probs(tokens, targets, packing=batch.packing)
        now, auxiliary = model.log_probs(tokens, targets, **context.model_options(batch))
        rewards = self.beta * (now - jax.lax.stop_gradient(before))

        chosen = _sum_by_pair(jnp.where(batch.weights > 0, rewards, 0), batch)
        rejected = _sum_by_pair(jnp.where(batch.weights < 0, rewards, 0), batch)
        is_pair = _sum_by_pair(jnp.abs(batch.weights), batch) > 0
        margins = chosen - rejected
        losses = jnp.where(is_pair, -jax.nn.log_sigmoid(margins), 0)
        metrics = {"accuracy": margins > 0, "margin": margins, "chosen_reward": chosen}
        sums = {name: x.sum(dtype=jnp.float32) for name, x in metrics.items()}
        return Loss(losses.sum(), self.weight(model, batch, context), sums, auxiliary)

    def weight(self, model: Tree, batch: Batch, context: LossContext) -> jax.Array:
        return jnp.asarray(batch.packing.segments).max(1).sum(dtype=jnp.float32)

    def chance_loss(self, a: Architecture) -> float:
        return math.log(2)

    def blank_metrics(self, split: Tree, a: Architecture | None) -> JsonObject:
        return dict.fromkeys(("loss", "accuracy", "margin", "chosen_reward"), 0)


def _sum_by_pair(x: jax.Array, batch: Batch) -> jax.Array:
    """Sums a value of each prediction (B, P) by its example's segment id, giving (B, P)."""
    segments, positions = map(jnp.asarray, (batch.packing.segments, batch.packing.gather_positions))
    pairs = jnp.take_along_axis(segments, positions, axis=1)
    return jnp.zeros_like(x).at[jnp.arange(len(x))[:, None], pairs].add(x)


@dataclasses.dataclass(frozen=True)
class _SharedPrefixCollator(Collator):
    """The head reads only the answers. Their weights are 1 if chosen, and -1 if rejected."""

    lookahead: ClassVar[int] = 2
    has_branches: ClassVar[bool] = True

    def label_counts(self, scored: np.ndarray, starts: np.ndarray) -> np.ndarray:
        first_chosen = np.flatnonzero(scored[1:] & ~scored[:-1]) + 1
        return np.append(starts[1:], len(scored)) - first_chosen

    def gathered(self, length: int, most_labels: int) -> int:
        return 8 * math.ceil(most_labels / 8)

    def predictions(self, lengths: np.ndarray, label_counts: np.ndarray) -> np.ndarray:
        return label_counts

    def fill(self, row: Row, examples: Sequence[Example], targets: np.ndarray) -> None:
        inputs, branches, positions, predicted, weights = (list[int]() for _ in range(5))
        for example in examples:
            prefix, *answers = np.split(example.tokens, runs(example.scored)[0])
            inputs += prefix.tolist()
            branches += [0] * len(prefix)
            last_shared = len(inputs) - 1  # which predicts the first token of both answers
            for branch, answer, sign in zip((1, 2), answers, (1, -1), strict=True):
                positions += [last_shared, *range(len(inputs), len(inputs) + len(answer) - 1)]
                predicted += answer.tolist()
                weights += [sign] * len(answer)
                inputs += answer[:-1].tolist()
                branches += [branch] * (len(answer) - 1)
        row.inputs[: len(inputs)] = inputs
        row.packing.branches[: len(inputs)] = branches
        row.packing.gather_positions[: len(positions)] = positions
        row.targets[: len(positions)] = predicted
        row.weights[: len(positions)] = weights
