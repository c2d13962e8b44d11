"""Timestamps from inside a compiled step, and from the host around it, in one stream.

Without them a straggler and the ranks that wait for it look the same. On a CPU a timestamp is a
native call. Elsewhere it is a Python callback, which costs more and keeps the step out of JAX's
compilation cache. They go nowhere until somebody is `listening`.
"""

import contextlib
import enum
import os
import struct
import threading
import time
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from sunformer.ops import native
from sunformer.parallel.axes import ALL
from sunformer.trees import Tree


class Phase(enum.IntEnum):
    """The phase of a step or a run that begins at a timestamp."""

    # On a device, in a step.
    INPUT = 0  # idle until the host has the batch
    COMPUTE = 1
    WAITING = 2  # for the other devices to get here
    TRANSFER = 3
    HOP = 4  # progress round a ring, in the same phase
    DONE = 5  # the next step's input
    # On the host.
    TRAINING = 6  # the devices' timestamps count
    STARTING = 7
    COMPILING = 8
    EVALUATING = 9
    SAVING = 10
    ENDED = 11


Timestamper = Callable[[Phase, Tree], Tree]
Timestamp = tuple[float, int, int]  # seconds on `clock`, a phase, and a device's index in the mesh
_LAYOUT = struct.Struct("dii")  # as in timestamps_ffi.cc
_DRAIN_SECONDS = 0.15  # Linux's pipes hold 4,096 timestamps
_pipe = -1


def clock() -> float:
    return time.clock_gettime(time.CLOCK_MONOTONIC)


def are_native() -> bool:
    return native.is_in_use()


def note(phase: Phase, device: int = 0) -> None:
    """Writes a timestamp from Python."""
    if _pipe >= 0:
        os.write(_pipe, _LAYOUT.pack(clock(), phase, device))


def timestamp(phase: Phase, tree: Tree) -> Tree:
    """Writes a timestamp in the mapped step, after `tree` is made and before the result is used."""
    leaves, structure = jax.tree.flatten(tree)
    write = _natively if are_native() else _by_callback
    stamped = write(phase, jax.lax.axis_index(ALL), [jnp.asarray(x) for x in leaves])
    return jax.tree.unflatten(structure, stamped)


def untimed(_: Phase, tree: Tree) -> Tree:
    return tree


def _natively(phase: Phase, device: jax.Array, leaves: list[jax.Array]) -> Sequence[jax.Array]:
    return jax.ffi.ffi_call(
        native.target("SunformerMark"),
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves],
        input_output_aliases={n + 1: n for n in range(len(leaves))},
    )(device, *leaves, phase=np.int32(phase))


def _by_callback(phase: Phase, device: jax.Array, leaves: list[jax.Array]) -> Sequence[jax.Array]:
    if phase == Phase.HOP:  # there are too many
        return leaves
    return calling(lambda index: note(phase, int(index)), leaves, device)


def calling(
    function: Callable[..., None], leaves: list[jax.Array], *arguments: jax.Array
) -> list[jax.Array]:
    """Calls `function` on the host after `leaves` are made, and returns them to be used after it.

    One element of each goes to the host, and all of them depend on its answer.
    """

    def callback(_: jax.Array, *values: jax.Array) -> np.bool_:
        function(*values)
        return np.True_

    samples = jnp.concatenate([x.ravel()[-1:].astype(jnp.float32) for x in leaves])
    called = jax.pure_callback(callback, jax.ShapeDtypeStruct((), bool), samples, *arguments)
    return [jnp.where(called, x, jnp.zeros_like(x)) for x in leaves]


@contextlib.contextmanager
def listening() -> Iterator[Callable[[], list[Timestamp]]]:
    """Collects timestamps, and yields a function that returns those since its last call."""
    source, sink = os.pipe()
    os.set_blocking(source, False)
    buffer, lock, ended = bytearray(), threading.RLock(), threading.Event()

    def drain() -> None:
        with lock, contextlib.suppress(BlockingIOError):
            buffer.extend(os.read(source, _LAYOUT.size << 16))

    def keep_draining() -> None:
        """Empties the pipe, which when full would stall the step. `take`'s caller may be stuck."""
        while not ended.wait(_DRAIN_SECONDS):
            drain()

    def take() -> list[Timestamp]:
        with lock:
            drain()
            taken = bytes(buffer)
            buffer.clear()
        return list(_LAYOUT.iter_unpack(taken))

    thread = threading.Thread(target=keep_draining, name="timestamps", daemon=True)
    thread.start()
    _send_to(sink)
    try:
        yield take
    finally:
        _send_to(-1)
        ended.set()
        thread.join()
        os.close(sink)
        os.close(source)


def _send_to(pipe: int) -> None:
    global _pipe
    _pipe = pipe
    if library := native.library():
        library.SunformerSendMarksTo(pipe)
