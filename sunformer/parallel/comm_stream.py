"""A communication stream for CPUs, which overlaps collectives with compute.

An accelerator's scheduler does so by itself. Gloo's collectives block the thread that XLA runs them
on. So each is put behind a call that ends on a spare thread, where XLA then goes on, while the
first thread goes on with the compute.

XLA also gives a dead array's memory to the next one, which would make the compute wait for the
collective that used it last. So the stream's arrays are kept alive until `wait`. All of this
changes when things run, and no result.
"""

import contextlib
import contextvars
import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp

from sunformer.ops import native
from sunformer.perf.machine import THREADS, core_count
from sunformer.trees import Tree


@dataclasses.dataclass
class _Stream:
    last: list[jax.Array] = dataclasses.field(default_factory=list)  # its latest results
    alive: list[jax.Array] = dataclasses.field(default_factory=list)
    tracing: bool = False  # inside a function given to `launch`


_STREAM = contextvars.ContextVar[_Stream | None]("communication_stream", default=None)


def start_with_spare_thread() -> None:
    """Starts JAX with one thread more than the cores, which our kernels leave alone."""
    if not (library := native.library()):
        return
    before = os.environ.get(THREADS)
    os.environ[THREADS] = str(core_count() + 1)
    jax.devices()
    del os.environ[THREADS]
    if before:
        os.environ[THREADS] = before
    library.SunformerSpareThreads(1)


@contextlib.contextmanager
def opened() -> Iterator[None]:
    """Opens the stream while a step is traced. Outside it, everything below runs in line."""
    token = _STREAM.set(_Stream() if native.is_in_use() else None)
    try:
        yield
    finally:
        _STREAM.reset(token)


def launch(function: Callable[[Tree], Tree], tree: Tree) -> Tree:
    """Runs `function(tree)` on the stream, after all that was launched before."""
    stream = _STREAM.get()
    if not stream or not jax.tree.leaves(tree):
        return function(tree)
    forked = _in_place("SunformerFork", tree, stream.last)
    stream.tracing = True
    result = keep_alive(function(keep_alive(forked)))
    stream.tracing = False
    stream.last = jax.tree.leaves(result)
    return result


def to_compute_thread(x: jax.Array) -> jax.Array:
    """Moves the users of a result of `launch` off the stream's thread, which they would hold up."""
    return x * _in_place("SunformerFork", jnp.ones((), x.dtype), [x]) if _STREAM.get() else x


def is_launching() -> bool:
    return bool((stream := _STREAM.get()) and stream.tracing)


def keep_alive(tree: Tree) -> Tree:
    """Keeps a launched function's buffers from reuse until `wait`. It cannot see into a loop."""
    if (stream := _STREAM.get()) and stream.tracing:
        stream.alive += jax.tree.leaves(tree)
    return tree


def wait(tree: Tree) -> Tree:
    """Returns `tree` once all launched work is done, and frees that work's buffers."""
    if not (stream := _STREAM.get()):
        return tree
    returned = set(map(id, jax.tree.leaves(tree)))
    joined = _in_place("SunformerJoin", tree, [x for x in stream.alive if id(x) not in returned])
    stream.last, stream.alive = jax.tree.leaves(joined), []
    return joined


def _in_place(symbol: str, tree: Tree, earlier: Sequence[jax.Array]) -> Tree:
    """Passes `tree` through a native call that aliases it and is ordered after `earlier`."""
    leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, tree))
    results = {str(n): x for n, x in enumerate(leaves)}
    outputs = native.call(symbol, [*leaves, *earlier], results, {n: n for n in range(len(leaves))})
    return jax.tree.unflatten(structure, outputs.values())
