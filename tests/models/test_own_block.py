import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import sunformer
from sunformer.batch import Packing
from sunformer.checkpoints.workdir import read_metrics
from sunformer.config.fields import KernelConfig, MeshConfig, ModelConfig
from sunformer.errors import UserError
from sunformer.models import decoding
from sunformer.models.families import from_scratch
from sunformer.models.hub.config import write_architecture
from sunformer.models.sharding import Layout
from sunformer.models.transformer import Transformer, abstract_model
from sunformer.ops.frozen_weights import Int8Blocks
from sunformer.ops.kv_cache import BlockTable
from sunformer.training.model_def import transformer_def
from sunformer.trees import by_name, map_named

A = from_scratch(ModelConfig(layers=1, width=16, heads=2, seq_len=8, vocab_size=11))
TOKENS = jnp.array(np.random.default_rng(0).integers(11, size=(2, 8)))


class NormedKeys(sunformer.SelfAttention):
    def __init__(self, a, *, rngs):
        super().__init__(a, rngs=rngs)
        self.key_norm = nnx.RMSNorm(a.head_size, rngs=rngs)

    def project(self, x, scales):
        q, k, v = super().project(x, scales)
        return q, self.key_norm(k), v


class Changed(sunformer.Block):
    def __init__(self, a, *, rngs):
        super().__init__(a, rngs=rngs)
        self.attention = NormedKeys(a, rngs=rngs)
        self.mlp_norm = nnx.RMSNorm(a.width, rngs=rngs)
        self.mlp = nnx.Sequential(
            nnx.Linear(a.width, 8, rngs=rngs), nnx.relu, nnx.Linear(8, a.width, rngs=rngs)
        )
        self.adapter = nnx.Linear(a.width, a.width, rngs=rngs)
        self.strength = nnx.Param(jnp.full((), 0.5))
        self.branches += ("adapter",)

    def __call__(self, stream, context):
        x = stream.summed()
        y, cache = self.attend(self.attention_norm(x), context)
        y += self.feed_forward(self.mlp_norm(x), context)[0]
        y += self.strength * self.branch("adapter", self.adapter, context)(x + y)
        if context.real is None:
            return stream.plus(y), cache, None
        tokens = context.real.sum()
        return stream.plus(y), cache, sunformer.Auxiliary(self.strength * tokens, {"one": tokens})


def build(policy="float32", block=Changed, a=A):
    return Transformer(a, sunformer.Policy.load(policy), block=block, rngs=nnx.Rngs(0))


def loss(model, weight, scales=None):
    return model.cross_entropy(TOKENS, TOKENS[::-1], jnp.full(TOKENS.shape, weight), scales=scales)[
        0
    ]


@pytest.mark.slow
def test_a_weight_that_a_score_mod_reads_gets_its_gradient_unscaled():
    model = build("float16", Patterned)
    policy = sunformer.Policy("float16", scales=dict.fromkeys(model.branches, 256))
    tx = sunformer.with_loss_scaling(optax.identity(), branches=model.branches, policy=policy)
    gradient = sunformer.value_and_grad(lambda model, scales: loss(model, 1.0, scales))
    got = jax.jit(gradient)(model, tx.scales(tx.init(model)))[1].blocks[0].table[...]
    want = jax.jit(jax.grad(loss))(build(block=Patterned), 1.0).blocks[0].table[...]
    assert np.linalg.norm(got - want) < 0.02 * np.linalg.norm(want)


@pytest.mark.parametrize("remat", [False, True])
def test_each_branch_of_a_changed_block_keeps_its_float16_gradient_by_its_scale(remat):
    model, weight = build("float16", a=dataclasses.replace(A, remat=remat)), 2.0**-26
    assert "blocks/0/adapter" in model.branches
    policy = sunformer.Policy("float16", scales=dict.fromkeys(model.branches, 2.0**24))
    scaling = sunformer.with_loss_scaling(
        optax.identity(), "layer", branches=model.branches, policy=policy
    )
    scales = scaling.scales(scaling.init(model))
    gradient = sunformer.value_and_grad(lambda model, scales: loss(model, weight, scales))
    got = by_name(jax.jit(gradient)(model, scales)[1])
    want = by_name(jax.jit(jax.grad(loss))(build(), weight))
    for name in want:
        assert np.linalg.norm(got[name] - want[name]) < 0.02 * np.linalg.norm(want[name]), name
    unscaled = jax.jit(jax.grad(loss))(model, weight).blocks[0].adapter.kernel[...]
    name = "blocks/0/adapter/kernel"
    assert np.linalg.norm(unscaled - want[name]) > 0.2 * np.linalg.norm(want[name])


class WithLinen(sunformer.Block):
    def __init__(self, a, *, rngs):
        super().__init__(a, rngs=rngs)
        dense = nnx.bridge.ToNNX(linen.Sequential([linen.Dense(a.width, use_bias=False)]))
        self.mlp = dense.lazy_init(jnp.ones((1, 1, a.width)), rngs=rngs)


@pytest.mark.parametrize(("block", "layer"), [(Changed, "adapter"), (WithLinen, "mlp/layers_0")])
def test_a_policy_names_plain_modules_and_sets_their_matmuls(block, layer):
    sunformer.register_format("negated_rows", lambda x: -x if len(x) == TOKENS[:1].size else x)
    rules = {f"blocks/*/{layer}": {"forward": "negated_rows"}}
    model = Transformer(A, sunformer.Policy(rules=rules), block=block, rngs=nnx.Rngs(0))
    kernel = f"blocks/0/{layer}/kernel"
    negated = map_named(lambda name, x: -x if name == kernel else x, build(block=block))
    run = jax.jit(Transformer.__call__)
    np.testing.assert_allclose(run(model, TOKENS[:1]), run(negated, TOKENS[:1]), atol=1e-6)


def test_calibration_measures_plain_modules():
    model = build()
    layers = [path for path in model.layer_paths if not path.endswith("_norm")]
    found = sunformer.calibrate(loss, model, [1.0], layers=layers)
    assert all(f"blocks/0/{x}" in str(found) for x in ("mlp/layers/2", "adapter"))


class Patterned(sunformer.Block):
    def __init__(self, a, *, rngs):
        super().__init__(a, rngs=rngs)
        self.table = nnx.Param(rngs.normal((a.heads, 8)))

    def mask_mod(self, b, h, i, j):
        return (j == 0) | (i - j < 2)

    def score_mod(self, score, b, h, i, j):
        return score + self.table[h, j] * i


def test_a_blocks_mods_count_from_each_packed_example_and_reach_the_kv_cache():
    model, run = build(block=Patterned), jax.jit(Transformer.__call__)
    alone = run(model, TOKENS[:1, 3:])
    packed = run(model, TOKENS, None, Packing(segments=np.int32([[1] * 3 + [2] * 5, [1] * 8])))
    np.testing.assert_allclose(packed[0, 3:], alone[0], atol=1e-6)
    assert not np.allclose(alone, run(build(block=sunformer.Block), TOKENS[:1, 3:]), atol=1e-3)

    slots = BlockTable(jnp.arange(8)[None, ::-1], jnp.zeros(5, int), jnp.arange(1, 6))
    caches = decoding.empty_caches(model, 8, 0)[0]
    logits, _ = jax.jit(decoding.decode)(model, caches, [], TOKENS[0, 3:], slots, None)
    np.testing.assert_allclose(logits, alone[0], atol=1e-6)


def test_a_changed_block_decodes():
    model, table = build(), jnp.arange(8)[None]
    decode, pools = jax.jit(decoding.decode), decoding.empty_caches(model, 8, 0)[0]
    for part in jnp.arange(8).reshape(2, 4):
        sight = BlockTable(table, 0 * part, part + 1)
        logits, pools = decode(model, pools, [], jnp.asarray(TOKENS)[0, part], sight, None)
    want = jax.jit(Transformer.__call__)(model, TOKENS)[0, 4:]
    np.testing.assert_allclose(logits, want, atol=1e-6)


def test_a_blocks_own_loss_is_a_mean_over_the_real_tokens_of_the_step():
    def auxiliary(model):
        weights = (jnp.arange(8)[None] < 3) * jnp.ones((2, 1))
        return model.forward(TOKENS, real=weights > 0, token_counts=jnp.array([0, 24]))[1]

    model = build(a=dataclasses.replace(A, layers=2, remat=True))
    grads, metrics = jax.jit(jax.grad(auxiliary, has_aux=True))(model)
    assert (metrics["one"], grads.blocks[1].strength[...]) == (6 / 24, 6 / 24 / 2)


def test_the_architecture_rebuilds_its_block():
    model, shapes = abstract_model(A, block=Changed)
    assert model.architecture.block == f"{__name__}:Changed"
    chex.assert_trees_all_equal_structs(abstract_model(model.architecture)[1], shapes)


@pytest.mark.slow
def test_the_commands_train_plan_and_load_a_named_block(command, text_file, tmp_path):
    settings = {"model.block": f"{__name__}:Changed", "model.layers": 1, "train.steps": 2}
    settings |= {"data.path": text_file, "data.validation_fraction": 0.02, "train.sample_tokens": 0}
    flags = ["--config=tiny", *(f"--config.{name}={x}" for name, x in settings.items())]
    assert command("train", *flags, f"--workdir={tmp_path / 'run'}")["steps"] == 2
    assert read_metrics(tmp_path / "run")[-1]["one"] == pytest.approx(1)
    assert command("plan", *flags, "--machine=h100")["step_seconds"] > 0
    assert isinstance(sunformer.load_model(tmp_path / "run").abstract.blocks[0], Changed)


def test_frozen_in_int8_a_plain_modules_kernel_stays_an_array():
    model_def = transformer_def(A, sunformer.Policy(), KernelConfig(), Changed).all_frozen("int8")
    kernel = jnp.ones((64, 16))
    assert model_def.to_stored("blocks/0/adapter/kernel", kernel).dtype == jnp.bfloat16
    assert isinstance(model_def.to_stored("blocks/0/attention/out/kernel", kernel), Int8Blocks)


class WithState(sunformer.Block):
    def __init__(self, a, *, rngs):
        super().__init__(a, rngs=rngs)
        self.mlp_norm = nnx.BatchNorm(a.width, rngs=rngs)


class Undeclared(sunformer.Block):
    def __call__(self, stream, context):
        return self.branch("extra", jnp.sin, context)(stream.summed())


def test_what_an_own_block_or_model_cannot_do_is_refused():
    model, shapes = abstract_model(A, block=Changed)
    with pytest.raises(UserError, match=r"nothing like this model\.block"):
        write_architecture(model.architecture, {})
    for a in (None, model.architecture):
        assert Layout(a, shapes, MeshConfig(data=2)).shapes["blocks/0/strength"] == ()
        with pytest.raises(UserError, match=r"of your own needs mesh\.tensor"):
            Layout(a, shapes, MeshConfig(data=1, sequence=2))
    with pytest.raises(UserError, match=r"must be a subclass of sunformer\.Block"):
        abstract_model(dataclasses.replace(A, block="os:getcwd"))
    with pytest.raises(UserError, match="define the class at the top level"):
        abstract_model(dataclasses.replace(A, block="__main__:Elsewhere"))
    with pytest.raises(UserError, match=r"no state but nnx\.Param; remove mlp_norm/mean"):
        abstract_model(A, block=WithState)
    with pytest.raises(UserError, match="no branch 'extra'"):
        nnx.eval_shape(lambda: build(block=Undeclared)(TOKENS))
