"""A user's back end: what it is passed, what it is spared, and what the checks make of it."""

import json
import re
import shutil
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sunformer
from sunformer.checkpoints.opening import open_model
from sunformer.checkpoints.workdir import read_metrics
from sunformer.checks.oracle import check, make_inputs
from sunformer.config.fields import KernelConfig
from sunformer.exporting.custom_backends import require_standard_ops
from sunformer.ops import dispatch
from sunformer.ops.attention.plan import plan_by_platform
from sunformer.ops.attention.problem import describe
from sunformer.ops.backends import backend_for, check_backends

EXAMPLE = Path(__file__).parents[2] / "examples/own_backend.py"
Q, X = np.ones((2, 4, 2, 8), np.float32), np.ones((3, 3), np.float32)


@pytest.fixture
def mine(monkeypatch):
    monkeypatch.setattr(dispatch, "_BACKENDS", dict(dispatch._BACKENDS))
    return sunformer.Backend("mine")


def linear(x, kernel, bias):
    return x @ kernel + (0 if bias is None else bias[(None,) * (x.ndim - 1)])


def activate(x, function):
    functions = {"gelu": lambda x: jax.nn.gelu(x, False), "gelu_tanh": jax.nn.gelu}
    functions["relu2"] = lambda x: jax.nn.relu(x) ** 2
    return (functions.get(function) or getattr(jax.nn, function))(x)


def add_norm(x, y, gain, bias, *, rms, epsilon):
    total = x if y is None else x + y
    centred = total if rms else total - total.mean(-1, keepdims=True)
    out = centred / jnp.sqrt((centred**2).mean(-1, keepdims=True) + epsilon)
    with jax.numpy_rank_promotion("allow"):
        return total, out * gain + (0 if bias is None else bias)


def cross_entropy(x, table, targets, weights):
    return (optax.softmax_cross_entropy_with_integer_labels(x @ table.T, targets) * weights).sum()


def adamw(gradient, mu, nu, weight, count, *, learning_rate, b1, b2, eps, weight_decay):
    mu, nu = b1 * mu + (1 - b1) * gradient, b2 * nu + (1 - b2) * gradient**2
    move = mu / (1 - b1**count) / (jnp.sqrt(nu / (1 - b2**count)) + eps)
    return -learning_rate * (move + weight_decay * weight), mu, nu


PLAIN = {
    "linear": linear,
    "activate": activate,
    "add_norm": add_norm,
    "linear_cross_entropy": cross_entropy,
    "adamw": adamw,
}


def test_plain_functions_pass_the_checks_that_they_take(mine):
    for op, function in PLAIN.items():
        mine.register(op, function)
    report = sunformer.check("mine")
    assert (report["passed"], report["failures"]) == (12, {})
    assert report["refused"]["linear, int8"].endswith("no parameter for dtype, products")


@pytest.mark.parametrize(
    ("op", "wrong", "only", "fault"),
    [
        ("linear", lambda x, kernel, bias: x @ kernel, "linear, float32", "y is off"),
        ("activate", lambda x, f: jax.lax.stop_gradient(activate(x, f)), "relu, no", "dx is off"),
        ("activate", lambda x, f, gate: activate(x, f), "relu, float32", "out is off"),
        ("activate", lambda x, f: x.T, "relu, no", "float32[67, 68], got float32[68, 67]"),
        ("add_norm", lambda *x, rms: add_norm(*x, rms=False, epsilon=1e-5), "no sum", "out is off"),
        ("linear_cross_entropy", lambda *x: cross_entropy(*x) / 600, "no bias", "loss is off"),
        ("adamw", lambda *x, learning_rate, b1, b2, eps, weight_decay: x[:3], "", "weights is off"),
    ],
)
def test_a_wrong_function_fails(mine, op, wrong, only, fault):
    mine.register(op, wrong)
    report = sunformer.check("mine", only=only)
    assert (report["passed"], report["failed"]) == (0, 1)
    assert fault in str(report["failures"])


def test_attention_is_passed_every_option(mine):
    def attend(
        q,
        k,
        v,
        *,
        causal,
        q_offset,
        window,
        segment_ids,
        kv_segment_ids,
        mask,
        bias,
        softcap,
        scale,
        dropout,
    ):
        scores = softcap * jnp.tanh(scale * jnp.einsum("BTHE,BSHE->BHTS", q, k) / softcap) + bias
        ahead = jnp.arange(9)[None, None] - jnp.arange(7)[None, :, None] - q_offset[:, None, None]
        seen = (abs(ahead) < window) & ((ahead <= 0) | (not causal))
        seen &= segment_ids[:, :, None] == kv_segment_ids[:, None]
        weights = jax.nn.softmax(scores, where=seen[:, None] & mask)
        return jnp.einsum("BHTS,BSHE->BTHE", dropout(weights), v)

    mine.register("attention", attend)
    rng = np.random.default_rng(0)
    options = {
        "causal": True,
        "q_offset": np.array([1, 3]),
        "window": 4,
        "softcap": 2,
        "scale": 0.4,
    }
    options |= {"segment_ids": np.ones((2, 7), int), "kv_segment_ids": rng.integers(2, size=(2, 9))}
    options |= {"mask": rng.random((7, 9)) < 0.9, "bias": rng.random(9, "f")}
    options |= {"dropout_rate": 0.2, "dropout_key": jax.random.key(0)}
    check(
        lambda *x, **k: sunformer.attention(*x, **k, backend="mine"),
        *make_inputs(T=7, S=9),
        **options,
    )


CALLS = {
    "attention": lambda **k: sunformer.attention(Q, Q, Q, **k),
    "linear": lambda **k: sunformer.linear(X, X, **k),
    "activate": lambda **k: sunformer.activate(X, **k),
    "add_norm": lambda **k: sunformer.add_norm(X, X, X[0], **k),
    "linear_cross_entropy": lambda **k: sunformer.linear_cross_entropy(X, X, np.arange(3), **k),
}
IDS = np.zeros((2, 4), int)
OPTIONS = {
    "attention": [
        *({"causal": True}, {"q_offset": 1}, {"window": 1}, {"segment_ids": IDS}, {"scale": 0}),
        *(
            {"mask": False},
            {"bias": 0.0},
            {"softcap": 1},
            {"fusion": "fine"},
            {"tiles": (16, None)},
        ),
    ],
    "linear": [
        *({"transposed": True}, {"dtype": "bfloat16"}, {"out_dtype": "float16"}, {"tiles": (8, 8)}),
        *({"gradient_dtype": "bfloat16"}, {"products": (None, "bfloat16", None)}),
    ],
    "activate": [{"gate": X}, {"dtype": "bfloat16"}],
    "add_norm": [{"rms": True}, {"epsilon": 0}, {"out_dtype": "bfloat16"}],
    "linear_cross_entropy": [
        {"bias": X[0]},
        {"dtype": "bfloat16"},
        {"chunk": 2},
        {"tiles": (8, 8)},
    ],
}


@pytest.mark.parametrize("op", CALLS)
def test_an_option_that_the_function_does_not_name_is_refused(mine, op):
    mine.register(op, lambda *arguments, **swallowed: pytest.fail("it ran"))
    for option in OPTIONS[op]:
        with pytest.raises(sunformer.UserError, match=f"no parameter for {next(iter(option))}\\."):
            CALLS[op](**option, backend="mine")


def test_attentions_other_ways_in_are_refused_too(mine):
    mine.register("attention", lambda q, k, v, segment_ids: q)
    assert sunformer.attention_plan(Q, Q, Q, backend="mine").backend == "mine"
    with pytest.raises(sunformer.UserError, match="no parameter for kv_segment_ids"):
        sunformer.attention(Q, Q, Q, segment_ids=IDS, kv_segment_ids=IDS + 1, backend="mine")
    dropout = {"dropout_rate": 0.1, "dropout_rng": jax.random.key(0)}
    with pytest.raises(sunformer.UserError, match="no parameter for dropout, precision"):
        sunformer.flax_attention(Q, Q, Q, **dropout, precision="highest", backend="mine")
    with pytest.raises(sunformer.UserError, match=r"mesh\.sequence"):
        plan_by_platform(*describe(Q, Q, Q), "auto", "mine")


def test_adamw_is_masked_clipped_and_skipped_for_it(mine):
    mine.register("adamw", adamw)
    params, results = {"a": (jnp.ones(3), jnp.ones(2))}, []
    for backend in ("mine", "xla"):
        optimizer = sunformer.fused_adamw(
            0.1, weight_decay=0.5, mask={"a": (True, False)}, backend=backend
        )
        _, state = optimizer.update(params, optimizer.init(params), params, skip=True)
        results.append(jax.tree.leaves(optimizer.update(params, state, params, grad_scale=0.5)))
    np.testing.assert_allclose(*(np.hstack(x) for x in results), rtol=1e-4)


def test_its_own_reasons_are_given(mine):
    mine.register("linear", linear, refusal=lambda x, *_: f"{len(x)} rows are too few")
    with pytest.raises(sunformer.UserError, match=r"'mine' cannot run this linear: 3 rows are"):
        sunformer.linear(X, X, backend="mine")
    with pytest.raises(sunformer.UserError, match=r"refuses every case.*272 rows"):
        sunformer.check("mine", only="linear, float32")
    sunformer.Backend("mine", platform="tpu").register("linear", linear)
    with pytest.raises(sunformer.UserError, match="runs on tpu, and JAX is running on cpu"):
        sunformer.linear(X, X, backend="mine")


def test_a_field_applies_to_the_ops_that_the_back_end_has(mine):
    mine.register("linear", linear)
    ops = ("linear", "linear_cross_entropy", "attention")
    assert [backend_for(KernelConfig("mine"), op) for op in ops] == ["mine", "auto", "auto"]
    both = KernelConfig("xla", product_backend="mine")
    assert [backend_for(both, op) for op in ops] == ["mine", "xla", "xla"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: sunformer.Backend("xla"), "'xla' is the name of one of sunformer's"),
        (lambda _: sunformer.Backend("a:b"), "must be one word"),
        (lambda _: sunformer.Backend("b", platform="gpu"), "'tpu'), got 'gpu'"),
        (lambda mine: mine.register("matmul", linear), "adamw; got 'matmul'"),
        (lambda mine: mine.register("linear", 3), "must be a function, got 3"),
        (lambda _: sunformer.linear(X, X, backend="mine"), "or module:name for linear; got 'mine'"),
        (lambda _: sunformer.linear(X, X, backend="json:loads"), "must be a sunformer.Backend"),
        (lambda _: sunformer.linear(X, X, backend="json:mine"), "cannot be loaded"),
        (lambda _: sunformer.check("mine"), "has no op to check"),
        (lambda _: sunformer.check("cudnn"), "needs an NVIDIA GPU"),
        (lambda _: check_backends(KernelConfig(attention_backend="mine")), "it has no attention"),
        (lambda _: check_backends(KernelConfig(product_backend="natve")), "got 'natve'"),
    ],
)
def test_a_mistake_is_named(mine, call, message):
    with pytest.raises(sunformer.UserError, match=re.escape(message)):
        call(mine)


@pytest.fixture
def module(mine, tmp_path, monkeypatch):
    """The example, as a file of the user's."""
    monkeypatch.syspath_prepend(tmp_path)
    yield Path(shutil.copy(EXAMPLE, tmp_path))
    del sys.modules["own_backend"]


def test_the_command_passes_a_right_module(module, command):
    report = command("check", "--backend=own_backend:plain", "--only=bfloat16: causal")
    assert (report["passed"], report["failed"]) == (2, 0)
    assert [*report["refused"]] == ["attention, bfloat16: causal window"]


def test_the_command_fails_a_causal_mask_that_is_not_lined_up(module, command, capsys):
    module.write_text(module.read_text().replace("S - T if causal", "0 if causal"))
    with pytest.raises(SystemExit, match="1"):
        command("check", "--backend=own_backend:plain", "--only=float32: few queries")
    assert "out is off by" in str(json.loads(capsys.readouterr().out)["failures"])


@pytest.mark.slow
def test_a_run_on_own_back_ends_has_the_same_losses(module, mine, command, text_file, tmp_path):
    traced = set()
    for op, function in PLAIN.items():
        mine.register(op, function, refusal=lambda *_, op=op, **__: traced.add(op))

    def train(backend, attention):
        settings = {"data.path": text_file, "train.steps": 3, "train.sample_tokens": 0}
        settings |= {"model.layers": 1, "model.width": 16, "model.seq_len": 16}
        settings |= {"kernels.backend": backend, "kernels.attention_backend": attention}
        flags = (f"--config.{field}={value}" for field, value in settings.items())
        return command("train", "--config=tiny", f"--workdir={tmp_path / backend}", *flags)

    own, ours = train("mine", "own_backend:plain"), train("auto", "auto")
    assert traced == set(PLAIN)
    assert own["attention_backend"] == "plain"
    assert own["val_loss"] == pytest.approx(ours["val_loss"], rel=1e-5)


@pytest.mark.slow
def test_a_runs_model_keeps_its_back_end(mine, small_config, text_file, tmp_path):
    mine.register("activate", lambda x, function: 8 * jnp.abs(x))
    data = {"data__validation_path": str(text_file), "train__steps": 2}
    run = tmp_path / "run"
    val_loss = sunformer.train(small_config(kernels__backend="mine", **data), run)["val_loss"]
    loss = sunformer.evaluate(run, text=text_file, window=16, stride=15)["loss"]
    assert loss == pytest.approx(val_loss, abs=2e-3)

    sunformer.train(small_config(model__pretrained=str(run), **data), tmp_path / "next")
    assert read_metrics(tmp_path / "next")[0]["val_loss"] == pytest.approx(val_loss, abs=1e-5)
    with pytest.raises(sunformer.UserError, match="back end computed something else"):
        sunformer.train(small_config(**data | {"train__steps": 3}), run)
    with pytest.raises(
        sunformer.UserError, match=r"kernels\.backend=mine, which changes its logits"
    ):
        require_standard_ops(open_model(str(run)))
    mine.register("activate", activate)
    require_standard_ops(open_model(str(run)))
    del dispatch._BACKENDS["mine"]
    with pytest.raises(sunformer.UserError, match="must be made or imported first"):
        sunformer.evaluate(run, text=text_file)
