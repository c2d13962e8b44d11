"""Whose folder a workdir is: another run's, the user's, or a model's."""

import errno
import fcntl
import os
import shutil
from pathlib import Path

import pytest

import sunformer
from sunformer import UserError
from sunformer.checkpoints.workdir import claim
from sunformer.jobs import resolve

STORED = Path(__file__).parents[1] / "training/stored"


def contents(folder):
    files = (x for x in folder.rglob("*") if x.is_file() and x.name != ".lock")
    return {x.relative_to(folder): x.read_bytes() for x in files}


def test_a_run_that_ends_while_another_reads_its_data_is_kept(small_config, tmp_path, monkeypatch):
    prepare = resolve.prepare

    def slowly(*arguments):
        shutil.copytree(STORED / "version3", tmp_path / "run")
        return prepare(*arguments)

    monkeypatch.setattr(resolve, "prepare", slowly)
    with pytest.raises(UserError, match="another run began"):
        sunformer.train(small_config(), tmp_path / "run")
    assert contents(tmp_path / "run") == contents(STORED / "version3")


@pytest.mark.parametrize(
    "names",
    [
        ["config.json", "checkpoints/last.pt"],
        ["config.json", ".lock"],
        ["checkpoints/1/weights.pt"],
        ["profile/notes.txt"],
    ],
)
def test_a_folder_of_the_users_is_refused(small_config, tmp_path, names):
    for name in names:
        path = tmp_path / "mine" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text('{"model": {"layers": 2}}')
    before = contents(tmp_path / "mine")
    with pytest.raises(UserError, match="is not a run"):
        sunformer.train(small_config(), tmp_path / "mine")
    assert contents(tmp_path / "mine") == before


def test_a_models_folder_may_have_checkpoints_of_its_own(tmp_path):
    folder = shutil.copytree(STORED / "export1", tmp_path / "model")
    (folder / "checkpoints/500").mkdir(parents=True)
    assert sunformer.load_model(folder).task.name == "next_token"


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK])
def no_locks(request, monkeypatch):
    def flock(*_):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(fcntl, "flock", flock)


@pytest.mark.usefixtures("no_locks")
def test_a_file_system_without_locks_still_keeps_a_second_run_out(tmp_path):
    with claim(tmp_path), pytest.raises(UserError, match="another run"), claim(tmp_path):
        pass
    with claim(tmp_path):
        pass


@pytest.mark.usefixtures("no_locks")
def test_the_lease_of_a_killed_run_runs_out(tmp_path, monkeypatch):
    monkeypatch.setattr("sunformer.checkpoints.locks._LEASE_SECONDS", 0.05)
    monkeypatch.setattr("sunformer.checkpoints.locks._HEARTBEAT_SECONDS", 0.01)
    (tmp_path / ".lock.1").write_text("17")
    with claim(tmp_path):
        assert (tmp_path / ".lock.2").exists()
