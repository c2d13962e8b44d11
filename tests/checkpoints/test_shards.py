"""Checkpoints that several processes write and read, each for its own part."""

import json
import shutil
import signal
import subprocess
import sys
import time

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import sunformer
from sunformer.checkpoints.arrays import weights_in
from sunformer.checkpoints.manager import Checkpoint, Checkpoints
from sunformer.checkpoints.model_source import ModelSource
from sunformer.checkpoints.shard_files import ShardReader, StoredShard, write_part
from sunformer.checkpoints.workdir import read_summary
from sunformer.cluster.launcher import Local
from sunformer.cluster.records import Attempt
from sunformer.config.files import load_config, to_json
from sunformer.errors import UserError
from sunformer.jobs.prepare import prepare
from sunformer.jobs.train import train
from sunformer.parallel import mesh_arrays
from sunformer.parallel.regions import Region, Shard, loaded
from sunformer.training import snapshot
from tests.training.test_checksums import flip
from tests.training.test_mesh import on

PATIENCE = 500  # seconds
CUT = on(data=2, tensor=2, fsdp=True) | {"precision__policy": "bfloat16"}
LAYOUTS = {
    "fsdp and tensor": CUT | {"optimizer__ema_decay": 0.9, "train__frozen": "*/mlp/out/*"},
    "offload": on(data=3, sequence=2) | {"optimizer__offload": True},
    "whole tensors": on(data=3) | {"optimizer__name": "adafactor"},
    "local steps": on(data=4, chips=2) | {"optimizer__local_steps": 4},
    "exchange": on(data=2) | {"optimizer__collective": "examples.top_k:TopK"},
}


def random_arrays(trainer):
    """Returns a checkpoint's arrays for a trainer, with random elements."""
    rng = np.random.default_rng(0)
    shapes = trainer.state_shapes()
    zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    arrays = snapshot.to_arrays(trainer, jax.device_put(zeros, trainer.state_shardings(zeros)))
    return {k: (99 * rng.normal(size=x.shape)).astype(x.dtype) for k, x in arrays.items()}


def write_by_device(trainer, state, folder, monkeypatch):
    """Writes a state as if each device were a process."""
    for position in range(trainer.sharding.mesh.size):
        with monkeypatch.context() as patch:
            patch.setattr(trainer.sharding, "positions", [position])
            own = snapshot.to_shards(trainer, state, with_frozen=trainer.model_def.frozen)
        write_part(folder / str(position), own)
    return ShardReader.of_parts(folder, trainer.sharding.mesh.size)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_devices_shards_add_up_to_the_state(small_config, tmp_path, monkeypatch, layout):
    trainer = prepare(small_config(**LAYOUTS[layout], model__vocab_size=257)).trainer()
    arrays = random_arrays(trainer)
    reader = write_by_device(trainer, snapshot.from_arrays(trainer, arrays), tmp_path, monkeypatch)
    np.testing.assert_equal(reader.whole_arrays(), arrays)
    state = snapshot.from_arrays(trainer, reader.lazy_arrays())
    np.testing.assert_equal(snapshot.to_arrays(trainer, state), arrays)


@pytest.mark.parametrize("mesh", [on(data=3), on(data=2, tensor=2, fsdp=True)])
def test_validation_moves_only_the_average_and_with_fsdp_nothing(small_config, monkeypatch, mesh):
    trainer = prepare(small_config(**mesh, optimizer__ema_decay=0.9)).trainer()
    arrays = random_arrays(trainer)
    state = snapshot.from_arrays(trainer, arrays)
    gathered, whole = [], mesh_arrays.MeshArray.whole
    with monkeypatch.context() as patch:
        patch.setattr(mesh_arrays.MeshArray, "whole", lambda x: gathered.append(x) or whole(x))
        averaged = trainer._averaged(state)
    want = weights_in(arrays)
    assert len(gathered) == (0 if trainer.config.mesh.fsdp else len(want))
    got = snapshot.to_arrays(trainer, averaged)
    np.testing.assert_equal({name: got[f"weights/{name}"] for name in want}, want)


WHOLE = np.random.default_rng(0).normal(size=(40, 50)).astype(np.float32)
QUARTERS = [Region.whole(WHOLE.shape).part(n, 4) for n in range(4)]


@pytest.fixture
def quarters(tmp_path):
    for rank, region in enumerate(QUARTERS):
        write_part(tmp_path / str(rank), {"w": [Shard(region, region.cut(WHOLE))]})
    return tmp_path


def test_only_the_shards_that_are_needed_are_read_and_orbax_reads_them_too(quarters, monkeypatch):
    ranks, read = [], StoredShard.read
    monkeypatch.setattr(StoredShard, "read", lambda x, c: ranks.append(x.folder.name) or read(x, c))
    half = (
        ShardReader.of_parts(quarters, 4).lazy_arrays()["w"].read(Region.whole((40, 50)).part(1, 2))
    )
    np.testing.assert_array_equal(half, WHOLE[20:].ravel())
    assert ranks == ["2", "3"]
    by_orbax = ocp.PyTreeCheckpointer().restore(quarters / "1")
    np.testing.assert_equal(by_orbax, {"0": WHOLE[10:20].ravel()})


def test_each_flipped_bit_is_found_or_changes_nothing(quarters):
    rng, found = np.random.default_rng(1), 0
    files = sorted(x for x in quarters.rglob("*") if x.is_file())
    for path in files * 3:
        flip(path, bit := rng.integers(8 * path.stat().st_size))
        try:
            arrays = ShardReader.of_parts(quarters, 4).whole_arrays()
        except (ValueError, KeyError):
            found += 1
        else:
            np.testing.assert_equal(arrays, {"w": WHOLE}, f"{path} {bit}")
        flip(path, bit)
    assert found > len(files)
    with pytest.raises(ValueError, match="the shards of w do not add up"):
        ShardReader.of_parts(quarters, 3)


def test_what_one_process_wrote_opens_lazily_and_is_verified(tmp_path):
    arrays = {"weights/a/b": WHOLE, "count": np.array(7, np.int32)}
    checkpoints = Checkpoints(tmp_path)
    checkpoints.save(Checkpoint(1, arrays, {}), keep=1)
    checkpoints.finish(keep=1)
    np.testing.assert_equal(loaded(checkpoints.open(1).arrays), arrays)
    lazy = checkpoints.open(1).arrays["weights/a/b"]
    flip(largest_file(tmp_path), 8 * 4000)
    with pytest.raises(UserError, match="cannot read weights/a/b"):
        lazy.read(QUARTERS[0])


def largest_file(folder):
    return max((x for x in folder.rglob("d/*")), key=lambda x: x.stat().st_size)


def run_job(count, folder, config, workdir="run", launcher=Local, program=("-m", "sunformer")):
    """Trains in real processes, and returns their exit statuses and rank 1's log."""
    (folder / "settings.json").write_text(json.dumps(to_json(config)))
    flags = f"--config={folder}/settings.json", f"--workdir={workdir}", "--noprobe"
    attempt = Attempt.begin(folder / "logs", time.time())
    deadline = time.monotonic() + PATIENCE
    command = [sys.executable, *program, "train", *flags]
    with launcher(count).running(command, attempt) as job:
        while None in (statuses := job.exit_statuses()):
            assert time.monotonic() < deadline
            time.sleep(0.05)
    return statuses, attempt.file(1, "log").read_text()


# Rank 1 dies in the save of step 6, with its shards written, and rank 0's part whole.
KILLED_WHILE_SAVING = """
import os, signal, sys, time
from sunformer.checkpoints import shard_files
from sunformer.cli.main import main

write = shard_files.write_durably

def write_or_die(path, value):
    if path.match("6.*/shards/1/index.json"):
        while not (path.parents[1] / "0/index.json").exists():
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)
    write(path, value)

shard_files.write_durably = write_or_die
main(sys.argv[1:])
"""


@pytest.mark.processes
def test_a_killed_save_loses_nothing_and_any_job_goes_on(small_config, tmp_path, capfd):
    """Two processes resume on another mesh, past damage. Then one exports, and trains on."""
    workdir = tmp_path / "run"
    folder = workdir / "checkpoints"
    same = {"train__steps": 8, "checkpoint__every": 2, "checkpoint__keep": 4}
    same |= {"optimizer__ema_decay": 0.9, "model__vocab_size": 257, "train__eval_every": 0}
    first = small_config(**same, **on(data=2, fsdp=True))
    statuses, log = run_job(2, tmp_path, first, workdir, program=("-c", KILLED_WHILE_SAVING))
    assert statuses[1] == -signal.SIGKILL, log
    assert sorted(x.name for x in folder.iterdir()) == ["2", "4", "6.orbax-checkpoint-tmp"], log
    train(small_config(**same), tmp_path / "one")

    def assert_as_on_one_device(step):
        got, want = (Checkpoints(x).load(step).arrays for x in (workdir, tmp_path / "one"))
        assert got.keys() == want.keys()
        for name in want:
            np.testing.assert_allclose(got[name], want[name], rtol=1e-3, atol=2e-6, err_msg=name)

    assert_as_on_one_device(4)
    sizes = [sum(x.stat().st_size for x in part.rglob("d/*")) for part in folder.glob("4/shards/*")]
    assert len(sizes) == 2
    assert max(sizes) < 0.6 * sum(sizes)

    damaged = largest_file(folder / "4/shards/1")
    flip(damaged, 4 * damaged.stat().st_size)
    statuses, log = run_job(2, tmp_path, small_config(**same, **on(tensor=2)), workdir)
    assert statuses == [0, 0], log
    said = capfd.readouterr().err
    assert "Checkpoint 4 is damaged" in said
    assert "Resuming from step 2" in said
    assert not list(folder.glob("*tmp*"))
    assert_as_on_one_device(8)

    sunformer.export(workdir, format="hf", out=tmp_path / "hf")
    exported = ModelSource.from_hub(str(tmp_path / "hf")).weights()
    weights = weights_in(Checkpoints(workdir).load(8).arrays)
    np.testing.assert_equal({name: exported[name] for name in weights}, weights)
    scores = [sunformer.evaluate(x, text=first.data.path) for x in (workdir, tmp_path / "one")]
    assert scores[0]["loss"] == pytest.approx(scores[1]["loss"], rel=1e-4)

    for each in (workdir, tmp_path / "one"):
        train(small_config(**same | {"train__steps": 10}), each)
    assert_as_on_one_device(10)


@pytest.mark.processes
@pytest.mark.slow
@pytest.mark.full
@pytest.mark.parametrize("base", ["hub", "run"])
def test_adapters_go_from_one_process_to_three_and_back(small_config, text_file, tmp_path, base):
    """A hub model's frozen weights have only checksums, and a run's are stored, unrounded."""
    train(small_config(train__steps=1, model__family="llama"), tmp_path / "run")
    sunformer.export(tmp_path / "run", format="hf", out=tmp_path / "hub")
    settings = {"model.pretrained": str(tmp_path / base), "model.lora_rank": 2, "boost": "O1"}
    settings |= {"data.path": str(text_file), "model.seq_len": 16, "train.batch_size": 6}
    settings |= {"precision.frozen": "bfloat16", "train.eval_every": 0, "train.sample_tokens": 0}

    def config(steps, **more):
        return load_config("finetune", settings | {"train.steps": steps} | more)

    for steps in (2, 4, 6):
        want = train(config(steps), tmp_path / "one")
        if steps == 4:
            sharded = config(steps, **{"mesh.data": 3, "mesh.fsdp": True})
            statuses, log = run_job(3, tmp_path, sharded, tmp_path / "moved")
            assert statuses == [0, 0, 0], log
        else:
            train(config(steps), tmp_path / "moved")
        assert read_summary(tmp_path / "moved")["val_loss"] == pytest.approx(want["val_loss"], 1e-4)
    got, want = (Checkpoints(tmp_path / x).load(6).arrays for x in ("moved", "one"))
    name = "weights/blocks/0/mlp/out/kernel"
    np.testing.assert_equal(got.get(name), want.get(name))
    assert (name in got) == (base == "run")


@pytest.mark.processes
@pytest.mark.slow
def test_hosts_that_do_not_share_the_workdir_are_refused(small_config, tmp_path, capfd):
    class OwnFolders(Local):
        def prefix(self, slot):
            (own := tmp_path / f"host{slot}").mkdir()
            return ["sh", "-c", 'cd "$0" && exec "$@"', str(own)]

    statuses, log = run_job(2, tmp_path, small_config(), "run", OwnFolders)
    assert statuses == [2, 2]
    for said in (log, capfd.readouterr().err):
        assert "rank 1 cannot see or write rank 0's workdir" in said
    assert not list(tmp_path.glob("host*/*"))


@pytest.mark.processes
@pytest.mark.slow
@pytest.mark.full
def test_a_save_that_fails_in_one_process_ends_all_and_keeps_the_last(
    small_config, tmp_path, capfd
):
    class FullDisk(Local):
        def prefix(self, slot):
            return ["prlimit", "--fsize=12000"] if slot else []

    if not shutil.which("prlimit"):
        pytest.skip("needs prlimit, to make writes fail as on a full disk")
    train(small_config(checkpoint__keep=1), workdir := tmp_path / "run")
    longer = small_config(checkpoint__keep=1, train__steps=12)
    assert run_job(2, tmp_path, longer, workdir, FullDisk)[0] == [2, 2]
    assert f"could not save a checkpoint in {workdir}/checkpoints (rank 1" in capfd.readouterr().err
    assert Checkpoints(workdir).load_newest().step == 10


@pytest.mark.processes
@pytest.mark.slow
@pytest.mark.full
def test_the_experiment_runs_at_toy_size(tmp_path):
    command = [
        sys.executable,
        "-m",
        "experiments.schedulers.shards",
        "--toy",
        f"--out={tmp_path}/toy",
    ]
    subprocess.run(command, check=True)
    (results,) = json.loads((tmp_path / "toy.json").read_text())["results"].values()
    assert results["killed_while_saving"]
    assert results["resumed_steps"] == [1, 1]
    assert results["same_state"]
