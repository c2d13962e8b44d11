"""One linear layer, forward and backward, beside PyTorch's and the processor's peaks."""

import statistics
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import sunformer
from experiments.findings import Finding, Row, raw, table
from experiments.lab import HAS_TORCH
from experiments.processes import workers
from sunformer.ops import native
from sunformer.perf.timing import Timing, alternate
from sunformer.trees import Tree

Shape = tuple[int, int, int]  # rows, inputs and outputs
SHAPES = {
    "GPT-2": [(4096, 768, 2304), (4096, 768, 768), (4096, 768, 3072), (4096, 3072, 768)],
    "6 layers": [(4096, 384, 1536)],
    "shakespeare_char": [(768, 128, 512), (768, 512, 128)],
}


def _ours(shape: Shape, format: str) -> Callable[[], None]:
    """As a policy's preset runs it. Results reuse their memory, as they do inside a step."""
    rows, inputs, outputs = shape
    dtype, rng = "float32" if format == "float32" else "bfloat16", np.random.default_rng(0)
    x, dy = (jnp.asarray(rng.normal(size=(rows, n)), dtype) for n in (inputs, outputs))
    kernel, bias = (jnp.asarray(rng.normal(size=n), "f") for n in ((inputs, outputs), outputs))

    def both_ways(_: Tree, dy: jax.Array, *arguments: jax.Array) -> Tree:
        y, pull_back = jax.vjp(lambda *a: sunformer.linear(*a, products=(format,) * 3), *arguments)
        return y, pull_back(dy)

    run = jax.jit(both_ways, donate_argnums=0, keep_unused=True)
    held = [both_ways(None, dy, x, kernel, bias)]
    return lambda: held.append(jax.block_until_ready(run(held.pop(), dy, x, kernel, bias)))


def _time(shape: Shape, rounds: int) -> tuple[dict[str, Timing], list[float]]:
    """Timings, and int8's peak in each round."""
    calls: dict[str, Callable[[], object]] = {}
    if HAS_TORCH:
        from third_party import torch_gpt

        calls["PyTorch float32"] = torch_gpt.linear(*shape, "float32")
    calls |= {format: _ours(shape, format) for format in ("float32", "int8_hadamard", "int8")}
    for call in calls.values():
        call()
    timings, peaks = {name: Timing([]) for name in calls}, []
    for _ in range(rounds):
        for name, timing in alternate(calls, 1, turn_seconds=0.1).items():
            timings[name].rounds.extend(timing.rounds)
        peaks.append(native.multiply_add_peak("int8", repeats=2))
    return timings, peaks


def compare(rounds: int, toy: bool) -> Finding:
    rows, results = [], {}
    with workers() as pool:
        for model, shapes in ({"toy": [(40, 24, 72)]} if toy else SHAPES).items():
            for shape in shapes:
                timings, peaks = pool.submit(_time, shape, rounds).result()
                name, work = " × ".join(map(str, shape)), 6 * float(np.prod(shape))
                row: Row = {"model": model, "shape": name}
                row |= {k: f"{work / x.seconds / 1e9:.0f}" for k, x in timings.items()}
                shares = work / np.multiply(timings["int8"].rounds, peaks)
                row["int8 of its peak"] = (
                    f"{np.median(shares):.0%} of {statistics.median(peaks) / 1e9:.0f}"
                )
                if theirs := timings.get("PyTorch float32"):
                    row["float32 over PyTorch"] = f"{timings['float32'].speedup_over(theirs):.2f}×"
                rows.append(row)
                results[name] = raw(timings) | {"int8_peak": peaks}
    return table(f"A linear layer on {native.instruction_set()}, in GOP/s", rows, results)
