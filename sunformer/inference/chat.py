"""Multi-turn chat. By prefix caching, each turn prefills only what the KV cache lacks."""

import functools
import logging
from collections.abc import Callable
from typing import Unpack

import numpy as np

from sunformer.data.chat import Tools, chat_prompt
from sunformer.errors import UserError, argument
from sunformer.files import JsonObject
from sunformer.inference.continuation import Continuation
from sunformer.inference.decoding import new_token_limit
from sunformer.inference.generation import (
    Search,
    check_arguments,
    check_chat_arguments,
    sample_continuations,
    warn_if_cut,
)
from sunformer.inference.model import Model
from sunformer.inference.scheduler import Request, Sampling
from sunformer.inference.uncached import AnyDecoder, make_decoder

log = logging.getLogger("sunformer")

_MIN_SLOTS = 2048  # they double whenever the chat outgrows them


class Chat:
    def __init__(
        self,
        model: Model,
        tools: Tools = None,
        chat_template_kwargs: JsonObject | None = None,
        **search: Unpack[Search],
    ) -> None:
        if search["beams"] > 1:
            raise UserError(f"a chat that goes on has no beam search; drop {argument('beams')}")
        self._model = model
        self._new_tokens = search["max_new_tokens"]
        self._stop = search["stop"]
        self._sampling = Sampling(
            search["temperature"],
            search["top_k"],
            search["top_p"],
            search.get("min_p"),
            search.get("repetition_penalty", 1.0),
        )
        check_arguments(model, self._new_tokens, self._sampling, 1, search["seed"], 0)
        check_chat_arguments([], tools, chat_template_kwargs)
        self._encode = functools.partial(
            chat_prompt, model.tokenizer, tools=tools, variables=chat_template_kwargs
        )
        self._encode([{"role": "user", "content": "Hello"}])  # needs a template that takes those
        self._rng = np.random.default_rng(search["seed"])
        self._messages: list[dict[str, str]] = []
        self._decoder: AnyDecoder | None = None

    def reply(self, said: str, emit: Callable[[str], object]) -> None:
        """Streams the reply to `said` through `emit`. A refused turn leaves the chat as it was."""
        if said != said.encode(errors="replace").decode():
            raise UserError("that is not valid Unicode; type it in UTF-8")
        messages, prompt = self._fit_to_context(
            [*self._messages, {"role": "user", "content": said}]
        )
        model, new_tokens = self._model, self._new_tokens
        needed = len(prompt) + new_token_limit(model, prompt, new_tokens)
        if (
            self._decoder is None
            or needed - 1 > self._decoder.width
            or model.architecture.encoder_layers
        ):
            slots = max(_MIN_SLOTS, 1 << needed.bit_length())
            self._decoder = make_decoder(model, [prompt], slots - len(prompt), rows=1)
        text = Continuation(model, prompt, new_tokens, self._stop, emit)
        sample_continuations(
            self._decoder, [Request(prompt, self._rng)], [text], new_tokens, self._sampling
        )
        warn_if_cut(model, [text])
        self._messages = [*messages, {"role": "assistant", "content": text.text}]

    def _fit_to_context(
        self, messages: list[dict[str, str]]
    ) -> tuple[list[dict[str, str]], np.ndarray]:
        """Drops old turns until the reply has room, and returns the rest and their tokens.

        Half of the turns go at once, since the rest must be prefilled again.
        """
        prompt = self._encode(messages)
        context = self._model.architecture.context
        if not context or len(messages) == 1:
            return messages, prompt
        if len(prompt) + min(self._new_tokens, context // 2) <= context:
            return messages, prompt
        # Raises if the last turn alone is too long.
        new_token_limit(self._model, self._encode(messages[-1:]), 1)
        log.warning("The context of %d is full, so the oldest turns are forgotten", context)
        turns = len(messages) // 2
        return self._fit_to_context(messages[2 * ((turns + 1) // 2) :])
