"""What is kept between runs on one kind of processor: compiled programs, and tuning results."""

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

from sunformer.files import JsonObject, cache_folder, others_can_write, replacing, write_atomically
from sunformer.perf.cache_keys import digest
from sunformer.perf.machine import core_count, processor_features, processor_name

FORMAT_VERSION = 1
_MOST_COMPILED_BYTES = 1 << 30
_SPARE_BYTES = 16 << 20
log = logging.getLogger("sunformer")


def compiled_folder() -> Path | None:
    """Returns the folder of this processor's programs, or None if others could change them.

    It may be read-only. Machines with one home folder must not share machine code.
    """
    return _checked(cache_folder("compiled") / digest([processor_name(), processor_features()]))


@functools.cache
def _checked(folder: Path) -> Path | None:
    for own in (folder.parent, folder):
        with contextlib.suppress(OSError):
            own.mkdir(0o700, exist_ok=True)
            _close(own)
    if not os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir raises if it may not look)
        return None
    if exposed := _writable_by_others(folder):
        log.warning(
            "Compiled programs are not cached, since other users can write to %s; run `chmod go-w` "
            "on it, or set XDG_CACHE_HOME to a folder of your own",
            exposed,
        )
        return None
    prune(folder, _MOST_COMPILED_BYTES)  # JAX's own limit fails for good after a broken write
    return folder


def _close(folder: Path) -> None:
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
    """Whether it is this user's alone, as on systems whose default umask is 002."""
    try:
        group = grp.getgrgid(number)
        user = pwd.getpwuid(os.geteuid())
    except KeyError:
        return False
    return group.gr_name == user.pw_name and set(group.gr_mem) <= {user.pw_name}


def has_room(folder: Path, size: int = 0) -> bool:
    """Whether `size` bytes can be written there, with some space left for the user's own files."""
    return os.access(folder, os.W_OK) and shutil.disk_usage(folder).free >= size + _SPARE_BYTES


def enable_compilation_cache() -> None:
    """Turns on JAX's persistent cache, unless the user has given it a folder already.

    A full or read-only folder is only read.
    """
    if not jax.config.values["jax_compilation_cache_dir"] and (folder := compiled_folder()):
        least_seconds = 0.2 if has_room(folder) else math.inf
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", least_seconds)


def prune(folder: Path, most_bytes: int) -> None:
    """Removes the oldest files, and any that are empty."""
    with contextlib.suppress(OSError):  # another run may be pruning too
        total, entries = 0, {path: path.stat() for path in folder.iterdir()}
        for path in sorted(entries, key=lambda path: -entries[path].st_mtime):
            total += entries[path].st_size
            if total > most_bytes or not entries[path].st_size:
                path.unlink()


def compile_for_this_rank(lowered: jax.stages.Lowered, devices: list[jax.Device]) -> Compiled:
    """JAX caches only the first process's programs, and on a CPU the others cannot use those."""
    folder = jax.config.values["jax_compilation_cache_dir"]
    is_on = folder and jax.config.values["jax_enable_compilation_cache"] and Path(folder).is_dir()
    if not (is_on and jax.process_index() and jax.default_backend() == "cpu"):
        return lowered.compile()
    if _writable_by_others(Path(folder)):  # the user may have chosen it
        return lowered.compile()
    if "python_cpu_callback" in (program := lowered.as_text()):  # which holds an address
        return lowered.compile()
    places = [jax.process_index(), jax.process_count(), [x.id for x in devices]]
    machine = [processor_name(), processor_features(), core_count(), os.environ.get("XLA_FLAGS")]
    versions = [importlib.metadata.version(name) for name in ("jax", "jaxlib")]
    path = Path(folder, f"rank-{digest([program, places, machine, versions])}")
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
    with contextlib.suppress(OSError, zlib.error), path.open("rb") as entry:
        if not others_can_write(os.fstat(entry.fileno())):
            return load(zlib.decompress(entry.read()))
    compiled = make()
    with contextlib.suppress(OSError, NotImplementedError):
        stored = zlib.compress(dump(compiled), 1)
        with replacing(path, binary=True, private=True) as file:
            file.write(stored)
    return compiled


class TuningEntry:
    """The winners for one problem, on this processor and these versions, in a file of their own."""

    def __init__(self, problem: Mapping[str, object]) -> None:
        versions = {name: importlib.metadata.version(name) for name in ("sunformer", "jaxlib")}
        self.key = {"processor": processor_name(), "versions": versions, **problem}
        self.path: Path = cache_folder("tuning") / f"{digest(self.key)}.json"

    def read(self, check: Callable[[JsonObject], None]) -> JsonObject | None:
        """None if there is no entry, or if it is damaged. `check` raises ValueError if so."""
        try:
            stored = json.loads(self.path.read_bytes())
            if stored["format_version"] != FORMAT_VERSION or not isinstance(
                stored["choices"], dict
            ):
                raise ValueError("it is not in a known format")
            check(stored["choices"])
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            log.warning("Ignoring the damaged tuning cache %s (%s); tune again", self.path, error)
            return None
        return stored["choices"]

    def write(self, choices: Mapping[str, object]) -> None:
        stored = {"format_version": FORMAT_VERSION, "key": self.key, "choices": choices}
        try:
            write_atomically(self.path, json.dumps(stored, indent=2) + "\n", private=True)
        except OSError as error:
            log.warning("Could not write the tuning cache %s: %s", self.path, error.strerror)
