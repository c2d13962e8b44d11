import json
import subprocess
import sys

import pytest

from sunformer.ops import native
from sunformer.perf.timing import Timing


def test_speedups_are_taken_within_rounds():
    assert Timing([1, 10, 2]).speedup_over(Timing([3, 30, 1])) == 3


@pytest.mark.slow
@pytest.mark.skipif(not native.library(), reason=native.NOT_BUILT)
def test_the_benchmark_runs_at_toy_size(tmp_path):
    flags = ["--lengths=64", "--option_length=64", "--memory_length=256", "--rounds=1"]
    command = [sys.executable, "-m", "experiments.attention", *flags, f"--out={tmp_path}/toy"]
    subprocess.run(command, check=True)
    results = json.loads((tmp_path / "toy.json").read_text())["results"]
    assert results.keys() == {"lengths", "options", "flax", "memory"}
    assert results["lengths"]["64"]["jax.nn"][0] > 0
    assert (tmp_path / "toy.png").exists()
