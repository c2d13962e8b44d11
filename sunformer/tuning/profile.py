"""Traces a few steps with JAX's profiler, and breaks their time down by layer."""

import collections
import itertools
import re
from collections.abc import Iterable
from pathlib import Path

import jax

from sunformer.ops import cuda
from sunformer.precision.policy import columns
from sunformer.training.loop import Loop

_STEPS = 3
Span = tuple[float, float, str]  # start and end in nanoseconds, and a name
Instruction = tuple[str, str]  # its program, and its name there


def record(loop: Loop, folder: Path) -> dict[str, float]:
    """Traces steps on a copy of the state. Returns seconds per step, by scope, largest first."""
    state = jax.device_put(loop.state, loop.trainer.state_shardings(loop.state), may_alias=False)
    inputs = loop.trainer.inputs(loop.dataset.train, loop.step)
    compiled = loop.compiled()
    if cuda.gpu():  # inside a CUDA graph, a kernel's event does not say what it is for
        plain: dict[str, str | bool] = {"xla_gpu_enable_command_buffer": ""}
        compiled = loop.trainer.step.lower(state, *inputs).compile(plain)
    state, _ = jax.block_until_ready(compiled(state, *inputs))
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with jax.profiler.trace(folder, create_perfetto_trace=True, profiler_options=options):
        for number in range(_STEPS):
            with jax.profiler.StepTraceAnnotation("train", step_num=number):
                state, _ = jax.block_until_ready(compiled(state, *inputs))

    programs = [x.as_text() or "" for x in jax.tree.leaves(compiled)]
    scopes = {
        k: x for hlo in programs for k, x in _scopes(hlo, loop.trainer.model_def.formats).items()
    }
    trace = jax.profiler.ProfileData.from_file(str(max(folder.rglob("*.xplane.pb"))))
    shares = _share_time(_spans(trace, scopes))
    return {name: nanoseconds / 1e9 / _STEPS for name, nanoseconds in shares.most_common()}


def describe(seconds: dict[str, float]) -> str:
    """Formats the seconds by scope as a table."""
    total = sum(seconds.values())
    rows = ((name, f"{x * 1e3:.1f}", f"{x / total:.1%}") for name, x in seconds.items())
    return columns([("scope", "ms per step", "share"), *rows])


def _scopes(hlo: str, layers: Iterable[str]) -> dict[Instruction, str]:
    """Maps each HLO instruction to its layer, with all the blocks taken together.

    Loops, calls and conditionals are left out, since they only contain other instructions.
    """
    names = {re.sub(r"^(encoder/)?blocks/\d+/", "", layer) for layer in layers}
    names |= {"mlp/activation", "head", "optimizer"}
    known = re.compile(rf"\b({'|'.join(map(re.escape, sorted(names, reverse=True)))})\b")
    module = hlo.removeprefix("HloModule ").partition(",")[0]
    scopes = {}
    for name, rest in re.findall(r"^\s+(?:ROOT )?%(\S+) = (.*)$", hlo, re.M):
        if not re.search(r" (while|call|conditional)\(", rest):
            source = re.search(r'op_name="([^"]*)"', rest)
            layer = source and known.search(source[1])
            scopes[module, name] = layer[1] if layer else "other"
    return scopes


def _spans(trace: jax.profiler.ProfileData, scopes: dict[Instruction, str]) -> list[Span]:
    """Returns the span of each traced instruction. On a GPU only the device's streams count."""
    lines = [line for plane in trace.planes for line in plane.lines]
    streams = [line for line in lines if line.name.startswith("Stream")]
    events = ((x, dict(x.stats)) for line in streams or lines for x in line.events)
    named = ((x, (stats.get("hlo_module"), stats.get("hlo_op"))) for x, stats in events)
    return [(x.start_ns, x.end_ns, scopes[name]) for x, name in named if name in scopes]


def _share_time(spans: list[Span]) -> collections.Counter[str]:
    """Returns nanoseconds by name, splitting each moment equally among the running operations.

    The trace does not show the threads that help an operation, so a gap goes to the one before it.
    """
    edges = sorted(
        edge for start, end, name in spans for edge in ((start, 1, name), (end, -1, name))
    )
    shares = collections.Counter[str]()
    running = collections.Counter[str]()
    for (now, sign, name), (then, _, _) in itertools.pairwise(edges):
        running[name] += sign
        active = +running or collections.Counter([name])
        for each, count in active.items():
            shares[each] += int(then - now) * count // active.total()
    return shares
