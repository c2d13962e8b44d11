"""Samples many prompts on a few rows. A row that ends gives its place to the next prompt."""

import collections
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sunformer.inference.decode_loop import STEPS_AT_ONCE, DecodeLoopArgs
from sunformer.inference.decoding import new_token_limit
from sunformer.inference.uncached import AnyDecoder
from sunformer.ops import sampling

_FEW_ROWS = 4  # the last ones go on in a smaller program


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
    decoder: AnyDecoder,
    requests: Sequence[Request],
    new_tokens: int,
    how: Sampling,
    stop_tokens: Collection[int] = (),
    steps: int = STEPS_AT_ONCE,
) -> Iterator[tuple[int, list[int]]]:
    """A request's number and its next tokens, at most `steps` at a time. A stop token ends it."""
    rows, model = len(decoder.tokens), decoder.model
    is_stop = np.isin(np.arange(model.tokenizer.size), list(stop_tokens))
    order = list(range(len(requests)))
    if (
        model.architecture.encoder_layers
    ):  # long sources have long outputs, which should not be the last
        order.sort(key=lambda number: -len(requests[number].prompt))
    waiting, running = collections.deque(order), dict[int, int]()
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
            left[position], own = requests[number].left, requests[number].draws[:STEPS_AT_ONCE]
            draws[: len(own), position] = own
        # Prompts are read faster together, so the device goes on until a quarter of the rows wait.
        min_live_rows = rows * 3 // 4 if waiting else _FEW_ROWS * (size >= 2 * _FEW_ROWS)
        args = DecodeLoopArgs(
            left,
            draws,
            sampling.settings(*how),
            is_stop,
            *np.array([steps, min_live_rows], np.int32),
        )
        new = decoder.sample([*running, *[0] * (size - len(running))], args)
        for (row, number), tokens in zip(list(running.items()), new, strict=False):
            request = requests[number]
            request.left = 0 if is_stop[tokens[-1]] else request.left - len(tokens)
            request.draws = request.draws[len(tokens) :]
            yield number, tokens
            if not request.left:
                del running[row]
