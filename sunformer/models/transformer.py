"""The one model: a stack of blocks, with an embedding, a head, and an encoder if it needs one."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Integer, Shaped

from sunformer.batch import Packing
from sunformer.config.fields import KernelConfig
from sunformer.models.adapters import adapt, with_keys
from sunformer.models.architecture import Architecture
from sunformer.models.attention import Ids, Mask, Positions
from sunformer.models.auxiliary import Auxiliary, over_layers, per_token
from sunformer.models.block import Block, BlockOutput, Context, Keys, fold, gather_at, scaled
from sunformer.models.custom_modules import adopt, load_block, with_probes
from sunformer.models.head import Head
from sunformer.models.layers import (
    Embedding,
    Linear,
    Norm,
    Residual,
    Stream,
    TokenEmbedding,
    named_layers,
)
from sunformer.models.positions import distance_buckets, last_kept, packed_positions, passing_over
from sunformer.ops.attention.problem import ByDistance
from sunformer.ops.backends import Backend
from sunformer.ops.dropout import dropout
from sunformer.ops.kv_cache import KVCache
from sunformer.ops.quantized import Weight
from sunformer.ops.recompute import in_step, recomputed
from sunformer.parallel import axes
from sunformer.parallel.axes import SEQUENCE
from sunformer.parallel.sequence import local_columns, local_places
from sunformer.precision.observers import Observers
from sunformer.precision.policy import Policy
from sunformer.trees import Params, map_named

Gather = Callable[[str, Array], Array]  # from a weight's name and shard to the weight
# `Batch.real_tokens()` of a whole step, over all its devices and micro-batches.
RealTokens = Array | None


class Stack(nnx.Module):
    """From embedded tokens to features."""

    gather: Gather | None = None

    def __init__(self, a: Architecture, kind: type[Block], prefix: str, *, rngs: nnx.Rngs) -> None:
        def embedding(rows: int, width: int, wanted: bool) -> Embedding | None:
            return Embedding(rows, width, rngs=rngs) if wanted else None

        self.architecture, rows = a, a.first_position + (a.context or 0)
        self.position_embedding = embedding(rows, a.width, a.positions == "learned")
        self.type_embedding = embedding(a.token_types, a.width, a.token_types > 0)
        self.distance_embedding = embedding(a.buckets, a.heads, a.positions == "buckets")
        self.embedding_norm = Norm(a) if a.embedding_norm else None
        self.blocks = nnx.List([kind(a.of_layer(n), rngs=rngs) for n in range(a.layers)])
        self.final_norm = Norm(a) if a.final_norm else None
        for number, block in enumerate(self.blocks):
            block.path = f"{prefix}blocks/{number}"
            if a.block:
                adopt(block)

    def context(
        self, tokens: Ids, segments: Ids | None, keys: Keys, scales: Observers, real: Ids | None
    ) -> Context:
        """For this device's columns of whole examples. Segments override `real` in training."""
        a, in_row = self.architecture, jnp.arange(tokens.shape[1])[None]
        if segments is None and a.context and (length := tokens.shape[1]) > a.context:
            raise ValueError(f"got {length} tokens, but the model's context is {a.context}")
        real = local_columns(real if real is None or segments is None else segments > 0)
        positions = in_row if segments is None else packed_positions(jnp.asarray(segments))
        if a.pad_token is not None and not a.causal:
            positions = passing_over(positions, jnp.asarray(tokens == a.pad_token))
        positions = local_columns(positions)
        if segments is None and not a.causal and axes.size(SEQUENCE) > 1:
            segments = jnp.ones_like(tokens)  # or the padding to whole chunks would be seen
        # Within an example, columns are as far apart as positions, so all rows share one bias.
        ahead = jnp.arange(1 - tokens.shape[1], tokens.shape[1])[None, None]
        bias = self.distance_bias(ahead, scales)
        mask = Mask(
            local_columns(segments), bias=None if bias is None else ByDistance(bias[:, :, 0])
        )
        return Context(
            Positions(positions, positions), mask, keys, scales, local_columns(in_row), real
        )

    def run(
        self,
        x: Array,
        context: Context,
        pools: Sequence[KVCache] = (),
        memories: Sequence[KVCache] = (),
        types: Ids | None = None,
    ) -> tuple[Array, list[KVCache], list[Auxiliary]]:
        """The features of embedded tokens, each block's new cache, and the auxiliary losses."""
        a, keys, scales = self.architecture, context.keys, context.scales
        if a.scaled_embedding:
            x *= a.width**0.5
        if self.position_embedding is not None:
            x += self.position_embedding(context.positions.queries + a.first_position, scales)
        if self.type_embedding is not None:
            x += self.type_embedding(jnp.asarray([[0]] if types is None else types), scales)
        if self.embedding_norm is not None:
            x = self.embedding_norm(x, scales)
        stream = Stream(dropout(x, a.dropout, fold(keys, 0), context.columns))

        caches, auxiliaries = list[KVCache](), list[Auxiliary]()
        places = context.places
        for number, block in enumerate(self.blocks, start=1):
            last = places if number == len(self.blocks) else None
            context = context._replace(keys=fold(keys, number), places=last)
            if pools:
                memory = memories[number - 1] if memories else None
                context = context._replace(cache=pools[number - 1], memory=memory)
            stream, kept, auxiliary = self._run_block(block, stream, context)
            caches += [kept] if kept else []
            auxiliaries += [auxiliary] if auxiliary else []
        if self.final_norm is None:
            return stream.summed(), caches, auxiliaries
        return self.final_norm.of_sum(stream, scales)[1], caches, auxiliaries

    def _run_block(self, block: Block, stream: Stream, context: Context) -> BlockOutput:
        gather, remat = self.gather, self.architecture.remat and context.cache is None
        if not (remat or gather):
            return _call(block, stream, context)
        backend = Backend.named(block.attention.core.kernels.backend)

        def run(x: Array, block: Block, context: Context) -> BlockOutput:
            if gather:
                x, block = in_step(backend, x, block)
                block = map_named(lambda name, shard: gather(f"{block.path}/{name}", shard), block)
            return _call(block, Stream(x), context)

        x = stream.summed()  # so that one array is saved, and not two
        if remat:
            return recomputed(run, "float32", backend, x, block, context)
        return run(x, block, context)

    def distance_bias(self, ahead: Array, scales: Observers) -> Array | None:
        """(B, H, T, S), from how far each key is ahead of each query."""
        if self.distance_embedding is None:
            return None
        a = self.architecture
        buckets = distance_buckets(ahead, a.causal, a.buckets, a.max_distance)
        bias = self.distance_embedding(buckets.reshape(ahead.shape[0], -1), scales)
        return jnp.moveaxis(bias.reshape(*ahead.shape, -1), 3, 1)


def _call(block: Block, stream: Stream, context: Context) -> BlockOutput:
    return with_keys(with_probes(block, context.scales), context)(stream, context)


class Transformer(Stack):
    """`block`, if given, replaces the one that `a` names, and `architecture` then names it."""

    def __init__(
        self,
        a: Architecture,
        policy: Policy | None = None,
        kernels: KernelConfig | None = None,
        block: type[Block] = Block,
        *,
        rngs: nnx.Rngs,
    ) -> None:
        if block is not Block:
            a = dataclasses.replace(a, block=f"{block.__module__}:{block.__qualname__}")
        elif a.block:
            block = load_block(a.block)
        self.token_embedding = TokenEmbedding(a.vocab_size, a.width, rngs=rngs)
        pixels = a.channels * a.patch_size**2
        self.patch_embedding = Linear(pixels, a.width, bias=True, rngs=rngs) if pixels else None
        encoder = dataclasses.replace(a, layers=a.encoder_layers, encoder_layers=0, causal=False)
        self.encoder = Stack(encoder, block, "encoder/", rngs=rngs) if a.encoder_layers else None
        super().__init__(a, block, "", rngs=rngs)
        self.head = Head(a, rngs=rngs)
        adapt(self, a)

        layers = dict(named_layers(self))
        if block.__call__ is not Block.__call__:  # it may do its own sums, so no policy names ours
            layers = {path: x for path, x in layers.items() if not isinstance(x, Residual)}
        for path, format in (policy or Policy()).resolve(layers).items():
            layers[path].path, layers[path].format = path, format
            layers[path].kernels = kernels or KernelConfig()
        self.layer_paths = tuple(layers)
        blocks = [*(() if self.encoder is None else self.encoder.blocks), *self.blocks]
        self.branches = (*(f"{x.path}/{name}" for x in blocks for name in x.branches), "head")

    def __call__(
        self, tokens: Integer[Array, "B T"], keys: Keys = None, packing: Packing | None = None
    ) -> Float[Array, "B P V"]:
        """Logits at each position, or at `packing.places`."""
        return self.forward(tokens, keys, packing)[0]

    def forward(
        self,
        tokens: Integer[Array, "B T"],
        keys: Keys = None,
        packing: Packing | None = None,
        scales: Observers = None,
        real: Array | None = None,
    ) -> tuple[Float[Array, "B P V"], Auxiliary]:
        """For a loss of your own: the logits, and the layers' losses summed over the real tokens.

        Layers give those only with `real`, which is (B, T) and false for padding. Segments
        override its values.
        """
        packing = self._before_padding(tokens, packing or Packing())
        divisors = None if real is None else jnp.ones(2)
        x, auxiliary = self._features(tokens, packing, keys, scales, real, divisors)
        head, keys = scaled(self.head, "head", scales), fold(keys, len(self.blocks) + 1)
        return head(x, self.table, keys, scales), auxiliary

    def loss(
        self,
        tokens: Integer[Array, "B T"],
        targets: Shaped[Array, "B P *outputs"],
        weights: Float[Array, "B P *outputs"],
        keys: Keys = None,
        packing: Packing | None = None,
        scales: Observers = None,
    ) -> Float[Array, ""]:
        """The task's loss in float32, weighted and summed."""
        return self.losses(tokens, targets, weights, keys, packing, scales)[0]

    def losses(
        self,
        tokens: Array,
        targets: Array,
        weights: Array,
        keys: Keys,
        packing: Packing | None,
        scales: Observers,
        real_tokens: RealTokens = None,
    ) -> tuple[Array, Auxiliary]:
        """This device's part of that sum, and of the layers' own mean loss and metrics.

        Layers give those only in training, which is when `real_tokens` is given.
        """
        packing = self._before_padding(tokens, packing or Packing())
        x, auxiliary = self._features(tokens, packing, keys, scales, weights > 0, real_tokens)
        targets, weights = _local_targets(targets, weights, packing, tokens.shape[1])
        loss, keys = scaled(self.head.loss, "head", scales), fold(keys, len(self.blocks) + 1)
        with jax.named_scope("head"):
            return loss(x, self.table, targets, weights, keys, scales), auxiliary

    def local_logits(self, tokens: Array, packing: Packing) -> Array:
        """At each of the places, or 0 where another device of the sequence axis has it."""
        places = jnp.asarray(self._before_padding(tokens, packing).places)
        is_here = local_places(places, tokens.shape[1])[1]
        return jnp.where(is_here[..., None], self(tokens, None, packing).astype(jnp.float32), 0)

    def gathering(self, gather: Gather) -> "Transformer":
        """For weights that are shards. A block gathers its own when it runs, and the rest now."""
        model = map_named(lambda name, x: x if "blocks/" in name else gather(name, x), self)
        for stack in (model, *([] if self.encoder is None else [model.encoder])):
            stack.gather = gather
        return model

    @property
    def table(self) -> Weight:
        return self.token_embedding.table.get_value()

    def _before_padding(self, tokens: Array, packing: Packing) -> Packing:
        """Moves a causal classifier's places back from any pad tokens that end their texts."""
        a, (segments, places, *_) = self.architecture, packing
        if places is None or a.pad_token is None or not (a.pools and a.causal):
            return packing
        positions = (
            jnp.arange(tokens.shape[1])[None]
            if segments is None
            else packed_positions(jnp.asarray(segments))
        )
        kept = last_kept(positions, jnp.asarray(tokens == a.pad_token))
        return packing._replace(places=jnp.take_along_axis(kept, places, axis=1))

    def _features(
        self,
        tokens: Array,
        packing: Packing,
        keys: Keys,
        scales: Observers,
        real: Array | None,
        real_tokens: RealTokens,
    ) -> tuple[Array, Auxiliary]:
        if self.patch_embedding is not None and real is not None:  # a picture is all real or not
            real = jnp.broadcast_to(real.any(1, keepdims=True), tokens.shape)
        real, counts = (None, jnp.ones(2)) if real_tokens is None else (real, real_tokens)
        a, (segments, places, source, source_segments, types, patches) = self.architecture, packing
        embed, keys = self.token_embedding, keys if a.dropout or a.adapter_dropout else None
        context, auxiliaries = self.context(tokens, segments, keys, scales, real), list[Auxiliary]()
        if self.encoder is not None:
            if source is None:
                raise ValueError("a model with an encoder needs its tokens, as packing.source")
            keys = fold(keys, len(self.blocks) + 2)
            encoding = self.encoder.context(source, source_segments, keys, scales, real)
            y, _, auxiliaries = self.encoder.run(embed(jnp.asarray(source), scales), encoding)
            mask = Mask(segments, source_segments)
            context = context._replace(memory=axes.copy_to_tensor_axis(y), memory_mask=mask)
        if places is not None:
            places = local_places(jnp.asarray(places), tokens.shape[1])[0]
        if a.gathers_early:
            context, places = context._replace(places=places), None
        x = embed(local_columns(tokens), scales)
        if self.patch_embedding is not None:
            if patches is None:
                raise ValueError("a model of pictures needs them, as packing.patches")
            embedded = self.patch_embedding(jnp.asarray(patches), scales)
            x = jnp.where(jnp.asarray(context.columns)[..., None] == 0, x, embedded)
        x, _, more = self.run(x, context, types=local_columns(types))
        x = x if places is None else gather_at(x, places)
        return x, over_layers(per_token(auxiliaries, counts[0]) + per_token(more, counts[1]))


def _local_targets(
    targets: Array, weights: Array, packing: Packing, length: int
) -> tuple[Array, Array]:
    """Those that this device of the sequence axis predicts."""
    if packing.places is None:
        return local_columns(targets), local_columns(weights)
    is_here = local_places(jnp.asarray(packing.places), length)[1]
    return targets, weights * (is_here if weights.ndim == 2 else is_here[..., None])


def abstract_model(
    a: Architecture,
    policy: Policy | None = None,
    kernels: KernelConfig | None = None,
    block: type[Block] = Block,
) -> tuple[Transformer, Params]:
    """A model whose weights are only shapes, and those shapes as nested dicts."""
    model = nnx.eval_shape(lambda: Transformer(a, policy, kernels, block, rngs=nnx.Rngs(0)))
    return model, nnx.to_pure_dict(nnx.state(model))
