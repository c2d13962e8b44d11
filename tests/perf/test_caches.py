"""The cache folder is the user's alone, and what is damaged or foreign in it is not used."""

import os
import shutil
import stat
import types

import jax
import numpy as np
import pytest

from sunformer import files
from sunformer.inference.executables import CachedExecutable
from sunformer.perf import caches, disk_cache, weight_cache

ARRAYS = {"x": np.arange(1.0, 5000)}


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


def run_program(traces):
    """Runs a kept program as a new process would, and notes whether it had to be traced."""

    def make():
        traces.append(1)
        return lambda weights, x: weights + x

    assert CachedExecutable(make, np.ones(2), "sum", donates=False)(np.ones(2)).tolist() == [2, 2]


def moved(root, monkeypatch):
    """The same cache under a path that this process has not looked at yet."""
    (home := root.parent / "again").mkdir()
    monkeypatch.setenv("XDG_CACHE_HOME", str(home))
    return root.rename(home / "sunformer")


def test_cached_weights_and_programs_are_the_users_alone(root):
    weight_cache.cached_arrays([], "key", lambda: ARRAYS)
    run_program([])
    entries = list(root.rglob("*"))
    assert sorted(mode(x) for x in entries if x.is_file()) == [0o600, 0o600]
    assert {mode(x) for x in entries if x.is_dir()} == {0o700}


@pytest.mark.parametrize("at", [0, 8192, -4096])
def test_zeros_in_cached_weights_are_found_and_the_entry_is_made_again(root, at):
    weight_cache.cached_arrays([], "key", lambda: ARRAYS)
    (path,) = root.glob("weights/*")
    with path.open("r+b") as file:
        file.seek(at, os.SEEK_END if at < 0 else os.SEEK_SET)
        file.write(bytes(4096))
    np.testing.assert_equal(weight_cache.cached_arrays([], "key", lambda: ARRAYS), ARRAYS)
    np.testing.assert_equal(weight_cache.cached_arrays([], "key", dict), ARRAYS)


@pytest.mark.parametrize("opened", ["compiled/*/*", "compiled/*", "compiled", ".."])
def test_a_program_that_others_could_have_written_is_not_loaded(root, monkeypatch, opened):
    traces = []
    run_program(traces)
    next(moved(root, monkeypatch).glob(opened)).chmod(0o777)
    run_program(traces)
    assert len(traces) == 2


def test_jax_is_given_no_folder_that_others_can_swap(root):
    root.parent.chmod(0o777)
    assert caches.compiled_folder() is None


def test_a_rank_keeps_no_program_in_a_folder_that_others_can_write(tmp_path, monkeypatch):
    lowered = jax.jit(lambda x: x + 1).lower(np.ones(2))
    values = jax.config.values | {"jax_compilation_cache_dir": str(tmp_path)}
    second = {"config": types.SimpleNamespace(values=values), "process_index": lambda: 1}
    monkeypatch.setattr(caches, "jax", types.SimpleNamespace(**vars(jax) | second))
    for access, count in [(0o777, 0), (0o755, 1)]:
        tmp_path.chmod(access)
        caches.compile_for_this_rank(lowered, jax.devices()[:1])
        assert len(list(tmp_path.iterdir())) == count


def test_a_read_only_cache_is_read(root, monkeypatch):
    traces = []
    run_program(traces)
    weight_cache.cached_arrays([], "key", lambda: ARRAYS)
    moved(root, monkeypatch)
    monkeypatch.setattr(os, "access", lambda *_: False)  # modes would not stop root
    run_program(traces)
    assert len(traces) == 1
    np.testing.assert_equal(weight_cache.cached_arrays([], "key", dict), ARRAYS)


def test_a_full_cache_is_read_and_not_written(root, monkeypatch):
    settings = {"jax_compilation_cache_dir": None}
    config = types.SimpleNamespace(values=settings, update=settings.__setitem__)
    monkeypatch.setattr(caches, "jax", types.SimpleNamespace(config=config))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=0))
    caches.enable_compilation_cache()
    assert settings["jax_compilation_cache_dir"].startswith(str(root))
    assert settings["jax_persistent_cache_min_compile_time_secs"] == np.inf
    np.testing.assert_equal(weight_cache.cached_arrays([], "key", lambda: ARRAYS), ARRAYS)
    assert not list(root.glob("weights/*"))


def test_cached_weights_are_aligned_so_that_xla_does_not_copy_them(root):
    odd = {"a": np.ones(3, np.int8), "b": np.ones((5, 7), np.float32)}
    for x in weight_cache.cached_arrays([], "key", lambda: odd).values():
        assert not x.flags.writeable
        assert jax.device_put(x, may_alias=True).unsafe_buffer_pointer() == x.ctypes.data


def test_eviction_takes_the_least_recently_used_and_empty_files(tmp_path):
    for age, name in enumerate(["new", "old", "read"], start=1):
        disk_cache.store(tmp_path / name, [bytes(96)])
        os.utime(tmp_path / name, (0, 100 - age))
    (tmp_path / "empty").touch()
    assert disk_cache.load(tmp_path / "read") == bytes(96)
    disk_cache.evict(tmp_path, 200)
    assert sorted(x.name for x in tmp_path.iterdir()) == ["new", "read"]
    disk_cache.evict(tmp_path, 0, in_use_seconds=600)
    assert [x.name for x in tmp_path.iterdir()] == ["read"]
