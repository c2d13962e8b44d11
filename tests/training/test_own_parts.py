"""`sunformer.train` with a user's optimizer, model, data, objective, filter and hooks."""

import re
import signal
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import sunformer
from sunformer import Loss, UserError, train
from sunformer.checkpoints.manager import Checkpoints
from sunformer.checkpoints.workdir import read_metrics
from sunformer.jobs.user_hooks import metrics_from
from sunformer.trees import by_name
from tests.training.test_run import without_times

SLOW = pytest.mark.slow
RING = {"mesh__data": 2, "optimizer__collective": "ring"}
BFLOAT16 = {"precision__policy": "bfloat16"}
X = np.random.default_rng(0).standard_normal((8, 3), "f")
DATA = {"x": X, "y": X @ np.float32([[1], [-2], [3]]), "weight": np.arange(8, dtype="f")}


class Mlp(nnx.Module):
    def __init__(self, rngs, dropout=0.0):
        self.hidden, self.out = nnx.Linear(3, 5, rngs=rngs), nnx.Linear(5, 1, rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)

    def __call__(self, x):
        return self.out(self.dropout(jnp.tanh(self.hidden(x))))


def squares(model, batch, context=None):
    error, weight = (model(batch["x"]) - batch["y"])[:, 0], batch["weight"]
    return Loss((weight * error**2).sum(), weight.sum(), {"error": (weight * abs(error)).sum()})


def cross_entropy(model, batch, context):
    keys = context.keys if context.training else None
    real = batch.weights > 0 if context.training else None
    logits, auxiliary = model.forward(batch.inputs, keys, batch.packing, context.scales, real)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets)
    total = (losses * batch.weights).sum()
    return Loss(total + auxiliary.loss, batch.weights.sum(), {"plain": total})


class Penalised(sunformer.Block):
    def feed_forward(self, x, context):
        out, _ = super().feed_forward(x, context)
        penalty = None if context.real is None else (abs(out).sum(-1) * context.real).sum()
        return out, None if penalty is None else sunformer.Auxiliary(penalty, {})


class Counting(nnx.Module):
    def __init__(self, rngs):
        self.kernels, self.calls = nnx.Param(jnp.ones((3, 1))), nnx.Variable(jnp.zeros(()))

    def __call__(self, x):
        self.calls[...] += 1
        return x @ self.kernels[...]


def own(**changes):
    return {"model": Mlp(nnx.Rngs(0)), "data": DATA, "objective": squares} | changes


def arrays_of(workdir, step=10):
    return Checkpoints(workdir).load(step).arrays


def interrupt(step, _):
    if step == 3:
        signal.raise_signal(signal.SIGINT)


@pytest.mark.slow
def test_rmsprop_in_float16_on_a_ring_resumes_to_the_same_bits(small_config, tmp_path):
    config = small_config(**RING, precision__policy="float16", train__log_every=3)
    whole, broken, optimizer = tmp_path / "whole", tmp_path / "broken", optax.rmsprop(3e-3)
    summary = train(config, whole, optimizer=optimizer)
    assert (summary["devices"], summary["collective"], summary["loss_scale"]) == (
        2,
        "ring",
        "layer",
    )

    with pytest.raises(KeyboardInterrupt, match=r"saved at step [3-9]"):
        train(config, broken, optimizer=optimizer, hooks=[interrupt])
    with pytest.raises(UserError, match="optimizer was given in Python"):
        train(None, broken)
    assert train(None, broken, optimizer=optimizer)["val_loss"] == summary["val_loss"]
    chex.assert_trees_all_equal(arrays_of(broken), arrays_of(whole))
    assert without_times(broken) == without_times(whole)


@pytest.mark.slow
def test_hooks_get_each_record_with_its_intervals_mean(small_config, tmp_path):
    train(small_config(), tmp_path / "every")
    each, seen = [x["loss"] for x in read_metrics(tmp_path / "every")[1:]], {}
    train(small_config(train__log_every=4), tmp_path / "some", hooks=[seen.__setitem__])
    assert list(seen) == [0, 4, 8, 10]
    assert list(seen.values()) == read_metrics(tmp_path / "some")
    means = each[0], np.mean(each[:4]), np.mean(each[4:8]), np.mean(each[8:])
    assert [x["mean_loss"] for x in seen.values()] == pytest.approx(means)
    assert seen[0]["val_loss"] == pytest.approx(np.log(256), abs=0.05)
    assert 0 == seen[0]["seconds"] < seen[4]["seconds"] < seen[10]["seconds"]


@pytest.mark.parametrize(
    "mesh",
    [
        {},
        RING | {"train__micro_batches": 2},
        pytest.param({"mesh__data": 4, "mesh__fsdp": True}, marks=SLOW),
    ],
)
def test_ones_own_model_data_and_loss_equal_a_plain_loop(small_config, tmp_path, mesh):
    def means(params, data):
        loss = squares(nnx.merge(graph, params, rest), data)
        return loss.total / loss.weight, loss.metrics["error"] / loss.weight

    graph, params, rest = nnx.split(Mlp(nnx.Rngs(0)), nnx.Param, ...)
    for _ in range(10):  # a batch is all the data
        grads, _ = jax.grad(means, has_aux=True)(params, DATA)
        params = optax.tree.add_scale(params, -0.02, grads)

    held_out = {name: x[1:] for name, x in DATA.items()}  # 7 rows, which no mesh divides
    parts = own(optimizer=optax.sgd(0.02), validation_data=held_out)
    summary = train(small_config(**mesh, optimizer__max_grad_norm=0.0), tmp_path / "run", **parts)
    loaded = Mlp(nnx.Rngs(1))
    sunformer.load_weights(loaded, tmp_path / "run")
    for model in (parts["model"], loaded):
        chex.assert_trees_all_close(nnx.state(model, nnx.Param), params, rtol=1e-4, atol=1e-6)
    found = summary["val_loss"], summary["val_error"]
    np.testing.assert_allclose(found, means(params, held_out), rtol=1e-4)


@pytest.mark.slow
def test_a_hook_that_raises_stops_the_run_and_loses_nothing(small_config, tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(small_config(), tmp_path / "run", **own(hooks=[lambda step, _: 1 / (step - 2)]))
    assert Checkpoints(tmp_path / "run").load_newest().step == 5
    assert [x["step"] for x in read_metrics(tmp_path / "run")] == list(range(6))


@pytest.mark.slow
def test_parts_from_python_are_told_apart_in_a_report(command, small_config, tmp_path):
    for name, rate in (("a", 0.01), ("b", 0.02)):
        train(small_config(), tmp_path / name, **own(optimizer=optax.sgd(rate)))
    runs = command("report", tmp_path / "a", tmp_path / "b")["runs"]
    assert [list(run["settings"]) for run in runs] == [["optimizer.name"]] * 2
    assert "step_size=-0.02" in runs[1]["settings"]["optimizer.name"]


@pytest.mark.slow
def test_a_config_names_the_parts_and_the_command_resumes_and_reports(command, tmp_path):
    names = {"model.module": "Mlp", "data.arrays": "DATA", "train.objective": "squares"}
    flags = [f"--config.{field}={__name__}:{name}" for field, name in names.items()]
    flags += ["--config=tiny", "--config.data.validation_fraction=0.5"]
    first = command("train", *flags, f"--workdir={tmp_path}/run", "--config.train.steps=2")
    later = command("train", f"--workdir={tmp_path}/run", "--config.train.steps=60")
    assert later["val_loss"] < first["val_loss"]
    assert command("report", tmp_path / "run")["report"].endswith("report.html")
    with pytest.raises(UserError, match="load_weights"):
        sunformer.load_model(tmp_path / "run")


@pytest.mark.slow
def test_dropout_is_new_at_each_step_and_off_in_validation(small_config, tmp_path):
    model = Mlp(nnx.Rngs(0), dropout=0.5)
    alike = {name: np.repeat(x[1:2], 8, axis=0) for name, x in DATA.items()}
    parts = own(model=model, data=alike, optimizer=optax.sgd(0.0))
    summary = train(small_config(), tmp_path / "run", **parts)
    assert len({x["loss"] for x in read_metrics(tmp_path / "run")}) == 10
    plain = squares(Mlp(nnx.Rngs(0)), alike)
    assert summary["val_loss"] == pytest.approx(float(plain.total / plain.weight))


@pytest.mark.slow
def test_ones_own_model_gets_the_policy_and_a_scale_for_each_branch(small_config, tmp_path):
    def marked(model, batch, context):
        hidden, out = (
            sunformer.branch(getattr(model, x), context.scales.get(x)) for x in model.branches
        )
        return squares(lambda x: out(jnp.tanh(hidden(x))), batch)

    train(small_config(), tmp_path / "wide", **own())
    parts = own(objective=marked)
    parts["model"].branches = ("hidden", "out")
    summary = train(small_config(precision__policy="float16"), tmp_path / "narrow", **parts)
    wide, narrow = (read_metrics(tmp_path / x) for x in ("wide", "narrow"))
    assert summary["loss_scale"] == "layer"
    assert narrow[-1]["scale"]["out"] > 1
    assert 0 < abs(narrow[0]["loss"] / wide[0]["loss"] - 1) < 3e-3
    assert narrow[-1]["grad_norm"] == pytest.approx(wide[-1]["grad_norm"], rel=0.1)


@pytest.mark.parametrize("policy", ["float32", pytest.param("float16", marks=SLOW)])
@pytest.mark.slow
def test_cross_entropy_as_an_objective_equals_ours(small_config, tmp_path, policy):
    config = small_config(
        precision__policy=policy, precision__loss_scale="layer", model__dropout=0.1
    )
    train(config, tmp_path / "ours", block=Penalised)
    train(config, tmp_path / "own", block=Penalised, objective=cross_entropy)
    for names in (("plain", "loss"), ("grad_norm", "grad_norm")):
        runs = zip(names, ("own", "ours"), strict=True)
        got, want = ([x[name] for x in read_metrics(tmp_path / run)] for name, run in runs)
        assert got == pytest.approx(want, rel=1e-4 if policy == "float32" else 5e-3)


class LinenMlp(linen.Module):
    @linen.compact
    def __call__(self, x, train=False):
        x = linen.Dropout(0.1, deterministic=not train)(linen.Dense(64, name="module")(x))
        return linen.Dense(1)(jnp.tanh(x))


def test_a_linen_model_trains_in_int8_and_its_weights_come_back(small_config, tmp_path, caplog):
    def objective(model, batch, context):
        return squares(lambda x: model(x, train=context.training), batch)

    config = small_config(precision__policy="int8", train__eval_every=10)
    parts = own(model=LinenMlp(), objective=objective, validation_data=DATA)
    with caplog.at_level("INFO", "sunformer"):
        summary = train(config, tmp_path / "run", **parts)
    assert re.search(r"module +\(8, 3\) by \(3, 64\) +int8", caplog.text)
    first, *_, last = read_metrics(tmp_path / "run")
    assert last["val_loss"] < first["val_loss"]
    assert 0 < last["int8_error"]["module"] < 0.05
    variables = sunformer.load_weights(LinenMlp(), tmp_path / "run")
    exact = squares(LinenMlp().bind(variables), DATA)
    assert 0 < abs(summary["val_loss"] / (exact.total / exact.weight) - 1) < 0.05


@pytest.mark.parametrize("settings", [{}, pytest.param(RING | BFLOAT16, marks=SLOW)])
def test_a_hook_sees_each_steps_weights_and_adds_metrics(command, small_config, tmp_path, settings):
    seen = {}

    def norms(step, metrics, weights, model):
        seen[step] = weights
        return {"norm": {k: np.linalg.norm(x) for k, x in weights.items()}, "y": model(X)[0, 0]}

    config = small_config(**settings, train__log_every=4, checkpoint__every=4, checkpoint__keep=9)
    train(config, tmp_path / "run", **own(hooks=[norms, lambda _, m: {"twice": 2 * m["y"]}]))
    records, start = read_metrics(tmp_path / "run"), Mlp(nnx.Rngs(0))
    np.testing.assert_array_equal(seen[0]["out/kernel"], start.out.kernel[...])
    assert records[0]["twice"] == pytest.approx(2 * start(X)[0, 0])
    for record in records[1:]:
        kernel = arrays_of(tmp_path / "run", record["step"])["weights/out/kernel"]
        assert record["norm"]["out/kernel"] == np.linalg.norm(kernel)
    page = Path(command("report", tmp_path / "run")["report"]).read_text()
    assert all(f'alt="{x} by step"' in page for x in ("norm", "twice", "error", "grad_norm"))


@pytest.mark.parametrize("metric", [{"loss": 1}, {"val_loss": 1}, {"a": "b"}, {"a": np.eye(2)}])
def test_a_metric_that_the_log_cannot_take_is_refused(metric):
    with pytest.raises(UserError, match=r"rename it|a metric is a number"):
        metrics_from(lambda step, metrics: metric, {"step": 1, "loss": 2.0}, {})


def test_a_language_model_needs_no_objective(small_config, tmp_path):
    config = small_config(optimizer__learning_rate=0.3)
    summary = train(config, tmp_path / "run", model=nnx.Embed(256, 256, rngs=nnx.Rngs(0)))
    assert summary["val_loss"] < 4
    assert summary["val_perplexity"] == pytest.approx(np.exp(summary["val_loss"]))


@pytest.mark.parametrize(
    "settings",
    [
        RING | {"precision__policy": "bfloat16"},
        pytest.param({"mesh__data": 2, "mesh__tensor": 2, "mesh__fsdp": True}, marks=SLOW),
    ],
)
def test_frozen_parameters_keep_their_bits_and_have_no_state(small_config, tmp_path, settings):
    train(small_config(train__steps=1), tmp_path / "base")
    config = small_config(**settings, model__pretrained=str(tmp_path / "base"))
    train(config, tmp_path / "run", trainable=["blocks/*/mlp"], overrides={"train.steps": 4})
    train(None, tmp_path / "run", overrides={"train.steps": 10})
    before, after = arrays_of(tmp_path / "base", 1), arrays_of(tmp_path / "run")
    changed = {k for k, x in before.items() if k.startswith("weights/") and (x != after[k]).any()}
    moments = {k.replace("optimizer/mu", "weights") for k in after if k.startswith("optimizer/mu/")}
    assert changed == moments == {f"weights/blocks/0/mlp/{x}/kernel" for x in ("hidden", "out")}
    with pytest.raises(UserError, match=r"different train\.trainable"):
        train(None, tmp_path / "run", trainable="blocks")


@pytest.mark.parametrize(
    "trainable", [lambda path: path.endswith("bias"), nnx.PathContains("bias"), nnx.LoRAParam]
)
def test_a_function_or_a_filter_chooses_what_is_trained(small_config, tmp_path, trainable):
    parts = own(trainable=trainable)
    for layer in (parts["model"].hidden, parts["model"].out):
        layer.bias = nnx.LoRAParam(layer.bias[...])
    before = by_name(nnx.to_pure_dict(nnx.state(parts["model"], nnx.Param)))
    train(small_config(), tmp_path / "run", **parts)
    after = by_name(nnx.to_pure_dict(nnx.state(parts["model"], nnx.Param)))
    assert [k for k, x in before.items() if (x != after[k]).any()] == ["hidden/bias", "out/bias"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"objective": None}, "needs an objective"),
        ({"objective": lambda *_: 1.0}, r"must return sunformer\.Loss"),
        ({"objective": lambda m, b, _: Loss(m(b["x"]), 8)}, r"total has shape \(8, 1\); sum it"),
        ({"objective": lambda *_: Loss(1.0, 8, {"step": 1})}, "rename the objective's metric"),
        ({"objective": lambda *_: Loss(1.0, 8, {"a": {"b": 1}})}, "a is a dict, and not a number"),
        ({"model": Counting}, "changes calls as it runs"),
        (
            {
                "model": nnx.RMSNorm(3, rngs=nnx.Rngs(0)),
                "overrides": {"precision.policy": "int8"},
            },
            "would change nothing",
        ),
        (
            {"optimizer": optax.MultiSteps(optax.sgd(1), 2).gradient_transformation()},
            "micro_batches",
        ),
        ({"trainable": [nnx.Param]}, "join NNX filters"),
        ({"data": {}}, "must be a dict of arrays"),
        ({"data": [X]}, r"row 1 \(from 1\): must be a string, a chat or a dict"),
        ({"data": DATA | {"y": X[1:]}}, "a row for every example"),
        ({"data": {"x": ["a", "b"]}}, "and not numbers"),
        ({"validation_data": {"x": X}}, "an example of data is"),
        ({"model": "gpt2"}, "must be an NNX or a Linen module"),
        ({"model": lambda rngs: nnx.BatchNorm(3, rngs=rngs)}, "running statistics"),
        ({"trainable": "hiden"}, "'hiden' matches no parameter"),
        ({"hooks": [lambda step, metrics, params: None]}, "may name `weights`"),
        ({"model": LinenMlp}, "as an instance"),
        ({"policy": "int8"}, r"must be a sunformer\.Policy"),
        ({"hooks": print}, "hooks must be a list"),
        ({"overrides": {"mesh.data": 3}}, "must be a multiple of 3"),
        ({"overrides": {"mesh.tensor": 2}}, "mesh.expert to be 1"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_workdir(small_config, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        train(small_config(), tmp_path / "run", **own(**changes))
    assert not (tmp_path / "run").exists()
