"""The autotuner: times the kernel settings on a config's shapes, and caches the winners."""

import dataclasses
import logging
from typing import NamedTuple

import jax

from sunformer.config.fields import Config
from sunformer.config.files import updated
from sunformer.ops import native
from sunformer.parallel import processes
from sunformer.perf.caches import TuningEntry
from sunformer.perf.machine import core_count
from sunformer.perf.timing import alternate
from sunformer.precision.policy import columns
from sunformer.training import boost
from sunformer.training.boost import Choices
from sunformer.training.trainer import Trainer
from sunformer.tuning.candidates import CONTESTS, Contest

_ROUNDS = 5
_MIN_SPEEDUP = 1.03  # anything less may be noise, and the default stays
log = logging.getLogger("sunformer")


class Tuned(NamedTuple):
    """The result of tuning: the winners, all the times, and the path of the cache entry."""

    choices: Choices
    milliseconds: dict[str, dict[str, float]]  # by contest and candidate
    cache: str


def choose(trainer: Trainer) -> Choices:
    """Returns the cached winners for the open settings. O3 tunes if need be; O0 takes none."""
    if trainer.config.boost == "O0" or not trainer.model_def.architecture:
        return {}
    cached = processes.broadcast(_entry(trainer).read(_check))
    if cached is None and trainer.config.boost == "O3":
        return tune(trainer).choices
    return cached or {}


def tune(trainer: Trainer) -> Tuned:
    """Runs each contest and caches the winners. All processes must call it; rank 0 decides."""
    milliseconds = {}
    choices: Choices = {}
    for name, contest in CONTESTS.items():
        winner, milliseconds[name] = _run_contest(name, contest, trainer)
        choices |= processes.broadcast(winner)
    entry = _entry(trainer)
    if processes.is_rank_zero():
        entry.write(choices)
    return Tuned(choices, milliseconds, str(entry.path))


def _run_contest(name: str, contest: Contest, default: Trainer) -> tuple[Choices, dict[str, float]]:
    """Times a contest's candidates. Returns the winner, and each candidate's milliseconds."""
    candidates = {
        ", ".join(f"{field.rpartition('.')[2]}={value}" for field, value in each.items()): each
        for each in contest.candidates(default)
        if all(boost.allows(default.config, field, value) for field, value in each.items())
    }
    if not candidates:
        return {}, {}
    candidates = {"default": {}} | candidates
    calls = {
        label: contest.prepare(default.with_choices(each)) for label, each in candidates.items()
    }
    # Processes must make the same calls, so with several of them a turn is exactly one.
    turn = 0.05 if jax.process_count() == 1 else 0
    timings = alternate(calls, _ROUNDS, turn_seconds=turn, settle_seconds=0)
    speedups = {label: x.speedup_over(timings["default"]) for label, x in timings.items()}
    best = max(speedups, key=speedups.__getitem__)
    if speedups[best] < _MIN_SPEEDUP:
        best = "default"
    rows = (
        (label, str(timing), f"{speedups[label]:.2f}×", "kept" if label == best else "")
        for label, timing in timings.items()
    )
    log.info("%s\n", columns([(name, "ms", "speed", ""), *rows]))
    return candidates[best], {label: 1e3 * x.seconds for label, x in timings.items()}


def _entry(trainer: Trainer) -> TuningEntry:
    """Returns the cache entry, keyed by all that decides which settings are fastest."""
    config = trainer.config
    return TuningEntry(
        {
            "device": jax.local_devices()[0].device_kind,
            "cores": core_count(),
            "instruction_set": native.library() and native.instruction_set(),
            "model": dataclasses.asdict(trainer.model_def.transformer),
            "shape": [trainer.loader.micro_batch_rows, trainer.loader.length],
            "mesh": [jax.process_count(), *trainer.sharding.mesh.devices.shape],
            "policy": trainer.model_def.policy.to_json() | {"scales": {}},
            "kernels": dataclasses.asdict(config.kernels),
            "collective": config.optimizer.collective,
        }
    )


def _check(choices: Choices) -> None:
    """Raises ValueError unless cached choices are valid values of tuned settings."""
    if unknown := [x for x in choices if not x.startswith(("kernels.", "optimizer.bucket_"))]:
        raise ValueError(f"{unknown[0]} is not tuned")
    updated(Config(), choices)  # which checks their types
    if any(isinstance(x, int) and x < 1 for x in choices.values()):
        raise ValueError("a size is not positive")
