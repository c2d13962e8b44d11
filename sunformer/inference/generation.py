"""Text generation: greedy, sampled with temperature, top-k, top-p and min-p, or by beams."""

import functools
import itertools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypedDict

import numpy as np

from sunformer.data import templates
from sunformer.data.chat import Tools, chat_prompt
from sunformer.data.spelling import without_special_tokens
from sunformer.errors import UserError, argument
from sunformer.files import JsonObject
from sunformer.inference.beam_search import beam_search
from sunformer.inference.continuation import Continuation
from sunformer.inference.decoding import bucket
from sunformer.inference.log_probs import score_tokens
from sunformer.inference.model import Model
from sunformer.inference.scheduler import Request, Sampling, sample_requests
from sunformer.inference.uncached import AnyDecoder, make_decoder

log = logging.getLogger("sunformer")

Prompt = str | list[JsonObject] | np.ndarray  # a text, a chat, or tokens
_MAX_ROWS = 16  # decoded at once, over all beams


class Search(TypedDict, total=False):
    """The arguments of `generate` that choose its text."""

    max_new_tokens: int
    temperature: float
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float
    beams: int
    seed: int
    stop: Sequence[str | int]


class Generation(NamedTuple):
    """A continuation with its log-probabilities, from `generate(..., logprobs=True)`."""

    text: str
    tokens: list[int]  # all that were chosen, with the stop that `text` leaves out
    logprobs: list[float]  # the model's own for each, before any penalty, temperature or filter


def generate(
    model: Model,
    prompts: Any,
    *,
    template: str | None = None,
    tools: Tools = None,
    chat_template_kwargs: JsonObject | None = None,
    max_new_tokens: int = 64,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float = 1.0,
    beams: int = 1,
    stop: Sequence[str | int] = (),
    seed: int = 0,
    first_row: int = 0,
    logprobs: bool = False,
    on_text: Callable[[int, str], object] | None = None,
) -> Any:
    """Returns the continuation of a prompt, or a list of them for a list of prompts.

    A prompt ends at the model's end-of-text or end-of-turn token, at `max_new_tokens`, or with a
    warning where the model's context is full.

    Args:
      model: a decoder or a T5, from `sunformer.load_model`.
      prompts: each is a text, or a chat as a list of `{"role": ..., "content": ...}`.
      template: each text is put into it. The default is the training's, and "{text}" is none. A
        chat goes through the tokenizer's chat template alone, as in training.
      tools: the JSON schemas of the functions that a chat may call.
      chat_template_kwargs: the chat template's own variables, such as `enable_thinking`.
      temperature, top_k, top_p, min_p, seed: of sampling. A temperature of 0 is greedy.
      repetition_penalty: above 1, makes the tokens of the prompt and the continuation less likely.
      first_row: a prompt's draws follow from the seed and its number. These are counted from here,
        so a long list gives the same texts when it is passed in parts, but for rounding.
      beams: above 1, a beam search.
      stop: more texts or token ids that end a continuation, and are left out of it.
      logprobs: in place of each text, returns its `text`, `tokens` and their `logprobs`.
      on_text: called with a prompt's number and each new piece of its text. A beam search knows
        its text only at the end.
    """
    sampling = Sampling(temperature, top_k, top_p, min_p, repetition_penalty)
    check_arguments(model, max_new_tokens, sampling, beams, seed, first_row)
    single = isinstance(prompts, str) or any(isinstance(x, dict) for x in prompts[:1])
    prompts = [prompts] if single else prompts
    check_chat_arguments(prompts, tools, chat_template_kwargs)
    filled = [with_template(model, prompt, template) for prompt in prompts]
    encoded = [encode_prompt(model, prompt, tools, chat_template_kwargs) for prompt in filled]
    texts = [
        Continuation(model, prompt, max_new_tokens, stop, on_text and functools.partial(on_text, n))
        for n, prompt in enumerate(encoded)
    ]
    # A power of two, so that a few programs serve any number of prompts.
    rows = max(min(bucket(len(encoded), 1), _MAX_ROWS, 2 * _MAX_ROWS // beams), 1)
    if beams > 1:
        for first in range(0, len(encoded), rows):
            part, stops = encoded[first : first + rows], texts[0].stop_tokens
            sequences = beam_search(
                model, part, max_new_tokens, beams, stops, rows, repetition_penalty
            )
            for text, tokens in zip(texts[first:], sequences, strict=False):
                text.add(tokens)
    elif encoded:
        rngs = (np.random.default_rng([seed, first_row + n]) for n in itertools.count())
        decoder = make_decoder(model, encoded, max_new_tokens, rows)
        sample_continuations(
            decoder, list(map(Request, encoded, rngs)), texts, max_new_tokens, sampling
        )
    warn_if_cut(model, texts)
    results = _with_logprobs(model, encoded, texts) if logprobs else [x.text for x in texts]
    return results[0] if single else results


def _with_logprobs(
    model: Model, prompts: Sequence[np.ndarray], texts: Sequence[Continuation]
) -> list[Generation]:
    """Scores the chosen tokens in one more pass, which serves every kind of search and model."""
    pairs = [(prompt, np.array(x.tokens)) for prompt, x in zip(prompts, texts, strict=True)]
    scores = zip(texts, score_tokens(model, pairs), strict=True)
    return [Generation(x.text, x.tokens, scored.logprobs.tolist()) for x, scored in scores]


def sample_continuations(
    decoder: AnyDecoder,
    requests: Sequence[Request],
    texts: Sequence[Continuation],
    new_tokens: int,
    sampling: Sampling,
) -> None:
    """Samples each request's tokens into its text. All texts must have the same stops."""
    stops, steps = texts[0].stop_tokens, texts[0].tokens_at_once
    for number, tokens in sample_requests(decoder, requests, new_tokens, sampling, stops, steps):
        texts[number].add(tokens)
        if texts[number].done:
            requests[number].left = 0


def warn_if_cut(model: Model, texts: Sequence[Continuation]) -> None:
    if any(text.filled_the_context for text in texts):
        log.warning("Stopped early: the model's context of %d is full", model.architecture.context)


def check_arguments(
    model: Model, new_tokens: int, sampling: Sampling, beams: int, seed: int, row: int
) -> None:
    """Refuses a model that cannot generate, or an invalid argument of `generate`."""
    if not isinstance(model, Model):
        raise TypeError(f"model must come from sunformer.load_model, got {model!r:.80}")
    if not model.architecture.generates:
        raise UserError(
            f"{model.source.name} is a {model.task.name} model, and cannot generate text"
        )
    temperature, top_k, top_p, min_p, penalty = sampling
    faults = {
        f"max_new_tokens must be positive, got {new_tokens}": new_tokens < 1,
        f"temperature must be 0 or more, got {temperature}": not 0 <= temperature < math.inf,
        f"top_k must be positive, got {top_k}": top_k is not None and top_k < 1,
        f"top_p must be above 0 and at most 1, got {top_p}": top_p is not None
        and not 0 < top_p <= 1,
        f"min_p must be from 0 to 1, got {min_p}": not 0 <= (min_p or 0) <= 1,
        f"repetition_penalty must be above 0, and 1 for none; got {penalty}": not 0 < penalty < 1e9,
        f"beams must be positive, got {beams}": beams < 1,
        f"seed must be 0 or more, got {seed}": seed < 0,
        f"first_row must be 0 or more, got {row}": row < 0,
        "a beam search does not sample; leave the temperature at 0": beams > 1 and temperature,
        "top_k and top_p need a temperature above 0": (top_k or top_p) and not temperature,
        "min_p needs a temperature above 0": min_p and not temperature,
    }
    if fault := next((message for message, applies in faults.items() if applies), None):
        raise UserError(fault)


def check_chat_arguments(prompts: Sequence[object], tools: object, variables: object) -> None:
    """Refuses tools or a chat template's variables of the wrong kind, or for what is no chat."""
    if tools and not (isinstance(tools, list) and all(isinstance(x, dict) for x in tools)):
        raise UserError(f"{argument('tools')} must be a list of JSON schemas, got {tools!r:.60}")
    if variables and not isinstance(variables, dict):
        raise UserError(
            f"{argument('chat_template_kwargs')} must map names to values, got {variables!r:.60}"
        )
    if (tools or variables) and not all(map(is_chat, prompts)):
        name = argument("tools" if tools else "chat_template_kwargs")
        raise UserError(f"{name} is for a chat, and not for a text or tokens")


def is_chat(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(x, dict) for x in prompt[:1])


def with_template(model: Model, prompt: Prompt, template: str | None) -> Prompt:
    """Puts a text into `template`, or into the training's. Chats and tokens stay as they are."""
    usage = model.source.usage
    if template is not None:
        templates.check_template(template, argument("template"))
    if not isinstance(prompt, str):
        if template not in (None, templates.TEXT):
            raise UserError(f"{argument('template')} is for texts, and not for a chat or tokens")
        return prompt
    template = template or usage.template
    fields = templates.fields(template)
    columns = [name for name in fields if templates.looks_like_a_name(name)]
    if templates.TEXT in template:
        columns = ["text", *(name for name in columns if name != usage.text_column)]
    columns = columns or fields  # a column may have any name
    if len(columns) != 1:
        raise UserError(
            f"the template {template!r} reads the columns {', '.join(columns)}, and a prompt is "
            f"one text; use predict, or fill it in yourself and pass {argument('template')}="
            f"'{templates.TEXT}'"
        )
    return templates.fill(template, dict.fromkeys([*columns, usage.text_column or "text"], prompt))


def encode_prompt(
    model: Model, prompt: Prompt, tools: Tools = None, variables: JsonObject | None = None
) -> np.ndarray:
    """Tokenizes a text with its special tokens, or a chat by its template. Tokens pass through."""
    tokenizer = model.tokenizer
    if isinstance(prompt, np.ndarray):
        return prompt
    if not isinstance(prompt, str):
        return chat_prompt(tokenizer, prompt, tools, variables)
    if prompt != prompt.encode(errors="replace").decode():
        raise UserError("the prompt is not valid Unicode; pass it as UTF-8")
    suffix = tokenizer.suffix if model.architecture.encoder_layers else []
    bare = without_special_tokens(tokenizer, tokenizer.encode(prompt), at_end=bool(suffix))
    tokens = [*tokenizer.prefix, *bare.tolist(), *suffix]
    if not tokens and "bos" not in tokenizer.special_ids:
        raise UserError("the prompt is empty, and this model has no token to start from")
    return np.array(tokens or [tokenizer.special_ids["bos"]])


def free_run(
    model: Model, prompt: list[int], count: int, seed: int, temperature: float
) -> list[int]:
    """Samples `count` tokens, past any stop. A full window slides on to its later half."""
    tokens = list(prompt)
    rng = np.random.default_rng(seed)
    half = (model.seq_len + 1) // 2
    end = len(prompt) + count
    while len(tokens) < end:
        request = Request(np.array(tokens[-half:]), rng)
        new_tokens = min(end - len(tokens), half)
        decoder = make_decoder(model, [request.prompt], new_tokens, rows=1)
        for _, new in sample_requests(decoder, [request], new_tokens, Sampling(temperature)):
            tokens += new
    return tokens[len(prompt) :]
