"""The host's side of the KV cache: block table, prefix caching, chunked prefill and decode.

The cache is paged, with one token a slot. Sizes come from a few buckets, so that a few compiled
programs serve all lengths.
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
_PREFILL_CHUNKS = 16, 128, 512  # tokens
_SHORT_SOURCE, _SOURCE_UNIT = 128, 32
Span = tuple[int, int, np.ndarray]  # a row, a position, and the tokens from there on


def bucket(size: int, least: int) -> int:
    """Rounds up to a power of two of at least `least`, or past 512 to a multiple of 512."""
    size = int(size)
    return max(least, 1 << (size - 1).bit_length()) if size <= 512 else -(-size // 512) * 512


def decoder_prompt(model: Model, prompt: np.ndarray) -> np.ndarray:
    """Returns the decoder's first tokens: the prompt, or an encoder-decoder's start token."""
    a = model.architecture
    return np.array([a.start_token]) if a.encoder_layers else prompt


def new_token_limit(model: Model, prompt: np.ndarray, new_tokens: int) -> int:
    """Returns how many of `new_tokens` fit in the context. Refuses a prompt that is too long."""
    context = model.architecture.context or 2**31 - 1
    if len(prompt) > context:
        raise UserError(
            f"the prompt has {len(prompt)} tokens, and the model's context is {context}"
        )
    return min(new_tokens, context + 1 - len(decoder_prompt(model, prompt)))


def cache_bytes(model: Model, slots: int) -> int:
    """Returns the size of a KV cache of `slots` tokens, with any int8 scales."""
    a = model.architecture
    cores = (model.policy.format(f"blocks/{n}/attention/core") for n in range(a.layers))
    sizes = (jnp.dtype(x.cache_dtype).itemsize * a.head_size + 4 * bool(x.stored) for x in cores)
    return 2 * slots * a.kv_heads * sum(sizes)


def refuse_if_too_large(model: Model, rows: int, beams: int, width: int, slots: int) -> None:
    """Raises if the block table, logits and KV cache would not fit in the host's memory."""
    per_slot, per_token = 12, 32  # bytes: three copies of the table; a logit, ranked in float64
    needed = rows * (per_slot * width + per_token * model.architecture.vocab_size)
    if jax.default_backend() == "cpu":  # elsewhere the device holds it, and reports its own end
        needed += cache_bytes(model, slots)
    available = available_memory_bytes()
    if needed > available:
        culprits = "beams or max_new_tokens" if beams > 1 else "max_new_tokens"
        raise UserError(
            f"decoding with beams={beams} and {slots:,} slots of cache needs about "
            f"{needed / 2**30:,.1f} GiB, and the memory is {available / 2**30:,.1f} GiB; lower "
            f"{culprits}"
        )


class KVCacheDecoder:
    """A KV cache and its block table, for `rows` prompts at once with `beams` rows each.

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
        self.model = model
        self._beams = beams
        self.width = bucket(max(map(sum, sizes)), 128)
        self.slots = int(rows) * bucket(
            max(prefilled + beams * limit for prefilled, limit in sizes), 128
        )
        rows = rows * beams
        refuse_if_too_large(model, rows, beams, self.width, self.slots)
        self._block_table = np.zeros((rows, self.width), np.int32)
        self._reserved = np.zeros(rows, int)  # columns of the table
        self.tokens: list[list[int]] = [[] for _ in range(rows)]

        longest = max(map(len, prompts)) if model.architecture.encoder_layers else 0
        width = longest and bucket(longest, _SHORT_SOURCE)
        self._source_table = np.zeros((rows, width), np.int32)
        self._source_ends = np.zeros(rows, np.int32)
        self.caches, self._cross_caches = model.empty_caches(self.slots, int(rows // beams) * width)

    def start(self, prompts: Mapping[int, np.ndarray], new_tokens: int) -> None:
        """Allocates KV-cache slots for `{row: prompt}`, and runs their chunked prefill.

        The beams after each row get its prompt too. A prefix that any row has cached is shared.
        """
        spans = [self._allocate(row, prompt, new_tokens) for row, prompt in prompts.items()]
        tokens, rows, ends = _flatten(spans)
        while len(tokens):
            size = max(
                (x for x in _PREFILL_CHUNKS if len(tokens) > x * 3 // 4), default=_PREFILL_CHUNKS[0]
            )
            chunk, *view = (_padded(x[:size], size) for x in (tokens, rows, ends))
            table = BlockTable.of(self._block_table, *view)
            self.caches = self.model.prefill(self.caches, chunk, table)
            tokens, rows, ends = tokens[size:], rows[size:], ends[size:]
        if self._cross_caches:
            self._encode(prompts)

    def _allocate(self, row: int, prompt: np.ndarray, new_tokens: int) -> Span:
        """Fills the block table for a row and its beams, and returns the span left to prefill.

        Prefix caching: the row reuses the slots of the longest prefix that any row has cached.
        """
        tokens = decoder_prompt(self.model, prompt)
        beam_rows = slice(row, row + self._beams)
        prefilled = len(tokens) - 1
        limit = new_token_limit(self.model, prompt, new_tokens)
        common = [common_prefix_length(tokens[:-1], cached[:-1]) for cached in self.tokens]
        self._reserved[beam_rows] = shared = max(common)
        self._block_table[beam_rows, :shared] = self._block_table[common.index(shared), :shared]
        is_free = np.ones(self.slots, bool)
        is_free[self._block_table[np.arange(self.width)[None] < self._reserved[:, None]]] = False
        for_prompt, rest = np.split(np.flatnonzero(is_free), [prefilled - shared])
        self._block_table[beam_rows, shared:prefilled] = for_prompt
        for_decode = rest[: self._beams * limit].reshape(-1, limit)
        self._block_table[beam_rows, prefilled : prefilled + limit] = for_decode
        self._reserved[beam_rows] = prefilled + limit
        self.tokens[beam_rows] = [tokens.tolist() for _ in range(self._beams)]
        return row, shared, tokens[shared:-1]

    def _encode(self, sources: Mapping[int, np.ndarray]) -> None:
        """Runs the encoder on packed sources, into the cross-attention KV cache."""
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
        """Returns the rows' last tokens, and their self- and cross-attention block tables."""
        sequences = [self.tokens[row] for row in rows]
        last = np.array([x[-1] if x else 0 for x in sequences], np.int32)
        at = np.array(rows, np.int32)
        table = BlockTable.of(self._block_table, at, np.array([len(x) for x in sequences]))
        if not self._cross_caches:
            return last, table, None
        return last, table, BlockTable.of(self._source_table, at, self._source_ends[at])

    def sample(self, rows: Sequence[int], args: DecodeLoopArgs) -> list[list[int]]:
        """Runs the device's decode loop, and returns each of those rows' new tokens."""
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
        """Takes one decode step of the `live` rows, and returns next-token logits (rows, V)."""
        tokens, table, source = self._decode_inputs(range(len(live)))
        arguments = tokens, table._replace(ends=table.ends * live), source
        outputs, self.caches = self.model.decode(self.caches, self._cross_caches, *arguments)
        logits = np.asarray(outputs)[:, : self.model.tokenizer.size]
        if not np.isfinite(logits.max()):
            raise UserError(NOT_FINITE)
        return logits

    def extend(self, tokens: Sequence[int], parents: Sequence[int]) -> None:
        """Reorders the beams after `logits`: each row becomes its parent with one more token."""
        ends = np.array([[len(self.tokens[parent])] for parent in parents])
        is_inherited = np.arange(self.width)[None] < ends
        self._block_table = np.where(
            is_inherited, self._block_table[list(parents)], self._block_table
        )
        self.tokens = [[*self.tokens[x], token] for x, token in zip(parents, tokens, strict=True)]


def common_prefix_length(one: np.ndarray, other: np.ndarray | list[int]) -> int:
    size = min(len(one), len(other))
    return int(np.append(one[:size] != other[:size], True).argmax())


def _flatten(spans: Sequence[Span]) -> list[np.ndarray]:
    """Concatenates spans into their tokens, and the rows and ends of a `BlockTable`."""
    parts = [(x, np.full(len(x), row), at + 1 + np.arange(len(x))) for row, at, x in spans]
    return [np.concatenate(each).astype(np.int32) for each in zip(*parts, strict=True)]


def _padded(x: np.ndarray, size: int) -> np.ndarray:
    return np.pad(x, (0, size - len(x)))


def _packed(spans: Sequence[Span], width: int) -> Iterator[list[Span]]:
    """Packs spans into groups of at most `width` tokens, longest first."""
    left = sorted(spans, key=lambda x: -len(x[2]))
    while left:
        group, later = list[Span](), list[Span]()
        room = width
        for span in left:
            if len(span[2]) <= room:
                group.append(span)
                room -= len(span[2])
            else:
                later.append(span)
        yield group
        left = later
