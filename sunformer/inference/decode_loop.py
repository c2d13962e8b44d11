"""The arguments that the host gives to each call of the device's decode loop."""

from typing import NamedTuple

import jax
import numpy as np

STEPS_AT_ONCE = 64
Numbers = np.ndarray | jax.Array


class SamplingRules(NamedTuple):
    """How tokens are chosen. What is None is left out of the compiled program."""

    settings: Numbers  # (3,): temperature, top-k and top-p, from ops/sampling.py
    min_p: Numbers | None = None
    repetition_penalty: Numbers | None = None
    is_seen: Numbers | None = None  # (rows, V): the tokens that the penalty applies to


class DecodeLoopArgs(NamedTuple):
    left: Numbers  # (rows,): how many more tokens each row may take
    draws: Numbers  # (STEPS_AT_ONCE, rows): uniform in [0, 1)
    rules: SamplingRules
    is_stop: Numbers  # (V,): whether each token ends a row
    steps: Numbers  # the loop ends after this many steps,
    min_live_rows: Numbers  # or once no more than this many rows are live
