"""What a second start is spared."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sunformer
from sunformer.checkpoints.model_source import ModelSource
from sunformer.cli.main import COMMANDS
from sunformer.inference.executables import CachedExecutable
from sunformer.perf import weight_cache

WATCHED = """
import sys
from sunformer.cli.main import main
main(sys.argv[1:])
heavy = {"jax", "flax", "orbax", "scipy", "sklearn", "matplotlib", "gguf"}
print(sorted(heavy.intersection(sys.modules)), file=sys.stderr)
"""


def run(*arguments, typed=""):
    command = [sys.executable, "-c", WATCHED, *map(str, arguments)]
    done = subprocess.run(command, input=typed, capture_output=True, text=True, check=True)
    return done.stdout, done.stderr.splitlines()


@pytest.fixture
def folder(small_config, tmp_path):
    sunformer.train(small_config(train__steps=2, model__seq_len=64), tmp_path / "run")
    sunformer.export(tmp_path / "run", tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("command", COMMANDS)
def test_help_imports_no_jax(command):
    text, _ = run(command, "--help")
    assert text.startswith(f"usage: sunformer {command}")
    assert "\n<" not in text
    assert run(command, "--help") == (text, ["[]"])


@pytest.mark.slow
def test_a_warm_start_needs_no_layers_and_a_chat_reads_its_turns(folder):
    (folder / "chat_template.jinja").write_text(
        "{% for x in messages %}{{ x.content }};{% endfor %}"
    )
    flags = "generate", f"--model={folder}", "--policy=int8", "--chat", "--max_new_tokens=3"
    typed = f"\ufeffone\r\n\n{'x' * 99}\ntwo"
    text, (refusal, imported) = run(*flags, typed=typed)
    assert "the model's context is 64" in refusal
    assert "flax" in imported
    assert run(*flags, typed=typed) == (text, [refusal, "['jax']"])
    assert text.startswith(run(*flags, "--prompt=one")[0])


def test_weights_are_read_once_until_their_file_changes(folder, monkeypatch):
    reads, weights = [], ModelSource.weights
    monkeypatch.setattr(ModelSource, "weights", lambda *x, **k: reads.append(1) or weights(*x, **k))
    first, second = (sunformer.load_model(folder, policy="int8") for _ in range(2))
    assert len(reads) == 1
    np.testing.assert_array_equal(*(x.logits(np.arange(9)[None]) for x in (first, second)))
    os.utime(folder / "model.safetensors", (0, 0))
    sunformer.load_model(folder, policy="int8")
    sunformer.load_model(folder)
    assert len(reads) == 3


def test_a_program_that_is_kept_twice_still_runs(request):
    usual = jax.config.values[setting := "jax_persistent_cache_min_compile_time_secs"]
    request.addfinalizer(lambda: jax.config.update(setting, usual))
    jax.config.update(setting, 0)
    for key in (None, "one", "another", "another"):
        jax.clear_caches()
        program = CachedExecutable(
            lambda: lambda w, x: jax.numpy.tanh(w * x) / 3, np.ones(9), key, False
        )
        np.testing.assert_allclose(program(np.ones(9)), np.tanh(1) / 3, rtol=1e-6)
    assert not list(Path(jax.config.values["jax_compilation_cache_dir"]).glob("jit_kept*"))


def test_a_damaged_or_full_cache_costs_only_time(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(weight_cache, "MOST_BYTES", 10_000)
    arrays = {"x": np.arange(600.0)}
    for size in (0, 10, 900):
        np.testing.assert_equal(weight_cache.cached_arrays([], "key", lambda: arrays), arrays)
        os.truncate(next(tmp_path.glob("*/weights/*")), size)
    for key in range(5):
        np.testing.assert_equal(weight_cache.cached_arrays([], key, lambda: arrays), arrays)
    assert len(list(tmp_path.glob("*/weights/*"))) == 2


def test_a_loaded_programs_results_are_of_the_usual_type():
    traces, x = [], jnp.ones((2, 3))

    def make():
        traces.append(1)
        return lambda weights, x: weights + x

    for _ in ("compiled", "loaded"):
        found = CachedExecutable(make, x, __name__, donates=False)(x)
        assert jax.typeof(found) == jax.typeof(x)
        assert (found == 2).all()
    assert len(traces) == 1
