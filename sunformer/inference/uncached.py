"""Decoding without a KV cache: each token takes a forward pass over its whole sequence.

It serves a user's block or attention back end, which may mix positions in ways that cached keys and
values do not record.
"""

import sys
from collections.abc import Mapping, Sequence

import numpy as np

from sunformer.batch import Packing
from sunformer.errors import UserError
from sunformer.inference.decode_loop import DecodeLoopArgs
from sunformer.inference.decoding import (
    NOT_FINITE,
    KVCacheDecoder,
    bucket,
    decoder_prompt,
    refuse_if_too_large,
)
from sunformer.inference.model import Model


class UncachedDecoder:
    """A `KVCacheDecoder` without the cache. Rows run one at a time, so one program serves all."""

    width = sys.maxsize  # it has no cache to outgrow

    def __init__(self, model: Model, rows: int, beams: int) -> None:
        refuse_if_too_large(model, rows * beams, beams, width=0, slots=0)
        self.model = model
        self.tokens: list[list[int]] = [[] for _ in range(rows * beams)]
        self._sources: list[list[int]] = [[] for _ in range(rows * beams)]
        self._beams = beams
        self._pads = True

    def start(self, prompts: Mapping[int, np.ndarray], new_tokens: int) -> None:
        """Gives those rows, and the beams after each, new prompts."""
        for first, prompt in prompts.items():
            for row in range(first, first + self._beams):
                self.tokens[row] = decoder_prompt(self.model, prompt).tolist()
                if self.model.architecture.encoder_layers:
                    self._sources[row] = prompt.tolist()
            self._pads = self._pads and not self._reads_padding(first)

    def sample(self, rows: Sequence[int], args: DecodeLoopArgs) -> list[list[int]]:
        """Returns the next token of each of those rows that has any left, as a list."""
        new: list[list[int]] = [[] for _ in rows]
        for index in np.flatnonzero(args.left).tolist():
            logits = self._next_logits(rows[index])
            draw = args.draws[0, index : index + 1]
            rules = args.rules
            if rules.is_seen is not None:
                rules = rules._replace(is_seen=rules.is_seen[index : index + 1])
            chosen = self.model.sample(logits[None], draw, rules)
            new[index] = chosen.tolist()
            self.tokens[rows[index]] += new[index]
        return new

    def logits(self, live: np.ndarray) -> np.ndarray:
        """Returns next-token logits (rows, V). Only rows that are `live` are computed."""
        logits = np.zeros((len(live), self.model.tokenizer.size), np.float32)
        for row in np.flatnonzero(live).tolist():
            logits[row] = self._next_logits(row)
        return logits

    def extend(self, tokens: Sequence[int], parents: Sequence[int]) -> None:
        """Makes each row its parent with one more token."""
        self.tokens = [[*self.tokens[x], token] for x, token in zip(parents, tokens, strict=True)]

    def _reads_padding(self, row: int) -> bool:
        """Whether later tokens change the logits, as with `jnp.roll` or a mean over positions.

        Such a model runs on unpadded tokens, which takes a compilation for each length.
        """
        one, other = (self._next_logits(row, pad) for pad in (0, self.model.tokenizer.size // 2))
        return bool(abs(one - other).max() > 1e-6 * abs(one).max())

    def _next_logits(self, row: int, pad: int = 0) -> np.ndarray:
        tokens = self._padded(self.tokens[row], pad)
        position = np.array([[len(self.tokens[row]) - 1]], np.int32)
        packing = Packing(gather_positions=position)
        if self._sources[row]:
            source = self._padded(self._sources[row], pad)
            is_real = np.arange(source.size)[None] < len(self._sources[row])
            packing = Packing(np.ones_like(tokens), position, source, is_real.astype(np.int32))
        logits = np.asarray(self.model.logits(tokens, packing), np.float32)
        logits = logits[0, 0, : self.model.tokenizer.size]
        if not np.isfinite(logits.max()):
            raise UserError(NOT_FINITE)
        return logits

    def _padded(self, tokens: list[int], pad: int) -> np.ndarray:
        length = padded_length(self.model, len(tokens)) if self._pads else len(tokens)
        return np.array([tokens + [pad] * (length - len(tokens))], np.int32)


def padded_length(model: Model, length: int) -> int:
    """Returns the training's length if that is enough, as a block may need it, or else a bucket."""
    length = model.seq_len if length <= model.seq_len else bucket(length, 0)
    return min(length, model.architecture.context or length)


AnyDecoder = KVCacheDecoder | UncachedDecoder


def make_decoder(
    model: Model, prompts: Sequence[np.ndarray], new_tokens: int, rows: int, beams: int = 1
) -> AnyDecoder:
    """Returns a decoder with a KV cache if that is known to give the model's own logits."""
    if model.supports_kv_cache:
        return KVCacheDecoder(model, prompts, new_tokens, rows, beams)
    return UncachedDecoder(model, rows, beams)
