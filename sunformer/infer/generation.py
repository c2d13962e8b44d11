"""From prompts to text."""

import functools
import itertools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sunformer.data.chat import Tools, chat_prompt
from sunformer.data.spelling import without_marks
from sunformer.data.tokenizers import Tokenizer
from sunformer.errors import UserError
from sunformer.infer.decoding import Decoder, beam_search, sampled
from sunformer.infer.model import Model

log = logging.getLogger("sunformer")

Prompt = str | list[dict[str, str]] | np.ndarray  # a text, a chat, or tokens
_ROWS = 16  # decoded at once, over all beams


class _Continuation:
    """One prompt's new text. It passes on only what no later token can change."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        before: np.ndarray,
        stop: Sequence[str | int],
        emit: Callable[[str], object],
    ) -> None:
        # Some tokenizers drop the space at the start of a text, so the prompt's end is decoded too.
        self._decode, self._tokens = tokenizer.decode, before[-8:].tolist()
        self._before, self._emit = self._decode(self._tokens), emit
        self._stop_texts = [x for x in stop if isinstance(x, str)]
        self._awaited = [*self._stop_texts, *tokenizer.rewritten]
        self._stop_tokens = {x for x in stop if not isinstance(x, str)}
        self.text, self.done, self.was_cut = "", False, False

    def add(self, token: int, is_last: bool) -> None:
        if self.done:
            return
        stopped = token in self._stop_tokens
        self._tokens += [] if stopped else [token]
        text = self._decode(self._tokens)
        text = text[sum(itertools.takewhile(bool, map(str.__eq__, self._before, text))) :]
        if ends := [text.index(x) for x in self._stop_texts if x in text]:
            text, stopped = text[: min(ends)], True
        self.done, self.was_cut = stopped or is_last, is_last and not stopped
        if not self.done:
            text = text.rstrip("\ufffd")  # a character of which more bytes are to come
            starts = (x[:size] for x in self._awaited for size in range(len(x)))
            text = text.removesuffix(max(filter(text.endswith, starts), key=len, default=""))
        if len(text) > len(self.text):
            self._emit(text[len(self.text) :])
            self.text = text


def generate(
    model: Model,
    prompts: Any,
    *,
    max_new_tokens: int = 64,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    beams: int = 1,
    stop: Sequence[str | int] = (),
    seed: int = 0,
    first_row: int = 0,
    on_text: Callable[[int, str], object] | None = None,
) -> Any:
    """The continuation of a prompt, or a list of them for a list of prompts.

    A prompt ends at the model's end-of-text or end-of-turn token, at `max_new_tokens`, or with a
    warning where the model's context is full.

    Args:
      model: a decoder or a T5, from `sunformer.load_model`.
      prompts: each is a text, or a chat as a list of `{"role": ..., "content": ...}`.
      temperature, top_k, top_p, seed: of sampling. A temperature of 0 is greedy.
      first_row: a prompt's draws follow from the seed and its number. These are counted from here,
        so a long list gives the same texts when it is passed in parts.
      beams: above 1, a beam search.
      stop: more texts or token ids that end a continuation, and are left out of it.
      on_text: called with a prompt's number and each new piece of its text. A beam search knows
        its text only at the end.
    """
    if not isinstance(model, Model):
        raise TypeError(f"model must come from sunformer.load_model, got {model!r:.80}")
    if model.task not in ("next_token", "seq2seq"):
        raise UserError(f"{model.stored.name} is a {model.task} model, and cannot generate text")
    _check(max_new_tokens, temperature, top_k, top_p, beams, seed, first_row)
    single = isinstance(prompts, str) or any(isinstance(x, dict) for x in prompts[:1])
    encoded = [encode_prompt(model, prompt) for prompt in ([prompts] if single else prompts)]
    stop = [
        *filter(lambda x: x != "", [stop] if isinstance(stop, str) else stop),
        *model.stop_tokens,
    ]

    texts: list[_Continuation] = []
    rows = max(min(len(encoded), _ROWS, 2 * _ROWS // beams), 1)
    for first in range(0, len(encoded), rows):
        numbers = range(first, min(first + rows, len(encoded)))
        filler = [encoded[first]] * (
            rows - len(numbers)
        )  # so that the last batch has the same shape
        decoder = Decoder(model, encoded[first : numbers.stop] + filler, max_new_tokens, beams)
        for number in numbers:
            before = encoded[number][: 0 if model.task == "seq2seq" else None]
            emit = functools.partial(on_text or (lambda *_: None), number)
            texts.append(_Continuation(model.tokenizer, before, stop, emit))

        batch = list(zip(texts[first:], decoder.limits, strict=False))
        if beams > 1:
            found = beam_search(decoder, {x for x in stop if not isinstance(x, str)})
            for (text, limit), tokens in zip(batch, found, strict=False):
                for count, token in enumerate(tokens, start=1):
                    text.add(token, count == limit)
        else:
            rngs = [np.random.default_rng([seed, first_row + first + row]) for row in range(rows)]
            for count, tokens in enumerate(
                sampled(decoder, rngs, temperature, top_k, top_p), start=1
            ):
                for (text, limit), token in zip(batch, tokens, strict=False):
                    text.add(token, count == limit)
                if all(text.done for text, _ in batch):
                    break
        if any(text.was_cut and limit < max_new_tokens for text, limit in batch):
            log.warning(
                "Stopped early: the model's context of %d is full", model.architecture.context
            )
    return texts[0].text if single else [text.text for text in texts]


def _check(
    new_tokens: int,
    temperature: float,
    top_k: int | None,
    top_p: float | None,
    beams: int,
    seed: int,
    row: int,
) -> None:
    faults = {
        f"max_new_tokens must be positive, got {new_tokens}": new_tokens < 1,
        f"temperature must be 0 or more, got {temperature}": not 0 <= temperature < math.inf,
        f"top_k must be positive, got {top_k}": top_k is not None and top_k < 1,
        f"top_p must be above 0 and at most 1, got {top_p}": top_p is not None
        and not 0 < top_p <= 1,
        f"beams must be positive, got {beams}": beams < 1,
        f"seed must be 0 or more, got {seed}": seed < 0,
        f"first_row must be 0 or more, got {row}": row < 0,
        "a beam search does not sample; leave the temperature at 0": beams > 1 and temperature,
        "top_k and top_p need a temperature above 0": (top_k or top_p) and not temperature,
    }
    if fault := next((message for message, applies in faults.items() if applies), None):
        raise UserError(fault)


def encode_prompt(model: Model, prompt: Prompt, tools: Tools = None) -> np.ndarray:
    tokenizer = model.tokenizer
    if not isinstance(prompt, str):
        return prompt if isinstance(prompt, np.ndarray) else chat_prompt(tokenizer, prompt, tools)
    if prompt != prompt.encode(errors="replace").decode():
        raise UserError("the prompt is not valid Unicode; pass it as UTF-8")
    suffix = tokenizer.suffix if model.task == "seq2seq" else []
    bare = without_marks(tokenizer, tokenizer.encode(prompt), at_end=bool(suffix))
    tokens = [*tokenizer.prefix, *bare.tolist(), *suffix]
    if not tokens and "bos" not in tokenizer.marks:
        raise UserError("the prompt is empty, and this model has no token to start from")
    return np.array(tokens or [tokenizer.marks["bos"]])


def free_run(
    model: Model, prompt: list[int], count: int, seed: int, temperature: float
) -> list[int]:
    """`count` sampled tokens. Whenever the window is full, it goes on from the later half."""
    tokens, rng, kept = list(prompt), np.random.default_rng(seed), -(-model.seq_len // 2)
    while (left := len(prompt) + count - len(tokens)) > 0:
        decoder = Decoder(model, [np.array(tokens[-kept:])], min(left, kept))
        tokens += [token for (token,) in sampled(decoder, [rng], temperature)]
    return tokens[len(prompt) :]
