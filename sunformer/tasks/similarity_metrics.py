"""The metrics of embeddings over a whole split: retrieval, and agreement with scores."""

import warnings

import numpy as np

from sunformer.files import JsonObject
from sunformer.tasks.regression import correlations

DEPTH = 10  # of the ranking that MRR and nDCG see
_COSINES_AT_ONCE = 1 << 24


def retrieval_metrics(vectors: np.ndarray, ids: np.ndarray, scale: float) -> JsonObject:
    """Ranks all distinct documents for each distinct query, by exact search.

    `vectors` (N, K, D) are of unit length, and `ids` (N, K) equal for equal texts. Each record has
    a query, a positive and any negatives. All of a query's positives are relevant. A document that
    is the query itself is left out, and a tie is lost. The loss is a record's cross-entropy against
    all the irrelevant documents, so it does not depend on the batches.
    """
    query_ids, first, query_of = np.unique(ids[:, 0], return_index=True, return_inverse=True)
    queries = vectors[first, 0]
    document_ids, first = np.unique(ids[:, 1:], return_index=True)
    documents = vectors[:, 1:].reshape(-1, vectors.shape[-1])[first]
    positive_of = np.searchsorted(document_ids, ids[:, 1])

    rows = max(_COSINES_AT_ONCE // len(documents), 1)
    losses, hits, counts = [], [], []
    for start in range(0, len(queries), rows):
        cosines = queries[start : start + rows] @ documents.T
        is_here = (query_of >= start) & (query_of < start + rows)
        pairs = query_of[is_here] - start, positive_of[is_here]
        relevant = np.full_like(cosines, -np.inf)
        relevant[pairs] = cosines[pairs]
        is_itself = query_ids[start : start + rows, None] == document_ids[None]
        irrelevant = np.where(is_itself | (relevant > -np.inf), -np.inf, cosines)

        others = np.exp(scale * irrelevant).sum(1, dtype=float)
        losses.append(np.log1p(others[pairs[0]] * np.exp(-scale * cosines[pairs])))
        hits.append(_hits(relevant, irrelevant))
        counts.append((relevant > -np.inf).sum(1).clip(1))
    loss = float(np.concatenate(losses).mean())
    return {"loss": loss} | _ranking_metrics(np.concatenate(hits), np.concatenate(counts))


def _hits(relevant: np.ndarray, irrelevant: np.ndarray) -> np.ndarray:
    """Returns whether each query's best DEPTH documents are relevant. The two hold -inf between."""

    def best(cosines: np.ndarray) -> np.ndarray:
        padded = np.pad(cosines, ((0, 0), (0, DEPTH)), constant_values=-np.inf)
        return np.partition(padded, -DEPTH)[:, -DEPTH:]

    merged = np.concatenate([best(irrelevant), best(relevant)], axis=1)
    return np.argsort(-merged, kind="stable")[:, :DEPTH] >= DEPTH


def _ranking_metrics(hits: np.ndarray, relevant_counts: np.ndarray) -> JsonObject:
    ranks = np.arange(1, DEPTH + 1)
    gains = 1 / np.log2(ranks + 1)
    ideal_gains = gains.cumsum()[np.minimum(relevant_counts, DEPTH) - 1]
    per_query = {
        "recall_at_1": hits[:, 0] / relevant_counts,
        f"recall_at_{DEPTH}": hits.sum(1) / relevant_counts,
        f"mrr_at_{DEPTH}": (hits / ranks).max(1),
        f"ndcg_at_{DEPTH}": hits @ gains / ideal_gains,
    }
    return {name: float(x.mean()) for name, x in per_query.items()}


def similarity_metrics(vectors: np.ndarray, scores: np.ndarray, scale: float) -> JsonObject:
    """Correlates the cosines of pairs (N, 2, D) with their scores. The loss is CoSENT over all."""
    cosines = (vectors[:, 0] * vectors[:, 1]).sum(1, dtype=float)
    _, levels = np.unique(scores, return_inverse=True)
    rising, falling = (np.bincount(levels, np.exp(sign * scale * cosines)) for sign in (1, -1))
    loss = float(np.log1p(rising.cumsum()[:-1] @ falling[1:]))
    with warnings.catch_warnings(action="ignore"):  # of constant scores
        return {"loss": loss} | correlations(cosines, scores)
