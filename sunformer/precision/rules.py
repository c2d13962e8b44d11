"""Rules for dynamic loss scaling: how the scales move from step to step."""

import dataclasses
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp

from sunformer.trees import OptState


class ScaleStatistics(NamedTuple):
    """One step's measurements, with an entry for each dynamic scale."""

    overflowed: jax.Array  # a gradient under this scale was not finite
    headroom: jax.Array  # whole doublings left above the largest finite gradient; inf if all were 0
    flushed: jax.Array  # the share of gradient entries that rounding made 0


class ScalingRule(Protocol):
    """The protocol of a rule for dynamic loss scaling.

    Scales are given and returned as base-2 logarithms. The applied scale is their floor. On a
    skipped step, only the results for scales that overflowed are used.
    """

    def init(self, log2_scales: jax.Array) -> OptState: ...

    def update(
        self, log2_scales: jax.Array, statistics: ScaleStatistics, state: OptState
    ) -> tuple[jax.Array, OptState]: ...


class HeadroomState(NamedTuple):
    caution: jax.Array  # doublings added to the margin
    clean_steps: jax.Array


@dataclasses.dataclass(frozen=True)
class HeadroomRule:
    """Sets each scale from its gradient's measured headroom, before anything overflows.

    A scale drops at once to leave `margin` doublings of room, and rises by `growth` doublings a
    step, so it follows the largest recent gradient. An overflow shows that the gradient is spikier
    than that, or larger where it is not measured, and widens that scale's margin.

    Attributes:
      skip_budget: the share of steps that may be skipped in the long run. Widened margins narrow
        again only as fast as this allows, however many scales there are.
    """

    margin: float = 2.0
    growth: float = 0.02
    skip_budget: float = 0.002

    def init(self, log2_scales: jax.Array) -> HeadroomState:
        return HeadroomState(jnp.zeros_like(log2_scales), jnp.zeros_like(log2_scales, jnp.int32))

    def update(
        self, log2_scales: jax.Array, statistics: ScaleStatistics, state: HeadroomState
    ) -> tuple[jax.Array, HeadroomState]:
        overflowed, headroom, _ = statistics
        penalty = jnp.where(headroom < 0, 1, 2)  # more if the measurements did not explain it
        caution = jnp.where(
            overflowed,
            state.caution + penalty * (state.clean_steps > 0),  # a bad first guess teaches nothing
            jnp.maximum(state.caution - self.skip_budget / len(log2_scales), 0),
        )
        target = jnp.floor(log2_scales) + headroom - self.margin - jnp.ceil(caution)

        # The first measurement replaces the guess, and the next few still count for much.
        early = jnp.where(jnp.isfinite(headroom), 1 / state.clean_steps, 0)
        limit = log2_scales + jnp.where(overflowed, -penalty, jnp.maximum(self.growth, early))
        return jnp.minimum(target, limit), HeadroomState(caution, state.clean_steps + ~overflowed)
