"""What the host asks of the device's decoding loop, each time that it hands over."""

from typing import NamedTuple

import jax
import numpy as np

STEPS_AT_ONCE = 64
Numbers = np.ndarray | jax.Array


class DecodeLoopArgs(NamedTuple):
    left: Numbers  # (rows,): how many more each may take
    draws: Numbers  # (STEPS_AT_ONCE, rows)
    settings: Numbers  # of ops/sampling.py
    is_stop: Numbers  # a flag for each token
    steps: Numbers  # the loop ends after so many,
    min_live_rows: Numbers  # or when only so many rows go on
