"""The one model: a stack of blocks, with an embedding, a head, and an encoder if it needs one."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Integer

from sunformer.models.architecture import Architecture
from sunformer.models.attention import KeyValues, Positions
from sunformer.models.block import Block, Keys, Scene, fold, marked
from sunformer.models.experts import Routing
from sunformer.models.head import Head
from sunformer.models.layers import Embedding, Norm, Stream, TokenEmbedding, named_layers
from sunformer.models.positions import distance_buckets, last_kept, passing_over, restarted
from sunformer.ops.backends import Backend, KernelConfig
from sunformer.ops.dropout import dropout
from sunformer.ops.dtypes import narrow
from sunformer.ops.recompute import in_step, recomputed
from sunformer.parallel import axes
from sunformer.parallel.sequence import own_columns, own_places
from sunformer.precision.policy import Policy
from sunformer.precision.probes import Probes
from sunformer.trees import map_named

Gather = Callable[[str, Array], Array]  # from a weight's name and shard to the weight


class Packing(NamedTuple):
    """What goes with rows of tokens (B, T), unless each is one whole example to be predicted."""

    segments: Any = None  # (B, T): an example is a run of one id
    places: Any = None  # (B, P): the only positions that the head reads
    source: Any = None  # (B, S): an encoder's tokens
    source_segments: Any = None  # (B, S), with the ids of `segments`


class Cache(NamedTuple):
    """What decoding keeps, for S slots. Slots are filled in order, whatever their positions."""

    layers: list[KeyValues]
    positions: Any  # (B, S)
    memories: list[KeyValues]  # of the encoder's output, by layer
    memory_mask: Any  # (B, 1, 1, source tokens)


class Stack(nnx.Module):
    """From embedded tokens to features."""

    gather: Any = None

    def __init__(self, a: Architecture, prefix: str, *, rngs: nnx.Rngs) -> None:
        def embedding(rows: int, width: int, wanted: Any) -> Embedding | None:
            return Embedding(rows, width, rngs=rngs) if wanted else None

        self.architecture, rows = a, a.first_position + (a.context or 0)
        self.position_embedding = embedding(rows, a.width, a.positions == "learned")
        self.type_embedding = embedding(a.token_types, a.width, a.token_types)
        self.distance_embedding = embedding(a.buckets, a.heads, a.positions == "buckets")
        self.embedding_norm = Norm(a) if a.embedding_norm else None
        self.blocks = nnx.List(
            [Block(a, f"{prefix}blocks/{number}", rngs=rngs) for number in range(a.layers)]
        )
        self.final_norm = Norm(a) if a.final_norm else None

    def packed(
        self,
        embed: Embedding,
        tokens: Array,
        segments: Any,
        scene: Scene,
        keys: Keys,
        scales: Probes,
    ) -> tuple[Array, list[Routing]]:
        """This device's columns of whole examples. `scene` is completed for self-attention."""
        in_row, context = jnp.arange(tokens.shape[1])[None], self.architecture.context
        if segments is None and context and tokens.shape[1] > context:
            raise ValueError(f"got {tokens.shape[1]} tokens, but the model's context is {context}")
        positions = in_row if segments is None else restarted(segments)
        if (pad := self.architecture.pad_token) is not None and not self.architecture.causal:
            positions = passing_over(positions, jnp.asarray(tokens == pad))
        positions = own_columns(positions)
        own = {
            "positions": Positions(positions, positions),
            "segment_ids": own_columns(segments),
            "cache": None,
        }
        own |= self._distance_bias(Positions(in_row, in_row), scales)  # so that all rows share it
        scenes = [scene._replace(attention=own, places=own_columns(in_row))] * len(self.blocks)
        return self._run(embed(own_columns(tokens), scales), positions, scenes, keys, scales)

    def _distance_bias(self, positions: Positions, scales: Probes) -> dict[str, Any]:
        if self.distance_embedding is None:
            return {}
        a, ahead = self.architecture, positions.keys[:, None, :] - positions.queries[:, :, None]
        buckets = distance_buckets(ahead, a.causal, a.buckets, a.max_distance)
        bias = self.distance_embedding(buckets.reshape(ahead.shape[0], -1), scales)
        return {"bias": jnp.moveaxis(bias.reshape(*ahead.shape, -1), 3, 1)}

    def _run(
        self, x: Array, positions: Array, scenes: Sequence[Scene], keys: Keys, scales: Probes
    ) -> tuple[Array, list[Routing]]:
        a = self.architecture
        if self.position_embedding is not None:
            x += self.position_embedding(positions + a.first_position, scales)
        if self.type_embedding is not None:
            x += self.type_embedding(jnp.zeros((1, 1), int), scales)
        if self.embedding_norm is not None:
            x = self.embedding_norm(Stream(x), scales)[1]
        stream, routings = Stream(dropout(x, a.dropout, fold(keys, 0), scenes[0].places)), []
        for number, (block, scene) in enumerate(zip(self.blocks, scenes, strict=True), start=1):
            remat = a.remat and scene.attention["cache"] is None
            run = _runner(self.gather, remat, block.attention.core.kernels.backend)
            stream, routing = run(stream, block, scene, fold(keys, number), scales)
            routings += [routing] if routing else []
        x = stream.summed() if self.final_norm is None else self.final_norm(stream, scales)[1]
        return x, routings


def _runner(gather: Gather | None, remat: bool, backend: str) -> Callable[..., Any]:
    """What runs a block. Recomputing starts from the summed stream, to save one array."""

    def whole(stream: Stream, block: Block, *rest: Any) -> Any:
        return block(stream, *rest)

    if gather is None:
        again = jax.checkpoint(whole)
        return (lambda stream, *rest: again(Stream(stream.summed()), *rest)) if remat else whole
    kernels = Backend.named(backend)

    def sharded(x: Array, block: Block, *rest: Any) -> Any:
        x, block = in_step(kernels, x, block)
        block = map_named(lambda name, shard: gather(f"{block.path}/{name}", shard), block)
        return block(Stream(x), *rest)

    run = functools.partial(recomputed, sharded, "float32", kernels) if remat else sharded
    return lambda stream, *rest: run(stream.summed(), *rest)


class Transformer(Stack):
    def __init__(
        self,
        a: Architecture,
        policy: Policy | None = None,
        kernels: KernelConfig | None = None,
        *,
        rngs: nnx.Rngs,
    ) -> None:
        self.token_embedding = TokenEmbedding(a.vocab_size, a.width, rngs=rngs)
        encoder = dataclasses.replace(a, layers=a.encoder_layers, encoder_layers=0, causal=False)
        self.encoder = Stack(encoder, "encoder/", rngs=rngs) if a.encoder_layers else None
        super().__init__(a, "", rngs=rngs)
        self.head = Head(a, rngs=rngs)

        layers = dict(named_layers(self))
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
        packing = self._before_padding(tokens, packing or Packing())
        return self.head(self._features(tokens, packing, keys, None)[0], self._table)

    def loss(
        self,
        tokens: Integer[Array, "B T"],
        targets: Integer[Array, "B P"],
        weights: Float[Array, "B P"],
        keys: Keys = None,
        packing: Packing | None = None,
        scales: Probes = None,
    ) -> Float[Array, ""]:
        """Cross-entropy in float32, weighted and summed. Experts drop no token."""
        return self.losses(tokens, targets, weights, keys, packing, scales, training=False)[0]

    def losses(
        self,
        tokens: Array,
        targets: Array,
        weights: Array,
        keys: Keys,
        packing: Packing | None,
        scales: Probes,
        *,
        training: bool,
    ) -> tuple[Array, list[Routing]]:
        """This device's part of that loss, and what each layer of experts did."""
        packing = self._before_padding(tokens, packing or Packing())
        places, real = packing.places, weights > 0 if training else None
        x, routings = self._features(tokens, packing, keys, scales, real)
        if places is None:
            targets, weights = own_columns(targets), own_columns(weights)
        else:
            weights *= own_places(places, tokens.shape[1])[1]
        loss, keys = marked(self.head.loss, "head", scales), fold(keys, len(self.blocks) + 1)
        with jax.named_scope("head"):
            return loss(x, self._table, targets, weights, keys), routings

    def gathering(self, gather: Gather) -> Any:
        """For weights that are shards. A block gathers its own when it runs, and the rest now."""
        model = map_named(lambda name, x: x if "blocks/" in name else gather(name, x), self)
        for stack in (model, *([] if self.encoder is None else [model.encoder])):
            stack.gather = gather
        return model

    def empty_cache(self, rows: int, slots: int, source: Any = None, real: Any = None) -> Cache:
        """For an encoder, `source` is (B, S) tokens, and `real` is false where they are padding."""
        a, blocks = self.architecture, list[Any](self.blocks)
        shape, positions = (rows, slots, a.kv_heads, a.head_size), jnp.zeros((rows, slots), int)
        dtypes = (block.attention.core.format.activation_dtype for block in blocks)
        layers = [KeyValues(jnp.zeros(shape, x), jnp.zeros(shape, x)) for x in dtypes]
        if self.encoder is None:
            return Cache(layers, positions, [], None)

        def remember(layer: Any) -> KeyValues:
            return jax.tree.map(
                lambda x: narrow(x, layer.core.format.activation_dtype), layer.remember(y)
            )

        y, _ = self.encoder.packed(
            self.token_embedding, source, real.astype(int), Scene({}, {}, {}), None, None
        )
        memories = [remember(block.cross_attention) for block in blocks]
        return Cache(layers, positions, memories, real[:, None, None, :])

    def decode(
        self,
        cache: Cache,
        tokens: Integer[Array, "B T"],
        positions: Integer[Array, "B T"],
        slot: Integer[Array, ""],
        visible: Array,
    ) -> tuple[Float[Array, "B N V"], Cache]:
        """Puts tokens in the slots from `slot` on, and returns the logits after the last N.

        `visible` is (B, N, S), with N either 1 or T. A token sees those slots, up to its own.
        """
        held = jax.lax.dynamic_update_slice_in_dim(cache.positions, positions, slot, axis=1)
        own = {"positions": Positions(positions, held), "mask": visible[:, None], "q_offset": slot}
        own |= self._distance_bias(Positions(positions, held), None)
        memories = [{"memory": x, "mask": cache.memory_mask} for x in cache.memories]
        scenes = [
            Scene(own | {"cache": layer}, memories[number] if memories else {}, {})
            for number, layer in enumerate(cache.layers)
        ]
        x, _ = self._run(self.token_embedding(tokens), positions, scenes, None, None)
        return self.head(x[:, -visible.shape[1] :], self._table), cache._replace(positions=held)

    @property
    def _table(self) -> Array:
        return self.token_embedding.table[...]

    def _before_padding(self, tokens: Array, packing: Packing) -> Packing:
        """Moves a causal classifier's places back from any pad tokens that end their texts."""
        a, (segments, places, *_) = self.architecture, packing
        if places is None or a.pad_token is None or not (a.labels and a.causal):
            return packing
        positions = jnp.arange(tokens.shape[1])[None] if segments is None else restarted(segments)
        kept = last_kept(positions, jnp.asarray(tokens == a.pad_token))
        return packing._replace(places=jnp.take_along_axis(kept, places, axis=1))

    def _features(
        self, tokens: Array, packing: Packing, keys: Keys, scales: Probes, real: Any = None
    ) -> tuple[Array, list[Routing]]:
        """In training, `real` marks the tokens that count for experts, unless segments do."""
        segments, places, source, source_segments = packing
        a, embed = self.architecture, self.token_embedding
        keys, memory, routings = keys if a.dropout else None, dict[str, Any](), list[Routing]()

        def scene(segments: Any) -> Scene:
            if not a.experts or real is None:
                return Scene({}, memory, {})
            return Scene(
                {}, memory, {"real": own_columns(real if segments is None else segments > 0)}
            )

        if self.encoder is not None:
            own = source, source_segments, scene(source_segments), fold(keys, len(self.blocks) + 2)
            y, routings = self.encoder.packed(embed, *own, scales)
            memory = {
                "memory": axes.shared(y),
                "segment_ids": segments,
                "kv_segment_ids": source_segments,
            }
        x, more = self.packed(embed, tokens, segments, scene(segments), keys, scales)
        if places is not None:
            x = jnp.take_along_axis(x, own_places(places, tokens.shape[1])[0][:, :, None], axis=1)
        return x, routings + more


def outline(
    a: Architecture, policy: Policy | None = None, kernels: KernelConfig | None = None
) -> tuple[Any, Any]:
    """A model whose weights are only shapes, and those shapes as nested dicts."""
    model = nnx.eval_shape(lambda: Transformer(a, policy, kernels, rngs=nnx.Rngs(0)))
    return model, nnx.to_pure_dict(nnx.state(model))
