"""Runs many sequences as a prefix tree on the KV cache, so that what they share is run once."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sunformer.inference.decoding import bucket, common_prefix_length
from sunformer.inference.model import Model
from sunformer.ops.kv_cache import BlockTable

_SMALL_CHUNK, _CHUNK = 64, 256  # tokens in one pass. A call takes one size, and so one program


class Branch(NamedTuple):
    """What a sequence adds to the one before it."""

    position: int  # how many tokens the two share
    tokens: np.ndarray


class PrefixTree(NamedTuple):
    """A trie of sequences, in depth-first order. Its nodes are the branches' tokens, end to end."""

    branches: list[Branch]
    ends: list[np.ndarray]  # the last nodes of each sequence, as many as were asked for

    @classmethod
    def of(cls, sequences: Sequence[np.ndarray], counts: Sequence[int]) -> "PrefixTree":
        """Builds the tree, and finds the last `counts[n]` nodes of each sequence n."""
        branches = []
        previous = path = np.zeros(0, int)
        ends = [path] * len(sequences)
        nodes = 0
        for number in sorted(range(len(sequences)), key=lambda n: sequences[n].tobytes()):
            tokens = sequences[number]
            shared = common_prefix_length(tokens, previous)
            branch = Branch(shared, tokens[shared:])
            path = np.concatenate([path[:shared], nodes + np.arange(len(branch.tokens))])
            ends[number] = path[len(path) - counts[number] :].copy()
            if len(branch.tokens):
                branches.append(branch)
            nodes += len(branch.tokens)
            previous = tokens
        return cls(branches, ends)

    @property
    def size(self) -> int:
        return sum(len(branch.tokens) for branch in self.branches)

    def hidden_states(self, model: Model) -> Iterator[np.ndarray]:
        """Yields the nodes' last hidden states, a chunk (T, D) at a time.

        The cache holds only one chunk and the path that leads to it.
        """
        width = bucket(max(x.position + len(x.tokens) for x in self.branches), 128)
        size = _CHUNK if self.size > 2 * _SMALL_CHUNK else _SMALL_CHUNK
        slots = np.arange(width + size)
        caches, _ = model.empty_caches(len(slots), 0)
        path = slots[:0]  # the slots of the latest sequence
        for chunk in _chunks(self.branches, size):
            table = np.zeros((size, width), np.int32)
            tokens, rows, ends = np.zeros((3, size), np.int32)
            free = np.setdiff1d(slots, path, assume_unique=True)
            start = 0
            for row, branch in enumerate(chunk):
                new = slice(start, start + len(branch.tokens))
                path = np.concatenate([path[: branch.position], free[new]])
                table[row, : len(path)] = path
                tokens[new] = branch.tokens
                rows[new] = row
                ends[new] = np.arange(branch.position, len(path)) + 1
                start = new.stop
            hidden, caches = model.prefill_hidden(caches, tokens, BlockTable.of(table, rows, ends))
            yield np.asarray(hidden)[:start]


def _chunks(branches: Sequence[Branch], size: int) -> Iterator[list[Branch]]:
    """Cuts branches into chunks of `size` tokens. The last may have fewer."""
    chunk: list[Branch] = []
    room = size
    for position, tokens in branches:
        while len(tokens):
            piece, tokens = tokens[:room], tokens[room:]
            chunk.append(Branch(position, piece))
            position += len(piece)
            room -= len(piece)
            if not room:
                yield chunk
                chunk, room = [], size
    if chunk:
        yield chunk
