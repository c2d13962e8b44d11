"""Sentence embeddings, from pairs and triples by in-batch negatives, or from scores by CoSENT."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from sunformer.batch import Batch
from sunformer.data import text_groups
from sunformer.data.batches import Split
from sunformer.data.encoding import Encoder, Example, Keyed
from sunformer.data.packing import Collator, Packed, Targets
from sunformer.data.pair_columns import negative_columns
from sunformer.data.readers import Notes
from sunformer.data.records import Record
from sunformer.data.sources import Source
from sunformer.data.tokenizers import Tokenizer
from sunformer.errors import UserError
from sunformer.files import JsonObject
from sunformer.models.architecture import Architecture
from sunformer.models.hub.sentence_files import as_embedder
from sunformer.models.pooling import normalized
from sunformer.models.transformer import Transformer
from sunformer.tasks.base import Labelled, Loss, LossContext, Task
from sunformer.tasks.similarity_metrics import retrieval_metrics, similarity_metrics
from sunformer.trees import Tree

SCALE = 20.0  # of cosines, the inverse of a temperature


class Embedding(Task):
    """A bi-encoder. A record is a query, its positive and any negatives, or a pair and a score."""

    name = "embedding"
    reads_pairs = True
    reads_targets = True
    reads_class_names = False
    has_softmax = False
    couples_examples = True
    batch_size = 64

    def columns_of(self, source: Source) -> Sequence[str]:
        return negative_columns(source)

    def examples(
        self, records: Iterable[Record], encoder: Encoder, notes: Notes, *, with_labels: bool = True
    ) -> Iterator[Keyed]:
        return text_groups.examples(self._with_text(records, encoder, notes), encoder, notes)

    def targets(self, found: Sequence[str], a: Architecture) -> Targets:
        return text_groups.targets(found)

    def collator(self, a: Architecture, tokenizer: Tokenizer) -> Collator:
        return text_groups.GroupCollator(a.causal, a.pooling == "lasttoken")

    def describe(self, example: Example, tokenizer: Tokenizer) -> str:
        return "\n".join(tokenizer.spelled(x.tolist()) for x in text_groups.texts_of(example))

    def for_model(self, a: Architecture, hub_files: Mapping[str, JsonObject]) -> Architecture:
        return as_embedder(a, hub_files)

    def with_head(
        self, a: Architecture, data: Sequence[Labelled], exact_labels: bool
    ) -> Architecture:
        if len(data[0].labels) < 2:
            raise UserError(
                "embeddings are learned by comparing records, and all have the same texts or score"
            )
        return dataclasses.replace(a, custom_task=self._custom_name)

    def loss(self, model: Transformer, batch: Batch, context: LossContext) -> Loss:
        vectors, auxiliary = context.in_micro_batches(model.embed, batch)
        return self.loss_of(vectors, batch, context)._replace(auxiliary=auxiliary)

    def loss_of(self, vectors: jax.Array, batch: Batch, context: LossContext) -> Loss:
        targets, weights = text_groups.by_record(batch)
        vectors = normalized(vectors).reshape(len(targets), -1, vectors.shape[-1])
        if targets.shape[1] == 1:
            cosines = (vectors[:, 0] * vectors[:, 1]).sum(1)
            whole = map(context.gather, (cosines, targets[:, 0], weights > 0))
            return Loss(cosent_loss(*whole) * weights.sum(), weights.sum())
        ids = targets.astype(jnp.int32)
        losses = in_batch_losses(vectors, ids, context.gather(vectors), context.gather(ids))
        return Loss((losses * weights).sum(), weights.sum())

    def weight(self, model: Transformer, batch: Batch, context: LossContext) -> Tree:
        return text_groups.by_record(batch)[1].sum()

    def score(self, model: Transformer, batch: Tree, context: LossContext) -> Tree:
        """Keeps every vector, since each query is ranked against the whole split."""
        vectors, _ = model.embed(jnp.asarray(batch.inputs), packing=batch.packing)
        return jax.tree.map(context.gather, (normalized(vectors), batch.is_predicted()))

    def metrics(self, scores: list[Tree], split: Split, a: Architecture | None) -> JsonObject:
        assert isinstance(split, Packed)
        targets = split.labels[split.label_bounds[:-1]]
        vectors = np.concatenate([x[is_real] for x, is_real in scores])
        vectors = vectors.reshape(len(targets), -1, vectors.shape[-1])
        if targets.shape[1] == 1:
            return similarity_metrics(vectors, targets[:, 0], SCALE)
        return retrieval_metrics(vectors, targets.astype(int), SCALE)

    def blank_metrics(self, split: Split, a: Architecture | None) -> JsonObject:
        assert isinstance(split, Packed)
        if split.labels.shape[1] == 1:
            return similarity_metrics(np.ones((1, 2, 1)), np.ones(1), SCALE)
        return retrieval_metrics(np.ones((1, 2, 1)), np.array([[1, 2]]), SCALE)


def in_batch_losses(
    vectors: jax.Array, ids: jax.Array, all_vectors: jax.Array, all_ids: jax.Array
) -> jax.Array:
    """Returns each query's cross-entropy (N,) of its positive among the batch's documents.

    `vectors` (N, K, D) and `ids` (N, K) are this device's: a query, a positive, and negatives. The
    other two are the whole batch's. Equal texts have one id, and padding has 0. A text is a
    negative only once, and never of itself or of a query that any record pairs it with.
    """
    queries, positives = vectors[:, 0], vectors[:, 1]
    documents = all_vectors[:, 1:].reshape(-1, vectors.shape[-1])
    document_ids = all_ids[:, 1:].ravel()
    first_copy = (document_ids[:, None] == document_ids[None]).argmax(1)
    is_distinct = (first_copy == jnp.arange(len(documents))) & (document_ids > 0)

    is_same_query = ids[:, :1] == all_ids[None, :, 0]
    positive_columns = first_copy.reshape(len(all_ids), -1)[:, 0]
    is_related = (ids[:, :1] == document_ids[None]).at[:, positive_columns].max(is_same_query)

    cosines = jnp.where(is_distinct[None] & ~is_related, queries @ documents.T, -jnp.inf)
    logits = SCALE * jnp.concatenate([(queries * positives).sum(1, keepdims=True), cosines], 1)
    return -jax.nn.log_softmax(logits)[:, 0]


def cosent_loss(cosines: jax.Array, scores: jax.Array, is_real: jax.Array) -> jax.Array:
    """Returns log(1 + Σ exp(SCALE · (cos i − cos j))), over all i that score lower than j."""
    is_lower = (scores[:, None] < scores[None]) & is_real[:, None] & is_real[None]
    margins = jnp.where(is_lower, SCALE * (cosines[:, None] - cosines[None]), -jnp.inf)
    return jax.nn.logsumexp(jnp.append(margins, 0.0))
