"""int8 by default: when it is chosen, its calibration, and promotion during a run."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sunformer
from sunformer import Policy
from sunformer.checkpoints.manager import Checkpoints
from sunformer.checkpoints.workdir import read_metrics
from sunformer.jobs import precision
from sunformer.jobs.prepare import prepare
from sunformer.ops import native
from sunformer.precision import costs
from sunformer.precision.budget import measure_errors
from sunformer.training import guard, int8_errors
from sunformer.training.losses import summed_loss

LAYER = "blocks/0/mlp/hidden"
WIDE = {"model__width": 512, "model__layers": 4, "model__seq_len": 64, "train__steps": 1000}
pytestmark = pytest.mark.skipif(not native.library(), reason=native.NOT_BUILT)


@pytest.fixture
def int8_pays(monkeypatch):
    """Makes int8 the fastest format even in a tiny model, and checks it every 4 steps."""
    times = {"int8": 1e12, "int8_hadamard": 2e12, "bfloat16": 3e12, "float32": 4e12}
    monkeypatch.setattr(costs, "cost", lambda shape, matmul, format: times[format])
    monkeypatch.setattr(precision, "LEAST_WIDTH", 0)
    monkeypatch.setattr(guard, "CHECK_EVERY", 4)


@pytest.mark.parametrize(
    ("isa", "changes", "takes_int8"),
    [
        ("avx2", {}, True),
        ("avx512_vnni", {}, True),
        ("baseline", {}, False),
        ("avx2", {"boost": "O1"}, False),
        ("avx2", {"model__width": 128, "train__steps": 100_000}, False),
        ("avx2", {"train__steps": 5}, False),
        ("avx2", {"kernels__backend": "xla"}, False),
        ("avx2", {"precision__policy": "float32"}, False),
    ],
)
def test_int8_is_chosen_where_it_pays(small_config, monkeypatch, isa, changes, takes_int8):
    monkeypatch.setattr(native, "instruction_set", lambda: isa)
    chosen = precision.automatic_policy(prepare(small_config(**WIDE | changes)))
    assert chosen == ({"precision.policy": "int8"} if takes_int8 else {})


def test_the_table_has_every_instruction_set():
    assert costs.SPEEDS.keys() == set(native.INSTRUCTION_SETS)


@pytest.mark.parametrize(
    "model", [{}, pytest.param({"model__family": "t5"}, marks=pytest.mark.slow)]
)
@pytest.mark.slow
def test_scanned_blocks_have_the_errors_of_unrolled_ones(small_config, model):
    job = prepare(small_config(model__layers=3, precision__policy="int8", **model))
    trainer, split = job.trainer(), job.dataset.train
    state = trainer.init()
    state.params["blocks"][1]["mlp_norm"]["gain"] *= jnp.ones(16).at[3].set(50)
    got = int8_errors.ErrorMeter(trainer).measure(state, split, 0)

    exact = trainer.model_def.with_policy(Policy())
    batch = split.get_batch(0, 0)
    want = measure_errors(
        lambda params, batch, scales: summed_loss(exact.model(params), batch, scales),
        state.params,
        [batch],
        got,
    )
    for layer in got:
        assert got[layer].errors["forward"] == pytest.approx(
            want[layer].errors["forward"], rel=0.05
        )
        for matmul, errors in got[layer].errors.items():  # a gradient's scale changes its rounding
            assert errors["int8"] == pytest.approx(want[layer].errors[matmul]["int8"], rel=0.5)


def growing_an_outlier():
    """SGD, but step 3 moves a factor of 3,000 from a row of a kernel to that input's gain."""

    def update(grads, count, params):
        updates = jax.tree.map(lambda x: -0.1 * x, grads)
        now, then = (x["blocks"][0] for x in (params, updates))
        factor = jnp.where(count == 2, 3e3, 1)
        gain, kernel = now["mlp_norm"]["gain"], now["mlp"]["hidden"]["kernel"]
        then["mlp_norm"]["gain"] = then["mlp_norm"]["gain"].at[3].set(gain[3] * (factor - 1))
        row = kernel[3] * (1 / factor - 1)
        then["mlp"]["hidden"]["kernel"] = then["mlp"]["hidden"]["kernel"].at[3].set(row)
        return updates, count + 1

    return optax.GradientTransformation(lambda _: jnp.int32(0), update)


@pytest.mark.slow
def test_an_outlier_is_promoted_and_a_resumed_run_is_exact(
    small_config, int8_pays, tmp_path, caplog
):
    def train(name, *hooks, **changes):
        config = small_config(train__steps=12, optimizer__max_grad_norm=0, **changes)
        return sunformer.train(config, tmp_path / name, optimizer=growing_an_outlier(), hooks=hooks)

    whole = train("whole")
    assert caplog.text.count(" promotes ") == 1
    assert f"Step 4 promotes {LAYER}: forward to bfloat16" in caplog.text
    assert Checkpoints(tmp_path / "whole").steps() == [4, 12]  # it saves before it compiles again
    assert {4, 8} <= {x["step"] for x in read_metrics(tmp_path / "whole") if "int8_error" in x}
    assert whole["val_loss"] == pytest.approx(train("exact", boost="O1")["val_loss"], abs=0.01)

    def stop(step, _):
        if step == last:
            raise ZeroDivisionError

    for last in (1, 5):  # noqa: B007 - before the promotion has taken effect, and after it
        with pytest.raises(ZeroDivisionError):
            train("parts", stop)
    assert train("parts")["val_loss"] == whole["val_loss"]
    saved = [Checkpoints(tmp_path / name).load(12) for name in ("whole", "parts")]
    np.testing.assert_equal(*(x.arrays for x in saved))
    assert saved[1].info["policy"]["rules"][LAYER]["forward"] == "bfloat16"


@pytest.mark.slow
def test_the_preset_is_guarded_on_a_pretrained_model(small_config, int8_pays, tmp_path):
    sunformer.train(small_config(train__steps=1, boost="O1"), base := tmp_path / "base")
    saved = (checkpoints := Checkpoints(base)).load(1)
    saved.arrays["weights/blocks/0/mlp_norm/gain"][3] *= 3e3
    saved.arrays[f"weights/{LAYER}/kernel"][3] = 0
    checkpoints.save(saved._replace(step=2, info=saved.info | {"validation": {"val_loss": 0}}), 1)
    checkpoints.finish(keep=1)

    def forward_format(policy):
        settings = {"model.pretrained": str(base), "precision.policy": policy, "train.steps": 1}
        settings |= {"optimizer.learning_rate": 1e-9, "train.eval_every": 0}
        sunformer.train(small_config(), tmp_path / policy, overrides=settings)
        rules = Checkpoints(tmp_path / policy).load(1).info["policy"]["rules"]
        return Policy("int8", rules).format(LAYER).forward

    assert forward_format("int8") == "bfloat16"
    assert forward_format("int8_unguarded") == "int8"


@pytest.mark.slow
def test_outputs_that_start_at_zero_are_calibrated_once_they_have_moved(
    small_config, int8_pays, tmp_path, caplog
):
    config = small_config(model__family="nanochat", train__steps=11, train__eval_every=0)
    sunformer.train(config, tmp_path / "run")
    first, second = map(int, re.findall(r"Calibration put (\d+) matmuls", caplog.text))
    assert (first, second) == (3, 15)  # of five linear layers


@pytest.mark.slow
def test_a_run_resumes_at_its_own_level(small_config, int8_pays, tmp_path):
    sunformer.train(small_config(train__steps=1, boost="O1"), tmp_path / "run")
    summary = sunformer.train(small_config(train__steps=2), tmp_path / "run")
    assert (summary["boost"], summary["chosen"]["precision.policy"]) == ("O1", "float32")
