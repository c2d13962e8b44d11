"""A run's optimizer: reduce, check for overflow, clip, update rule, master weights, cast."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import jax
import optax

from sunformer.config.fields import Config, OptimizerConfig, overlap_refusal
from sunformer.errors import UserError
from sunformer.models.sharding import Layout
from sunformer.parallel import channels
from sunformer.parallel.axes import DATA, EXPERT, GROUP, SEQUENCE, TENSOR
from sunformer.parallel.buckets import Transport, format_of
from sunformer.parallel.collectives import Ring, TimedRing
from sunformer.parallel.exchange import (
    COLLECTIVES,
    AnyCollective,
    Block,
    Exchange,
    Presharded,
    make_exchange,
)
from sunformer.parallel.optimizer import RingOptimizer, sharded_optimizer
from sunformer.parallel.route import Route
from sunformer.parallel.timestamps import timestamp, untimed
from sunformer.plugins import load_plugin
from sunformer.precision.formats import Format
from sunformer.precision.master import with_policy
from sunformer.precision.policy import Policy, layer_of
from sunformer.precision.rules import ScalingRule
from sunformer.precision.scaling import LossScaling, choose_mode, with_loss_scaling
from sunformer.training.averaging import with_ema
from sunformer.training.groups import decays_of, with_rate_multipliers
from sunformer.training.update_rules import ELEMENTWISE, SLICEABLE, checked, update_rule


@dataclasses.dataclass(frozen=True)
class Optimizer:
    transformation: RingOptimizer  # all of it, for use inside the mapped step
    scaling: LossScaling  # what it runs on each device's shards
    exchange: Exchange
    collective: str  # the name that "auto" came to
    schedule: optax.Schedule | None  # of the steps that were not skipped; None for a user's own
    elementwise: bool  # whether that is known without a probe
    sliceable: bool  # the same, for running on slices of the weights
    keeps_masters: bool  # of float32 weights too, since their updates are sent rounded


def make_optimizer(
    config: Config,
    layout: Layout,
    policy: Policy,
    formats: Mapping[str, Format],
    branches: Sequence[str],
    *,
    inner: optax.GradientTransformation | None = None,
    rule: ScalingRule | None = None,
    markers: bool | None = None,
    timed: bool = False,
    route: Route | None = None,
) -> Optimizer:
    """Builds the optimizer for a model with these formats by layer and these residual branches.

    Args:
      inner, rule: replace the config's update rule and its scaling rule.
      markers: whether the model marks its branches. By default it does where there are scales to
        apply or underflow to measure.
      timed: whether the exchange emits timestamps.
    """
    settings, precision = config.optimizer, config.precision
    elementwise = inner is None and settings.name in ELEMENTWISE
    sliceable = inner is None and settings.name in SLICEABLE
    if inner is None:
        inner, schedule = update_rule(config, decays_of(settings, list(layout.shapes)))
    else:
        inner, schedule = checked(inner, "optimizer"), None
    inner = with_rate_multipliers(inner, settings, list(layout.shapes))
    if settings.ema_decay:
        inner = with_ema(inner, settings.ema_decay)
    mode: str = precision.loss_scale
    mode = choose_mode(formats, branches) if mode == "auto" else mode
    if markers is None:
        markers = mode == "layer" or any(x.scaled_dtype for x in formats.values())
    if rule is None and precision.rule:
        rule = load_plugin("precision.rule", precision.rule, "init", "update")
    exchange = dataclasses.replace(
        choose_exchange(config, layout, route or Route(), timed),
        **transports(settings, policy, layout),  # type: ignore[arg-type]
        turn=functools.partial(_layer_index, {layer: n for n, layer in enumerate(formats)}),
        blocks={name: _block(layout, name) for name in layout.shapes},
        # With split weights, StateSharding refuses any rule that cannot run on slices.
        sliceable=sliceable or splits_weights(layout),
    )
    masters = _keeps_masters(exchange, layout)
    scaling = with_loss_scaling(
        with_policy(inner, policy, layers=formats, keep_masters=masters),
        mode,
        branches=branches if markers else (),
        policy=policy,
        rule=rule,
    )
    transformation = sharded_optimizer(exchange, scaling, settings.max_grad_norm or None)
    collective = collective_name(settings, layout.mesh.data or 1)
    schedule = schedule and jax.jit(schedule)  # or each of its operations is compiled for the log
    return Optimizer(
        transformation, scaling, exchange, collective, schedule, elementwise, sliceable, masters
    )


def _block(layout: Layout, name: str) -> Block:
    shape = layout.block_shape(name)
    for cut in layout.cuts[name]:
        if cut.axis == TENSOR:  # the expert axis cuts a stack between its matrices
            return Block(shape, TENSOR, cut.dimension - len(shape))
    return Block(shape)


def splits_weights(layout: Layout) -> bool:
    return (layout.mesh.fsdp and layout.mesh.data != 1) or any(layout.cuts.values())


def collective_name(settings: OptimizerConfig, devices: int) -> str:
    """Resolves "auto", by the measurements in docs/benchmarks.md."""
    if settings.collective != "auto":
        return settings.collective
    if devices == 1:
        return "replicated"
    return "ring" if _is_on_gloo() else "xla"


def _is_on_gloo() -> bool:
    return jax.default_backend() == "cpu" and jax.process_count() > 1


def transports(settings: OptimizerConfig, policy: Policy, layout: Layout) -> dict[str, Transport]:
    """Returns functions from a parameter's name to its gradient's and update's wire formats.

    The format of its layer in the policy comes first, and then the config's.
    """

    def format(field: str, name: str) -> str:
        asked = getattr(policy.format(layer_of(name)), field) or getattr(settings, field)
        return "float32" if asked == "auto" or layout.mesh.data == 1 else asked

    return {x: functools.partial(format, x) for x in ("transport", "weight_transport")}


def _layer_index(layers: Mapping[str, int], name: str) -> int:
    return layers.get(layer_of(name), len(layers))


def rounds_updates(weight_transport: Transport, layout: Layout) -> bool:
    return any(format_of(weight_transport, *x) != "float32" for x in layout.shapes.items())


def _keeps_masters(exchange: Exchange, layout: Layout) -> bool:
    rounds = rounds_updates(exchange.weight_transport, layout)
    if rounds and (layout.mesh.fsdp or exchange.collective is None):
        raise UserError(
            "weight_transport narrows the updates that devices gather, and with mesh.fsdp or "
            "optimizer.collective=replicated they gather none; leave it unset"
        )
    return rounds


def choose_exchange(config: Config, layout: Layout, route: Route, timed: bool) -> Exchange:
    """Builds the gradient exchange: its collective, its bucket size and whether it overlaps."""
    settings, mesh = config.optimizer, layout.mesh
    name = collective_name(settings, mesh.data or 1)
    wanted = route.overlap if settings.overlap is None else settings.overlap
    overlaps = wanted and mesh.data != 1 and not overlap_refusal(config, mesh)
    is_staged = overlaps and channels.are_usable()  # and then timed from the host
    collective: str | AnyCollective = name
    if name == "ring":  # beside the compute, its hops would not be passed in one order
        ring = TimedRing if timed and jax.process_count() > 1 and not overlaps else Ring
        duplex = _is_on_gloo() and not (route.fast or is_staged)
        collective = ring(None, settings.both_directions, duplex=duplex, unrolled=is_staged)
    elif name not in COLLECTIVES:
        if ":" not in name:
            raise UserError(
                f"optimizer.collective must be auto, {', '.join(COLLECTIVES)} or module:name; "
                f"got {name!r}"
            )
        collective = load_collective(name)
    axis_name = GROUP if settings.local_steps else DATA
    bucket_bytes = settings.bucket_bytes or route.bucket_bytes
    exchange = make_exchange(axis_name, collective, bucket_bytes, "float32")
    if exchange.stateful and (mesh.fsdp or settings.offload or settings.overlap):
        raise UserError(
            f"optimizer.collective={name} keeps state, which cannot go with mesh.fsdp, "
            "optimizer.offload or optimizer.overlap; leave those unset"
        )
    if exchange.stateful:
        overlaps = is_staged = False
    exchange = dataclasses.replace(
        exchange,
        others=tuple(axis for axis in (EXPERT, SEQUENCE, TENSOR) if getattr(mesh, axis) > 1),
        copies=layout.copies,
        timestamp=timestamp if timed and not is_staged else untimed,
        overlaps=overlaps,
    )
    return Presharded(**vars(exchange)) if mesh.fsdp and mesh.data != 1 else exchange


def load_collective(reference: str) -> AnyCollective:
    """Imports a user's collective or whole exchange, by its `module:name`."""
    found = load_plugin("optimizer.collective", reference)
    is_whole = hasattr(found, "all_reduce") and not hasattr(found, "reduce_scatter")
    methods = ("init", "all_reduce") if is_whole else ("reduce_scatter", "all_gather")
    return load_plugin("optimizer.collective", reference, *methods)
