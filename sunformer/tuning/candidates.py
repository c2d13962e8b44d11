"""The autotuner's search space: for each part of the step, settings to try and work to time."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sunformer.models.transformer import Transformer
from sunformer.ops import cuda, native
from sunformer.ops.backends import matmul_options
from sunformer.ops.cross_entropy import default_chunk
from sunformer.precision.scaling import blank_stats
from sunformer.training.boost import Choices
from sunformer.training.state import TrainState
from sunformer.training.trainer import Trainer
from sunformer.training.updater import jit_step
from sunformer.trees import Tree

Call = Callable[[], object]


class Contest(NamedTuple):
    """One part of the step to tune: its candidate settings, and how to build the call to time."""

    candidates: Callable[[Trainer], list[Choices]]  # besides the default
    prepare: Callable[[Trainer], Call]


def _compiled_call(function: Callable[..., Tree], *arguments: Tree) -> Call:
    """Compiles `function`, and returns a call that blocks until its results are ready."""
    jitted = jax.jit(function)
    jax.block_until_ready(jitted(*arguments))
    return lambda: jax.block_until_ready(jitted(*arguments))


def _noise(*shape: int) -> jax.Array:
    return jnp.asarray(0.1 * np.random.default_rng(0).standard_normal(shape, np.float32))


def _forward_backward(
    trainer: Trainer, part: Callable[[Transformer, Tree], Tree], *widths: int
) -> Call:
    """Returns a call that runs `part` forward and backward, on an input (B, T, width) a width."""
    model_def = trainer.model_def
    inputs = [_noise(trainer.loader.micro_batch_rows, trainer.loader.length, x) for x in widths]
    one_block = model_def.shapes | {"blocks": {0: model_def.shapes["blocks"][0]}}
    one_block.pop("encoder", None)

    def run(weights: Tree, inputs: Tree) -> Tree:
        def forward(weights: Tree, inputs: Tree) -> Tree:
            blocks = dict.fromkeys(model_def.shapes["blocks"], weights["blocks"][0])
            return part(model_def.model(model_def.shapes | weights | {"blocks": blocks}), inputs)

        outputs, pull_back = jax.vjp(forward, weights, inputs)
        return pull_back(outputs)

    weights = jax.tree.map(lambda x: _noise(*x.shape), one_block)
    return _compiled_call(run, weights, inputs)


def _attention_candidates(trainer: Trainer) -> list[Choices]:
    plan = trainer.attention_plan
    length = trainer.loader.length
    if plan.backend not in ("xla", "native"):
        return []
    fusions = ["coarse"]
    if plan.backend == "xla" and length <= 1024 and trainer.config.mesh.sequence == 1:
        fusions.append("none")
    tiles = ((64, 64), (128, 128), (256, 256), (128, 512), (512, 512), (512, 1024))
    return [{"kernels.attention_fusion": x} for x in fusions if x != plan.fusion] + [
        {"kernels.attention_fusion": "fine", "kernels.query_tile": rows, "kernels.key_tile": keys}
        for rows, keys in tiles
        if keys < length
    ]


def _attention(trainer: Trainer) -> Call:
    a = trainer.model_def.transformer

    def attend(model: Transformer, inputs: Tree) -> Tree:
        q, k, v = (x.reshape(*x.shape[:2], -1, a.head_size) for x in inputs)
        dropout = {"dropout_rate": a.dropout, "dropout_key": jax.random.key(0)}
        return model.blocks[0].attention.core(q, k, v, None, causal=a.causal, **dropout)

    return _forward_backward(
        trainer, attend, *(x * a.head_size for x in (a.heads, a.kv_heads, a.kv_heads))
    )


def _matmul_candidates(trainer: Trainer) -> list[Choices]:
    backend = matmul_options(trainer.config.kernels)["backend"]
    a = trainer.model_def.transformer
    if a.experts or a.block or backend == "xla":
        return []
    if jax.default_backend() != "cpu" or not native.library():
        return []
    tiles = ((96, 256), (192, 128), (192, 512), (384, 256), (768, 256))
    sized: list[Choices] = [
        {"kernels.product_rows": rows, "kernels.product_depth": depth} for rows, depth in tiles
    ]
    if trainer.config.kernels.product_rows or trainer.config.kernels.product_depth:
        return [
            {field: size} for field, size in sorted({x for each in sized for x in each.items()})
        ]
    return sized + ([{"kernels.product_backend": "xla"}] if backend == "auto" else [])


def _matmuls(trainer: Trainer) -> Call:
    def project(model: Transformer, inputs: Tree) -> Tree:
        block, (x, heads) = model.blocks[0], inputs
        mlp = block.mlp.out(block.mlp.linears()[0](x)[..., : a.feed_forward])
        return block.attention.qkv(x), block.attention.out(heads), mlp

    a = trainer.model_def.transformer
    return _forward_backward(trainer, project, a.width, a.heads * a.head_size)


def _chunk_candidates(trainer: Trainer) -> list[Choices]:
    if trainer.model_def.transformer.embeds:
        return []
    tokens = trainer.loader.micro_batch_rows * trainer.loader.length
    default = default_chunk(trainer.model_def.transformer.vocab_size)
    sizes = (default // 4, default // 2, 2 * default) if cuda.gpu() else (128, 256, 512, 1024, 2048)
    return [{"kernels.loss_chunk": size} for size in sizes if size < tokens and size != default]


def _loss(trainer: Trainer) -> Call:
    def loss(model: Transformer, inputs: Tree) -> Tree:
        (x,) = inputs
        table = model.token_embedding.table[...]
        return model.head.cross_entropy(
            x, table, jnp.zeros(x.shape[:2], int), jnp.ones(x.shape[:2])
        )

    return _forward_backward(trainer, loss, trainer.model_def.transformer.width)


def _bucket_candidates(trainer: Trainer) -> list[Choices]:
    if trainer.optimizer.collective == "replicated" or trainer.config.optimizer.offload:
        return []
    return [{"optimizer.bucket_bytes": size} for size in (1 << 15, 1 << 19, 1 << 21, 1 << 24)]


def optimizer_step(trainer: Trainer) -> jax.stages.Wrapped:
    """Builds `step(state, grads) -> (state, None)`: only the optimizer and its collectives."""

    def update(state: TrainState, grads: Tree) -> tuple[TrainState, None]:
        stats = jnp.asarray(blank_stats(state.optimizer))
        state, _ = trainer.updater.update(state, {}, trainer.sharding.local(grads), stats)
        return trainer.updater.flush(state), None

    specs = trainer.sharding.specs
    step = trainer.mapped(update, (specs, specs.params), (specs, None))
    return jit_step(step)


def optimizer_call(trainer: Trainer) -> Call:
    """Returns a compiled call that takes one optimizer step on random gradients."""
    grads = trainer.sharding.shard_weights(
        jax.tree.map(lambda x: _noise(*x.shape), trainer.sharding.shapes)
    )
    step = optimizer_step(trainer)
    state = trainer.init()

    def call() -> None:
        nonlocal state
        state = jax.block_until_ready(step(state, grads)[0])

    call()
    return call


CONTESTS = {
    "attention": Contest(_attention_candidates, _attention),
    "products": Contest(_matmul_candidates, _matmuls),
    "loss": Contest(_chunk_candidates, _loss),
    "optimizer": Contest(_bucket_candidates, optimizer_call),
}
