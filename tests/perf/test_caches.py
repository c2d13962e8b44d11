"""The cache folder is the user's alone, and what is damaged or foreign in it is not used."""

import os
import stat

import pytest

from sunformer import files


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "sunformer"


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("before", [None, 0o755, 0o777])
def test_the_cache_folder_is_closed_to_others(root, before):
    if before:
        root.mkdir()
        root.chmod(before)
    assert files.cache_folder() == root
    assert root.is_dir()
    assert mode(root) == 0o700


def test_another_users_cache_folder_is_not_used(root, monkeypatch):
    root.mkdir()
    root.chmod(0o777)
    monkeypatch.setattr(os, "geteuid", lambda: root.stat().st_uid + 1)
    assert files.cache_folder() != root
    assert mode(files.cache_folder()) == 0o700


def test_two_writers_with_one_pid_do_not_mix(tmp_path):
    path = tmp_path / "entry"
    with files.replacing(path) as first:
        first.write("first")
        files.write_atomically(path, "the second, which is longer")
    assert path.read_text() == "first"
    assert list(tmp_path.iterdir()) == [path]
