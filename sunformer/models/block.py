"""The transformer block that every family is made of, in training and in decoding."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Key

from sunformer.errors import UserError
from sunformer.models.architecture import Architecture
from sunformer.models.attention import CrossAttention, Mask, Positions, SelfAttention
from sunformer.models.auxiliary import Auxiliary
from sunformer.models.layers import (
    FeedForward,
    Identity,
    Norm,
    Residual,
    StandIns,
    Stream,
    named_layers,
)
from sunformer.models.moe import MoE
from sunformer.ops.attention.mods import (
    MaskMod,
    ScoreMod,
    reindexed,
    trace_mask_mod,
    trace_score_mod,
)
from sunformer.ops.dropout import dropout
from sunformer.ops.kv_cache import KVCache
from sunformer.parallel import axes
from sunformer.precision.markers import branch
from sunformer.precision.observers import Observers, Scale

Keys = Key[Array, " B"] | None  # a dropout key per example, or None for evaluation
Features = Float[Array, "B T D"]
BlockOutput = tuple[Stream, KVCache | None, Auxiliary | None]
Result = TypeVar("Result")


def fold_keys(keys: Keys, site: int | Array) -> Keys:
    """Derives each example's dropout key for one site, such as a block or a branch."""
    return None if keys is None else jax.vmap(jax.random.fold_in, (0, None))(keys, site)


def gather_at(x: Features, positions: Array) -> Float[Array, "B P D"]:
    return jnp.take_along_axis(x, positions[:, :, None], axis=1)


def with_loss_scale(
    function: Callable[..., Result], path: str, scales: Observers
) -> Callable[..., Result]:
    """Wraps `function` in the loss scale of the branch at `path`, if that has one."""
    scale = scales.get(path) if scales else None
    return branch(function, scale) if isinstance(scale, Scale) else function


class Context(NamedTuple):
    """A block's inputs beside the residual stream: positions, masks, dropout keys and KV cache."""

    positions: Positions
    mask: Mask
    keys: Keys = None  # for dropout
    scales: Observers = None  # loss scales and observers, by path
    columns: Array | None = None  # (1, T): where this device's columns are in their rows
    real: Array | None = None  # (B, T): false for padding. Only in training.
    memory: Array | KVCache | None = None  # an encoder's output, or cross-attention's KV cache
    memory_mask: Mask = Mask()
    cache: KVCache | None = None  # only in decoding
    gather_positions: Array | None = None  # (B, P): the only columns that are read after this block


class Block(nnx.Module):
    """Self-attention, cross-attention if there is an encoder, and an MLP or MoE.

    A subclass may put any NNX module from (B, T, D) to the same in the place of `mlp` or a norm.
    It may rewrite `__call__` from `attend` and `feed_forward`. To add a branch, it adds the name to
    `branches`, and calls the module through `branch`.

    It may define `mask_mod` and `score_mod` for its self-attention, as `sunformer.attention` takes
    them. Their positions count from the start of each example, also in packed rows.

    Generation runs a subclass on the whole sequence for each token. One that mixes positions only
    through the unchanged `attend` may set `supports_kv_cache = True` in its own body, to go faster.
    """

    path = ""
    supports_kv_cache = True
    mask_mod: MaskMod | None = None
    score_mod: ScoreMod | None = None
    stand_ins: StandIns  # of a subclass's plain modules

    def __init__(self, a: Architecture, *, rngs: nnx.Rngs) -> None:
        self.architecture = a
        self.attention_norm = Identity() if a.skips_first_norm else Norm(a)
        self.attention = SelfAttention(a, rngs=rngs)
        self.attention_out_norm = Norm(a) if a.branch_norm else None
        self.attention_residual = Residual()
        if a.encoder_layers:
            self.cross_attention_norm = Norm(a)
            self.cross_attention = CrossAttention(a, rngs=rngs)
            self.cross_attention_residual = Residual()
        self.mlp_norm = None if a.norm == "parallel" else Norm(a)
        self.mlp = MoE(a, rngs=rngs) if a.experts else FeedForward(a, rngs=rngs)
        self.mlp_out_norm = Norm(a) if a.branch_norm else None
        self.mlp_residual = Residual()
        cross_attention = ("cross_attention",) if a.encoder_layers else ()
        self.branches = ("attention", *cross_attention, "mlp")

    def __call__(self, stream: Stream, context: Context) -> BlockOutput:
        """Returns the new residual stream, the updated KV cache, and any auxiliary loss."""
        x, y = self._branch_input(stream, self.attention_norm, context)
        out, cache = self.attend(y, context)
        stream = self._add_residual(x, out, self.attention_residual, self.attention_norm, context)

        if context.memory is not None:
            x, y = self._branch_input(stream, self.cross_attention_norm, context)
            out = self.attend_to_encoder(y, context)
            stream = self._add_residual(
                x, out, self.cross_attention_residual, self.cross_attention_norm, context
            )

        positions = context.gather_positions
        if positions is not None:  # the rest treats each column by itself
            stream, y = jax.tree.map(lambda z: gather_at(z, positions), (stream, y))
            columns = positions if context.columns is None else context.columns[0, positions]
            context = context._replace(columns=columns)

        if self.mlp_norm is None:  # side by side with attention, on the same input
            x = stream.summed()
        else:
            x, y = self._branch_input(stream, self.mlp_norm, context)
        out, auxiliary = self.feed_forward(y, context)
        stream = self._add_residual(x, out, self.mlp_residual, self.mlp_norm, context)
        return stream, cache, auxiliary

    def attend(self, x: Features, context: Context) -> tuple[Features, KVCache | None]:
        """Runs self-attention. Returns its output, and the KV cache with x's keys and values."""
        attention = self.branch("attention", self.attention, context)
        x = axes.copy_to_tensor_axis(x)
        key = fold_keys(context.keys, 0)
        out, cache = attention(x, context.positions, self._mask(context), context.cache, key)
        return self._branch_output(out, self.attention_out_norm, context, site=1), cache

    def attend_to_encoder(self, x: Features, context: Context) -> Features:
        """Runs cross-attention from `x` to the encoder's output, `context.memory`."""
        attention = self.branch("cross_attention", self.cross_attention, context)
        x = axes.copy_to_tensor_axis(x)
        out = attention(x, context.memory, context.memory_mask, fold_keys(context.keys, 3))
        return self._branch_output(out, None, context, site=4)

    def feed_forward(self, x: Features, context: Context) -> tuple[Features, Auxiliary | None]:
        """Runs the MLP or MoE. Returns its output, and the router's loss if there is one."""
        mlp = self.branch("mlp", self.mlp, context)
        x = axes.copy_to_tensor_axis(x)
        out, auxiliary = mlp(x, context.real) if isinstance(self.mlp, MoE) else (mlp(x), None)
        return self._branch_output(out, self.mlp_out_norm, context, site=2), auxiliary

    def branch(
        self, name: str, module: Callable[..., Result], context: Context
    ) -> Callable[..., Result]:
        """Wraps `module` so that its backward pass runs under the loss scale `blocks/N/name`."""
        if name not in self.branches:
            raise UserError(
                f"the block has no branch {name!r}; add it to self.branches in __init__"
            )
        run = with_loss_scale(module, f"{self.path}/{name}", context.scales)
        takes_scales = isinstance(module, SelfAttention | CrossAttention | FeedForward)
        return functools.partial(run, scales=context.scales) if takes_scales else run

    def _mask(self, context: Context) -> Mask:
        """Returns self-attention's mask with the mods in it.

        They are traced here, so that the weights that they read enter the branch as its inputs.
        """
        mask, positions = context.mask, context.positions.queries

        def within_example(b: Array, h: Array, i: Array, j: Array) -> tuple[Array, ...]:
            if mask.segment_ids is None:
                return b, h, i, j
            row = b if len(positions) > 1 else 0
            return b, h, positions[row, i], positions[row, j]

        return mask._replace(
            mask_mod=trace_mask_mod(reindexed(self.mask_mod, within_example)),
            score_mod=trace_score_mod(reindexed(self.score_mod, within_example)),
        )

    def _branch_input(
        self, stream: Stream, norm: nnx.Module, context: Context
    ) -> tuple[Array, Array]:
        """Returns the residual stream's value, and a branch's input: its norm, unless post-norm."""
        if self.architecture.norm == "post":
            x = stream.summed()
            return x, x
        return _normalize(norm, stream, context.scales, self._input_dtype(context.scales))

    def _branch_output(self, out: Array, norm: Norm | None, context: Context, site: int) -> Array:
        """All-reduces a branch's output over the tensor axis, and applies any norm and dropout.

        Each `site` draws other dropout bits.
        """
        out = axes.reduce_from_tensor_axis(out)
        if norm is not None:
            out = norm(out, context.scales)
        keys = fold_keys(context.keys, site)
        return dropout(out, self.architecture.dropout, keys, context.columns)

    def _add_residual(
        self, x: Array, out: Array, add: Residual, norm: nnx.Module | None, context: Context
    ) -> Stream:
        """Adds a branch's output to the residual stream. A post-norm block then normalizes it."""
        stream = add(x, out, context.scales)
        if norm is not None and self.architecture.norm == "post":
            return Stream(_normalize(norm, stream, context.scales, "float32")[1])
        return stream

    def _input_dtype(self, scales: Observers) -> str:
        """Returns the dtype of the branches' inputs. A loss scale or an observer needs float32."""
        layers = (x for path, x in named_layers(self) if path.split("/")[0] in self.branches)
        return "bfloat16" if not scales and all(x.format.is_bfloat16 for x in layers) else "float32"


def _normalize(
    norm: nnx.Module, stream: Stream, scales: Observers, dtype: str
) -> tuple[Array, Array]:
    """Returns the residual stream's value and its norm, fused if the norm is a `Norm`."""
    if isinstance(norm, Norm):
        return norm.add_and_norm(stream, scales, dtype)
    x = stream.summed()
    return x, norm(x)
