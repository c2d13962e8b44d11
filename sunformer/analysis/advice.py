"""What a run's history suggests doing, in plain words."""

import collections
from collections.abc import Iterator

import numpy as np

from sunformer.analysis.history import REPEATED, History, Ranks
from sunformer.cluster.links import blame
from sunformer.cluster.planning import Plan

_NOTABLE = 0.15  # of a step, or of the run
_SHORT_SECONDS = 300  # a run in which starting is bound to dominate
_MOST_SKIPPED = 0.02  # of the steps
_LOCAL_STEPS, _WORTH_LOCAL_STEPS = 24, 1.3  # times as fast
_OUTER_SHARE_OF_BYTES = 0.15  # of float32's
_PAUSES = {
    "saving": "Raise checkpoint.every, or move the workdir to a faster disk.",
    "evaluating": "Raise train.eval_every, or use less validation data.",
    REPEATED: "Lower checkpoint.every, so that a fault undoes less.",
}


def advise(history: History) -> list[str]:
    advice = [
        *_faults(history),
        *(_steps(history.ranks) if history.ranks else ()),
        *_local_steps(history),
        *(_links(history.plan) if history.plan else ()),
        *_wall_clock(history),
        *_training(history),
    ]
    return advice or ["Nothing stands out."]


def _faults(history: History) -> Iterator[str]:
    left_out = {x["place"] for x in history.events if x["event"] == "left out"}
    for place, count in collections.Counter(x["place"] for x in history.faults).most_common():
        if place in left_out:
            faults = "1 fault" if count == 1 else f"{count} faults"
            yield f"After {faults}, {place} was left out. Check it before you use it again."
        elif place and count > 1:
            yield f"There were {count} faults on {place}. Check it, and what else runs there."
    if history.events and history.events[-1]["event"] == "gave up" and not history.summary:
        yield "The launcher ran out of restarts. Mend the faults below, and launch again to resume."


def _steps(ranks: Ranks) -> Iterator[str]:
    """Yields advice on stragglers, or if there are none on slow input and communication."""
    step = ranks.seconds.sum(1).mean()
    has_straggler = False
    cures = {"compute": "other work, or a throttled processor", "input": "a slow disk or mount"}
    for part, cure in cures.items():
        seconds = ranks.part(part)
        excess = seconds.max() - np.quantile(seconds, 0.5, method="lower")
        if excess > _NOTABLE * step and (ranks.timed or part == "input"):
            rank = list(ranks.statuses)[seconds.argmax()]
            has_straggler = True
            yield (
                f"Rank {rank} spends {1e3 * excess:,.0f} ms a step longer in {part} than the "
                f"others, and they wait for it. Look for {cure} on {ranks.statuses[rank].host}."
            )
    if has_straggler:
        return
    # The host's own times count input that a running step hides.
    if (share := ranks.share("input")) > (_NOTABLE if ranks.timed else 0.5):
        yield (
            f"Input takes {share:.0%} of a step. Raise train.batch_size or train.log_every, or "
            "keep the data on a local disk."
        )
    if (share := ranks.share("waiting", "transfer")) > 2 * _NOTABLE:
        yield (
            f"Communication takes {share:.0%} of a step. A larger train.batch_size or fewer "
            "devices would lower that, and int8 as optimizer.transport and weight_transport "
            "sends a quarter of the bytes. "
            "Devices that share a core also wait for each other."
        )


def _local_steps(history: History) -> Iterator[str]:
    """Yields the predicted gain of local steps, for processes that their links hold up."""
    ranks, settings = history.ranks, history.settings
    if not ranks or len(ranks.statuses) < 2 or settings.get("optimizer.local_steps"):
        return
    step = ranks.seconds.sum(1).mean()
    sending = history.plan.seconds if history.plan else 0  # of float32
    # The slowest rank waits for no other, so its wait is the links'.
    waiting = (ranks.part("waiting") + ranks.part("transfer")).min() if ranks.timed else sending
    exchange = max(sending, waiting) * _OUTER_SHARE_OF_BYTES / _LOCAL_STEPS
    predicted = max(step - waiting, exchange)
    if 0 < waiting < step and step > _WORTH_LOCAL_STEPS * predicted:
        yield (
            f"With optimizer.local_steps={_LOCAL_STEPS}, a step is predicted to be "
            f"{step / predicted:.1f} times as fast. The processes would then exchange their "
            "weights now and then, which changes the mathematics and may cost some loss."
        )


def _links(plan: Plan) -> Iterator[str]:
    if slow := blame(plan.links).sentences():
        avoided = plan.seconds < plan.default_seconds
        yield " ".join(slow[:5]) + (
            " The planned order works round that, but have the network checked."
            if avoided
            else " No other order of the ranks is clearly faster."
        )


def _wall_clock(history: History) -> Iterator[str]:
    if 0 < sum(history.seconds.values()) < _SHORT_SECONDS and history.share("compiling") > _NOTABLE:
        yield "This run is short, so starting and compiling weigh heavily on its goodput."
    for use, cure in _PAUSES.items():
        if (share := history.share(use)) > _NOTABLE:
            yield f"{share:.0%} of the time went on {use}. {cure}"


def _training(history: History) -> Iterator[str]:
    if not history.metrics:
        return
    last = history.metrics[-1]
    skipped = last.get("skipped_steps", 0)
    if skipped > max(_MOST_SKIPPED * last["step"], 5):
        yield (
            f"{skipped} of {last['step']} steps were skipped for overflow. `sunformer calibrate` "
            "finds the layers that need a wider format."
        )
    trained = [x for x in history.metrics if x["step"]]  # step 0 has no checkpoint
    losses = {x["step"]: x["val_loss"] for x in trained if x.get("val_loss") is not None}
    best = min(losses, key=losses.__getitem__, default=None)
    if losses and losses[max(losses)] > 1.02 * losses[best]:
        yield (
            f"The validation loss was lowest at step {best}, and has risen since. That checkpoint "
            "is kept; try fewer steps, more data or model.dropout."
        )
