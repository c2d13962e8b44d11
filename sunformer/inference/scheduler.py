"""Continuous batching: a row whose sequence ends is given to the next waiting prompt."""

import collections
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sunformer.inference.decode_loop import STEPS_AT_ONCE, DecodeLoopArgs, SamplingRules
from sunformer.inference.decoding import new_token_limit
from sunformer.inference.uncached import AnyDecoder
from sunformer.ops import sampling

_FEW_ROWS = 4  # the last ones go on in a smaller program
_TINY = 1e-37  # near the least float32


class Sampling(NamedTuple):
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float = 1.0

    def rules(self, sequences: Sequence[Sequence[int]], vocab_size: int) -> SamplingRules:
        """Returns the device's form of these settings, for rows with those tokens so far."""
        rules = SamplingRules(sampling.settings(self.temperature, self.top_k, self.top_p))
        if self.min_p:
            rules = rules._replace(min_p=np.array(max(self.min_p, _TINY), np.float32))
        if self.repetition_penalty != 1:
            penalty = np.array(self.repetition_penalty, np.float32)
            rules = rules._replace(repetition_penalty=penalty, is_seen=seen(sequences, vocab_size))
        return rules


def seen(sequences: Sequence[Sequence[int]], vocab_size: int) -> np.ndarray:
    """Returns whether each sequence has each token, (rows, V)."""
    counts = (np.bincount(np.array(x, int), minlength=vocab_size) for x in sequences)
    return np.stack([x[:vocab_size] > 0 for x in counts])


class Request:
    """A prompt, its budget of tokens and its random draws. Setting `left` to 0 ends it."""

    def __init__(self, prompt: np.ndarray, rng: np.random.Generator) -> None:
        self.prompt, self.rng = prompt, rng
        self.left = 0
        self.draws = np.zeros(0)


def sample_requests(
    decoder: AnyDecoder,
    requests: Sequence[Request],
    new_tokens: int,
    how: Sampling,
    stop_tokens: Collection[int] = (),
    steps: int = STEPS_AT_ONCE,
) -> Iterator[tuple[int, list[int]]]:
    """Yields a request's number and up to `steps` new tokens, until all requests have ended.

    It alternates a prefill of the newly admitted prompts with a decode loop over the running ones.
    """
    rows, model = len(decoder.tokens), decoder.model
    is_stop = np.isin(np.arange(model.tokenizer.size), list(stop_tokens))
    order = list(range(len(requests)))
    if model.architecture.encoder_layers:  # long sources have long outputs, so they start first
        order.sort(key=lambda number: -len(requests[number].prompt))
    waiting = collections.deque(order)
    running: dict[int, int] = {}  # each row's request
    while waiting or running:
        free = [row for row in range(rows) if row not in running][: len(waiting)]
        if admitted := {row: waiting.popleft() for row in free}:
            decoder.start({row: requests[n].prompt for row, n in admitted.items()}, new_tokens)
        for request in (requests[n] for n in admitted.values()):
            request.left = new_token_limit(model, request.prompt, new_tokens)
            request.draws = request.rng.random(request.left)
        running |= admitted

        size = _FEW_ROWS if len(running) <= _FEW_ROWS <= rows // 2 else rows
        left, draws = np.zeros(size, np.int32), np.zeros((STEPS_AT_ONCE, size), np.float32)
        for position, number in enumerate(running.values()):
            left[position] = requests[number].left
            next_draws = requests[number].draws[:STEPS_AT_ONCE]
            draws[: len(next_draws), position] = next_draws
        min_live_rows = _FEW_ROWS if size >= 2 * _FEW_ROWS else 0
        if waiting:  # prefill is faster in a batch, so decode until a quarter of the rows are free
            min_live_rows = rows * 3 // 4
        limits = np.array([steps, min_live_rows], np.int32)
        batch = [*running, *[0] * (size - len(running))]
        rules = how.rules([decoder.tokens[row] for row in batch], len(is_stop))
        new = decoder.sample(batch, DecodeLoopArgs(left, draws, rules, is_stop, *limits))
        for (row, number), tokens in zip(list(running.items()), new, strict=False):
            request = requests[number]
            request.left = 0 if is_stop[tokens[-1]] else request.left - len(tokens)
            request.draws = request.draws[len(tokens) :]
            yield number, tokens
            if not request.left:
                del running[row]
