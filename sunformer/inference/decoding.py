"""The host's side of decoding: which slots of the KV cache each row has, and what is in them.

Sizes come from a few buckets, so that other lengths need no other program.
"""

from collections.abc import Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from sunformer.errors import UserError
from sunformer.inference.decode_loop import DecodeLoopArgs
from sunformer.inference.model import Model
from sunformer.ops.kv_cache import BlockTable
from sunformer.perf.machine import available_memory_bytes

NOT_FINITE = "the logits are not finite; in float16, use `sunformer calibrate`'s policy"
_PREFILL_CHUNKS = 16, 128, 512  # of prompts' tokens
_SHORT_SOURCE, _SOURCE_UNIT = 128, 32
Span = tuple[int, int, np.ndarray]  # a row, a position, and the tokens from there on


def bucket(size: int, least: int) -> int:
    """The next power of two, or past 512 the next multiple of that."""
    size = int(size)
    return max(least, 1 << (size - 1).bit_length()) if size <= 512 else -(-size // 512) * 512


def decoder_prompt(model: Model, prompt: np.ndarray) -> np.ndarray:
    """What the decoder starts from."""
    a = model.architecture
    return np.array([a.start_token]) if a.encoder_layers else prompt


def new_token_limit(model: Model, prompt: np.ndarray, new_tokens: int) -> int:
    """How many of those the context has room for."""
    context = model.architecture.context or 2**31 - 1
    if len(prompt) > context:
        raise UserError(
            f"the prompt has {len(prompt)} tokens, and the model's context is {context}"
        )
    return min(new_tokens, context + 1 - len(decoder_prompt(model, prompt)))


def cache_bytes(model: Model, slots: int) -> int:
    a = model.architecture
    cores = (model.policy.format(f"blocks/{n}/attention/core") for n in range(a.layers))
    sizes = (jnp.dtype(x.cache_dtype).itemsize * a.head_size + 4 * bool(x.stored) for x in cores)
    return 2 * slots * a.kv_heads * sum(sizes)


def refuse_if_too_large(model: Model, rows: int, beams: int, width: int, slots: int) -> None:
    per_slot, per_token = 12, 32  # bytes: three copies of the table; a logit, ranked in float64
    needed = rows * (per_slot * width + per_token * model.architecture.vocab_size)
    if jax.default_backend() == "cpu":  # elsewhere the device holds it, and reports its own end
        needed += cache_bytes(model, slots)
    if needed > (available := available_memory_bytes()):
        raise UserError(
            f"decoding with beams={beams} and {slots:,} slots of cache needs about "
            f"{needed / 2**30:,.1f} GiB, and the memory is {available / 2**30:,.1f} GiB; lower "
            + "beams or " * (beams > 1)
            + "max_new_tokens"
        )


class KVCacheDecoder:
    """A cache for `rows` of these prompts at once, each with `beams` rows of its own.

    A row's last token is not yet in the cache: each step feeds it, and chooses the next.
    """

    def __init__(
        self,
        model: Model,
        prompts: Sequence[np.ndarray],
        new_tokens: int,
        rows: int,
        beams: int = 1,
    ) -> None:
        sizes = [
            (len(decoder_prompt(model, x)) - 1, new_token_limit(model, x, new_tokens))
            for x in prompts
        ]
        self.model, self._beams, self.width = model, beams, bucket(max(map(sum, sizes)), 128)
        self.slots = int(rows) * bucket(
            max(prefilled + beams * limit for prefilled, limit in sizes), 128
        )
        refuse_if_too_large(model, rows := rows * beams, beams, self.width, self.slots)
        self._block_table = np.zeros((rows, self.width), np.int32)
        self._reserved = np.zeros(rows, int)  # columns of the table
        self.tokens: list[list[int]] = [[] for _ in range(rows)]

        longest = max(map(len, prompts)) if model.architecture.encoder_layers else 0
        width = longest and bucket(longest, _SHORT_SOURCE)
        self._source_table = np.zeros((rows, width), np.int32)
        self._source_ends = np.zeros(rows, np.int32)
        self.caches, self._cross_caches = model.empty_caches(self.slots, int(rows // beams) * width)

    def start(self, prompts: Mapping[int, np.ndarray], new_tokens: int) -> None:
        """Gives those rows, and the beams after each, new prompts. What any row has in the cache
        already is not read again."""
        spans = [self._allocate(row, prompt, new_tokens) for row, prompt in prompts.items()]
        tokens, rows, ends = _flatten(spans)
        while len(tokens):
            size = max(
                (x for x in _PREFILL_CHUNKS if len(tokens) > x * 3 // 4), default=_PREFILL_CHUNKS[0]
            )
            part, *view = (_padded(x[:size], size) for x in (tokens, rows, ends))
            self.caches = self.model.prefill(
                self.caches, part, BlockTable.of(self._block_table, *view)
            )
            tokens, rows, ends = tokens[size:], rows[size:], ends[size:]
        if self._cross_caches:
            self._encode(prompts)

    def _allocate(self, row: int, prompt: np.ndarray, new_tokens: int) -> Span:
        tokens, beam_rows = decoder_prompt(self.model, prompt), slice(row, row + self._beams)
        prefilled, limit = len(tokens) - 1, new_token_limit(self.model, prompt, new_tokens)
        common = [_common_prefix_length(tokens[:-1], cached[:-1]) for cached in self.tokens]
        self._reserved[beam_rows] = shared = max(common)
        self._block_table[beam_rows, :shared] = self._block_table[common.index(shared), :shared]
        is_free = np.ones(self.slots, bool)
        is_free[self._block_table[np.arange(self.width)[None] < self._reserved[:, None]]] = False
        for_prompt, rest = np.split(np.flatnonzero(is_free), [prefilled - shared])
        self._block_table[beam_rows, shared:prefilled] = for_prompt
        self._block_table[beam_rows, prefilled : prefilled + limit] = rest[
            : self._beams * limit
        ].reshape(-1, limit)
        self._reserved[beam_rows] = prefilled + limit
        self.tokens[beam_rows] = [tokens.tolist() for _ in range(self._beams)]
        return row, shared, tokens[shared:-1]

    def _encode(self, sources: Mapping[int, np.ndarray]) -> None:
        beams, width = self._beams, self._source_table.shape[1]
        for row, source in sources.items():
            self._source_table[row : row + beams] = row // beams * width + np.arange(width)
            self._source_ends[row : row + beams] = len(source)
        for group in _packed([(row, 0, x) for row, x in sources.items()], width):
            size = sum(len(x) for *_, x in group)
            size = bucket(size, 0) if size > _SHORT_SOURCE else size + -size % _SOURCE_UNIT
            tokens, *view = (_padded(x, size) for x in _flatten(group))
            table = BlockTable.of(self._source_table, *view)
            self._cross_caches = self.model.encode(self._cross_caches, tokens, table)

    def _decode_inputs(
        self, rows: Sequence[int]
    ) -> tuple[np.ndarray, BlockTable, BlockTable | None]:
        """Those rows' last tokens, and what they see of themselves and of their sources."""
        held, at = [self.tokens[row] for row in rows], np.array(rows, np.int32)
        own = BlockTable.of(self._block_table, at, np.array(list(map(len, held)), np.int32))
        source = (
            BlockTable.of(self._source_table, at, self._source_ends[at])
            if self._cross_caches
            else None
        )
        return np.array([x[-1] if x else 0 for x in held], np.int32), own, source

    def sample(self, rows: Sequence[int], args: DecodeLoopArgs) -> list[list[int]]:
        """The new tokens of each of those rows."""
        arguments = self._cross_caches, args, *self._decode_inputs(rows)
        outputs, self.caches = self.model.decode_loop(self.caches, *arguments)
        chosen, counts = map(np.asarray, outputs)
        new = [
            row_tokens[:count] for row_tokens, count in zip(chosen.T.tolist(), counts, strict=True)
        ]
        if any(-1 in row_tokens for row_tokens in new):
            raise UserError(NOT_FINITE)
        for row, row_tokens in zip(rows, new, strict=True):
            self.tokens[row] += row_tokens
        return new

    def logits(self, live: np.ndarray) -> np.ndarray:
        """(rows, V), of each row's next token. Only rows that are `live` are fed."""
        tokens, table, source = self._decode_inputs(range(len(live)))
        arguments = tokens, table._replace(ends=table.ends * live), source
        outputs, self.caches = self.model.decode(self.caches, self._cross_caches, *arguments)
        logits = np.asarray(outputs)[:, : self.model.tokenizer.size]
        if not np.isfinite(logits.max()):
            raise UserError(NOT_FINITE)
        return logits

    def extend(self, tokens: Sequence[int], parents: Sequence[int]) -> None:
        """After `logits`, each row becomes its parent with one more token."""
        ends = np.array([[len(self.tokens[parent])] for parent in parents])
        is_inherited = np.arange(self.width)[None] < ends
        self._block_table = np.where(
            is_inherited, self._block_table[list(parents)], self._block_table
        )
        self.tokens = [[*self.tokens[x], token] for x, token in zip(parents, tokens, strict=True)]


def _common_prefix_length(one: np.ndarray, other: list[int]) -> int:
    size = min(len(one), len(other))
    return int(np.append(one[:size] != other[:size], True).argmax())


def _flatten(spans: Sequence[Span]) -> list[np.ndarray]:
    """Their tokens, and the rows and ends of a `BlockTable`."""
    parts = [(x, np.full(len(x), row), at + 1 + np.arange(len(x))) for row, at, x in spans]
    return [np.concatenate(each).astype(np.int32) for each in zip(*parts, strict=True)]


def _padded(x: np.ndarray, size: int) -> np.ndarray:
    return np.pad(x, (0, size - len(x)))


def _packed(spans: Sequence[Span], width: int) -> Iterator[list[Span]]:
    """In groups of at most `width` tokens, longest first."""
    left = sorted(spans, key=lambda x: -len(x[2]))
    while left:
        group, later, room = list[Span](), list[Span](), width
        for span in left:
            fits = len(span[2]) <= room
            (group if fits else later).append(span)
            room -= fits * len(span[2])
        yield group
        left = later
