import json
import os
import signal
import sys
import tempfile
from pathlib import Path

import hypothesis
import jax
import jaxtyping
import pytest
import tqdm

# Compiling is most of the suite's time, and its programs are too small to repay fast machine code.
# XLA's own rewrites stay on. `sunformer check`, which CI runs from a wheel, is compiled in full.
QUICK_TO_COMPILE = [
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
    *["--xla_cpu_use_fusion_emitters=false"] * (jax.__version_info__ < (0, 11)),
]
os.environ.setdefault("XLA_FLAGS", " ".join(QUICK_TO_COMPILE))
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 12)
jax.config.update("jax_numpy_rank_promotion", "raise")
if sys.version_info < (3, 15):  # where jaxtyping's hook cannot import anything
    jaxtyping.install_import_hook("sunformer.models", "beartype.beartype")  # enforces their shapes
tqdm.tqdm.monitor_interval = 0  # its thread races with the closing of bars
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="runs the slow tests at their full size")


def pytest_runtest_setup(item):
    if item.get_closest_marker("full") and not item.config.getoption("--full"):
        pytest.skip("needs FULL=1")


@pytest.fixture
def is_full(request):
    return request.config.getoption("--full")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _without_excuse((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _without_excuse((yield))


def _without_excuse(report):
    """Where the peers were installed on purpose, a test that skips for want of them fails."""
    if (
        os.environ.get("SUNFORMER_NEEDS_PEERS")
        and report.skipped
        and "`peers`" in str(report.longrepr)
    ):
        report.outcome, report.longrepr = "failed", str(report.longrepr)
    return report


def pytest_configure(config):
    """Gives all the processes one temporary cache, and keeps JAX's programs between runs."""
    from sunformer.perf.caches import compiled_folder

    if not hasattr(config, "workerinput"):
        cache = tempfile.TemporaryDirectory()
        config.add_cleanup(cache.cleanup)
        usual = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        os.environ.setdefault("HF_HOME", str(Path(usual, "huggingface")))  # downloads stay there
        os.environ["XDG_CACHE_HOME"] = cache.name
    programs = config.rootpath / ".pytest_cache" / "jax" / compiled_folder().name  # by processor
    jax.config.update("jax_compilation_cache_dir", str(programs))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


@pytest.fixture
def public_data():
    def find(name):
        folder = os.environ.get("SUNFORMER_DATA")
        if not folder or not (path := Path(folder, name)).exists():
            pytest.skip(f"needs {name} in the folder SUNFORMER_DATA")
        return path

    return find


@pytest.fixture
def on_the_hub():
    """Returns a model's name, or skips without the hub, unless SUNFORMER_NEEDS_HUB is set."""
    from sunformer.errors import UserError
    from sunformer.models.hub.repository import Repository

    def check(name):
        try:
            Repository(name).find("config.json")
        except UserError as error:
            if os.environ.get("SUNFORMER_NEEDS_HUB"):
                raise
            pytest.skip(f"needs the model hub: {error}")
        return name

    return check


@pytest.fixture
def shakespeare(public_data):
    return public_data("tinyshakespeare/input.txt")


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `sunformer ARGUMENTS` in this process, and returns what it prints."""
    from sunformer.cli import main

    monkeypatch.setattr(main, "set_up_process", lambda: None)

    def run(*arguments):
        main.main(list(map(str, arguments)))
        output = capsys.readouterr().out
        return output if arguments[0] == "generate" else json.loads(output)

    return run


@pytest.fixture
def text_file(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text("".join(f"{n} times {n % 7} is {n * (n % 7)}.\n" for n in range(400)))
    return path


@pytest.fixture
def small_config(text_file):
    """Makes the config of a very small run, with `group__field=value` on top."""
    from sunformer.config.files import load_config

    def make(**changes):
        settings = {
            "data.path": str(text_file),
            "data.validation_fraction": 0.05,
            "model.layers": 1,
            "model.width": 16,
            "model.seq_len": 16,
            "train.steps": 10,
            "train.log_every": 1,
            "train.sample_tokens": 0,
        }
        return load_config("tiny", settings | {k.replace("__", "."): v for k, v in changes.items()})

    return make
