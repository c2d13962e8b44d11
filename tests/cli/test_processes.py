"""Real processes and real kills."""

import contextlib
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from sunformer.checkpoints.manager import Checkpoints
from sunformer.checkpoints.workdir import read_metrics
from sunformer.cluster.launcher import Local
from sunformer.cluster.planning import Plan
from sunformer.cluster.records import attempts, read_events
from sunformer.cluster.supervisor import run_once
from sunformer.config.files import to_json
from sunformer.jobs.train import train
from tests.training.test_run import without_times

pytestmark = pytest.mark.processes
LAUNCH = ("launch", "--processes=2", "--")
PATIENCE = 200  # seconds


@pytest.fixture
def start(tmp_path):
    """Starts `sunformer [prefix] train` on a config, in the workdir tmp_path / "run"."""
    with contextlib.ExitStack() as stack:

        def start(config, *prefix, **options):
            (tmp_path / "settings.json").write_text(json.dumps(to_json(config)))
            command = (*prefix, "train", "--config=settings.json", "--workdir=run")
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            process = subprocess.Popen(
                [sys.executable, "-m", "sunformer", *command], cwd=tmp_path, **pipes, **options
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


def wait_until(condition, process=None):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert not process or process.poll() is None, process.communicate(timeout=PATIENCE)[1]
        assert time.monotonic() < deadline
        time.sleep(0.001)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


CUT = {
    "mesh__tensor": 2,
    "mesh__sequence": 2,
    "optimizer__offload": True,
    "train__sample_tokens": 3,
}
OVERLAP = {"optimizer__overlap": True, "optimizer__bucket_bytes": 4000, "train__eval_every": 7}


@pytest.mark.parametrize(
    "mesh", [{}, *(pytest.param(x, marks=pytest.mark.slow) for x in (CUT, OVERLAP))]
)
def test_two_processes_match_one_device(start, small_config, tmp_path, mesh):
    config = small_config(
        **(same := {"train__steps": 20, "model__dropout": 0.1, "train__batch_size": 7})
    )
    output, log = start(small_config(**same, **mesh), *LAUNCH).communicate(timeout=PATIENCE)
    assert json.loads(output or "{}").get("processes") == 2, log
    train(config, tmp_path / "one")
    got, want = (Checkpoints(tmp_path / name).load(20).arrays for name in ("run", "one"))
    for name in want:
        np.testing.assert_allclose(got[name], want[name], rtol=1e-3, atol=2e-6, err_msg=name)


def test_processes_stop_together_resume_and_end_with_their_launcher(start, small_config, tmp_path):
    config, workdir = (
        small_config(train__steps=10**6, train__eval_every=0, checkpoint__every=0),
        tmp_path / "run",
    )
    launcher = start(config, *LAUNCH)
    wait_until(lambda: read_metrics(workdir), launcher)
    children = psutil.Process(launcher.pid).children()
    addresses = {x.laddr.ip for child in children for x in child.net_connections()}
    assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}
    children[1].terminate()  # the other has to learn of it
    assert "stopped and saved" in launcher.communicate(timeout=PATIENCE)[1]
    assert launcher.returncode == 128 + signal.SIGTERM
    (saved,) = Checkpoints(workdir).steps()

    launcher = start(config, *LAUNCH)
    wait_until(lambda: len(read_metrics(workdir)) > saved + 1, launcher)
    children = psutil.Process(launcher.pid).children()
    launcher.kill()
    assert f"Resuming from step {saved}" in launcher.communicate(timeout=PATIENCE)[1]
    for child in children:  # they hold the pipes, or are about to follow the one that did
        wait_until(lambda child=child: not is_alive(child))


def test_a_hang_is_named_and_the_restart_loses_no_bit(start, small_config, tmp_path):
    """The unbroken run has its processes in the other order, which must change nothing either."""
    config = small_config(train__steps=280, checkpoint__every=100, model__dropout=0.1)
    launcher, workdir = start(config, *LAUNCH), tmp_path / "run"
    wait_until(lambda: len(read_metrics(workdir)) > 205, launcher)
    frozen = psutil.Process(attempts(workdir)[0].statuses()[1].pid)
    frozen.suspend()
    output, log = launcher.communicate(timeout=PATIENCE)
    assert json.loads(output or "{}").get("steps") == 280, log
    assert not is_alive(frozen)
    faults = [x for x in read_events(workdir) if x["event"] == "fault" and not x["slowdown"]]
    assert [(x["kind"][:4], x["ranks"]) for x in faults] == [("hang", [1])]
    assert Plan.load(attempts(workdir)[1].links).links.bandwidth[1, 0] > 1e6
    assert list(Path(os.environ["XDG_CACHE_HOME"]).rglob("rank-*"))  # which the restart loaded

    flags = (f"--config={tmp_path}/settings.json", f"--workdir={tmp_path}/unbroken")
    assert (
        run_once(Local(2), [sys.executable, "-m", "sunformer", "train", "--order=1,0", *flags]) == 0
    )
    assert without_times(workdir) == without_times(tmp_path / "unbroken")
    got, want = (Checkpoints(tmp_path / name).load(280).arrays for name in ("run", "unbroken"))
    np.testing.assert_equal(got, want)


def test_local_steps_stop_together_and_name_a_hang(start, small_config, tmp_path):
    """Neither changes the result, which is that of two simulated groups."""
    local = {"optimizer__local_steps": 12, "train__steps": 900, "checkpoint__every": 0}
    local |= {"optimizer__outer_bits": "*=32", "optimizer__learning_rate": 1e-4}
    config, workdir = small_config(**local), tmp_path / "run"
    launcher = start(config, *LAUNCH)
    wait_until(lambda: len(read_metrics(workdir)) > 5, launcher)
    psutil.Process(launcher.pid).children()[1].terminate()
    assert "stopped and saved" in launcher.communicate(timeout=PATIENCE)[1]

    launcher, stopped = start(config, *LAUNCH), len(read_metrics(workdir))
    wait_until(lambda: len(read_metrics(workdir)) > stopped + 5, launcher)
    wait_until(lambda: attempts(workdir)[1].statuses()[1].step > stopped + 5, launcher)
    psutil.Process(attempts(workdir)[1].statuses()[1].pid).suspend()
    output, log = launcher.communicate(timeout=PATIENCE)
    assert json.loads(output or "{}").get("steps") == 900, log
    faults = [x for x in read_events(workdir) if x["event"] == "fault" and not x["slowdown"]]
    assert [(x["kind"][:4], x["ranks"]) for x in faults] == [("hang", [1])]

    train(small_config(**local, mesh__data=2), tmp_path / "one")
    got, want = (Checkpoints(tmp_path / name).load(900).arrays for name in ("run", "one"))
    for name in want:
        np.testing.assert_allclose(got[name], want[name], rtol=1e-3, atol=2e-5, err_msg=name)


@pytest.mark.slow
@pytest.mark.full
def test_three_processes_send_while_they_compute(start, small_config, tmp_path):
    config = small_config(train__steps=200, **OVERLAP | {"train__eval_every": 0})
    output, log = start(config, "launch", "--processes=3", "--").communicate(timeout=PATIENCE)
    alone = train(small_config(train__steps=200), tmp_path / "one")
    assert json.loads(output or "{}").get("val_loss") == pytest.approx(alone["val_loss"], 1e-3), log


def test_a_mistake_is_reported_once(start, small_config, tmp_path):
    launcher = start(small_config(mesh__data=3), *LAUNCH)
    log = launcher.communicate(timeout=PATIENCE)[1].splitlines()
    assert [line for line in log if line.strip() and not line.startswith("[Gloo]")] == [
        "Reading the model and the data",
        "sunformer: mesh.data=3 must be a multiple of the 2 processes; set mesh.data to fit",
    ]
    assert launcher.returncode == 2
    assert not (tmp_path / "run").exists()


def test_a_kill_while_saving_loses_nothing_whole(start, small_config, tmp_path, caplog):
    config, workdir = small_config(train__steps=12, checkpoint__every=2), tmp_path / "run"
    process = start(config)
    wait_until(lambda: list(workdir.glob("checkpoints/[468].*tmp*")), process)
    process.kill()
    process.wait()
    whole = Checkpoints(workdir).steps()[-1]
    with caplog.at_level("INFO", "sunformer"):
        train(config, workdir)
    assert f"Resuming from step {whole}" in caplog.text
    train(config, tmp_path / "unbroken")
    assert without_times(workdir) == without_times(tmp_path / "unbroken")
    assert all(path.name.isdigit() for path in (workdir / "checkpoints").iterdir())


def test_a_failed_save_is_reported_and_the_last_good_one_stays(start, small_config, tmp_path):
    train(small_config(checkpoint__keep=1), tmp_path / "run")
    process = start(small_config(checkpoint__keep=1, train__steps=12))
    if not hasattr(resource, "prlimit"):
        pytest.skip("needs prlimit, to make writes fail as on a full disk")
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (12_000, 12_000))  # which the logs fit
    log = process.communicate(timeout=PATIENCE)[1]
    assert "could not save a checkpoint" in log.splitlines()[-1]
    assert "Traceback" not in log
    assert process.returncode == 2
    assert Checkpoints(tmp_path / "run").load_newest().step == 10


@pytest.mark.slow
@pytest.mark.full
def test_2000_steps_on_8_simulated_devices_finish(start, small_config):
    config = small_config(train__steps=2000, mesh__data=8, optimizer__collective="ring")
    output, log = start(config).communicate(timeout=600)
    assert json.loads(output or "{}").get("steps") == 2000, log


@pytest.mark.slow
def test_processes_find_each_other_by_slurms_variables(small_config, tmp_path):
    """In a network namespace, since they listen on every interface."""
    alone = ["unshare", "--net", "--uts", "--map-root-user"]
    if not shutil.which("unshare") or subprocess.run([*alone, "true"], check=False).returncode:
        pytest.skip("needs the right to make a network namespace")
    (tmp_path / "settings.json").write_text(json.dumps(to_json(small_config())))
    script = """
        ip link set lo up && hostname localhost || exit
        export SLURM_JOB_ID=1 SLURM_STEP_NODELIST=localhost SLURM_NTASKS=2 SLURM_STEP_NUM_TASKS=2
        for task in 0 1; do
          export SLURM_PROCID=$task SLURM_LOCALID=$task
          timeout 200 "$0" -m sunformer train --config=settings.json &
        done
        wait
    """
    command = [*alone, "sh", "-c", script, sys.executable]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert json.loads(done.stdout or "{}").get("processes") == 2, done.stderr


def test_two_processes_score_labels_and_stop_early_as_one_does(small_config, start, tmp_path):
    rows = ({"tokens": list(str(n**3)), "tags": list(str(n**3))} for n in range(60))
    (path := tmp_path / "rows.jsonl").write_text("".join(json.dumps(x) + "\n" for x in rows))
    settings = {"model__family": "bert", "data__path": str(path), "data__validation_fraction": 0.3}
    settings |= {"train__eval_every": 2, "train__patience": 1, "train__best_metric": "-loss"}
    settings |= {"optimizer__learning_rate": 0.3, "train__steps": 40}
    alone = train(small_config(**settings), tmp_path / "alone")
    process = start(small_config(**settings), *LAUNCH)
    out, err = process.communicate(timeout=PATIENCE)
    assert process.returncode == 0, err
    assert json.loads(out)["steps"] == alone["steps"] < 40
    first, want = (read_metrics(tmp_path / name)[0] for name in ("run", "alone"))
    assert first["val_by_class"] == want["val_by_class"]
