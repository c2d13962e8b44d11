"""Measures a run's links as it starts, and chooses how its exchange uses them."""

import dataclasses
import logging
from collections.abc import Sequence

import jax

from sunformer.cluster import links
from sunformer.cluster.records import Attempt
from sunformer.cluster.routing import Load, best_plan, pipeline_bucket_bytes, route_for
from sunformer.config.fields import Options
from sunformer.errors import UserError
from sunformer.ops import native
from sunformer.parallel import channels, processes
from sunformer.parallel.exchange import NETWORK_BUCKET_BYTES
from sunformer.parallel.route import Route
from sunformer.perf.machine import core_count
from sunformer.precision import costs
from sunformer.training.boost import Choices, allows
from sunformer.training.trainer import Trainer

_MOST_BLAMED = 5
_CORE_FLOPS = 6e10  # a usual core's in float32. It is not measured, so that equal runs choose alike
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
    # With local steps, no link is worth the probe's traffic.
    is_shared = jax.process_count() > 1 and not trainer.config.optimizer.local_steps
    if is_shared and options.probe:
        measured, found = links.probe(), None
        if processes.is_rank_zero():
            found = _from_links(trainer, attempt, measured, options, chips)
        fields, narrower = processes.broadcast(found)
        route = Route(*fields)
    elif is_shared and _is_ours(trainer):
        size = pipeline_bucket_bytes(_step_load(trainer), jax.process_count(), chips or 1)
        size = processes.broadcast(size)  # another host may have other cores
        route = Route(chips=chips or 1, bucket_bytes=size, overlap=bool(size))
    if route and route.overlap and not channels.are_usable():
        route = route._replace(overlap=False)
    if options.order is not None:
        route = (route or Route())._replace(order=list(options.order))
    return route, narrower


def is_one_way(trainer: Trainer) -> bool:
    return trainer.optimizer.collective == "ring" and not trainer.config.optimizer.both_directions


def _is_ours(trainer: Trainer) -> bool:
    """Returns whether we choose the route: an accelerator's library or another axis would not."""
    mesh = trainer.sharding.layout.mesh
    return native.is_in_use() and mesh.per_replica == 1 and not mesh.fsdp


def _from_links(
    trainer: Trainer,
    attempt: Attempt,
    measured: links.Links,
    options: Options,
    earlier_chips: int | None,
) -> tuple[Route, Choices]:
    config, mesh, load = trainer.config, trainer.sharding.layout.mesh, _step_load(trainer)
    is_ours = _is_ours(trainer)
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
    is_large = load.size >= NETWORK_BUCKET_BYTES
    route = route_for(plan, chips, load)
    if config.optimizer.both_directions and not route.overlap:
        # Which way a value goes would depend on the probe's noise.
        route = route._replace(bucket_bytes=None)
    return route, _compressed_transports(trainer) if is_slow and is_large else {}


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
    formats = {x.forward or "float32" for x in trainer.model_def.formats.values()}
    speed = core_count() * _CORE_FLOPS * max(map(costs.speed, {*formats, "float32"}))
    return Load(4 * weights, flops / speed)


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
