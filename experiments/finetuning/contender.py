"""What runs in a contender's process. It imports neither JAX nor PyTorch, whose memory counts."""

import time
from collections.abc import Callable
from typing import NamedTuple

from experiments.processes import status_bytes


class Contender(NamedTuple):
    turn: Callable[[], float]  # takes some steps, and gives their tokens without padding
    loss: Callable[[], float] | None = None  # on the validation data


_own: list[Contender] = []


def start(make: Callable[[], Contender]) -> None:
    _own.append(make())


def turn() -> float:
    """Tokens a second."""
    began = time.perf_counter()
    return _own[0].turn() / (time.perf_counter() - began)


def finish() -> dict[str, float]:
    loss = {"loss": _own[0].loss()} if _own[0].loss else {}
    return loss | {"peak": status_bytes("VmHWM")}
