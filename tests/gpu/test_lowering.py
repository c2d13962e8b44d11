"""Which kernels are in each family's programs, for CUDA and for TPU."""

import re

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from sunformer import add_norm, attention, linear_cross_entropy
from sunformer.checks import attention as attention_checks
from sunformer.checks.training import SETTINGS, packed_batch
from sunformer.config.fields import Config
from sunformer.config.files import updated
from sunformer.errors import UserError
from sunformer.models import decoding
from sunformer.models.families import FAMILIES
from sunformer.ops import native
from sunformer.ops.kv_cache import BlockTable
from sunformer.training.trainer import make_trainer

OURS = {"CudaAttentionForward", "CudaAttentionBackward"}
CUDNN = {"cudnn", "cudnn backward"}
LAYERS = {"CudaNormForward", "CudaNormBackward", "CudaSoftmaxLoss"}


def setup_of(**changes):
    return make_trainer(
        updated(Config(), SETTINGS | {k.replace("__", "."): x for k, x in changes.items()})
    )


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("is_built", "kernels"), [(True, OURS | LAYERS), (False, CUDNN)])
@pytest.mark.slow
def test_each_familys_step_on_packed_records_is_fused(
    pretend, step, kernels_in, family, is_built, kernels
):
    pretend(is_built=is_built)
    text = step(trainer := setup_of(model__family=family))
    if trainer.model_def.transformer.branch_norm:  # then every norm is all float32, and left to XLA
        kernels = kernels - {"CudaNormForward", "CudaNormBackward"}
    assert kernels_in(text) == kernels
    assert step.reported == {"cuda" if is_built else "cudnn"}
    assert trainer.chosen["precision.policy"] == "bfloat16"
    # The host would have to read a loop's bound, or run a callback.
    assert not re.search("stablehlo.while|callback|outfeed", text)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_familys_step_lowers_for_a_tpu(step, kernels_in, family):
    text = step(setup_of(model__family=family, precision__policy="bfloat16"), platform="tpu")
    assert not kernels_in(text)
    assert "stablehlo.while" in text  # XLA's tiles


@pytest.mark.parametrize("overlap", [False, True])
def test_a_scheduler_is_free_to_reduce_buckets_during_the_backward_pass(overlap, monkeypatch):
    """Each bucket's collective waits for no other's, and the first for only part of the pass."""
    monkeypatch.setattr(native, "is_in_use", lambda: False)
    changes = {"mesh__data": 2, "optimizer__collective": "xla", "optimizer__bucket_bytes": 1}
    monkeypatch.setattr("sunformer.parallel.channels.are_usable", lambda: False)  # as on a GPU
    trainer = setup_of(**changes, optimizer__overlap=overlap, kernels__backend="xla")
    inputs = trainer.state_shapes(), packed_batch(trainer), trainer.loader.stop_flags(False)
    lowered = trainer.step.trace(*inputs).lower(lowering_platforms=("cuda",))
    earlier, scatters = {}, []
    for function in lowered.compiler_ir().body:
        for operation in operations_in(function):
            before = {operation}.union(*(earlier.get(x.owner, ()) for x in operation.operands))
            earlier[operation] = before
            scatters += [before] * (operation.name == "stablehlo.reduce_scatter")
    assert len(scatters) == len(jax.tree.leaves(trainer.model_def.shapes))
    assert {sum(x.name == "stablehlo.reduce_scatter" for x in each) for each in scatters} == {1}
    calls = [sum(x.name == "func.call" for x in each) for each in scatters]  # of our ops
    assert min(calls) < 0.7 * max(calls)


def operations_in(operation):
    for region in operation.regions:
        for block in region:
            for inner in block:
                yield from operations_in(inner)
                yield inner.operation


@pytest.mark.parametrize("family", ["gpt2", "llama", "gptj", "bloom", "t5"])
def test_decoding_is_fused(pretend, lower, kernels_in, family):
    trainer = setup_of(model__family=family, precision__policy="bfloat16")
    tokens = jnp.arange(2)
    view = BlockTable(jnp.arange(64).reshape(2, 32), tokens, tokens + 5)

    def kernels(platform):
        def decode(params):
            model = nnx.merge(trainer.model_def.graph, params)
            pools = decoding.empty_caches(model, 64, 64 * (family == "t5"))
            return decoding.decode(model, *pools, tokens, view, view)

        return kernels_in(lower(decode, trainer.model_def.shapes, platform=platform))

    assert not kernels("tpu")
    pretend()
    assert kernels("cuda") == {"CudaAttentionForward", "CudaNormForward"}
    pretend(is_built=False)
    assert kernels("cuda") == {"cudnn"}


@pytest.mark.parametrize("card", [((9, 0), True), ((8, 0), False)])
def test_the_check_tries_each_option_wherever_a_run_may_send_it(pretend, card):
    pretend(*card)
    titles = dict(attention_checks.checks())
    kernel = "cuda" if card[1] else "cudnn"
    assert f"attention on {kernel}, fine, bfloat16: packed records" in titles
    assert "attention on xla, fine, bfloat16: dropout" in titles
    assert "attention on xla, coarse, float32: causal" in titles
    for option in attention_checks.options():
        assert f"attention on xla, fine, float32: {option}" in titles


@pytest.mark.parametrize("backend", ["auto", "cuda"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_auto_takes_the_layer_kernels_only_in_bfloat16(pretend, lower, kernels_in, backend, dtype):
    def loss(x, table):
        _, y = add_norm(x, x, table[0], out_dtype=dtype, backend=backend)
        return linear_cross_entropy(y, table, jnp.zeros(4, int), backend=backend)

    pretend()
    text = lower(jax.grad(loss), jnp.ones((4, 8), dtype), jnp.ones((5, 8)))
    assert kernels_in(text) == (LAYERS if backend == "cuda" or dtype == "bfloat16" else set())


def test_running_text_goes_to_cudnn(pretend, step, kernels_in):
    pretend()
    trainer = setup_of(model__family="llama", model__kv_heads=1)
    assert kernels_in(step(trainer, packed=False)) == CUDNN | LAYERS
    assert step.reported == {"cudnn"}


@pytest.mark.parametrize(("is_built", "kernels"), [(True, OURS | LAYERS), (False, CUDNN)])
def test_the_sequence_axis_is_fused(pretend, step, kernels_in, is_built, kernels):
    pretend(is_built=is_built)
    trainer = setup_of(mesh__sequence=2)
    assert kernels_in(step(trainer, packed=False)) == kernels
    assert step.reported == {"cuda" if is_built else "cudnn"}


@pytest.mark.parametrize(
    ("card", "changes", "policy"),
    [
        (((7, 5), True), {"boost": "O1"}, "float32"),
        (((7, 5), True), {}, "float16"),
        (((8, 0), False), {"model__dropout": 0.1}, "bfloat16"),
    ],
)
def test_what_no_kernel_takes_is_reported_as_xla(pretend, step, kernels_in, card, changes, policy):
    pretend(*card)
    trainer = setup_of(**changes)
    assert not kernels_in(step(trainer, packed=False))
    assert step.reported == {"xla"}
    assert trainer.chosen["precision.policy"] == policy


def test_narrow_formats_lower_to_narrow_products(pretend, step, tmp_path):
    pretend()
    text = step(setup_of(precision__policy="float8"))
    assert all(f"x{name}>" in text for name in ("f8E4M3FN", "f8E5M2"))
    (path := tmp_path / "p.json").write_text('{"rules": {"*/mlp/out": {"input_gradient": "int8"}}}')
    text = step(setup_of(precision__policy=str(path)))
    assert len(re.findall(r"dot_general.*xi8>, tensor<\w+xi8>\) -> tensor<\w+xi32>", text)) == 1


@pytest.mark.parametrize("tf32", [True, False])
def test_tf32_can_be_turned_off(pretend, step, tf32):
    pretend()
    text = step(setup_of(precision__policy="float32", precision__tf32=tf32))
    products = re.findall("stablehlo.dot_general.*", text)
    assert {"HIGHEST" in product for product in products} == {not tf32}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kernels__backend": "native"}, "'native' cannot run: it runs on cpu"),
        ({"kernels__attention_backend": "native"}, "it runs on cpu, and JAX is running on cuda"),
        ({"kernels__attention_backend": "cudnn", "model__dropout": 0.1}, "dropout bits differ"),
    ],
)
def test_a_back_end_that_cannot_run_is_refused_in_one_line(pretend, changes, message):
    pretend()
    with pytest.raises(UserError, match=message) as refusal:
        setup_of(**changes)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_unfused_attention_exports_for_any_lengths(pretend, backend):
    pretend()
    B, T, S = jax.export.symbolic_shape("B, T, S")
    q, k = (jax.ShapeDtypeStruct((B, n, 2, 64), "bfloat16") for n in (T, S))
    program = jax.jit(lambda q, k: attention(q, k, k, causal=True, fusion="none", backend=backend))
    assert jax.export.export(program, platforms=["cuda"])(q, k).out_avals[0].shape == q.shape
