"""`sunformer check` passes on what is right, and names what is broken."""

import json

import jax
import pytest

from sunformer.cli import main as cli
from sunformer.ops import linear
from sunformer.ops.attention import binding, xla
from sunformer.training import snapshot


def test_it_prints_its_counts_and_the_versions(command):
    report = command("check", "--only=linear, int8")
    assert (report["passed"], report["failed"], report["failures"]) == (2, 0, {})
    assert report["versions"]["jax"] == jax.__version__


def lose_the_window(monkeypatch):
    attributes, forward = binding.attributes, xla.forward
    monkeypatch.setattr(
        binding, "attributes", lambda x: attributes(x) | {"behind": attributes(x)["ahead"]}
    )
    monkeypatch.setattr(
        xla, "forward", lambda a, *rest, **k: forward(a._replace(v=-a.v), *rest, **k)
    )


def halve_products(monkeypatch):
    multiply = linear.Multiplier.__call__

    def halved(self, on_native, spec, a, *rest, **options):
        return multiply(self, on_native, spec, a / 2 if spec == "KM,KN" else a, *rest, **options)

    monkeypatch.setattr(linear.Multiplier, "__call__", halved)


def lose_the_moments(monkeypatch):
    group = snapshot.group
    monkeypatch.setattr(
        snapshot,
        "group",
        lambda x, name, like: like if name == "optimizer" else group(x, name, like),
    )


@pytest.mark.parametrize(
    ("break_it", "name", "fault"),
    [
        (lose_the_window, "float32: causal window", "out is off by"),
        (halve_products, "linear, float16", "d_kernel is off by"),
        (lose_the_moments, "a save and a resume", "changed in a checkpoint"),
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
