"""Compiled programs that a later process loads whole. JAX's own cache would have it trace them."""

import contextlib
import math
import os
import pickle
import zlib
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path

import jax
import jaxlib.version
from jax.experimental import serialize_executable
from jax.stages import Compiled, Lowered

from sunformer.files import replacing
from sunformer.ops import native
from sunformer.ops.dispatch import Function
from sunformer.perf.allocator import release_freed_memory
from sunformer.perf.caches import compiled_folder
from sunformer.perf.keys import code_version, digest
from sunformer.perf.machine import core_count
from sunformer.trees import Tree

_SETTINGS = "jax_enable_x64", "jax_default_matmul_precision", "jax_disable_most_optimizations"


@contextlib.contextmanager
def _outside_jaxs_cache() -> Iterator[None]:
    """A program that came from there would lose its machine code when it was stored again."""
    usual = jax.config.values[setting := "jax_persistent_cache_min_compile_time_secs"]
    jax.config.update(setting, math.inf)
    try:
        yield
    finally:
        jax.config.update(setting, usual)


class KeptProgram:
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

    def __call__(self, *arguments: Tree) -> Tree:
        leaves, tree = jax.tree.flatten(arguments)
        form = tree, tuple(x if type(x) is int else (x.shape, x.dtype) for x in leaves)
        if form not in self._loaded:
            self._loaded[form] = self._load(str(form), arguments)
            release_freed_memory()
        return self._loaded[form](self._weights, *(x for x in arguments if type(x) is not int))

    def _load(self, form: str, arguments: tuple[Tree, ...]) -> Compiled:
        path, devices = self._path(form), jax.local_devices()[:1]
        if path:
            with contextlib.suppress(OSError, zlib.error):  # absent, or damaged
                handlers, code, inputs, outputs = pickle.loads(zlib.decompress(path.read_bytes()))
                for symbol in handlers:
                    native.target(symbol)
                return serialize_executable.deserialize_and_load(
                    code, inputs, outputs, execution_devices=devices
                )
        if not path:
            return self._lowered(arguments, "run").compile()
        with _outside_jaxs_cache():
            compiled = self._lowered(arguments, "kept").compile()
        with contextlib.suppress(OSError, NotImplementedError):
            stored = [native.registered, *serialize_executable.serialize(compiled)]
            with replacing(path, binary=True) as file:
                file.write(zlib.compress(pickle.dumps(stored), 1))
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
