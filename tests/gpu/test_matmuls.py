"""A matmul each for q, k and v, and cuBLASLt's epilogues."""

import re

import jax
import jax.numpy as jnp
import pytest

from sunformer.checks import layers
from sunformer.checks.training import SETTINGS, check_steps
from sunformer.config.fields import Config
from sunformer.config.files import updated
from sunformer.errors import UserError
from sunformer.ops import activation
from sunformer.ops.cuda import cublaslt
from sunformer.ops.dispatch import CUBLASLT
from sunformer.training.trainer import make_trainer

BFLOAT16 = {"precision.policy": "bfloat16", "model.bias": True, "model.activation": "gelu_tanh"}
GELU = {"CublasLtGelu", "CublasLtGeluGradient"}
SUMS = {"CublasLtWeightGradients"}


def trainer_of(changes):
    return make_trainer(updated(Config(), SETTINGS | BFLOAT16 | changes))


@pytest.fixture
def with_cublaslt(pretend, monkeypatch):
    pretend()
    monkeypatch.setattr(CUBLASLT, "_unavailable", None)


@pytest.mark.parametrize(
    ("changes", "platform", "whole"),
    [
        ({}, "cuda", 2),
        ({"kernels.split_qkv": "both"}, "cuda", 0),
        ({"kernels.split_qkv": "none"}, "cuda", 3),
        ({"train.batch_size": 2}, "cuda", 3),
        ({"model.family": "llama", "model.bias": False, "model.activation": "auto"}, "cuda", 3),
        ({"kernels.backend": "xla"}, "cpu", 3),
    ],
)
def test_on_a_gpu_no_forward_matmul_writes_q_k_and_v_together(
    pretend, step, changes, platform, whole
):
    if platform == "cuda":
        pretend()
    text = step(trainer_of({"train.batch_size": 4} | changes), platform=platform)
    assert len(re.findall(r"dot_general.*(?:<96x|x96x)", text)) == whole


@pytest.mark.parametrize(
    "changes",
    [
        {"kernels.split_qkv": "forward", "model.heads": 4, "model.kv_heads": 2, "mesh.tensor": 2},
        {"kernels.split_qkv": "both", "model.kv_heads": 1},
    ],
)
@pytest.mark.slow
def test_split_projections_have_the_gradient_of_the_whole(changes):
    check_steps(BFLOAT16 | changes)


@pytest.mark.parametrize(
    ("changes", "kernels"),
    [
        ({}, set()),
        ({"kernels.product_backend": "cublaslt"}, SUMS),
        ({"kernels.backend": "cublaslt"}, GELU | SUMS),
        ({"kernels.backend": "cublaslt", "model.bias": False, "mesh.tensor": 2}, GELU),
        ({"kernels.backend": "cublaslt", "model.activation": "gelu"}, SUMS),
    ],
)
def test_the_epilogues_run_only_by_name(with_cublaslt, step, kernels_in, changes, kernels):
    found = kernels_in(step(trainer_of(changes)))
    assert {name for name in found if name.startswith("CublasLt")} == kernels


def test_without_the_library_it_is_refused(pretend, monkeypatch):
    pretend()
    monkeypatch.setattr(cublaslt, "_library", lambda: None)
    with pytest.raises(UserError, match="built with no cuBLASLt"):
        trainer_of({"kernels.backend": "cublaslt"})


@pytest.fixture
def stand_in(monkeypatch):
    """The contract of cublaslt.cu in jax.numpy, on the CPU."""

    def gelu(x):
        return activation.FUNCTIONS["gelu_tanh"](x)

    def call(symbol, operands, results):
        assert all(x is None or x.dtype == jnp.bfloat16 for x in operands)
        a, b, c = [None if x is None else jnp.float32(x) for x in [*operands, None][:3]]
        if symbol == "SunformerCublasLtGelu":
            hidden = a @ b + (0 if c is None else c[None])
            values = gelu(hidden), hidden
        elif symbol == "SunformerCublasLtGeluGradient":
            values = jax.vjp(gelu, c)[1](a @ b.T)
        else:
            values = a.T @ b, b.sum(0)
        called.add(symbol.removeprefix("Sunformer"))
        pairs = zip(results.items(), values, strict=True)
        return {name: x.astype(like.dtype).reshape(like.shape) for (name, like), x in pairs}

    called = set()
    monkeypatch.setattr(cublaslt, "_call", call)
    monkeypatch.setattr(CUBLASLT, "_unavailable", None)
    monkeypatch.setattr(CUBLASLT, "platform", "cpu")
    jax.clear_caches()
    yield called
    jax.clear_caches()


def test_what_cublaslt_is_asked_for_means_the_same(stand_in):
    checks = [check for name, check in layers.checks() if name.startswith("cublaslt")]
    assert len(checks) == 3
    for check in checks:
        check()
    check_steps(BFLOAT16 | {"kernels.backend": "cublaslt", "mesh.tensor": 2})
    assert stand_in == GELU | SUMS


def test_the_fused_mlps_reference_is_right():
    layers.check_gelu_mlp("xla")
