"""The one block that every family is made of."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from flax import nnx
from jaxtyping import Array, Key

from sunformer.models.architecture import Architecture
from sunformer.models.attention import CrossAttention, SelfAttention
from sunformer.models.experts import Experts, Routing
from sunformer.models.layers import INIT_STD, FeedForward, Norm, Residual, Stream, named_layers
from sunformer.ops.dropout import dropout
from sunformer.parallel import axes
from sunformer.precision.markers import branch
from sunformer.precision.probes import Probes, Scale

Keys = Key[Array, " B"] | None  # a dropout key per example, or None for evaluation

# What is folded into a block's keys, for the dropout of a branch's weights and of its output.
_SITES = {"attention": (0, 1), "mlp": (None, 2), "cross_attention": (3, 4)}


def fold(keys: Keys, site: int) -> Keys:
    return None if keys is None else jax.vmap(jax.random.fold_in, (0, None))(keys, site)


def marked(function: Callable[..., Any], path: str, scales: Probes) -> Callable[..., Any]:
    """A branch under its own loss scale, if it has one, whose layers can report to `scales`."""
    scale = scales.get(path) if scales else None
    scaled = branch(function, scale) if isinstance(scale, Scale) else function
    return functools.partial(scaled, scales=scales)


class Scene(NamedTuple):
    """What a block's tokens can see: the keyword arguments of each kind of branch."""

    attention: dict[str, Any]
    cross_attention: dict[str, Any]
    mlp: dict[str, Any]
    places: Any = None  # (1, T): where this device's columns are in their rows


class Block(nnx.Module):
    """Each branch is an attribute, with a norm and a residual sum that are named after it."""

    attention: SelfAttention
    mlp: FeedForward

    def __init__(self, a: Architecture, path: str, *, rngs: nnx.Rngs) -> None:
        self.architecture, self.path = a, path
        out_std = INIT_STD / math.sqrt(2 * a.layers)  # keeps the stream's size with depth
        kinds: dict[str, Any] = {"attention": SelfAttention}
        kinds |= {"cross_attention": CrossAttention} if a.encoder_layers else {}
        kinds |= {"mlp": Experts if a.experts else FeedForward}
        self.branches = tuple(kinds)
        for name, kind in kinds.items():
            shares_norm = a.norm == "parallel" and name != "attention"
            setattr(self, f"{name}_norm", None if shares_norm else Norm(a))
            setattr(self, name, kind(a, out_std=out_std, rngs=rngs))
            setattr(self, f"{name}_residual", Residual())

    def __call__(
        self, stream: Stream, scene: Scene, keys: Keys, scales: Probes
    ) -> tuple[Stream, Routing | None]:
        a, routing = self.architecture, None
        for name in self.branches:
            norm, compute, add = (getattr(self, name + part) for part in ("_norm", "", "_residual"))
            if a.norm == "post":
                x = y = stream.summed()
            elif norm is None:
                x = stream.summed()  # and y is still the first branch's input
            else:
                x, y = norm(stream, scales, self._input_dtype(scales))

            inside, after = _SITES[name]
            options = {} if inside is None else {"dropout_key": fold(keys, inside)}
            options |= getattr(scene, name)
            out = marked(compute, f"{self.path}/{name}", scales)(axes.shared(y), **options)
            if isinstance(compute, Experts):
                out, routing = out
            stream = add(
                x, dropout(axes.joined(out), a.dropout, fold(keys, after), scene.places), scales
            )
            stream = Stream(norm(stream, scales)[1]) if a.norm == "post" else stream
        return stream, routing

    def _input_dtype(self, scales: Probes) -> str:
        """Of the branches. A marker or a gauge needs float32."""
        layers = (x for name in self.branches for _, x in named_layers(getattr(self, name)))
        return "bfloat16" if not scales and all(x.format.is_bfloat16 for x in layers) else "float32"
