"""Choosing int8 by product, in a model that is not ours."""

import jax
import numpy as np
import pytest

import sunformer
from sunformer import Format, Policy
from sunformer.errors import UserError
from sunformer.precision import costs
from sunformer.precision.budget import measure_errors
from sunformer.precision.error_observers import MEASURED, Shape, evenly_spaced

RNG = np.random.default_rng(0)
LAYERS = {"even": 1, "outlier": 40, "huge": 3000}  # the size of one input, which has little weight
PARAMS = {name: {"kernel": RNG.standard_normal((256, 48), "f")} for name in LAYERS}
BATCH = {name: RNG.standard_normal((60, 256), "f") for name in LAYERS}
for name, size in LAYERS.items():
    BATCH[name][:, 7] = size
    PARAMS[name]["kernel"][7] /= size
DY = RNG.standard_normal((60, 48), "f")


def loss(params, batch, scales, policy=Policy()):  # noqa: B008
    def layer(name):
        return policy.format(name).linear(batch[name], params[name]["kernel"], scale=scales[name])

    return sum((layer(name) * DY).sum() for name in LAYERS)


@pytest.fixture
def calibrated(monkeypatch):
    def run(times=(1, 1.2, 2, 4), batch=BATCH, **options):
        by_format = dict(zip([*MEASURED, "float32"], times, strict=True))
        monkeypatch.setattr(costs, "cost", lambda shape, matmul, format: by_format[format])
        return sunformer.calibrate(loss, PARAMS, [batch], layers=LAYERS, dtype="int8", **options)

    return run


def forward_formats(calibration):
    return [calibration.policy.format(name).forward for name in LAYERS]


@pytest.mark.slow
def test_an_observer_reads_the_error_that_a_format_leaves():
    found = measure_errors(loss, PARAMS, [BATCH, BATCH], LAYERS)
    x, kernel = BATCH["outlier"], PARAMS["outlier"]["kernel"]
    operands = {"forward": (x, kernel), "input_gradient": (DY, kernel.T)}
    assert found["outlier"].shape == Shape(60, 256, 48, False)
    for product, (a, b) in (operands | {"weight_gradient": (x.T, DY)}).items():
        a, b = a[evenly_spaced(len(a))], b[:, evenly_spaced(b.shape[1])]
        for format, got in found["outlier"].errors[product].items():
            gaps = Format(forward=format).linear(a, b) - a @ b
            sizes = np.linalg.norm(a @ b, axis=1)
            want = np.sqrt(np.mean((gaps**2).sum(1) / np.maximum(sizes, np.median(sizes) / 2) ** 2))
            assert got == pytest.approx(want, rel=1e-3)


def test_a_layer_with_one_output_raises_no_false_alarm():
    def loss(kernel, x, scales):
        return (Format().linear(x, kernel, scale=scales["score"]) * DY[:, :1]).sum()

    found = measure_errors(loss, PARAMS["even"]["kernel"][:, :1], [BATCH["even"]], ["score"])
    assert max(each["int8"] for each in found["score"].errors.values()) < 0.03


def test_each_product_gets_the_fastest_format_within_the_budget(calibrated):
    result = calibrated(budget=0.03)
    assert forward_formats(result) == ["int8", "int8_hadamard", "bfloat16"]
    assert result.policy.format("huge").weight_gradient == "int8"  # its rows are the inputs
    assert list(result.promoted) == ["huge"]
    assert result.promoted["huge"].startswith("forward is off by")
    assert len(str(result).splitlines()) == 2 + 3 * len(LAYERS)

    def gradient(policy):
        return jax.grad(loss, 1)(PARAMS, BATCH, dict.fromkeys(LAYERS), policy)["huge"]

    gap = gradient(result.policy) - (exact := gradient(Policy()))
    assert 1e-3 < np.linalg.norm(gap) / np.linalg.norm(exact) < 0.03


def test_the_budget_and_the_costs_decide(calibrated):
    assert forward_formats(calibrated(budget=0.001)) == ["float32"] * 3
    assert forward_formats(calibrated(budget=0.5)) == ["int8", "int8", "bfloat16"]
    assert forward_formats(calibrated((1, 1.2, 2, 0.5))) == ["float32"] * 3
    assert forward_formats(calibrated((1, 1.02, 5, 4)))[2] == "float32"


@pytest.mark.parametrize("budget", [0, 3, -0.1, np.nan])
def test_a_budget_is_a_fraction(calibrated, budget):
    with pytest.raises(UserError, match="budget must be above 0 and below 1"):
        calibrated(budget=budget)


def test_what_cannot_be_calibrated_is_named(calibrated):
    with pytest.raises(UserError, match="not finite even in float32: see outlier"):
        calibrated(batch=BATCH | {"outlier": BATCH["outlier"] * np.inf})
    with pytest.raises(UserError, match="a budget is for dtype=int8"):
        sunformer.calibrate(loss, PARAMS, [BATCH], layers=LAYERS, budget=0.1)


def test_the_preset_keeps_float32_weights_and_attention_in_bfloat16():
    policy = Policy("int8", {"blocks/1": {"compute": "float32"}})
    for layer in ("blocks/0/mlp/out", "head/projection"):
        assert policy.format(layer) == Format("bfloat16", "float32", "bfloat16", *["int8"] * 3)
    assert policy.format("blocks/0/attention/core") == Format(*["bfloat16"] * 3)
    assert policy.format("blocks/1/mlp/out") == policy.format("blocks/0/mlp_norm") == Format()


@pytest.mark.slow
def test_four_bits_go_as_far_as_the_budget(command, small_config, text_file, tmp_path):
    sunformer.train(small_config(train__steps=150, model__width=64), run := tmp_path / "run")

    def calibrated(budget):
        flags = f"--model={run}", f"--data={text_file}", f"--out={tmp_path}/{budget}.json"
        policy = command("calibrate", *flags, "--dtype=int4", f"--budget={budget}")["policy"]
        model = sunformer.load_model(run, policy=policy)
        narrow = sum(getattr(x, "steps", None) is not None for x in model.weights.values())
        return narrow, sunformer.evaluate(model, text=text_file)["loss"]

    (none, base), (some, near), (every, _) = map(calibrated, [1e-9, 3e-4, 9])
    assert none == 0 < some < every == 5
    assert near == pytest.approx(base, abs=0.003)
