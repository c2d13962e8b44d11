"""Draws a short continuation from a model."""

from collections.abc import Sequence

import jax
import numpy as np

from sunformer.models.gpt import GPT


def sample(
    model: GPT, prompt: Sequence[int], count: int, *, vocab_size: int, seed: int, temperature: float
) -> list[int]:
    """`count` tokens below `vocab_size`. Past the model's context, each sees the latest window."""
    logits_at = jax.jit(lambda model, window, at: model(window)[0, at, :vocab_size])
    rng, tokens = np.random.default_rng(seed), list(prompt)
    for _ in range(count):
        recent = np.array(tokens[-model.seq_len :], np.int32)
        window = np.pad(recent, (0, model.seq_len - len(recent)))[None]  # the future is hidden
        logits = np.asarray(logits_at(model, window, len(recent) - 1))
        tokens.append(int(np.argmax(logits / temperature + rng.gumbel(size=vocab_size))))
    return tokens[len(prompt) :]
