"""The executable cache: compiled programs, pickled so that a later process loads them whole.

JAX's own compilation cache is keyed by the lowered program, so each start would import the layers
and trace them. With only that, a warm `generate` of DistilGPT2 took 5.2 s of processor time in int8
and 5.3 s in float32, against 2.9 s and 3.2 s. These are medians of three, on a busy AMD EPYC.
"""

import contextlib
import copyreg
import os
import pickle
import threading
from collections.abc import Callable, Hashable
from pathlib import Path

import jax
import jaxlib.version
from jax.experimental import serialize_executable
from jax.experimental.layout import Layout
from jax.stages import Compiled, Lowered

from sunformer.ops import native
from sunformer.perf.allocator import release_freed_memory
from sunformer.perf.caches import cached_executable, compiled_folder
from sunformer.perf.disk_cache import entry_name
from sunformer.perf.machine import core_count
from sunformer.trees import Function, Tree

_SETTINGS = "jax_enable_x64", "jax_default_matmul_precision", "jax_disable_most_optimizations"

# JAX 0.12 has this object in each array's type, and compares it by identity. With a copy of it, the
# results of a loaded program would be of no other array's type.
copyreg.pickle(type(Layout.AUTO), lambda _: (getattr, (Layout, "AUTO")))


def _dump(compiled: Compiled) -> bytes:
    """Serializes a program, with the names of the FFI handlers that it may call."""
    return pickle.dumps([native.registered, *serialize_executable.serialize(compiled)])


def _load(stored: bytes) -> Compiled:
    handlers, code, inputs, outputs = pickle.loads(stored)
    for symbol in handlers:
        native.target(symbol)
    devices = jax.local_devices()[:1]
    return serialize_executable.deserialize_and_load(
        code, inputs, outputs, execution_devices=devices
    )


class CachedExecutable:
    """A jitted `function(weights, *arguments)`, whose executables are cached on disk by shape.

    `make()` returns that function, and is called only to compile it. `key` must decide all that it
    computes, and the weights' shapes; with None, nothing goes to disk. Arguments that are Python
    integers are static. If it `donates`, the first argument's memory is used for the results.
    """

    def __init__(
        self, make: Callable[[], Function], weights: Tree, key: object | None, donates: bool
    ) -> None:
        self._make = make
        self._weights = weights
        self._key = key
        self._donates = donates
        self._loaded: dict[Hashable, Compiled] = {}
        self._lock = threading.Lock()

    def __call__(self, *arguments: Tree) -> Tree:
        leaves, tree = jax.tree.flatten(arguments)
        signature = tree, tuple(x if type(x) is int else (x.shape, x.dtype) for x in leaves)
        with self._lock:
            if signature not in self._loaded:
                self._loaded[signature] = self._load_or_compile(str(signature), arguments)
                release_freed_memory()
        dynamic = [x for x in arguments if type(x) is not int]
        return self._loaded[signature](self._weights, *dynamic)

    def _load_or_compile(self, signature: str, arguments: tuple[Tree, ...]) -> Compiled:
        if path := self._path(signature):
            return cached_executable(path, lambda: self._compile_afresh(arguments), _dump, _load)
        return self._lower(arguments, "run").compile()

    def _compile_afresh(self, arguments: tuple[Tree, ...]) -> Compiled:
        """Compiles under a name that JAX's cache has never seen, and removes its copy from there.

        A program from that cache would lose its machine code when it was stored again. Turning the
        cache off would do so for every thread.
        """
        name = f"kept_{os.urandom(8).hex()}"
        compiled = self._lower(arguments, name).compile()
        if folder := jax.config.values["jax_compilation_cache_dir"]:
            with contextlib.suppress(OSError):
                for path in Path(folder).glob(f"jit_{name}-*"):
                    path.unlink()
        return compiled

    def _lower(self, arguments: tuple[Tree, ...], name: str) -> Lowered:
        """Traces and lowers the function under `name`, which is part of its key in JAX's cache."""
        function = self._make()
        function.__name__ = name
        static = [n for n, x in enumerate(arguments, start=1) if type(x) is int]
        donated = [1] if self._donates else []
        jitted = jax.jit(function, static_argnums=static, donate_argnums=donated)
        return jitted.lower(self._weights, *arguments)

    def _path(self, signature: str) -> Path | None:
        """Returns the cache entry for these argument shapes, or None if it is not to be cached."""
        is_on = self._key is not None and jax.config.values["jax_enable_compilation_cache"]
        folder = compiled_folder() if is_on and jax.default_backend() == "cpu" else None
        if folder is None:
            return None
        versions = jax.__version__, jaxlib.version.__version__
        kernels = native.library() and native.instruction_set(), core_count()
        settings = [jax.config.values[name] for name in _SETTINGS], os.environ.get("XLA_FLAGS")
        return folder / f"program-{entry_name([self._key, signature, versions, kernels, settings])}"
