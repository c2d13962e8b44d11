"""Executors with real processes. experiments/schedulers has them on real clusters."""

import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from experiments.schedulers.clusters import wait_until
from sunformer.checkpoints.workdir import read_metrics
from sunformer.cluster.ray_drain import is_draining
from sunformer.sweeps.calls import Call, Failed, Returned
from sunformer.sweeps.executor import Resources
from sunformer.sweeps.opening import open_executor

pytestmark = pytest.mark.processes


def outcomes(functions, folder, **resources):
    calls = [Call(x, folder / f"{n}.log") for n, x in enumerate(functions)]
    with contextlib.closing(open_executor(Resources(**resources), folder)) as executor:
        return [outcome for _, outcome in sorted(executor.run(calls))]


def test_a_lost_call_is_repeated_and_a_failed_one_stops_no_other(tmp_path):
    def preempted_once(marker):
        if not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(60)
        print("resumed")
        return os.environ["PJRT_NPROC"], os.nice(0)

    functions = [functools.partial(preempted_once, tmp_path / "marker"), lambda: 1 / 0]
    resumed, failed = outcomes(functions, tmp_path, cpus=97, priority=-1)
    assert resumed == Returned(("97", min(os.nice(0) + 1, 19)))
    assert failed.message == "ZeroDivisionError: division by zero"
    assert (tmp_path / "0.log").read_text() == "resumed\n"


SCRIPT = """
import sys, optax, sunformer

class Halved(sunformer.Block):
    pass

class Mine(sunformer.CausalLM):
    pass

overrides = {"train.steps": 600, "train.log_every": 1, "data.path": "text.txt"}
overrides["data.validation_fraction"] = 0.05
parts = {"block": Halved, "task": Mine, "optimizer": optax.adam(1e-3)}
print(sunformer.sweep("tiny", "sweep", overrides=overrides, **parts)["runs"][0]["state"])
"""


@pytest.mark.slow
def test_a_killed_scripts_run_saves_and_takes_no_step_twice(tmp_path, text_file):
    command, workdir = [sys.executable, "-c", SCRIPT], tmp_path / "sweep/seed=0"
    with subprocess.Popen(command, cwd=tmp_path) as script:
        wait_until(lambda: script.poll() is not None or read_metrics(workdir), "a step")
        script.kill()
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "finished\n"
    starts = [
        json.loads(x)["step"] for x in (workdir / "provenance.jsonl").read_text().splitlines()
    ]
    assert 0 == starts[0] < starts[1] < 600
    assert [x["step"] for x in read_metrics(workdir)] == list(range(601))
    assert not (workdir / "metrics.retaken.jsonl").exists()


@pytest.mark.slow
def test_a_ray_of_our_own_keeps_to_loopback_and_asks_no_cloud(tmp_path):
    pytest.importorskip("ray", reason="needs the extra `peers`")
    script = f"from {__name__} import probe_ray; probe_ray({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])


def probe_ray(folder):
    """Runs in a process that has not imported Ray."""
    with contextlib.closing(open_executor(Resources("ray"), Path(folder))) as executor:
        ((_, outcome),) = executor.run([Call(lambda: str(Path.home()), Path(folder, "log"))])
        assert outcome == Returned(str(Path.home()))
        family = psutil.Process().children(recursive=True)
        addresses = set()
        for process in [psutil.Process(), *family]:
            with contextlib.suppress(psutil.NoSuchProcess):
                addresses |= {x.laddr.ip for x in process.net_connections()}
        assert addresses
        assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}

        from ray._common.usage import usage_lib

        assert is_draining() is False
        (head,) = (x for x in family if any(y.endswith("dashboard.py") for y in x.cmdline()))
        asked = []
        usage_lib.get_cloud_from_metadata_requests = lambda: asked.append(True)
        usage_lib.get_cluster_config_to_report(
            f"{head.environ()['HOME']}/ray_bootstrap_config.yaml"
        )
        assert not asked
        usage_lib.get_cluster_config_to_report(f"{folder}/missing.yaml")
        assert asked


SBATCH = """#!/bin/sh
echo "$@" >>{folder}/options
cat >{folder}/script
[ -e {folder}/queue ] && SLURM_ARRAY_TASK_ID=0 sh {folder}/script
[ -e {folder}/queue ] && echo "7 0 COMPLETED 0" >{folder}/queue
[ -e {folder}/queue ] || printf '7 0 PREEMPTED 0\\n7 1 CANCELLED 0\\n' >{folder}/queue
echo 7
"""


def test_slurm_gets_an_array_and_a_preempted_task_again(tmp_path, monkeypatch):
    commands = {
        "sbatch": SBATCH.format(folder=tmp_path),
        "squeue": f"#!/bin/sh\ncat {tmp_path}/queue 2>/dev/null || true\n",
        "scancel": "#!/bin/sh\n",
    }
    for name, script in commands.items():
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o700)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr("sunformer.sweeps.slurm._POLL_SECONDS", 0.01)
    folder = tmp_path / "it's $HOME"
    folder.mkdir()
    functions = [lambda: os.environ["SUNFORMER_GPU_SHARE"], lambda: None]
    found = outcomes(functions, folder, executor="slurm", quota=2, gpus=0.25, priority=-5)
    assert found == [Returned("0.25"), Failed("its Slurm job was cancelled")]
    first, second = (set(x.split()) for x in (tmp_path / "options").read_text().splitlines())
    assert {"--array=0-1%2", "--gres=mps:25", "--nice=5", "--requeue"} <= first
    assert "--array=0-0%2" in second

    monkeypatch.setenv("SBATCH_GRES", "gpu:a100:1")
    assert outcomes([int], folder, executor="slurm") == [Returned(0)]
    assert "JAX_PLATFORMS" not in (tmp_path / "script").read_text()
