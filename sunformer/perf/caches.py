"""What is kept between runs on one kind of processor: compiled programs, and tuning results."""

import contextlib
import functools
import importlib.metadata
import json
import logging
import os
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path

import jax
from jax.experimental import serialize_executable
from jax.stages import Compiled

from sunformer.files import JsonObject, cache_folder, replacing, write_atomically
from sunformer.perf.keys import digest
from sunformer.perf.machine import core_count, processor_features, processor_name

FORMAT_VERSION = 1
_MOST_COMPILED_BYTES = 1 << 30
log = logging.getLogger("sunformer")


def compiled_folder() -> Path | None:
    """None if it cannot be written. Machines with one home folder must not share machine code."""
    return _made(cache_folder() / "compiled" / digest([processor_name(), processor_features()]))


@functools.cache
def _made(folder: Path) -> Path | None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return None
    prune(folder, _MOST_COMPILED_BYTES)  # JAX's own limit fails for good after a broken write
    return folder if os.access(folder, os.W_OK) else None


def keep_compiled_programs() -> None:
    """Turns on JAX's persistent cache, unless the user has given it a folder already."""
    if not jax.config.values["jax_compilation_cache_dir"] and (folder := compiled_folder()):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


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
    if "python_cpu_callback" in (program := lowered.as_text()):  # which holds an address
        return lowered.compile()
    places = [jax.process_index(), jax.process_count(), [x.id for x in devices]]
    machine = [processor_name(), processor_features(), core_count(), os.environ.get("XLA_FLAGS")]
    versions = [importlib.metadata.version(name) for name in ("jax", "jaxlib")]
    path = Path(folder, f"rank-{digest([program, places, machine, versions])}")
    trees = lowered.in_tree, lowered.out_tree
    return kept(
        path,
        lowered.compile,
        dump=lambda compiled: serialize_executable.serialize(compiled)[0],
        load=lambda x: serialize_executable.deserialize_and_load(
            x, *trees, execution_devices=devices
        ),
    )


def kept(
    path: Path,
    make: Callable[[], Compiled],
    dump: Callable[[Compiled], bytes],
    load: Callable[[bytes], Compiled],
) -> Compiled:
    """The program at `path`. If that is absent or damaged, a new one, which is stored there."""
    with contextlib.suppress(OSError, zlib.error):
        return load(zlib.decompress(path.read_bytes()))
    compiled = make()
    with contextlib.suppress(OSError, NotImplementedError):
        stored = zlib.compress(dump(compiled), 1)
        with replacing(path, binary=True) as file:
            file.write(stored)
    return compiled


class TuningEntry:
    """The winners for one problem, on this processor and these versions, in a file of their own."""

    def __init__(self, problem: Mapping[str, object]) -> None:
        versions = {name: importlib.metadata.version(name) for name in ("sunformer", "jaxlib")}
        self.key = {"processor": processor_name(), "versions": versions, **problem}
        self.path: Path = cache_folder() / "tuning" / f"{digest(self.key)}.json"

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
            self.path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self.path, json.dumps(stored, indent=2) + "\n")
        except OSError as error:
            log.warning("Could not write the tuning cache %s: %s", self.path, error.strerror)
