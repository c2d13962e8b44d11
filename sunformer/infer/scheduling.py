"""Samples many prompts on a few rows. A row that ends gives its place to the next prompt."""

import collections
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sunformer.infer.decoding import Decoder, limit_of
from sunformer.infer.turns import STEPS_AT_ONCE, Turn
from sunformer.ops import sampling


class Sampling(NamedTuple):
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None


class Request:
    """A prompt, and what has been drawn for it. Its reader may set `left` to 0 to end it."""

    def __init__(self, prompt: np.ndarray, rng: np.random.Generator) -> None:
        self.prompt, self.rng = prompt, rng
        self.left, self.draws = 0, np.zeros(0)


def sampled(
    decoder: Decoder,
    requests: Sequence[Request],
    new_tokens: int,
    how: Sampling,
    stop_tokens: Collection[int] = (),
    steps: int = STEPS_AT_ONCE,
) -> Iterator[tuple[int, list[int]]]:
    """A request's number and its next tokens, at most `steps` at a time. A stop token ends it."""
    rows, model = len(decoder.tokens), decoder.model
    is_stop = np.isin(np.arange(model.tokenizer.size), list(stop_tokens))
    waiting, seated = collections.deque(range(len(requests))), dict[int, int]()
    while waiting or seated:
        free = [row for row in range(rows) if row not in seated][: len(waiting)]
        if arrivals := {row: waiting.popleft() for row in free}:
            decoder.start({row: requests[n].prompt for row, n in arrivals.items()}, new_tokens)
        for request in (requests[n] for n in arrivals.values()):
            request.left = limit_of(model, request.prompt, new_tokens)
            request.draws = request.rng.random(request.left)
        seated |= arrivals

        left, draws = np.zeros(rows, np.int32), np.zeros((STEPS_AT_ONCE, rows), np.float32)
        for row, number in seated.items():
            left[row], own = requests[number].left, requests[number].draws[:STEPS_AT_ONCE]
            draws[: len(own), row] = own
        # Prompts are read faster together, so the device goes on until a quarter of the rows wait.
        ends = np.int32([steps, rows - -(-rows // 4) if waiting else 0])
        turn = Turn(decoder.last_tokens(), left, draws, sampling.settings(*how), is_stop, *ends)
        new = decoder.sample(turn)
        for row, number in list(seated.items()):
            request, tokens = requests[number], new[row]
            request.left = 0 if is_stop[tokens[-1]] else request.left - len(tokens)
            request.draws = request.draws[len(tokens) :]
            yield number, tokens
            if not request.left:
                del seated[row]
