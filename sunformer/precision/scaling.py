"""Dynamic loss scaling as an optax transformation, with one scale per residual branch."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sunformer.errors import UserError
from sunformer.ops.amax import amax
from sunformer.ops.clip_and_skip import ClipAndSkip, with_clip_and_skip
from sunformer.precision.formats import SHORT_RANGE, Format
from sunformer.precision.markers import Layout, Scales
from sunformer.precision.master import find_state, find_states, upcast
from sunformer.precision.observers import (
    BINS,
    GLOBAL,
    LAYER_BINS,
    LEAST_HEADROOM,
    MARKER_BINS,
    SLOTS,
    Slot,
    reports_fault,
)
from sunformer.precision.policy import Policy, is_matmul, rule_line
from sunformer.precision.rules import HeadroomRule, ScaleStatistics, ScalingRule
from sunformer.trees import OptState, Params, Tree

MODES = ("auto", "none", "global", "layer")
LOG2_FLOOR, LOG2_START, LOG2_CEILING = -16, 10, 32


class LossScaleState(NamedTuple):
    """The state of loss scaling. Per-scale arrays hold the global scale, then the branches."""

    inner_state: OptState
    log2_scales: jax.Array
    rule_state: OptState
    overflows: jax.Array  # per scale, so far
    flushed: jax.Array  # per scale, in the last step
    overflowed: jax.Array  # per scale: in the last step's backward pass
    forward_fault: jax.Array  # per scale: the last loss was not finite, and that began here
    skipped_steps: jax.Array
    skipped_in_a_row: jax.Array


class LossScaling(ClipAndSkip):
    """An optax transformation that can also read its state, wherever that lies in a larger one."""

    layout: Layout

    @property
    def mode(self) -> str:
        return self.layout.mode

    def scales(self, state: OptState) -> Scales:
        """Returns the current scales, to pass to `sunformer.value_and_grad`'s function."""
        if any(find_states(x, LossScaleState) for x in find_states(state, optax.MultiStepsState)):
            raise ValueError(
                "optax.MultiSteps would drop the statistics of all but the last micro-batch: put "
                "it inside with_loss_scaling, or sum grads and stats yourself and call update once"
            )
        values = _power_of_two(scaling_state(state).log2_scales)
        return Scales(jnp.broadcast_to(values[:, None], (len(values), SLOTS)), self.layout)

    def metrics(self, state: OptState) -> dict[str, dict[str, jax.Array]]:
        """Returns `scale`, `overflows` so far and the last step's `flushed` share, by branch."""
        scaling = scaling_state(state)
        columns = {
            "scale": _effective_scales(scaling),
            "overflows": scaling.overflows,
            "flushed": scaling.flushed,
        }
        return {k: dict(zip(self.layout.names(), x, strict=True)) for k, x in columns.items()}

    def explain(self, state: OptState) -> str | None:
        """Returns why the last step was skipped, or None. Call it outside `jit`."""
        scaling, names = scaling_state(state), np.array(self.layout.names())
        forward, backward = np.asarray(scaling.forward_fault), np.asarray(scaling.overflowed)
        if not scaling.skipped_in_a_row:
            return None
        if forward[1:].any():
            name = str(names[1:][forward[1:]][0])
            advice = "which no loss scale can cure; compute it in a wider format"
            if name in dict(self.layout.branches):  # a stack's layers have no paths of their own
                advice += f", as with the policy rule {rule_line(name, compute='float32')}"
            return f"forward overflow in {name}, {advice}"
        if forward[0]:
            return "forward overflow outside the marked branches, which no loss scale can cure"
        if backward[1:].any():
            return f"backward overflow in {', '.join(names[1:][backward[1:]])}"
        return "backward overflow" + (" outside the marked branches" if len(names) > 1 else "")


def scaling_state(state: OptState) -> LossScaleState:
    """Returns the `LossScaleState` in `state`, less its inner state and any device axes."""
    scaling = find_state(state, LossScaleState)._replace(inner_state=None)
    return jax.tree.map(lambda x: x[(0,) * scaling.skipped_steps.ndim], scaling)  # all are equal


def blank_stats(state: OptState) -> np.ndarray | None:
    """Returns statistics of all zeros, or None if `state` has no loss scaling in it."""
    states = find_states(state, LossScaleState)
    return np.zeros((states[0].overflows.shape[-1], SLOTS), np.float32) if states else None


def _power_of_two(log2_scales: jax.Array) -> jax.Array:
    """Returns 2**floor(log2_scales) exactly, which `exp2` does not promise."""
    exponent = jnp.floor(log2_scales).astype(jnp.int32) + 127
    return jax.lax.bitcast_convert_type(exponent << 23, jnp.float32)


def _effective_scales(state: LossScaleState) -> jax.Array:
    values = _power_of_two(state.log2_scales)
    return values.at[1:].multiply(values[0])


def choose_mode(formats: Mapping[str, Format], branches: Iterable[str]) -> str:
    """Returns the mode of loss scaling that "auto" means for a model's resolved policy.

    No scaling if every gradient has float32's range. A scale per branch if branches hold all the
    others, and a global scale if not, since only that protects the residual stream.
    """
    if not any(format.scaled_dtype for format in formats.values()):
        return "none"
    short = (  # a rule for matmuls also matches norms and the like, which have none
        layer
        for layer, format in formats.items()
        if (format.scaled_dtype if is_matmul(layer) else format.gradients) in SHORT_RANGE
    )
    inside = tuple(f"{name}/" for name in branches)
    return "layer" if all(f"{layer}/".startswith(inside) for layer in short) else "global"


def _mode_for(policy: Policy, has_branches: bool) -> str:
    """Returns the mode that "auto" means from the policy alone, where the layers are unknown."""
    plain = Policy(policy.preset)
    alone = (Policy(rules={"*": formats}) for formats in policy.rules.values())
    if plain.format("residual").scaled_dtype:
        return "global"
    if any(x.format("linear").scaled_dtype for x in (plain, *alone)):
        return "layer" if has_branches else "global"
    return "none"


def _layout(
    mode: str, branches: Iterable[str] | Mapping[str, int], policy: Policy | None
) -> Layout:
    if mode not in MODES:
        raise ValueError(f"mode must be one of {', '.join(MODES)}; got {mode!r}")
    if isinstance(branches, str):
        raise TypeError(f"branches must be a list of names, got the string {branches!r}")
    sizes = tuple(
        branches.items() if isinstance(branches, Mapping) else ((n, None) for n in branches)
    )
    if any(size is not None and size < 1 for _, size in sizes):
        raise ValueError(f"a stack of branches needs a positive count, got {dict(sizes)}")
    if mode == "auto":
        mode = _mode_for(policy or Policy("float16"), bool(sizes))
    if mode == "layer" and not sizes:
        raise ValueError(
            "per-layer scaling needs markers: name the model's branches, and wrap each in "
            "sunformer.branch; or use mode='global', which needs no change to the model"
        )
    layout = Layout(mode, sizes)
    if len(set(layout.names())) < len(layout.names()):
        raise ValueError(f"branches need distinct names, other than {GLOBAL!r}; got {dict(sizes)}")
    return layout


def _decode_statistics(stats: jax.Array, overflowed: jax.Array) -> ScaleStatistics:
    bins = LEAST_HEADROOM + jnp.arange(BINS, dtype=jnp.float32)
    by_layers, by_markers = (
        jnp.where(stats[:, first : first + BINS] > 0, bins[None], jnp.inf).min(1)
        for first in (LAYER_BINS, MARKER_BINS)
    )
    headroom = jnp.where(by_layers < jnp.inf, by_layers, by_markers)
    sampled = stats[:, Slot.SAMPLED]
    flushed = stats[:, Slot.FLUSHED] / jnp.where(sampled > 0, sampled, 1)
    return ScaleStatistics(overflowed, headroom, flushed)


def with_loss_scaling(
    inner: optax.GradientTransformation,
    mode: str = "auto",
    *,
    branches: Iterable[str] | Mapping[str, int] = (),
    policy: Policy | None = None,
    rule: ScalingRule | None = None,
) -> LossScaling:
    """Adds dynamic loss scaling to `inner`, and skips steps with a non-finite loss or gradient.

    Get gradients from `sunformer.value_and_grad`, and pass on its statistics:
    `update(grads, state, params, stats=stats)`. `inner` sees true gradients. A skipped step gives
    zero updates, and leaves `inner`'s state as it was.

    Args:
      mode: "layer" for a scale per branch, "global" for one on the loss, "none", or "auto".
      branches: names of the model's marked branches, or `{name: count}` for stacks of them.
      policy: gives starting scales, and tells "auto" whether scaling is needed. Without it, "auto"
        assumes float16.
      rule: moves the scales. The default is `HeadroomRule()`.
    """
    layout = _layout(mode, branches, policy)
    names = layout.names()
    optimizer = with_clip_and_skip(inner)
    scaling_rule: ScalingRule = rule or HeadroomRule()
    dynamic = {"none": slice(0), "global": slice(1), "layer": slice(1, None)}[layout.mode]
    starts = policy.scales if policy else {}
    unknown = sorted(starts.keys() - set(names))
    if layout.mode == "layer" and unknown:
        raise UserError(f"the policy has a scale for {unknown[0]!r}; the branches are {names[1:]}")

    def init(params: Params) -> LossScaleState:
        log2 = np.zeros(len(names), np.float32)
        log2[dynamic] = [math.log2(starts.get(name, 2**LOG2_START)) for name in names[dynamic]]
        log2_scales = jnp.clip(log2, LOG2_FLOOR, LOG2_CEILING)
        inner_state = optimizer.init(params)
        if optax.tree.get(inner_state, "RingState") is not None:
            raise ValueError(
                "devices must skip together: use ring_sharded(with_loss_scaling(...), axis_name), "
                "and not the other way round"
            )
        return LossScaleState(
            inner_state,
            log2_scales,
            () if layout.mode == "none" else scaling_rule.init(log2_scales[dynamic]),
            *(jnp.zeros(len(names), dtype) for dtype in (jnp.int32, jnp.float32, bool, bool)),
            *(jnp.zeros((), jnp.int32) for _ in range(2)),
        )

    def update_scales(
        state: LossScaleState, measured: ScaleStatistics, clean: jax.Array
    ) -> tuple[jax.Array, OptState]:
        if layout.mode == "none":
            return state.log2_scales, ()
        before = state.log2_scales[dynamic]
        after, rule_state = scaling_rule.update(before, measured, state.rule_state)
        moves = clean | measured.overflowed

        def keep(new: jax.Array, old: jax.Array) -> jax.Array:
            return jnp.where(moves if jnp.shape(new) == moves.shape else moves.any(), new, old)

        after = keep(jnp.clip(after, LOG2_FLOOR, LOG2_CEILING), before)
        rule_state = jax.tree.map(keep, rule_state, state.rule_state)
        return state.log2_scales.at[dynamic].set(after), rule_state

    def update(
        grads: Params,
        state: LossScaleState,
        params: Params = None,
        *,
        stats: jax.Array | None = None,
        skip: jax.Array | None = None,  # from a caller that has checked the whole gradient
        **extra: Tree,
    ) -> tuple[Params, LossScaleState]:
        if stats is None or jnp.shape(stats) != (len(names), SLOTS):
            raise ValueError(
                "with_loss_scaling needs the third result of sunformer.value_and_grad, summed over "
                "any micro-batches: call update(grads, state, params, stats=stats)"
            )
        stats = jnp.asarray(stats)
        forward = stats[:, Slot.FORWARD] > 0
        flagged = stats[:, Slot.OVERFLOW] > 0
        finite = jnp.isfinite(amax(*jax.tree.leaves(grads))) if skip is None else ~skip
        clean = finite & ~reports_fault(stats)

        # A branch is to blame only for what began inside it, in the backward pass.
        overflowed = flagged & (stats[:, Slot.INHERITED] == 0)
        overflowed = overflowed.at[0].set(
            ~clean & ((layout.mode != "layer") | ~overflowed[1:].any())
        )
        overflowed &= ~forward[0]
        per_scale = _decode_statistics(stats, overflowed)
        if layout.mode == "global":
            measured = _decode_statistics(stats.sum(0, keepdims=True), overflowed[:1])
        else:
            measured = jax.tree.map(lambda x: x[1:], per_scale)

        updates, inner_state = optimizer.update(
            upcast(grads), state.inner_state, params, skip=~clean, **extra
        )
        return updates, LossScaleState(
            inner_state,
            *update_scales(state, measured, clean),
            overflows=state.overflows + overflowed,
            flushed=per_scale.flushed,
            overflowed=overflowed,
            forward_fault=forward & forward[0],
            skipped_steps=state.skipped_steps + ~clean,
            skipped_in_a_row=jnp.where(clean, 0, state.skipped_in_a_row + 1),
        )

    transformation = LossScaling(init, update)
    transformation.layout = layout
    return transformation
