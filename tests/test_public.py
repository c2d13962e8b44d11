"""The names in `sunformer.__all__`."""

import subprocess
import sys

import pytest

import sunformer
from sunformer import api


def test_each_name_is_the_one_that_type_checkers_see():
    typed = {name: x for name, x in vars(api).items() if not name.startswith(("_", "@"))}
    assert {name: getattr(sunformer, name) for name in sunformer.__all__} == typed


@pytest.mark.slow
def test_importing_starts_nothing_and_an_op_leaves_the_trainer_out():
    script = """
import sys, sunformer
assert "jax" not in sys.modules
from sunformer import MultiHeadAttention, attention, flax_attention, linear, ring_adamw, with_policy
trainer = {"orbax", "tokenizers", "matplotlib", "tensorboardX", "ml_collections", "tqdm", "torch"}
imported = sorted(trainer & sys.modules.keys())
from sunformer import *
import jax
jax.config.update("jax_num_cpu_devices", 3)  # raises once a back end has started
print(jax.device_count("cpu"), imported)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "3 []\n", done.stderr
