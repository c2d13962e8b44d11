import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

from experiments.lab import HAS_TORCH
from experiments.precision_trials import OtherUnits
from sunformer.ops import native
from sunformer.perf.timing import Timing

SHORT = {
    "attention": "lengths",
    "faults": "healthy",
    "inference": "sentences",
    "int8": "rounding",
    "network": "rates",
    "throughput": "gpt2",
}  # their other parts take minutes
FULL = pytest.mark.full
NEEDS_TORCH = pytest.mark.skipif(not HAS_TORCH, reason="needs the extra `peers`")


def test_speedups_are_taken_within_rounds():
    assert Timing([1, 10, 2]).speedup_over(Timing([3, 30, 1])) == 3


@pytest.mark.parametrize(("factor", "gradient"), [(4, 1), (2**12, 0)])
def test_the_constructed_model_shrinks_the_gradient_of_every_kind_of_layer(factor, gradient):
    format, x = OtherUnits(gradients="float8_e4m3", factor=factor), jnp.full((1, 1), 3.0)
    for layer in (format.output, lambda x: format.linear(x, jnp.ones((1, 1)))):
        y, pull_back = jax.vjp(layer, x)
        assert (y, *pull_back(jnp.ones_like(y))) == (3, gradient)


@pytest.mark.slow
@pytest.mark.skipif(not native.library(), reason=native.NOT_BUILT)
@pytest.mark.usefixtures("shakespeare")
@pytest.mark.parametrize(
    ("command", "parts"),
    [
        pytest.param(
            "applications --toy --parts=surrogate,force_field", 2, marks=[NEEDS_TORCH, FULL]
        ),
        pytest.param("accelerate --size=toy --parts=steps,mods", 2, marks=FULL),
        ("attention --lengths=64 --option_length=64 --memory_length=256 --rounds=1", 5),
        ("faults --jobs=1 --steps=40 --hangs=1 --rounds=1", 6),
        pytest.param(
            "int8 --models=distilbert/distilgpt2 --steps=2 --length=16", 3, marks=pytest.mark.hub
        ),
        pytest.param(
            "inference --decoder=distilbert/distilgpt2 --llama_cpp= --new_tokens=2 --sentences=4 "
            "--text_bytes=999 --rounds=1",
            5,
            marks=pytest.mark.hub,
        ),
        ("network --toy --ranks=2 --rates=1000 --tokens=128 --recipes=AdamW --rounds=1", 7),
        ("offload --toy --parts=memory", 1),
        pytest.param("optimizer --models=toy --devices=2 --rounds=1", 3, marks=FULL),
        ("pictures --parts=large --side=96", 1),
        pytest.param(
            "pretraining --toy --parts=muon,shards --gigabytes=0.01 --seeds=1", 2, marks=FULL
        ),
        pytest.param(
            "scoring --model=distilbert/distilgpt2 --documents=1,1,1 --questions=1 --batches=4 "
            "--rounds=1",
            3,
            marks=[NEEDS_TORCH, pytest.mark.hub, FULL],
        ),
        pytest.param("throughput --toy --rounds=1 --seeds=1", 6, marks=FULL),
    ],
)
def test_each_runs_at_toy_size(command, parts, tmp_path, is_full):
    if not is_full and (short := SHORT.get(command.split()[0])):
        command, parts = f"{command} --parts={short}", 1
    arguments = f"-m experiments.{command}".split()
    subprocess.run([sys.executable, *arguments, f"--out={tmp_path}/toy"], check=True)
    results = json.loads((tmp_path / "toy.json").read_text())["results"]
    assert len(results) == parts
    assert all(results.values())
