"""`sunformer check` passes on what is right, and names what is broken."""

import functools
import json

import jax
import optax
import pytest

from sunformer.checks import training
from sunformer.cli import main as cli
from sunformer.inference.model import Model
from sunformer.ops.attention import api
from sunformer.ops.dispatch import NATIVE, XLA, Kernels
from sunformer.precision.policy import PRESETS
from sunformer.training import snapshot


def test_it_prints_its_counts_and_the_versions(command):
    report = command("check", "--only=linear, int8")
    assert (report["passed"], report["failed"], report["failures"]) == (4, 0, {})
    assert report["versions"]["jax"] == jax.__version__


def test_every_preset_has_a_tolerance():
    assert training.ERRORS.keys() == PRESETS.keys()


def lose_the_window(monkeypatch):
    describe = api.describe
    monkeypatch.setattr(api, "describe", lambda *qkv, window=None, **k: describe(*qkv, **k))


def halve_products(monkeypatch):
    def halved(multiply, tiles, spec, a, *rest, **options):
        return multiply(tiles, spec, a / 2 if spec == "KM,KN" else a, *rest, **options)

    for backend in (XLA, NATIVE):
        multiply = functools.partial(halved, backend.kernels("linear").forward)
        monkeypatch.setitem(backend.ops, "linear", Kernels(multiply))


def lose_the_moments(monkeypatch):
    group = snapshot.group
    monkeypatch.setattr(
        snapshot,
        "group",
        lambda x, name, like: (
            optax.tree.zeros_like(like) if name == "optimizer" else group(x, name, like)
        ),
    )


def forget_the_prompt(monkeypatch):
    monkeypatch.setattr(Model, "prefill", lambda self, caches, *_: caches)


@pytest.mark.parametrize(
    ("break_it", "name", "fault"),
    [
        (lose_the_window, "float32: causal window", "out is off by"),
        (halve_products, "linear, float16", "d_kernel is off by"),
        (lose_the_moments, "a save and a resume", "changed in a checkpoint"),
        (forget_the_prompt, "decoding with ALiBi", "the logits are off by"),
    ],
)
def test_what_is_broken_on_purpose_is_named(monkeypatch, capsys, request, break_it, name, fault):
    monkeypatch.setattr(cli, "set_up_process", lambda: None)
    jax.clear_caches()
    request.addfinalizer(jax.clear_caches)  # so that no broken trace is left
    break_it(monkeypatch)
    with pytest.raises(SystemExit, match="1"):
        cli.main(["check", f"--only={name}"])
    report = json.loads(capsys.readouterr().out)
    ((failed, message),) = report["failures"].items()
    assert (report["passed"], report["failed"]) == (0, 1)
    assert name in failed
    assert fault in message
