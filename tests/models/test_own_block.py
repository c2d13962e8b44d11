import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import sunformer
from sunformer.checkpoints.workdir import read_metrics
from sunformer.config.fields import MeshConfig, ModelConfig
from sunformer.errors import UserError
from sunformer.models import decoding
from sunformer.models.families import from_scratch
from sunformer.models.hub.config import write_architecture
from sunformer.models.sharding import Layout
from sunformer.models.transformer import Transformer, abstract_model
from sunformer.ops.kv_cache import BlockTable
from sunformer.trees import by_name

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


def test_a_policy_names_and_rounds_plain_modules():
    rules = {"blocks/*/mlp_norm": {"compute": "float16"}, "*/adapter": {"compute": "bfloat16"}}
    model = Transformer(A, sunformer.Policy(rules=rules), block=Changed, rngs=nnx.Rngs(0))
    block, x = model.blocks[0], jax.random.normal(jax.random.key(0), (1, 2, 16))
    for layer, dtype in ((block.mlp_norm, jnp.float16), (block.adapter, jnp.bfloat16)):
        np.testing.assert_array_equal(layer(x), layer(x).astype(dtype).astype(jnp.float32))
    assert (block.mlp(x) != block.mlp(x).astype(jnp.float16)).any()


def test_calibration_measures_plain_modules():
    model = build()
    found = sunformer.calibrate(loss, model, [1.0], layers=model.layer_paths)
    assert all(f"blocks/0/{x}" in str(found) for x in ("mlp/layers/2", "mlp_norm", "adapter"))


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
