"""Measures a run's links as it starts, and chooses how its exchange uses them."""

import dataclasses
import logging
from collections.abc import Sequence

import jax

from sunformer.cluster import links
from sunformer.cluster.records import Attempt
from sunformer.cluster.routing import Load, best_plan, route_for
from sunformer.config.fields import Options
from sunformer.errors import UserError
from sunformer.ops import native
from sunformer.parallel import processes
from sunformer.parallel.route import Route
from sunformer.training.boost import Choices, allows
from sunformer.training.trainer import Trainer

_MOST_BLAMED = 5
_USUAL_SHARE_OF_PEAK = 0.6
_WORTH_COMPRESSING = 0.5  # of the compute. Overlap hides about that much
_TRANSPORTS = ("optimizer.transport", "optimizer.weight_transport")
log = logging.getLogger("sunformer")


def check_order(order: Sequence[int] | None) -> None:
    if order is None:
        return
    count = jax.process_count()
    if sorted(order) != list(range(count)):
        raise UserError(f"order must have each rank from 0 to {count - 1} once, got {list(order)}")


def choose(
    trainer: Trainer, attempt: Attempt, options: Options, chips: int | None = None
) -> tuple[Route | None, Choices]:
    """Probes the links, and returns the route and any compressed transports. All ranks call it.

    `chips` is the count of groups that a resumed run had.
    """
    route = Route(chips=chips) if chips and chips > 1 else None
    narrower = Choices()
    if options.probe and jax.process_count() > 1:
        measured, found = links.probe(), None
        if processes.is_rank_zero():
            found = _from_links(trainer, attempt, measured, options, chips)
        fields, narrower = processes.broadcast(found)
        route = Route(*fields)
    if options.order is not None:
        route = (route or Route())._replace(order=list(options.order))
    return route, narrower


def is_one_way(trainer: Trainer) -> bool:
    return trainer.optimizer.collective == "ring" and not trainer.config.optimizer.both_directions


def _from_links(
    trainer: Trainer,
    attempt: Attempt,
    measured: links.Links,
    options: Options,
    earlier_chips: int | None,
) -> tuple[Route, Choices]:
    config, mesh, load = trainer.config, trainer.sharding.layout.mesh, _step_load(trainer)
    # An accelerator's library has routes of its own, and the other axes leave no room for ours.
    is_ours = native.is_in_use() and mesh.per_replica == 1 and not mesh.fsdp
    is_open = config.optimizer.collective == "auto" and mesh.chips == 1 and options.order is None
    shape, one_way = trainer.sharding.mesh.devices.shape, is_one_way(trainer)
    if earlier_chips and mesh.chips == 1:
        shape, is_open = (earlier_chips, shape[1] // earlier_chips, *shape[2:]), False
    plan, chips = best_plan(measured, shape, load, one_way=one_way, may_group=is_ours and is_open)
    if options.order is not None:
        plan = dataclasses.replace(plan, order=list(options.order))
    plan.save(attempt.links)
    for sentence in links.blame(measured).sentences()[:_MOST_BLAMED]:
        log.warning("%s", sentence)
    if plan.order != sorted(plan.order) and options.order is None:
        log.info("Ranks take their places in the order %s, which avoids slow links", plan.order)
    if not is_ours:
        return Route(plan.order, chips), {}
    is_slow = plan.seconds > _WORTH_COMPRESSING * load.compute_seconds
    route = route_for(plan, chips, load)
    if config.optimizer.both_directions:  # which way a value goes would depend on the probe's noise
        route = route._replace(bucket_bytes=None)
    return route, _compressed_transports(trainer) if is_slow and route.overlap else {}


def _step_load(trainer: Trainer) -> Load:
    """Estimates the gradients' bytes and the seconds of compute in one step.

    For each token a weight takes about 2 FLOPs, and 4 more if it is trained.
    """
    every, weights = (
        sum(x.size for x in jax.tree.leaves(y.shapes))
        for y in (trainer.model_def, trainer.sharding)
    )
    tokens = trainer.loader.rows * trainer.loader.length
    flops = (2 * every + 4 * weights) * tokens / jax.process_count()
    seconds = flops / native.multiply_add_peak() if native.is_in_use() else 0
    return Load(4 * weights, seconds / _USUAL_SHARE_OF_PEAK)


def _compressed_transports(trainer: Trainer) -> Choices:
    """Returns the low-precision transports that the boost level allows on slow links."""
    config = trainer.config
    is_open = all(allows(config, x) for x in _TRANSPORTS) and trainer.optimizer.collective == "ring"
    if config.boost not in ("O2", "O3") or not is_open:
        return {}
    from_scratch = not (config.model.pretrained or config.model.module)
    return dict.fromkeys(
        _TRANSPORTS, "int8" if config.boost == "O3" and from_scratch else "bfloat16"
    )
