"""Compiled programs that a later process loads whole. JAX's own cache would have it trace them."""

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
from sunformer.perf.cache_keys import code_version, digest
from sunformer.perf.caches import cached_executable, compiled_folder
from sunformer.perf.machine import core_count
from sunformer.trees import Function, Tree

_SETTINGS = "jax_enable_x64", "jax_default_matmul_precision", "jax_disable_most_optimizations"

# JAX 0.12 has this object in each array's type, and compares it by identity. With a copy of it, the
# results of a loaded program would be of no other array's type.
copyreg.pickle(type(Layout.AUTO), lambda _: (getattr, (Layout, "AUTO")))


def _dump(compiled: Compiled) -> bytes:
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
    """`make()` gives a function of some weights and other arguments.

    `key` must decide all that it computes, and the weights' shapes. Without one, nothing is kept.
    Arguments that are Python integers are static.
    """

    def __init__(
        self, make: Callable[[], Function], weights: Tree, key: object | None, donates: bool
    ) -> None:
        """If it `donates`, the first argument's memory is used for the results."""
        self._make, self._weights, self._key, self._donates = make, weights, key, donates
        self._loaded: dict[Hashable, Compiled] = {}
        self._lock = threading.Lock()

    def __call__(self, *arguments: Tree) -> Tree:
        leaves, tree = jax.tree.flatten(arguments)
        form = tree, tuple(x if type(x) is int else (x.shape, x.dtype) for x in leaves)
        with self._lock:
            if form not in self._loaded:
                self._loaded[form] = self._program(str(form), arguments)
                release_freed_memory()
        return self._loaded[form](self._weights, *(x for x in arguments if type(x) is not int))

    def _program(self, form: str, arguments: tuple[Tree, ...]) -> Compiled:
        if path := self._path(form):
            return cached_executable(path, lambda: self._compile_afresh(arguments), _dump, _load)
        return self._lowered(arguments, "run").compile()

    def _compile_afresh(self, arguments: tuple[Tree, ...]) -> Compiled:
        """Compiles under a name that JAX's cache has never seen, and removes its copy from there.

        A program from that cache would lose its machine code when it was stored again. Turning the
        cache off would do so for every thread.
        """
        name = f"kept_{os.urandom(8).hex()}"
        compiled = self._lowered(arguments, name).compile()
        if folder := jax.config.values["jax_compilation_cache_dir"]:
            with contextlib.suppress(OSError):
                for path in Path(folder).glob(f"jit_{name}-*"):
                    path.unlink()
        return compiled

    def _lowered(self, arguments: tuple[Tree, ...], name: str) -> Lowered:
        """The name is part of its key in JAX's cache."""
        function = self._make()
        function.__name__ = name
        static = [n for n, x in enumerate(arguments, start=1) if type(x) is int]
        jitted = jax.jit(function, static_argnums=static, donate_argnums=[1] * self._donates)
        return jitted.lower(self._weights, *arguments)

    def _path(self, form: str) -> Path | None:
        is_on = self._key is not None and jax.config.values["jax_enable_compilation_cache"]
        if not (is_on and jax.default_backend() == "cpu" and (folder := compiled_folder())):
            return None
        versions = code_version(), jax.__version__, jaxlib.version.__version__
        kernels = native.library() and native.instruction_set(), core_count()
        settings = [jax.config.values[name] for name in _SETTINGS], os.environ.get("XLA_FLAGS")
        return folder / f"program-{digest([self._key, form, versions, kernels, settings])}"
