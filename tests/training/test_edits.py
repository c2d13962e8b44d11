"""A run that is called again after one of its own parts was edited, or was not."""

import json
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import sunformer
from sunformer import Loss, UserError, train
from sunformer.checkpoints.manager import Checkpoint, Checkpoints
from sunformer.config.files import load_config

X = np.random.default_rng(0).standard_normal((16, 3), "f")
DATA = {"x": X, "y": X.sum(1, keepdims=True)}
STEPS = {"train.steps": 4, "train.batch_size": 4, "data.validation_fraction": 0.25}


class Mlp(nnx.Module):
    def __init__(self, activation=jnp.tanh):
        rngs = nnx.Rngs(0)
        self.hidden = nnx.Linear(3, 5, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.out = nnx.Linear(5, 1, rngs=rngs)
        self.activation = activation

    def __call__(self, x):
        return self.out(self.dropout(self.activation(self.hidden(x))))


def objective_of(penalty, weights=(1.0,)):
    def objective(model, batch, context):
        error = model(batch["x"]) - batch["y"]
        return Loss((penalty(error) * np.float32([weights])).sum(), len(error))

    return objective


def parts(**changes):
    usual = {"model": Mlp(), "objective": objective_of(jnp.square), "optimizer": optax.sgd(0.01)}
    return usual | {"data": DATA, "overrides": STEPS} | changes


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("edits") / "run"
    train("tiny", workdir, **parts())
    return workdir


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def change_info(run, change):
    checkpoints = Checkpoints(run)
    saved = checkpoints.load(4)
    shutil.rmtree(run / "checkpoints/4")
    checkpoints.save(Checkpoint(4, saved.arrays, change(saved.info)), keep=1)
    checkpoints.finish(keep=1)


@jax.custom_vjp
def square_with_another_gradient(x):
    return jnp.square(x)


square_with_another_gradient.defvjp(lambda x: (jnp.square(x), x), lambda x, g: (x * g,))

EDITS = {
    "function": lambda: {"objective": objective_of(jnp.abs)},
    "constant array": lambda: {"objective": objective_of(jnp.square, weights=[1.0001])},
    "gradient": lambda: {"objective": objective_of(square_with_another_gradient)},
    "model": lambda: {"model": Mlp(jax.nn.relu)},
    "rate": lambda: {"optimizer": optax.sgd(0.02)},
    "clipping": lambda: {"optimizer": optax.chain(optax.sgd(0.01), optax.clip(100))},
}


@pytest.mark.parametrize("steps", [4, 6], ids=["finished", "going on"])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_refused(run, edit, steps):
    edited = EDITS[edit]() | {"overrides": STEPS | {"train.steps": steps}}
    named = "optimizer" if "optimizer" in edited else "model or objective"
    with pytest.raises(UserError, match=f"whose {named} computed something else"):
        train("tiny", run, **parts(**edited))
    assert Checkpoints(run).steps() == [4]


@pytest.mark.slow
def test_what_computes_the_same_is_silent(run, caplog):
    def tidied(model, batch, context):
        error = model(batch["x"]) - batch["y"]
        jax.debug.print("{}", error.max())
        return Loss((jax.jit(jnp.square)(error) * np.ones((1, 1), "f")).sum(), len(error))

    used = Mlp()
    used(X)  # which moves its random stream
    summary = train("tiny", run, **parts(model=used, objective=tidied))
    assert summary == json.loads((run / "summary.json").read_text())
    others = {"train.steps": 5, "train.batch_size": 8, "mesh.data": 2}
    others |= {"precision.policy": "bfloat16"}
    assert train("tiny", run, **parts(overrides=STEPS | others))["steps"] == 5
    assert not [x for x in caplog.records if x.levelname == "WARNING"]


def without_fingerprint(info):
    return {name: x for name, x in info.items() if name != "fingerprint"}


def from_other_software(info):
    stale = {"software": "other", "digests": {"loss": "other", "optimizer": "other"}}
    return info | {"fingerprint": info["fingerprint"] | stale}


@pytest.mark.parametrize("earlier", [without_fingerprint, from_other_software])
def test_after_an_upgrade_the_validation_loss_and_the_labels_decide(run, earlier, caplog):
    change_info(run, earlier)
    for edit in ("function", "rate"):
        with pytest.raises(UserError, match="computed something else"):
            train("tiny", run, **parts(**EDITS[edit]()))
    assert train("tiny", run, **parts())["steps"] == 4
    assert "a small edit" in caplog.text


class Scaled(sunformer.Block):
    factor = 1.0

    def feed_forward(self, x, context):
        out, auxiliary = super().feed_forward(x, context)
        return out * self.factor, auxiliary


@pytest.mark.slow
def test_an_edited_block_is_refused(small_config, tmp_path, monkeypatch):
    config = small_config(train__steps=1, train__eval_every=0)
    train(config, tmp_path / "run", block=Scaled)
    train(config, tmp_path / "run", block=Scaled, overrides={"model.remat": True})
    monkeypatch.setattr(Scaled, "factor", 0.5)
    with pytest.raises(UserError, match="whose block computed something else"):
        train(config, tmp_path / "run", block=Scaled)


class Rule:
    step = 1

    def init(self, log2_scales):
        return ()

    def update(self, log2_scales, statistics, state):
        return log2_scales - self.step * statistics.overflowed, state


class Direct:
    dtype = "float32"

    def reduce_scatter(self, x, axis_name):
        return jax.lax.all_to_all(x.astype(self.dtype), axis_name, 0, 0).sum(0)

    def all_gather(self, x, axis_name):
        return jax.lax.all_gather(x, axis_name)


def with_own_attention(model, batch, context):
    logits, _ = model.forward(batch.inputs, context.keys, batch.packing)
    q = context.gather(logits)[:, :, None, :16]
    return Loss(sunformer.attention(q, q, q, causal=True).sum(), batch.weights.sum())


def digests(text_file, devices=1):
    from sunformer.jobs.prepare import prepare
    from sunformer.training.fingerprint import fingerprint
    from sunformer.training.parts import CustomParts, resolve_parts

    settings = {"data.path": str(text_file), "model.layers": 1, "model.dropout": 0.1}
    settings |= {"precision.rule": f"{__name__}:Rule", "optimizer.collective": f"{__name__}:Direct"}
    settings |= {"mesh.data": devices}
    own = CustomParts(block=Scaled, objective=with_own_attention, optimizer=optax.adamw(0.1))
    config, own = resolve_parts(load_config("tiny", settings), own)
    job = prepare(config, parts=own)
    return list(fingerprint(job.trainer(), job.dataset.train, None)["digests"].values())


def test_a_rule_and_a_collective_have_their_own_digests(text_file, monkeypatch):
    before = digests(text_file, 2)
    monkeypatch.setattr(Rule, "step", 2)
    monkeypatch.setattr(Direct, "dtype", "bfloat16")
    same = [old == new for old, new in zip(before, digests(text_file, 2), strict=True)]
    assert same == [True, True, False, False]


@pytest.mark.processes
def test_another_process_with_other_devices_has_the_same_digests(
    text_file, pytestconfig, monkeypatch
):
    monkeypatch.setenv("PJRT_NPROC", "1")
    code = f"from tests.training.test_edits import digests; print(*digests({str(text_file)!r}))"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=pytestconfig.rootpath)
    assert printed.decode().split() == digests(text_file)
