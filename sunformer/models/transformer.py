"""The transformer that every family is: embeddings, a stack of blocks, a head, and any encoder."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Integer

from sunformer.batch import Packing
from sunformer.config.fields import KernelConfig
from sunformer.models.adapters import add_lora, with_lora_dropout_keys
from sunformer.models.architecture import Architecture
from sunformer.models.attention import Ids, Mask, Positions, SharedPrefix
from sunformer.models.auxiliary import Auxiliary, per_token, reduce_over_layers
from sunformer.models.block import (
    Block,
    BlockOutput,
    Context,
    Keys,
    fold_keys,
    gather_at,
    with_loss_scale,
)
from sunformer.models.block_scan import scan_blocks
from sunformer.models.custom_modules import add_stand_ins, call_custom_block, load_block
from sunformer.models.head import Head
from sunformer.models.layers import (
    Embedding,
    Linear,
    Norm,
    Residual,
    ShapesOnly,
    Stream,
    TokenEmbedding,
    named_layers,
)
from sunformer.models.pooling import mean_of_examples, normalized
from sunformer.models.positions import (
    last_unskipped,
    packed_positions,
    positions_skipping,
    relative_position_buckets,
)
from sunformer.ops.attention.problem import ByDistance
from sunformer.ops.backends import Backend
from sunformer.ops.dropout import dropout
from sunformer.ops.kv_cache import BlockTable, KVCache
from sunformer.ops.quantized import Weight
from sunformer.ops.recompute import order_with_weights, recomputed
from sunformer.parallel import axes
from sunformer.parallel.axes import SEQUENCE
from sunformer.parallel.sequence import local_columns, local_positions, whole_rows
from sunformer.precision.observers import Observers
from sunformer.precision.policy import Policy
from sunformer.trees import Params, map_named

Gather = Callable[[str, Array], Array]  # from a weight's name and shard to the weight
# `Batch.real_tokens()` of a whole step, over all its devices and micro-batches.
TokenCounts = Array | None


class Stack(nnx.Module):
    """An encoder or a decoder: position embeddings, the blocks and the final norm."""

    gather: Gather | None = None
    scans_blocks = False  # see block_scan.py

    def __init__(
        self, a: Architecture, block_class: type[Block], prefix: str, *, rngs: nnx.Rngs
    ) -> None:
        def embedding(rows: int, width: int, wanted: bool) -> Embedding | None:
            return Embedding(rows, width, rngs=rngs) if wanted else None

        self.architecture = a
        rows = a.first_position + (a.context or 0)
        self.position_embedding = embedding(rows, a.width, a.positions == "learned")
        self.type_embedding = embedding(a.token_types, a.width, a.token_types > 0)
        self.distance_embedding = embedding(a.buckets, a.heads, a.has_relative_bias)
        self.embedding_norm = Norm(a) if a.embedding_norm else None
        self.blocks = nnx.List([block_class(a.of_layer(n), rngs=rngs) for n in range(a.layers)])
        self.final_norm = Norm(a) if a.final_norm else None
        for number, block in enumerate(self.blocks):
            block.path = f"{prefix}blocks/{number}"
            if a.block:
                add_stand_ins(block)

    def context(
        self,
        tokens: Ids,
        segments: Ids | None,
        keys: Keys,
        scales: Observers,
        real: Ids | None,
        branches: Ids | None = None,
    ) -> Context:
        """Builds the positions and attention mask of this device's columns, with no KV cache.

        The rows hold whole examples. In training, `segments` override the padding mask `real`.
        """
        a = self.architecture
        length = tokens.shape[1]
        if segments is None and a.context and length > a.context:
            raise ValueError(f"got {length} tokens, but the model's context is {a.context}")
        in_row = jnp.arange(length)[None]
        if real is not None and segments is not None:
            real = segments > 0
        real = local_columns(real)
        positions = in_row if segments is None else packed_positions(jnp.asarray(segments))
        if a.pad_token is not None and not a.causal:
            positions = positions_skipping(positions, jnp.asarray(tokens == a.pad_token))
        shared_prefix = None
        if branches is not None:
            branches = jnp.asarray(branches)
            in_second = positions_skipping(positions, branches == 1)
            positions = jnp.where(branches == 2, in_second, positions)
            shared_prefix = SharedPrefix(branches, positions)
        positions = local_columns(positions)
        if segments is None and not a.causal and axes.size(SEQUENCE) > 1:
            segments = jnp.ones_like(tokens)  # or the padding to whole chunks would be seen
        # Within an example, columns are as far apart as positions, so all rows share one bias.
        ahead = jnp.arange(1 - length, length)[None, None]
        bias = self.relative_position_bias(ahead, scales)
        by_distance = None if bias is None else ByDistance(bias[:, :, 0])
        mask = Mask(local_columns(segments), bias=by_distance, shared_prefix=shared_prefix)
        return Context(
            Positions(positions, positions), mask, keys, scales, local_columns(in_row), real
        )

    def cached_context(self, table: BlockTable, source_table: BlockTable | None) -> Context:
        """Returns the attention metadata of tokens that attend to a KV cache."""
        ahead = jnp.arange(1 - table.table.shape[1], 1)[None]
        positions = Positions(jnp.maximum(table.ends - 1, 0)[None], ahead)
        mask = Mask(bias=self.relative_position_bias(ahead[None], None), view=table)
        return Context(positions, mask, memory_mask=Mask(view=source_table))

    def run(
        self,
        x: Array,
        context: Context,
        caches: Sequence[KVCache] = (),
        cross_caches: Sequence[KVCache] = (),
        types: Ids | None = None,
    ) -> tuple[Array, list[KVCache], list[Auxiliary]]:
        """Runs the blocks on embedded tokens (B, T, D).

        Returns the hidden states, each block's updated KV cache, and the auxiliary losses.
        """
        a, keys, scales = self.architecture, context.keys, context.scales
        if a.scaled_embedding:
            x *= a.width**0.5
        if self.position_embedding is not None:
            x += self.position_embedding(context.positions.queries + a.first_position, scales)
        if self.type_embedding is not None:
            x += self.type_embedding(jnp.asarray([[0]] if types is None else types), scales)
        if self.embedding_norm is not None:
            x = self.embedding_norm(x, scales)
        stream = Stream(dropout(x, a.dropout, fold_keys(keys, 0), context.columns))

        if self.scans_blocks:
            stream, new_caches, auxiliaries = self._scan_blocks(stream, context)
        else:
            stream, new_caches, auxiliaries = self._run_blocks(
                stream, context, caches, cross_caches
            )
        if self.final_norm is None:
            return stream.summed(), new_caches, auxiliaries
        return self.final_norm.add_and_norm(stream, scales)[1], new_caches, auxiliaries

    def _run_blocks(
        self,
        stream: Stream,
        context: Context,
        caches: Sequence[KVCache],
        cross_caches: Sequence[KVCache],
    ) -> tuple[Stream, list[KVCache], list[Auxiliary]]:
        new_caches, auxiliaries = list[KVCache](), list[Auxiliary]()
        keys, gathered = context.keys, context.gather_positions
        for number, block in enumerate(self.blocks, start=1):
            last = gathered if number == len(self.blocks) else None
            context = context._replace(keys=fold_keys(keys, number), gather_positions=last)
            if caches:
                memory = cross_caches[number - 1] if cross_caches else None
                context = context._replace(cache=caches[number - 1], memory=memory)
            stream, cache, auxiliary = self._run_block(block, stream, context)
            if cache:
                new_caches.append(cache)
            if auxiliary:
                auxiliaries.append(auxiliary)
        return stream, new_caches, auxiliaries

    def _scan_blocks(
        self, stream: Stream, context: Context
    ) -> tuple[Stream, list[KVCache], list[Auxiliary]]:
        whole = context._replace(gather_positions=None)
        x, auxiliaries = scan_blocks(self._run_block, list(self.blocks), stream.summed(), whole)
        if context.gather_positions is not None:
            x = gather_at(x, context.gather_positions)
        return Stream(x), [], auxiliaries

    def _run_block(self, block: Block, stream: Stream, context: Context) -> BlockOutput:
        """Runs a block, with any gradient checkpointing (remat) and FSDP gather of its weights."""
        gather = self.gather
        remat = self.architecture.remat and context.cache is None
        if not (remat or gather):
            return _call_block(block, stream, context)
        backend = Backend.named(block.attention.core.kernels.backend)

        def run(x: Array, block: Block, context: Context) -> BlockOutput:
            if gather:
                x, block = order_with_weights(backend, x, block)
                block = map_named(lambda name, shard: gather(f"{block.path}/{name}", shard), block)
            return _call_block(block, Stream(x), context)

        x = stream.summed()  # so that one array is saved, and not two
        if remat:
            return recomputed(run, "float32", backend, x, block, context)
        return run(x, block, context)

    def relative_position_bias(self, ahead: Array, scales: Observers) -> Array | None:
        """Returns T5's relative position bias (B, H, T, S), or None if the model has none.

        `ahead` (B, T, S) is each key's position minus its query's.
        """
        if self.distance_embedding is None:
            return None
        a = self.architecture
        buckets = relative_position_buckets(ahead, a.causal, a.buckets, a.max_distance)
        bias = self.distance_embedding(buckets.reshape(ahead.shape[0], -1), scales)
        return jnp.moveaxis(bias.reshape(*ahead.shape, -1), 3, 1)


def _call_block(block: Block, stream: Stream, context: Context) -> BlockOutput:
    """Calls a block, after giving its layers their LoRA dropout keys."""
    block = with_lora_dropout_keys(block, context)
    if block.architecture.block:
        return call_custom_block(block, stream, context)
    return block(stream, context)


class Transformer(Stack):
    """The whole model, from tokens to logits: encoder-only, decoder-only or encoder-decoder.

    `block`, if given, replaces the one that `a` names, and `architecture` then names it.
    """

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
        add_lora(self, a)

        layers = dict(named_layers(self))
        if block.__call__ is not Block.__call__:  # it may do its own sums, so no policy names ours
            layers = {path: x for path, x in layers.items() if not isinstance(x, Residual)}
        if a.embeds:
            layers = {path: x for path, x in layers.items() if not path.startswith("head/")}
        for path, format in (policy or Policy()).resolve(layers).items():
            layers[path].path, layers[path].format = path, format
            layers[path].kernels = kernels or KernelConfig()
        self.layer_paths = tuple(layers)
        blocks = [*(() if self.encoder is None else self.encoder.blocks), *self.blocks]
        branches = [f"{x.path}/{name}" for x in blocks for name in x.branches]
        self.branches = tuple(branches) if a.embeds else (*branches, "head")

    def __call__(
        self, tokens: Integer[Array, "B T"], keys: Keys = None, packing: Packing | None = None
    ) -> Float[Array, "B P V"]:
        """Returns the logits at each position, or at `packing.gather_positions`."""
        return self.forward(tokens, keys, packing)[0]

    def forward(
        self,
        tokens: Integer[Array, "B T"],
        keys: Keys = None,
        packing: Packing | None = None,
        scales: Observers = None,
        real: Array | None = None,
        token_counts: TokenCounts = None,
    ) -> tuple[Float[Array, "B P V"], Auxiliary]:
        """Returns the logits, and the layers' auxiliary losses. Both are whole on every mesh.

        Args:
          keys: a dropout key for each row. None turns dropout off.
          scales: the loss scale of each branch.
          real: the padding mask (B, T), which segments override. Layers give losses only with it.
          token_counts: what the layers' losses are divided by. Without it they are sums.
        """
        packing = self._skip_trailing_padding(tokens, packing or Packing())
        x, auxiliary = self._local_hidden_states(tokens, packing, keys, scales, real, token_counts)
        head = with_loss_scale(self.head, "head", scales)
        logits = head(x, self.table, self._head_keys(keys), scales)
        return _gather_sequence(logits, tokens, packing), auxiliary

    def hidden_states(
        self, tokens: Integer[Array, "B T"], keys: Keys = None, packing: Packing | None = None
    ) -> Float[Array, "B P D"]:
        """Returns the last layer's output after the final norm, which is what the head reads."""
        packing = self._skip_trailing_padding(tokens, packing or Packing())
        x, _ = self._local_hidden_states(tokens, packing, keys, None, None, None)
        return _gather_sequence(x, tokens, packing)

    def embed(
        self,
        tokens: Integer[Array, "B T"],
        keys: Keys = None,
        packing: Packing | None = None,
        scales: Observers = None,
        real: Array | None = None,
        token_counts: TokenCounts = None,
    ) -> tuple[Float[Array, "B P D"], Auxiliary]:
        """Returns an embedder's float32 vector for each text, and the auxiliary losses.

        `packing.gather_positions` has each text's first token, or its last if that is the pooled
        one. The other arguments are those of `forward`.
        """
        if packing is None or packing.gather_positions is None:
            raise ValueError("embed needs a position in each text, as packing.gather_positions")
        x, auxiliary = self._local_hidden_states(tokens, packing, keys, scales, real, token_counts)
        vectors = _gather_sequence(x.astype(jnp.float32), tokens, packing)
        return normalized(vectors) if self.architecture.normalizes else vectors, auxiliary

    def cross_entropy(
        self,
        tokens: Integer[Array, "B T"],
        targets: Integer[Array, "B P"],
        weights: Float[Array, "B P"],
        keys: Keys = None,
        packing: Packing | None = None,
        scales: Observers = None,
        real: Array | None = None,
        token_counts: TokenCounts = None,
    ) -> tuple[Float[Array, ""], Auxiliary]:
        """Returns the weighted sum of the targets' cross-entropy, and the auxiliary losses.

        The other arguments are those of `forward`.
        """
        packing = self._skip_trailing_padding(tokens, packing or Packing())
        x, auxiliary = self._local_hidden_states(tokens, packing, keys, scales, real, token_counts)
        targets, weights = _local_targets(targets, weights, packing, tokens.shape[1])
        head = with_loss_scale(self.head.cross_entropy, "head", scales)
        with jax.named_scope("head"):
            total = head(x, self.table, targets, weights, self._head_keys(keys), scales)
        return axes.psum(total, (SEQUENCE,)), auxiliary

    def log_probs(
        self,
        tokens: Integer[Array, "B T"],
        targets: Integer[Array, "B P"],
        keys: Keys = None,
        packing: Packing | None = None,
        scales: Observers = None,
        real: Array | None = None,
        token_counts: TokenCounts = None,
    ) -> tuple[Float[Array, "B P"], Auxiliary]:
        """Returns each target's log-probability, and the auxiliary losses.

        No (B, P, V) array exists. The other arguments are those of `forward`.
        """
        packing = self._skip_trailing_padding(tokens, packing or Packing())
        x, auxiliary = self._local_hidden_states(tokens, packing, keys, scales, real, token_counts)
        ones = jnp.ones(targets.shape)
        targets, weights = _local_targets(targets, ones, packing, tokens.shape[1])
        head = with_loss_scale(self.head.token_losses, "head", scales)
        with jax.named_scope("head"):
            losses = head(x, self.table, targets, weights, self._head_keys(keys), scales)
        return -_gather_sequence(losses, tokens, packing), auxiliary

    def map_logits(
        self,
        function: Callable[..., Array],
        extras: Sequence[Array],
        tokens: Integer[Array, "B T"],
        keys: Keys = None,
        packing: Packing | None = None,
        scales: Observers = None,
        real: Array | None = None,
        token_counts: TokenCounts = None,
    ) -> tuple[Array, Auxiliary]:
        """Returns a function of each position's logits, (B, P, ...), and the auxiliary losses.

        `function(logits, *extras)` gets a chunk of N positions at a time: logits (N, V), and those
        rows of each of the `extras` (B, P, ...). The other arguments are those of `forward`.
        """
        packing = packing or Packing()
        x, auxiliary = self._local_hidden_states(tokens, packing, keys, scales, real, token_counts)
        if packing.gather_positions is None:
            extras = [local_columns(extra) for extra in extras]
        head = with_loss_scale(self.head.map_logits, "head", scales)
        with jax.named_scope("head"):
            results = head(x, self.table, function, extras, scales)
        return _gather_sequence(results, tokens, packing), auxiliary

    def _head_keys(self, keys: Keys) -> Keys:
        return fold_keys(keys, len(self.blocks) + 1)

    def with_fsdp_gather(self, gather: Gather) -> "Transformer":
        """Returns a copy that all-gathers its FSDP shards: a block's as it runs, the rest now."""
        model = map_named(lambda name, x: x if "blocks/" in name else gather(name, x), self)
        model.gather = gather
        if model.encoder is not None:
            model.encoder.gather = gather
        return model

    @property
    def table(self) -> Weight:
        """Returns the token embedding (V, D), which a head with tied embeddings reuses."""
        return self.token_embedding.table.get_value()

    def _skip_trailing_padding(self, tokens: Array, packing: Packing) -> Packing:
        """Moves a causal classifier's positions back from any pad tokens that end their texts."""
        a = self.architecture
        if packing.gather_positions is None or a.pad_token is None or not (a.pools and a.causal):
            return packing
        if packing.segments is None:
            positions = jnp.arange(tokens.shape[1])[None]
        else:
            positions = packed_positions(jnp.asarray(packing.segments))
        last_real = last_unskipped(positions, jnp.asarray(tokens == a.pad_token))
        moved = jnp.take_along_axis(last_real, packing.gather_positions, axis=1)
        return packing._replace(gather_positions=moved)

    def _local_hidden_states(
        self,
        tokens: Array,
        packing: Packing,
        keys: Keys,
        scales: Observers,
        real: Array | None,
        token_counts: TokenCounts,
    ) -> tuple[Array, Auxiliary]:
        """Returns this device's hidden states, and the auxiliary losses over its whole rows."""
        a = self.architecture
        if self.patch_embedding is not None and real is not None:  # an image is all real or not
            real = jnp.broadcast_to(real.any(1, keepdims=True), tokens.shape)
        if not (a.dropout or a.adapter_dropout):
            keys = None
        context = self.context(tokens, packing.segments, keys, scales, real, packing.branches)

        encoder_losses: list[Auxiliary] = []
        if self.encoder is not None:
            if packing.source is None:
                raise ValueError("a model with an encoder needs its tokens, as packing.source")
            source = jnp.asarray(packing.source)
            keys = fold_keys(keys, len(self.blocks) + 2)
            encoding = self.encoder.context(source, packing.source_segments, keys, scales, real)
            y, _, encoder_losses = self.encoder.run(self.token_embedding(source, scales), encoding)
            mask = Mask(packing.segments, packing.source_segments)
            context = context._replace(memory=axes.copy_to_tensor_axis(y), memory_mask=mask)

        gathered = None
        if packing.gather_positions is not None:
            gathered, _ = local_positions(jnp.asarray(packing.gather_positions), tokens.shape[1])
        if a.gathers_early:
            context = context._replace(gather_positions=gathered)
        x = self._embed(tokens, packing, context)
        types = local_columns(packing.types) if a.token_types > 1 else None
        x, _, decoder_losses = self.run(x, context, types=types)
        if packing.gather_positions is not None and a.pools_by_mean:
            x = mean_of_examples(x, tokens, packing)
        elif gathered is not None and not a.gathers_early:
            x = gather_at(x, gathered)

        counts = jnp.ones(2) if token_counts is None else token_counts
        layers = per_token(encoder_losses, counts[0]) + per_token(decoder_losses, counts[1])
        return x, reduce_over_layers(axes.psum(layers, (SEQUENCE,)))

    def _embed(self, tokens: Array, packing: Packing, context: Context) -> Array:
        """Embeds this device's tokens. In an image, all but the class token are patches."""
        x = self.token_embedding(local_columns(tokens), context.scales)
        if self.patch_embedding is None:
            return x
        if packing.patches is None:
            raise ValueError("a model of pictures needs them, as packing.patches")
        patches = self.patch_embedding(jnp.asarray(packing.patches), context.scales)
        return jnp.where(jnp.asarray(context.columns)[..., None] == 0, x, patches)


def _gather_sequence(x: Array, tokens: Array, packing: Packing) -> Array:
    """Gathers `x` over the sequence axis, so that each device has whole rows."""
    positions = packing.gather_positions
    return whole_rows(x, tokens.shape[1], None if positions is None else jnp.asarray(positions))


def _local_targets(
    targets: Array, weights: Array, packing: Packing, length: int
) -> tuple[Array, Array]:
    """Returns the targets that this device of the sequence axis predicts, and their weights."""
    if packing.gather_positions is None:
        return local_columns(targets), local_columns(weights)
    _, is_here = local_positions(jnp.asarray(packing.gather_positions), length)
    return targets, weights * is_here


def abstract_model(
    a: Architecture,
    policy: Policy | None = None,
    kernels: KernelConfig | None = None,
    block: type[Block] = Block,
) -> tuple[Transformer, Params]:
    """Returns a model whose weights are only shapes, and those shapes as nested dicts."""
    model = nnx.eval_shape(lambda: Transformer(a, policy, kernels, block, rngs=ShapesOnly(0)))
    return model, nnx.to_pure_dict(nnx.state(model))
