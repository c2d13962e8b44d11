import dataclasses

import chex
import jax
import numpy as np
import optax
import pytest
from flax import nnx

import sunformer
from sunformer.batch import Packing
from sunformer.config.fields import KernelConfig, ModelConfig
from sunformer.models.families import FAMILIES, from_scratch
from sunformer.models.transformer import Transformer
from sunformer.ops import native

SMALL = ModelConfig(layers=2, width=16, heads=2, seq_len=12, vocab_size=11, bias=True, dropout=0.2)
TOKENS = np.random.default_rng(0).integers(11, size=(3, 12))
forward = jax.jit(Transformer.__call__)


def build(kernels=None, **changes):
    return Transformer(
        from_scratch(dataclasses.replace(SMALL, **changes)), kernels=kernels, rngs=nnx.Rngs(0)
    )


def test_nanogpts_recipe_has_its_published_size():
    config = ModelConfig(layers=4, width=128, heads=4, seq_len=64, vocab_size=65)
    assert (
        sum(
            x.size
            for x in jax.tree.leaves(
                nnx.eval_shape(lambda: Transformer(from_scratch(config), rngs=nnx.Rngs(0)))
            )
        )
        == 804_096
    )


def test_the_future_cannot_change_the_past():
    other = np.concatenate([TOKENS[:, :7], (TOKENS[:, 7:] + 1) % 11], axis=1)
    before, after = (forward(build(), tokens) for tokens in (TOKENS, other))
    np.testing.assert_array_equal(before[:, :7], after[:, :7])
    assert (before[:, 7] != after[:, 7]).all()


@pytest.mark.parametrize(
    "changes", [{"remat": True}, {"kernels": KernelConfig("xla", attention_fusion="none")}]
)
def test_details_of_execution_leave_gradients_alone(changes):
    keys = jax.random.split(jax.random.key(0), 3)
    gradient = jax.jit(jax.grad(lambda model: model(jax.numpy.array(TOKENS), keys).var()))
    got, want = (jax.tree.leaves(gradient(model)) for model in (build(**changes), build()))
    chex.assert_trees_all_close(got, want, atol=1e-7, rtol=1e-4)


@pytest.mark.parametrize("policy", ["float32", "float16"])
def test_the_loss_in_chunks_is_that_of_the_logits(policy):
    kernels, tokens = KernelConfig(loss_chunk=10), jax.numpy.array(TOKENS)
    model = Transformer(
        from_scratch(dataclasses.replace(SMALL, layers=1)),
        sunformer.Policy(policy),
        kernels,
        rngs=nnx.Rngs(0),
    )

    def whole(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(tokens), tokens[::-1]).sum()

    def chunked(model):
        return model.cross_entropy(tokens, tokens[::-1], jax.numpy.ones(tokens.shape))[0]

    got, want = (jax.jit(jax.value_and_grad(loss))(model) for loss in (chunked, whole))
    chex.assert_trees_all_close(got, want, atol=1e-4 if policy == "float32" else 1e-2)


def test_the_activation_is_not_saved():
    def temporary_bytes(layers):
        model = nnx.eval_shape(lambda: build(layers=layers, seq_len=512, dropout=0.0))
        function = jax.shard_map(
            jax.grad(lambda model: model(jax.numpy.zeros((4, 512), int)).var()),
            mesh=jax.sharding.Mesh(jax.devices()[:1], "x"),
            in_specs=jax.P(),
            out_specs=jax.P(),
            check_vma=False,
        )
        return jax.jit(function).lower(model).compile().memory_analysis().temp_size_in_bytes

    if not native.library():
        pytest.skip(native.NOT_BUILT)
    stream_bytes = 4 * 4 * 512 * SMALL.width
    assert temporary_bytes(3) - temporary_bytes(2) < 14 * stream_bytes  # 16 with the activation


def test_dropout_needs_keys_and_follows_the_example():
    model, keys = build(), jax.random.split(jax.random.key(0), 3)
    dropped = forward(model, TOKENS, keys)
    assert not np.allclose(dropped, forward(model, TOKENS), atol=1e-3)
    np.testing.assert_allclose(forward(model, TOKENS[1:], keys[1:]), dropped[1:], atol=1e-6)


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"distilbert", "vit"}))
def test_packed_examples_equal_the_same_ones_alone(family):
    model = jax.tree.map(
        lambda x: 8 * x if x.ndim > 1 else x, build(family=family, bias=False, layers=1)
    )
    a, b, source = TOKENS[:1, :5], TOKENS[1:2, :5], TOKENS[2:]
    alone, packed = Packing(), Packing(np.repeat([[1, 2, 0]], [5, 5, 2], 1))
    if family == "t5":
        alone = Packing(source=source.reshape(2, 6))
        packed = packed._replace(source=source, source_segments=np.repeat([[1, 2]], 6, 1))
    got = forward(model, np.concatenate([a, b, a[:, :2]], 1), None, packed)
    want = forward(model, np.concatenate([a, b]), None, alone)
    np.testing.assert_allclose(got[0, :10], want.reshape(10, -1), atol=2e-5)


def test_too_long_an_input_is_refused():
    with pytest.raises(ValueError, match="13 tokens, but the model's context is 12"):
        forward(build(), np.zeros((1, 13), int))


def test_multi_head_attention_equals_the_formula():
    layer = sunformer.MultiHeadAttention(8, 4, kv_heads=2, head_size=3, rngs=nnx.Rngs(0))
    layer = jax.tree.map(lambda x: 30 * x + 0.1, layer)
    x = np.random.default_rng(0).normal(size=(2, 5, 8)).astype(np.float32)
    qkv = x @ np.array(layer.qkv.kernel[...]) + np.array(layer.qkv.bias[...])
    q, k, v = np.split(qkv.reshape(2, 5, 8, 3), [4, 6], axis=2)
    heads = np.array(jax.nn.dot_product_attention(q, k, v, is_causal=True)).reshape(2, 5, 12)
    want = heads @ np.array(layer.out.kernel[...]) + np.array(layer.out.bias[...])
    np.testing.assert_allclose(layer(x, causal=True), want, atol=1e-4)
    with pytest.raises(ValueError, match=r"\(batch, length, 8\), got \(5, 8\)"):
        layer(x[0])
    with pytest.raises(ValueError, match="heads=3 must divide width=8"):
        sunformer.MultiHeadAttention(8, 3, rngs=nnx.Rngs(0))
