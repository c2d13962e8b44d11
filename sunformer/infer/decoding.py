"""Decodes a batch of prompts from a cache, by sampling or by beam search.

Prompts are padded on the left and read in chunks of a fixed size, and the cache has one of a few
sizes, so that other lengths need no other program. The beams of a prompt share one row of the
cache, in which each sees only its own ancestors' slots. Nothing is copied when they change places.
"""

from collections.abc import Collection, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from sunformer.errors import UserError
from sunformer.infer.model import Model
from sunformer.perf.machine import available_memory_bytes

_SHORT_CHUNK, _LONG_CHUNK = 16, 128


def bucket(size: int, least: int) -> int:
    """The next power of two, or past 512 the next multiple of that."""
    return max(least, 1 << (size - 1).bit_length()) if size <= 512 else -(-size // 512) * 512


def _padded(rows: Sequence[np.ndarray], width: int) -> tuple[np.ndarray, np.ndarray]:
    real = np.arange(width)[::-1] < np.array([[len(row)] for row in rows])
    tokens = np.zeros(real.shape, np.int32)
    tokens[real] = np.concatenate(rows)
    return tokens, real


def _refuse_if_too_large(model: Model, rows: int, beams: int, slots: int) -> None:
    """Each beam has a flag for each slot, so the memory grows with the square of the beams."""
    a = model.architecture
    per_slot, per_token = 3, 32  # bytes: three copies of a flag; a logit, and ranking it in float64
    needed = rows * beams * (per_slot * slots + per_token * a.vocab_size)
    if jax.default_backend() == "cpu":  # elsewhere the device holds these, and reports its own end
        blocks = model.outline.blocks
        sizes = (jnp.dtype(x.attention.core.format.activation_dtype).itemsize for x in blocks)
        needed += 2 * rows * slots * a.kv_heads * a.head_size * sum(sizes)
        needed += 4 * rows * beams * slots * a.heads * (a.positions == "buckets")
    if needed > (available := available_memory_bytes()):
        raise UserError(
            f"decoding with beams={beams} and {slots:,} slots of cache needs about "
            f"{needed / 2**30:,.1f} GiB, and the memory is {available / 2**30:,.1f} GiB; lower "
            + "beams or " * (beams > 1)
            + "max_new_tokens"
        )


class Decoder:
    """`logits` is (B, beams, V), of each beam's next token. A row may take `limits` of them."""

    logits: np.ndarray

    def __init__(
        self, model: Model, prompts: Sequence[np.ndarray], new_tokens: int, beams: int = 1
    ) -> None:
        a, longest, source = model.architecture, max(map(len, prompts)), ()
        self._model, self._last_position = model, (a.context or 2**31) - 1
        if longest - 1 > self._last_position:
            raise UserError(
                f"the prompt has {longest} tokens, and the model's context is {a.context}"
            )
        chunk = _SHORT_CHUNK if longest <= _LONG_CHUNK // 2 else _LONG_CHUNK
        if a.encoder_layers:
            source = _padded(prompts, bucket(longest, 32))  # type: ignore[assignment]
            prompts, longest, chunk = [np.array([a.start_token])] * len(prompts), 1, 1
        tokens, real = _padded(prompts, width := -(-longest // chunk) * chunk)
        positions = np.maximum(real.cumsum(1, dtype=np.int32) - 1, 0)
        room = self._last_position + 1 - positions[:, -1].astype(int)
        self.limits = np.minimum(min(new_tokens, 2**31), room)

        slots = bucket(width + int(self.limits.max()) * beams, 128)
        _refuse_if_too_large(model, len(prompts), beams, slots)
        self._cache, self._slot = model.empty_cache(len(prompts), slots, *source), 0
        self._visible = np.pad(real, ((0, 0), (0, slots - width)))[:, None]
        for start in range(0, width, chunk):
            self._feed(tokens[:, start : start + chunk], positions[:, start : start + chunk])
        self.logits, self._visible = (x.repeat(beams, 1) for x in (self.logits, self._visible))
        self._positions = positions[:, -1:].repeat(beams, 1)

    def advance(self, tokens: np.ndarray, parents: np.ndarray) -> None:
        """Each beam becomes its parent with one more token. Both are (B, beams)."""
        rows, beams = np.indices(tokens.shape)
        self._visible = self._visible[rows, parents]
        self._visible[rows, beams, self._slot + beams] = True
        self._positions = np.minimum(self._positions + 1, self._last_position)  # of rows that ended
        self._feed(tokens.astype(np.int32), self._positions)

    def _feed(self, tokens: np.ndarray, positions: np.ndarray) -> None:
        slot, model = np.int32(self._slot), self._model
        logits, self._cache = model.decode(self._cache, tokens, positions, slot, self._visible)
        self.logits = np.asarray(logits)[:, :, : model.tokenizer.size]
        self._slot += tokens.shape[1]
        if not np.isfinite(self.logits.max()):
            raise UserError(
                "the logits are not finite; in float16, use `sunformer calibrate`'s policy"
            )


def choose(
    logits: np.ndarray,
    rng: np.random.Generator,
    temperature: float,
    top_k: int | None = None,
    top_p: float | None = None,
) -> int:
    """One token. Top-p keeps the fewest that reach it, among those that top-k has kept."""
    if not temperature:
        return int(logits.argmax())
    likely = (
        np.argsort(-logits, kind="stable")[:top_k] if top_k or top_p else np.arange(len(logits))
    )
    sums = np.exp((logits[likely].astype(float) - logits.max()) / temperature).cumsum()
    kept = sums[sums.searchsorted((top_p or 1) * sums[-1])]
    return int(likely[sums.searchsorted(rng.random() * kept, "right")])


def sampled(
    decoder: Decoder, rngs: Sequence[np.random.Generator], *how: float | None
) -> Iterator[list[int]]:
    """Each row's next token, until every row is at its limit. `how` goes to `choose`."""
    for left in reversed(range(decoder.limits.max())):
        rows = zip(decoder.logits[:, 0], rngs, strict=True)
        yield (tokens := [choose(logits, rng, *how) for logits, rng in rows])  # type: ignore[arg-type]
        if left:
            decoder.advance(np.array(tokens)[:, None], np.zeros((len(tokens), 1), int))


def beam_search(decoder: Decoder, stop_tokens: Collection[int]) -> list[list[int]]:
    """For each row, the finished sequence with the highest mean log-probability per token."""
    rows, beams, vocab_size = decoder.logits.shape
    scores = np.where(np.arange(beams) == 0, 0.0, -np.inf)[None].repeat(rows, 0)
    sequences: list[list[list[int]]] = [[[]] * beams for _ in range(rows)]
    finished: list[list[tuple[float, list[int]]]] = [[] for _ in range(rows)]
    searching, length = set(range(rows)), 0
    while searching:
        length += 1
        tokens, parents = np.zeros((2, rows, beams), int)
        for row in sorted(searching):
            logits = decoder.logits[row] - decoder.logits[row].max(1, keepdims=True)
            shifts = scores[row] - np.log(np.exp(logits).sum(1))
            totals = (logits + shifts[:, None]).ravel()
            wanted = min((len(stop_tokens) + 1) * beams, len(totals))  # enough that go on
            best = np.argpartition(-totals, wanted - 1)[:wanted]

            going_on = []
            for rank, choice in enumerate(best[np.argsort(-totals[best])].tolist()):
                parent, token = divmod(choice, vocab_size)
                if token not in stop_tokens and length < decoder.limits[row]:
                    going_on.append((totals[choice], parent, token))
                elif rank < beams:
                    finished[row].append(
                        (totals[choice] / length, [*sequences[row][parent], token])
                    )
            finished[row] = sorted(finished[row], reverse=True)[:beams]
            worst = finished[row][-1][0] if len(finished[row]) == beams else -np.inf
            if not going_on or going_on[0][0] / length <= worst:
                searching.remove(row)
                continue
            going_on += [(-np.inf, 0, 0)] * beams
            scores[row], parents[row], tokens[row] = zip(*going_on[:beams], strict=True)
            pairs = zip(parents[row], tokens[row].tolist(), strict=True)
            sequences[row] = [[*sequences[row][parent], token] for parent, token in pairs]
        if searching:
            decoder.advance(tokens, parents)
    return [each[0][1] for each in finished]
