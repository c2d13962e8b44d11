"""A user's task or objective, on every mesh and in every command."""

import ast
import json
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import sunformer
from examples.own_task import Votes
from sunformer.tasks.registry import TASKS, task_named

ROOT = Path(__file__).parents[2]
SGD = {"optimizer__name": "sgd", "optimizer__learning_rate": 0.1, "train__steps": 2}
SGD |= {"train__eval_every": 0, "model__heads": 2}


def steps(config, workdir, **parts):
    """Each step's loss and gradient norm, and the validation loss."""
    found = []
    hook = lambda _, x: found.extend([x["loss"], x["grad_norm"]])  # noqa: E731
    summary = sunformer.train(config, workdir, hooks=[hook], **parts)
    return [*found, summary["val_loss"]]


@pytest.fixture
def votes(tmp_path):
    rows = [
        f"{word} {n},{x}" for n in range(40) for word, x in {"a": "8,1,1", "z": "0,2,8"}.items()
    ]
    path = tmp_path / "votes.csv"
    path.write_text("\n".join(["comment,agree,unsure,disagree", *rows]))
    return path


def test_a_task_trains_on_a_tensor_axis_and_every_command_takes_it(small_config, votes, tmp_path):
    data = {"data__path": str(votes), "data__validation_path": str(votes)}
    config = small_config(model__family="bert", mesh__tensor=2, train__steps=120, **data)
    summary = sunformer.train(config, tmp_path / "run", task=Votes)
    assert summary["val_share_error"] < 0.1  # the mean shares would give 0.27

    model = sunformer.load_model(tmp_path / "run")
    metrics = sunformer.evaluate(model, votes)
    assert metrics["loss"] == pytest.approx(summary["val_loss"], rel=1e-3)
    assert metrics["share_error"] == pytest.approx(summary["val_share_error"], rel=1e-2)

    (tmp_path / "new.csv").write_text("id,comment\n1,a 3\n2,z 3\n")
    sunformer.predict(model, tmp_path / "new.csv", tmp_path / "out.jsonl")
    first, second = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert first["agree"] > 0.6 < second["disagree"]
    with pytest.raises(sunformer.UserError, match="export it as stablehlo"):
        sunformer.export(model, tmp_path / "hf")


@pytest.mark.parametrize(("cells", "cause"), [("x,1,1", "line 82.*'x'"), ("0,0,0", "line 82")])
def test_a_record_that_a_task_cannot_read_is_named(cells, cause, small_config, votes, tmp_path):
    votes.write_text(votes.read_text() + f"\nlast,{cells}")
    with pytest.raises(sunformer.UserError, match=cause):
        sunformer.train(small_config(data__path=str(votes)), tmp_path / "run", task=Votes)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ({"target": lambda _, record: 1.0}, "must be a list of numbers"),
        ({"target": lambda _, record: [1.0] * len(record.text)}, "as many numbers.*3 and 4"),
        ({"evaluate": lambda _, logits, targets: {"gap": logits}}, "'gap' has the shape"),
        ({"outputs": ("row", "b", "c")}, "writes 'row' itself"),
    ],
)
def test_a_mistake_in_a_task_is_named(mistake, cause, small_config, votes, tmp_path):
    task = type("Mistaken", (Votes,), mistake)
    with pytest.raises(sunformer.UserError, match=cause):
        sunformer.train(small_config(data__path=str(votes)), tmp_path / "run", task=task)


def test_a_task_of_another_script_is_refused_with_the_fix():
    with pytest.raises(sunformer.UserError, match="define or import Absent"):
        task_named("__main__:Absent")


def from_logits(model, batch, context):
    logits, auxiliary = model.forward(batch.inputs, **context.model_options(batch))
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets)
    return sunformer.Loss((losses * batch.weights).sum(), batch.weights.sum(), auxiliary=auxiliary)


def from_log_probs(model, batch, context):
    each, auxiliary = model.log_probs(batch.inputs, batch.targets, **context.model_options(batch))
    return sunformer.Loss(-(each * batch.weights).sum(), batch.weights.sum(), auxiliary=auxiliary)


@pytest.mark.parametrize(
    "model",
    [{"model__experts": 2}, pytest.param({"model__family": "bert"}, marks=pytest.mark.slow)],
)
@pytest.mark.slow
def test_an_objective_on_every_axis_equals_our_loss_on_one_device(model, small_config, tmp_path):
    want = steps(small_config(**SGD, **model), tmp_path / "ours")
    mesh = {"mesh__tensor": 2, "mesh__sequence": 2, "mesh__expert": model.get("model__experts", 1)}
    for objective in (from_logits, from_log_probs):
        config = small_config(**SGD, **model, **mesh, kernels__loss_chunk=24)
        got = steps(config, tmp_path / objective.__name__, objective=objective)
        np.testing.assert_allclose(got, want, rtol=1e-4)


def test_an_objective_may_not_forget_the_routers_loss(small_config, tmp_path):
    def forgetful(model, batch, context):
        return from_logits(model, batch, context)._replace(auxiliary=None)

    with pytest.raises(sunformer.UserError, match="router's loss"):
        sunformer.train(small_config(model__experts=2), tmp_path / "run", objective=forgetful)


@pytest.mark.slow
def test_a_task_gets_its_frozen_models_on_the_runs_mesh(small_config, text_file, tmp_path):
    teacher = sunformer.train(small_config(**SGD), tmp_path / "teacher")

    class Distillation(sunformer.CausalLM):
        models = {"teacher": str(tmp_path / "teacher")}  # noqa: RUF012

        def loss(self, model, batch, context):
            taught = context.models["teacher"](batch.inputs, packing=batch.packing)
            losses = optax.softmax_cross_entropy(model(batch.inputs), jax.nn.softmax(taught))
            own = optax.softmax_cross_entropy_with_integer_labels(taught, batch.targets)
            metrics = {"teacher_loss": (own * batch.weights).sum()}
            return sunformer.Loss((losses * batch.weights).sum(), batch.weights.sum(), metrics)

    config = small_config(**SGD, mesh__tensor=2, mesh__data=2, mesh__fsdp=True)
    summary = sunformer.train(config, tmp_path / "run", task=Distillation)
    assert summary["val_teacher_loss"] == pytest.approx(teacher["val_loss"], rel=1e-4)
    found = sunformer.evaluate(tmp_path / "run", text_file)
    assert found["teacher_loss"] == pytest.approx(
        sunformer.evaluate(tmp_path / "teacher", text_file)["loss"], rel=1e-4
    )

    sunformer.train(small_config(**SGD | {"train__steps": 3}), tmp_path / "teacher")
    with pytest.raises(sunformer.UserError, match="frozen model"):
        sunformer.train(config, tmp_path / "run", task=Distillation)


def test_no_tasks_name_is_written_outside_tasks():
    """Stored files have these names. So do layers, a vector, and settings of other libraries."""
    allowed = {
        "analysis/kernel_costs.py": {"embedding"},
        "harness.py": {"seq2seq"},
        "jobs/embed.py": {"embedding"},
        "precision/policy.py": {"embedding"},
        "config/migrations.py": set(TASKS),
        "models/architecture.py": {"regression"},
        "models/hub/config.py": {"regression"},
    }
    found = []
    for path in (ROOT / "sunformer").rglob("*.py"):
        name = path.relative_to(ROOT / "sunformer").as_posix()
        nodes = [] if name.startswith("tasks/") else ast.walk(ast.parse(path.read_bytes()))
        strings = {x.value for x in nodes if isinstance(x, ast.Constant)}
        found += [(name, x) for x in strings & set(TASKS) - allowed.get(name, set())]
    assert found == []
