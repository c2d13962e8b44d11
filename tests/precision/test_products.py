"""Each of a linear layer's three products has a format of its own."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sunformer
from sunformer import Format, Policy
from sunformer.ops import int8
from sunformer.precision.calibration import explain_forward_fault, measure_ranges
from sunformer.precision.scaling import choose_mode

F32, BF16, F16 = "float32", "bfloat16", "float16"
RNG = np.random.default_rng(0)
X, KERNEL, BIAS, DY = (RNG.normal(size=n).astype("f") for n in [(5, 19), (19, 7), 7, (5, 7)])
BACKENDS = ["xla", "auto"]  # the second is native wherever that is built


def rounded(x, *formats):
    for format in formats:
        if format == "int8":  # by rows
            integers, step = map(np.array, int8.quantize(x))
            np.testing.assert_allclose(step, abs(x).max(1, keepdims=True) / 127, rtol=2**-7)
            np.testing.assert_allclose(integers, x / step, rtol=0, atol=0.5001)
            x = integers * step
        else:
            x = x.astype(jnp.dtype(format)).astype(np.float32)
    return x


def product(a, b, *formats):
    return np.float64(rounded(a, *formats)) @ rounded(b.T, *formats).T


def results(format, transposed=False, **options):
    def layer(x, kernel, bias):
        stored = kernel.T if transposed else kernel
        return format.linear(x, stored, bias, transposed=transposed, **options).astype(F32)

    @jax.jit
    def both_ways(dy, *arguments):
        y, pull_back = jax.vjp(layer, *arguments)
        return y, *pull_back(dy)

    return both_ways(DY, X, KERNEL, BIAS)


def assert_close(got, want):
    for x, y in zip(got, want, strict=True):
        np.testing.assert_allclose(x, y, rtol=0, atol=5e-6)  # float16's rounding would be 1e-3


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("shift", range(4))
@pytest.mark.parametrize("transposed", [False, True])
def test_each_product_rounds_its_own_operands(backend, shift, transposed):
    forward, by_input, by_weights, _ = np.roll([F32, BF16, F16, "int8"], shift).tolist()
    format = Format(forward=forward, input_gradient=by_input, weight_gradient=by_weights)
    want = (
        product(X, KERNEL, forward) + BIAS,
        product(DY, KERNEL.T, by_input),
        product(X.T, DY, by_weights),
        (DY if by_weights == "int8" else rounded(DY, by_weights)).sum(0),
    )
    assert_close(results(format, transposed, backend=backend), want)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("narrow", [BF16, F16])
def test_a_wider_product_sees_what_compute_would_have_rounded(backend, narrow):
    format = Format(narrow, gradients=narrow, weight_gradient=F32)
    y, dx, d_kernel, _ = results(format, backend=backend)
    np.testing.assert_array_equal(y, rounded(product(X, KERNEL, narrow) + BIAS, narrow))
    want = product(DY, KERNEL.T, narrow), product(X.T, rounded(DY, narrow))
    assert_close((dx, d_kernel), want)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("operands", "activations"), [(BF16, F32), (F32, F16), (F16, BF16)])
def test_the_output_has_a_format_apart_from_the_operands(backend, operands, activations):
    format = Format(operands, gradients=activations, activations=activations)
    y, dx, *_ = results(format, backend=backend)
    want = product(rounded(DY, activations), rounded(KERNEL.T, operands))
    assert_close((y, dx), (rounded(product(X, KERNEL, operands) + BIAS, activations), want))
    np.testing.assert_array_equal(format.output(X), rounded(X, activations))


@pytest.mark.parametrize("preset", [F32, BF16])
@pytest.mark.parametrize("field", ["input_gradient", "weight_gradient"])
def test_a_float16_gradient_product_gets_a_scale_that_saves_it(preset, field):
    policy = Policy(preset, {"mlp": {field: F16}})
    optimizer = sunformer.with_loss_scaling(optax.sgd(0), branches=["mlp"], policy=policy)
    params = {"kernel": jnp.ones((1, 1)), "x": jnp.ones((1, 1))}

    def loss(params, scales):
        def mlp(x):
            return policy.format("mlp").linear(x, params["kernel"], scale=scales["mlp"])

        return 2.0**-40 * sunformer.branch(mlp, scales["mlp"])(params["x"]).sum()

    @jax.jit
    def step(state):
        _, grads, stats = sunformer.value_and_grad(loss)(params, optimizer.scales(state))
        return grads, optimizer.update(grads, state, params, stats=stats)[1]

    assert optimizer.mode == "layer"
    grads, state = step(optimizer.init(params))  # the first scale is too small
    assert sorted(x.item() for x in grads.values()) == [0, 2.0**-40]
    assert optimizer.metrics(state)["flushed"]["mlp"] == 1
    grads, state = step(state)
    assert [x.item() for x in grads.values()] == [2.0**-40] * 2
    assert optimizer.metrics(state)["flushed"]["mlp"] == 0


@pytest.mark.parametrize(
    ("rules", "mode"),
    [
        ({"*": {"forward": F16, "activations": F16}}, "none"),
        ({"*": {"weight_gradient": "float8"}}, "none"),
        ({"block": {"weight_gradient": F16}}, "layer"),
        ({"block": {"gradients": F16}}, "global"),
        ({"*": {"input_gradient": F16}}, "global"),
    ],
)
def test_auto_scales_wherever_a_gradient_is_float16(rules, mode):
    formats = Policy(BF16, rules).resolve(["block/norm", "block/mlp/out", "head/projection"])
    assert choose_mode(formats, ["block/mlp"]) == mode


@pytest.mark.parametrize("field", ["forward", "activations"])
def test_an_overflow_names_the_field_at_fault(field):
    format = Format(**{field: F16})

    def loss(kernel, x, gauges):
        return format.linear(x, kernel, scale=gauges["mlp"]).sum()

    ranges = measure_ranges(loss, KERNEL, [1e5 * X], ["mlp"])
    assert f'"mlp": {{"{field}": "float32"}}' in explain_forward_fault(ranges, {"mlp": format})
