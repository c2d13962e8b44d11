"""`sunformer.score`: the log-likelihood that a language model gives to continuations."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, overload

import numpy as np

from sunformer.data.chat import Tools, render_prompt
from sunformer.data.spelling import continued, without_special_tokens
from sunformer.errors import UserError
from sunformer.files import JsonObject, PathName, valid_text
from sunformer.inference.decoding import decoder_prompt
from sunformer.inference.generation import (
    check_chat_arguments,
    encode_prompt,
    is_chat,
    with_template,
)
from sunformer.inference.log_probs import TokenPair, TokenScores, score_tokens
from sunformer.inference.model import Model, load_model

Pairs = Iterable[Sequence[Any]]  # each has a context and a continuation


@overload
def score(
    model: Model | PathName, pairs: Pairs, *, per_token: Literal[False] = False, **arguments: Any
) -> np.ndarray: ...
@overload
def score(
    model: Model | PathName, pairs: Pairs, *, per_token: Literal[True], **arguments: Any
) -> list[TokenScores]: ...
def score(  # type: ignore[misc]
    model: Model | PathName,
    pairs: Pairs,
    *,
    per_token: bool = False,
    template: str | None = None,
    tools: Tools = None,
    chat_template_kwargs: JsonObject | None = None,
) -> np.ndarray | list[TokenScores]:
    """Returns the log-probability of each (context, continuation), as (N,) float64.

    It is the sum over the continuation's tokens, with no end token. A prefix that pairs share is
    computed once, so pass them in one call.

    Args:
      model: a decoder or a T5: from `sunformer.load_model`, or its name.
      pairs: a context is a text or a chat, as for `generate`, and a continuation is a text. Spaces
        at a text's end count as the continuation's. Or both are token ids, to which none is added.
      per_token: returns a list, with the `tokens`, `logprobs` and `is_greedy` of each continuation.
      template, tools, chat_template_kwargs: as for `generate`.
    """
    model = model if isinstance(model, Model) else load_model(model)
    if not model.architecture.generates:
        raise UserError(f"{model.source.name} is a {model.task.name} model, and cannot score text")
    encoded = []
    for number, pair in enumerate(pairs):
        try:
            if isinstance(pair, str | dict) or not np.iterable(pair) or len(pair) != 2:
                raise UserError(f"must be a (context, continuation), got {pair!r:.60}")
            context, continuation = pair
            check_chat_arguments([context], tools, chat_template_kwargs)
            if is_chat(context) and isinstance(continuation, str):
                chat = with_template(model, context, template)
                text = render_prompt(model.tokenizer, chat, tools, chat_template_kwargs)  # type: ignore[arg-type]
                tokens = _encode_pair(model, text, continuation, of_chat=True)
            elif isinstance(context, str) and isinstance(continuation, str):
                tokens = _encode_pair(model, *_texts(model, context, continuation, template))
            else:
                tokens = _token_ids(model, context), _token_ids(model, continuation)
            _check_lengths(model, *tokens)
        except UserError as error:
            raise UserError(f"pairs[{number}]: {error}") from None
        encoded.append(tokens)
    scores = score_tokens(model, encoded)
    return scores if per_token else np.array([x.logprobs.sum() for x in scores])


def _texts(model: Model, context: str, continuation: str, template: str | None) -> tuple[str, str]:
    """Fills the template, and moves the context's last spaces: a word's token begins with its own.

    A template's own spaces stay where the training had them.
    """
    prompt = str(with_template(model, context, template))
    spaces = context[len(context.rstrip(" ")) :]
    if continuation and prompt.endswith(context) and not model.architecture.encoder_layers:
        return prompt.removesuffix(spaces), spaces + continuation
    return prompt, continuation


def _encode_pair(model: Model, prompt: str, continuation: str, of_chat: bool = False) -> TokenPair:
    """Tokenizes a prompt and its continuation as training does. A chat has its special tokens."""
    tokenizer = model.tokenizer
    if prompt + continuation != valid_text(prompt + continuation):
        raise UserError("the text is not valid Unicode; pass it as UTF-8")
    if model.architecture.encoder_layers:
        source = tokenizer.encode(prompt) if of_chat else encode_prompt(model, prompt)
        return source, tokenizer.encode(continuation)
    alone, joined = tokenizer.encode(prompt), tokenizer.encode(prompt + continuation)
    context, tokens = continued(tokenizer, continuation, alone, joined)
    if not of_chat:
        bare = without_special_tokens(tokenizer, context, at_end=False)
        context = np.array([*tokenizer.prefix, *bare.tolist()], int)
    return context if len(context) else np.array([start_token(model)]), tokens


def start_token(model: Model) -> int:
    """Returns the token that stands for an empty context: the start of a text, or else its end."""
    special_ids = model.tokenizer.special_ids
    token = special_ids.get("bos", special_ids.get("eos"))
    if token is None:
        raise UserError("the context is empty, and this model has no token to start from")
    return token


def _token_ids(model: Model, given: object) -> np.ndarray:
    tokens = np.asarray(given)
    if tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
        raise UserError(
            f"must be a text or a chat with a text, or two lists of token ids; got {given!r:.60}"
        )
    vocab_size = model.architecture.vocab_size
    if tokens.size and not 0 <= tokens.min() <= tokens.max() < vocab_size:
        raise UserError(f"token ids must be from 0 to {vocab_size - 1}")
    return tokens.astype(np.int32)


def _check_lengths(model: Model, context: np.ndarray, continuation: np.ndarray) -> None:
    if not len(context):
        raise UserError("the context has no tokens; begin it with the model's start token")
    limit = model.architecture.context
    length = max(len(context), len(decoder_prompt(model, context)) + len(continuation) - 1)
    if limit and length > limit:
        raise UserError(
            f"it has {len(context)} and {len(continuation)} tokens, and the model's context is "
            f"{limit}; shorten it, or use sunformer.evaluate for a long text"
        )
