"""Incremental detokenization, with stop tokens, stop texts and streaming."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from sunformer.inference.decode_loop import STEPS_AT_ONCE
from sunformer.inference.decoding import new_token_limit
from sunformer.inference.model import Model

_STOP_CHECK_INTERVAL = 4  # tokens, where only a text can show that a row has ended


class Continuation:
    """The text generated for one prompt. It streams only what no later token can change."""

    def __init__(
        self,
        model: Model,
        prompt: np.ndarray,
        new_tokens: int,
        stop: Sequence[str | int] = (),
        emit: Callable[[str], object] | None = None,
    ) -> None:
        self._decode = model.tokenizer.decode
        self._emit = emit
        # Some tokenizers drop the space at the start of a text, so the prompt's end is decoded too.
        self._tokens = [] if model.architecture.encoder_layers else prompt[-8:].tolist()
        self._prompt_text = self._decode(self._tokens)
        self._left = new_token_limit(model, prompt, new_tokens)
        stop = [stop] if isinstance(stop, str) else stop
        self._stop_texts = [x for x in stop if isinstance(x, str) and x]
        self.stop_tokens = {x for x in stop if not isinstance(x, str)} | model.stop_tokens
        self._awaited = [*self._stop_texts, *model.tokenizer.rewritten]
        self._is_short_of_room = self._left < new_tokens
        self.tokens_at_once = _STOP_CHECK_INTERVAL if self._stop_texts else STEPS_AT_ONCE
        if emit:
            self.tokens_at_once = 1
        self.text = ""
        self.tokens: list[int] = []  # all that were chosen, up to and with what stopped them
        self.done = self.filled_the_context = False

    def add(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            if self.done:
                return
            self._left -= 1
            self.tokens.append(token)
            stopped = token in self.stop_tokens
            if not stopped:
                self._tokens.append(token)
            if stopped or not self._left or self._emit or self._stop_texts:
                self._update(stopped)

    def _update(self, stopped: bool) -> None:
        text = self._decode(self._tokens)
        common_prefix = sum(itertools.takewhile(bool, map(str.__eq__, self._prompt_text, text)))
        text = text[common_prefix:]
        if ends := [text.index(x) for x in self._stop_texts if x in text]:
            text, stopped = text[: min(ends)], True
        self.done = stopped or not self._left
        self.filled_the_context = self.done and not stopped and self._is_short_of_room
        if not self.done:
            text = text.rstrip("\ufffd")  # a character of which more bytes are to come
            starts = (x[:size] for x in self._awaited for size in range(len(x)))
            text = text.removesuffix(max(filter(text.endswith, starts), key=len, default=""))
        if len(text) > len(self.text):
            if self._emit:
                self._emit(text[len(self.text) :])
            self.text = text
