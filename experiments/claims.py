"""The thesis's claims as we read them, each with its measure, its threshold and its test.

A result counts only if it was measured after its claim was written here: a stored section has the
commit that it ran at. Every test is two-sided.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from numpy.typing import ArrayLike

from experiments.findings import Claim, gain, within

_RATIO = functools.partial(gain, even=1, margin=0.05)
_COUNTED_RATIO = functools.partial(_RATIO, exact=True)
_LOSS_SAVED = functools.partial(gain, even=0, margin=0.005)


def _limit(size: float, exact: bool = False) -> Callable[[str, str, ArrayLike], Claim]:
    return functools.partial(within, limit=size, exact=exact)


class Stated(NamedTuple):
    text: str
    measure: str  # with braces for the sizes that the form sets
    test: Callable[[str, str, ArrayLike], Claim]

    def judge(self, samples: ArrayLike, **sizes: object) -> Claim:
        return self.test(self.text, self.measure.format(**sizes), samples)


FUSION_SPEED = Stated(
    "Fusion speeds up attention", "speed over unfused, at length {length:,}", _RATIO
)
FUSION_TRAFFIC = Stated(
    "Fusion cuts main-memory traffic", "unfused bytes over fused there, as counted", _COUNTED_RATIO
)
COARSE = Stated("Coarse fusion suits short sequences", "speed over fine, at {length:,}", _RATIO)
FINE = Stated("Fine fusion suits long ones", "speed over coarse, at {length:,}", _RATIO)
EXACT = Stated(
    "Fused attention equals the standard method",
    "float32's error against float64",
    _limit(1e-5, exact=True),
)
STABLE = Stated("It is stable", "the same with scores 100 times as large", _limit(1e-3, exact=True))

ACCURACY = Stated(
    "A format per layer keeps the accuracy", "float16's loss over float32's", _limit(0.01)
)
SCALING = Stated(
    "Loss scaling rescues narrow gradients", "loss saved, with e4m3 gradients", _LOSS_SAVED
)
PER_LAYER = Stated(
    "A scale per layer beats one global scale",
    "loss saved, with e4m3 gradients, {where}",
    _LOSS_SAVED,
)
NARROW_SPEED = Stated(
    "Mixed precision speeds up training", "int8's speed over float32, at width {width}", _RATIO
)
CURE = Stated(
    "A format per layer cures what no scale can",
    "share of Flan-T5's steps skipped in float16, less that once calibrated",
    functools.partial(gain, even=0, margin=0.05),
)
TRACKING = Stated("That policy tracks float32", "relative gap in validation loss", _limit(0.02))

STATE = Stated(
    "The parallel optimizer saves memory",
    "replicated state over the ring's, on 2 devices",
    _COUNTED_RATIO,
)
DECAY = Stated("Decoupled weight decay trains better", "loss saved over {other}", _LOSS_SAVED)
# The thesis's ring joins separate memories, and its links between chips are the slower ones.
RING = Stated(
    "The ring speeds up a step", "speed over replicated, on 4 hosts with links of 1 Gbit/s", _RATIO
)
OVERLAP = RING._replace(measure="the same, sending while it computes")
TWO_LEVELS = Stated(
    "Two levels beat one ring",
    "speed on 2 groups of 2 hosts behind an uplink of 250 Mbit/s",
    _RATIO,
)

TIME_TO_LOSS = Stated(
    "Together the methods train faster", "speed to a validation loss of {target}", _RATIO
)
MEMORY = Stated("Together they need less memory", "the baseline's over theirs", _COUNTED_RATIO)
