"""Tokenizes a prompt with two answers, as texts or as chats, into what they share and the rest."""

import re

import numpy as np

from sunformer.data.chat import chat_tokens, require_tool_support
from sunformer.data.encoding import Encoder
from sunformer.data.messages import Messages
from sunformer.data.readers import Notes
from sunformer.data.records import Record, cell_chat, cell_text
from sunformer.errors import UserError

_SPELLED_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")  # as in a CSV


def preference_tokens(
    record: Record, encoder: Encoder, notes: Notes
) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """Returns the tokens that both answers start with, prompt included, and the rest of each.

    The answers are the record's two kept `columns`. Each is cut to fit `encoder.seq_len` with its
    prompt. Returns None if one is empty, or if they are the same.
    """
    first, second = (_with_answer(record, column) for column in record.columns)
    if not (_has_answer(first) and _has_answer(second)):
        return None
    if first.text[:-1] != second.text[:-1]:
        raise UserError("the answers must be two texts, or chats that differ only in the last turn")
    one, other = (_tokens(x, encoder, notes) for x in (first, second))
    shorter = min(len(one), len(other))
    if np.array_equal(one, other) or shorter < 2:
        return None
    differences = np.flatnonzero(one[:shorter] != other[:shorter])
    shared = int(differences[0]) if len(differences) else shorter - 1
    if not shared:
        return None

    # A long pair loses the start of its prompt, down to half of the length, and then its ends.
    size = encoder.seq_len + 1
    excess = max(len(one), len(other)) - size
    if excess > 0:
        notes[f"pairs of answers were cut, to fit {encoder.seq_len} tokens with their prompt"] += 1
    dropped = max(min(excess, shared - size // 2), 0)
    lead = min(len(encoder.prefix), shared - dropped - 1)  # such as BOS, which stays
    prefix = encoder.join(one[:lead], one[lead + dropped : shared])
    return prefix, one[shared : size + dropped], other[shared : size + dropped]


def _with_answer(record: Record, column: str) -> Record:
    """Returns the record's prompt with the answer in one of its kept `columns`.

    If both are texts, the answer is the target. Otherwise the text becomes a chat that ends in
    the answer. An answer that is a whole chat has its prompt in it already.
    """
    cell = record.columns[column]
    if isinstance(cell, list | dict) and cell != []:
        answer = cell_chat([cell] if isinstance(cell, dict) else cell, "")
    else:
        text = cell_text(column, None if cell == [] else cell)
        if _SPELLED_CHAT.match(text):
            raise UserError(f"column {column!r} has a chat inside a string; save it as JSON Lines")
        if isinstance(record.text, str):
            return record._replace(target=text)
        answer = [{"role": "assistant", "content": text}]
    prompt = record.text
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if answer[0]["role"] != "assistant" and answer[-1]["role"] == "assistant":
        _require_prompt_in(answer, prompt, column)
    if answer[0]["role"] == "user":  # a whole chat, which may leave out only the system's turn
        prompt = [message for message in prompt[:1] if message["role"] == "system"]
    elif answer[0]["role"] == "system":
        prompt = []
    return record._replace(text=[*prompt, *answer], target=None)


def _require_prompt_in(chat: Messages, prompt: Messages, column: str) -> None:
    """Refuses a whole chat that lacks what the user says in its prompt, which would be lost."""
    said = {message["content"].strip() for message in chat}
    if any(x["role"] == "user" and x["content"].strip() not in {"", *said} for x in prompt):
        raise UserError(
            f"column {column!r} has a whole chat that lacks some of the prompt; keep only the "
            "answer there, or set text_column=chosen to go without the prompt"
        )


def _has_answer(record: Record) -> bool:
    if isinstance(record.text, str):
        return bool((record.target or "").strip())
    last = record.text[-1]
    if last["role"] != "assistant":
        raise UserError(
            f"an answer must end with the assistant's turn, and not the {last['role']}'s"
        )
    return bool(last["content"].strip() or "tool_calls" in last)


def _tokens(record: Record, encoder: Encoder, notes: Notes) -> np.ndarray:
    """Tokenizes a prompt with its answer, up to the end of the text or of the turn."""
    if isinstance(record.text, str):
        ((prompt, answer),) = encoder.tokens([record], notes, continues=True)
        return encoder.join(encoder.prefix, prompt, answer, encoder.missing_end(answer))
    require_tool_support(encoder.tokenizer, record.text, record.tools)
    chats = chat_tokens(encoder.tokenizer, record.text, record.tools, encoder.date, last_only=True)
    return chats[0].tokens
