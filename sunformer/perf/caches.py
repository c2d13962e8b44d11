"""The caches that belong to one kind of processor: compiled programs, and tuning results."""

import contextlib
import functools
import grp
import importlib.metadata
import json
import logging
import math
import os
import pwd
import shutil
import stat
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path

import jax
from jax.experimental import serialize_executable
from jax.stages import Compiled

from sunformer.files import JsonObject, cache_folder, others_can_write, write_atomically
from sunformer.perf import disk_cache
from sunformer.perf.cache_keys import digest
from sunformer.perf.machine import core_count, processor_features, processor_name

_MOST_COMPILED_BYTES = 1 << 30
_MOST_TUNING_BYTES = 16 << 20
log = logging.getLogger("sunformer")


def compiled_folder() -> Path | None:
    """Returns the folder of this processor's programs, or None if others could change them.

    It may be read-only. Machines with one home folder must not share machine code.
    """
    return _trusted(cache_folder("compiled") / digest([processor_name(), processor_features()]))


@functools.cache
def _trusted(folder: Path) -> Path | None:
    """Prepares a folder of programs, once a process. Returns None if it cannot be trusted."""
    for path in (folder.parent, folder):
        with contextlib.suppress(OSError):
            path.mkdir(0o700, exist_ok=True)
            _close_to_others(path)
    if not os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir raises if it may not look)
        return None
    if exposed := _writable_by_others(folder):
        log.warning(
            "Compiled programs are not cached, since other users can write to %s; run `chmod go-w` "
            "on it, or set XDG_CACHE_HOME to a folder of your own",
            exposed,
        )
        return None
    # JAX's own limit fails for good after a broken write.
    disk_cache.evict(folder, _MOST_COMPILED_BYTES)
    return folder


def _close_to_others(folder: Path) -> None:
    """Narrows a wide folder of ours to 0700, and removes what others could have put in it."""
    status = folder.lstat()
    if folder.is_symlink() or status.st_uid != os.geteuid() or not status.st_mode & 0o077:
        return
    folder.chmod(status.st_mode & 0o755)
    try:
        for path in folder.iterdir():
            is_folder = stat.S_ISDIR(path.lstat().st_mode)
            if is_folder and others_can_write(status):
                shutil.rmtree(path)
            elif not is_folder and (others_can_write(status) or others_can_write(path.lstat())):
                path.unlink()
    except OSError:
        folder.chmod(status.st_mode)  # so that no later run trusts it
        raise
    folder.chmod(status.st_mode & 0o700)


def _writable_by_others(folder: Path) -> Path | None:
    """Returns a folder through which another user could change or swap this one, if any."""
    if others_can_write(folder.stat()):
        return folder
    for parent in dict.fromkeys([*folder.absolute().parents, *folder.resolve().parents]):
        status = parent.stat()
        if status.st_uid not in (os.geteuid(), 0):
            return parent
        if status.st_mode & stat.S_ISVTX:  # as in /tmp, where only its owner can move an entry
            continue
        if status.st_mode & stat.S_IWOTH:
            return parent
        if status.st_mode & stat.S_IWGRP and not _is_personal_group(status.st_gid):
            return parent
    return None


def _is_personal_group(number: int) -> bool:
    """Returns whether a group is this user's alone, as on systems whose default umask is 002."""
    try:
        group = grp.getgrgid(number)
        user = pwd.getpwuid(os.geteuid())
    except KeyError:
        return False
    return group.gr_name == user.pw_name and set(group.gr_mem) <= {user.pw_name}


def enable_compilation_cache() -> None:
    """Turns on JAX's persistent cache, unless the user has given it a folder already.

    A full or read-only folder is only read.
    """
    if not jax.config.values["jax_compilation_cache_dir"] and (folder := compiled_folder()):
        least_seconds = 0.2 if disk_cache.has_room(folder) else math.inf
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", least_seconds)


def compile_for_this_rank(lowered: jax.stages.Lowered, devices: list[jax.Device]) -> Compiled:
    """Compiles a program, with a cache entry for each rank but the first.

    JAX caches only the first process's programs, and on a CPU the others cannot use those.
    """
    folder = jax.config.values["jax_compilation_cache_dir"]
    is_on = folder and jax.config.values["jax_enable_compilation_cache"] and Path(folder).is_dir()
    if not (is_on and jax.process_index() and jax.default_backend() == "cpu"):
        return lowered.compile()
    if _writable_by_others(Path(folder)):  # the user may have chosen it
        return lowered.compile()
    program = lowered.as_text()
    if "python_cpu_callback" in program:  # which holds an address
        return lowered.compile()
    ranks = [jax.process_index(), jax.process_count(), [x.id for x in devices]]
    machine = [processor_name(), processor_features(), core_count(), os.environ.get("XLA_FLAGS")]
    versions = [importlib.metadata.version(name) for name in ("jax", "jaxlib")]
    path = Path(folder, f"rank-{disk_cache.entry_name([program, ranks, machine, versions])}")
    trees = lowered.in_tree, lowered.out_tree
    return cached_executable(
        path,
        lowered.compile,
        dump=lambda compiled: serialize_executable.serialize(compiled)[0],
        load=lambda x: serialize_executable.deserialize_and_load(
            x, *trees, execution_devices=devices
        ),
    )


def cached_executable(
    path: Path,
    make: Callable[[], Compiled],
    dump: Callable[[Compiled], bytes],
    load: Callable[[bytes], Compiled],
) -> Compiled:
    """Loads the program at `path`, or makes and stores one.

    Loading runs code, so a file that others can write is passed over, as a damaged one is.
    """
    if content := disk_cache.load(path):
        return load(zlib.decompress(content))
    compiled = make()
    with contextlib.suppress(OSError, NotImplementedError):
        disk_cache.store(path, [zlib.compress(dump(compiled), 1)])
    return compiled


class TuningEntry:
    """A JSON file with the autotuner's winners for one problem, processor and software."""

    def __init__(self, problem: Mapping[str, object]) -> None:
        jaxlib = importlib.metadata.version("jaxlib")
        self.key = {"processor": processor_name(), "jaxlib": jaxlib, **problem}
        self.path: Path = cache_folder("tuning") / f"{disk_cache.entry_name(self.key)}.json"

    def read(self, check: Callable[[JsonObject], None]) -> JsonObject | None:
        """Returns the winners, or None if they are missing, or `check` raises ValueError."""
        try:
            stored = json.loads(self.path.read_bytes())
            if not isinstance(stored["choices"], dict):
                raise ValueError("it is not in a known format")
            check(stored["choices"])
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            log.warning("Ignoring the damaged tuning cache %s (%s); tune again", self.path, error)
            return None
        return stored["choices"]

    def write(self, choices: Mapping[str, object]) -> None:
        stored = {"key": self.key, "choices": choices}
        disk_cache.evict(self.path.parent, _MOST_TUNING_BYTES)
        try:
            write_atomically(self.path, json.dumps(stored, indent=2) + "\n", private=True)
        except OSError as error:
            log.warning("Could not write the tuning cache %s: %s", self.path, error.strerror)
