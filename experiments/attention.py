"""Times attention, forward and backward, beside PyTorch and plain JAX.

python -m experiments.attention [--parts=lengths,heads,options,flax,memory] [--isa=avx2]
"""

import sys
from pathlib import Path

import jax
import numpy as np
from absl import app, flags
from matplotlib.figure import Figure

import sunformer
from experiments import attention_contenders as contenders
from experiments.findings import Finding, Rows, raw, table
from experiments.lab import require_kernels, run_parts
from experiments.processes import HELD_TO, hold_to, workers
from sunformer.analysis.plots import new_figure
from sunformer.ops import native
from sunformer.perf.allocator import keep_freed_memory
from sunformer.perf.timing import Timing, alternate
from sunformer.training.efficiency import Recomputed, attention_flops

PARTS = flags.DEFINE_list("parts", "lengths,heads,options,flax,memory", "which tables to make")
LENGTHS = flags.DEFINE_list("lengths", "128,256,512,1024,2048,4096,8192,16384", "to compare at")
OPTION_LENGTH = flags.DEFINE_integer("option_length", 2048, "for the options and for Flax")
MEMORY_LENGTH = flags.DEFINE_integer("memory_length", 32768, "the longest for memory")
ROUNDS = flags.DEFINE_integer("rounds", 5, "turns per contender; at most 3 above 4,096")
KEEP_MEMORY = flags.DEFINE_bool("keep_memory", True, "tune the allocator, for every contender")
ISA = flags.DEFINE_enum("isa", None, list(HELD_TO), "holds every contender to this instruction set")
OUT = flags.DEFINE_string("out", "results/attention", "stem of the report's files")

Timings = dict[str, Timing]


def flops(length: int) -> float:
    """Counts both passes over half the scores, the backward pass's recomputation included."""
    pairs = max(1, contenders.TOKENS // length) * length**2 / 2
    passes = Recomputed(scores=True).passes("attention/core")
    return passes * attention_flops(pairs, contenders.HEADS * 64)


def ratio(timings: Timings, ours: str, other: str) -> str:
    return f"{timings[ours].speedup_over(timings[other]):.2f}×" if other in timings else "skipped"


def lengths() -> Finding:
    results, times, ratios = {}, [], []
    for length in map(int, LENGTHS.value):
        print(f"length {length}", file=sys.stderr)
        rounds = ROUNDS.value if length <= 4096 else min(ROUNDS.value, 3)
        with workers(1, keep_freed_memory if KEEP_MEMORY.value else None) as fresh:
            timings, peak = fresh.submit(contenders.time_length, length, rounds).result()
        results[length] = timings, peak
        rate = flops(length) / timings["auto"].seconds
        best = min(("native coarse", "native fine"), key=lambda name: timings[name].seconds)
        x = jax.ShapeDtypeStruct((1, length, contenders.HEADS, 64), np.float32)
        times.append({"T": length} | timings)
        ratios.append(
            {
                "T": length,
                "auto is": sunformer.attention_plan(x, x, x).fusion,
                "over PyTorch": ratio(timings, "auto", "PyTorch"),
                "over jax.nn": ratio(timings, "auto", "jax.nn"),
                "GFLOP/s": f"{rate / 1e9:.0f}",
                "of peak": f"{rate / peak:.0%} of {peak / 1e9:.0f}",
                "over best fixed": ratio(timings, "auto", best),
                "bf16 over float32": ratio(timings, "auto bf16", "auto"),
                "bf16 over PyTorch's": ratio(timings, "auto bf16", "PyTorch bf16"),
                "XLA fine over jax.nn": ratio(timings, "XLA fine", "jax.nn"),
            }
        )
    products = alternate(contenders.square_products(2048), ROUNDS.value)
    rates = {name: f"{2 * 2048**3 / timing.seconds / 1e9:.0f}" for name, timing in products.items()}
    parts: dict[str, Rows | Figure] = {
        f"Speed-ups of auto, on {native.instruction_set()}": ratios,
        "Milliseconds per call, float32 unless marked": times,
        "GFLOP/s": plot({length: timings for length, (timings, _) in results.items()}),
        "A float32 matrix product, GFLOP/s": [rates],
    }
    stored = {length: raw(t) | {"peak": peak} for length, (t, peak) in results.items()}
    return Finding("Causal attention by length", parts=parts, results=stored)


def plot(results: dict[int, Timings]) -> Figure:
    figure, (axes,) = new_figure(1)
    figure.set_figwidth(8)
    for name in dict.fromkeys(name for timings in results.values() for name in timings):
        rates = {T: flops(T) / t[name].seconds / 1e9 for T, t in results.items() if name in t}
        axes.plot(list(rates), list(rates.values()), "o--" if "bf16" in name else "o-", label=name)
    axes.set_xscale("log", base=2)
    axes.set(xlabel="length", ylabel="GFLOP/s", title="Causal attention, forward and backward")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper")
    figure.savefig(Path(OUT.value).with_suffix(".png"))
    return figure


def heads() -> Finding:
    rows, results = [], {}
    for length in map(int, LENGTHS.value):
        with workers(1, keep_freed_memory if KEEP_MEMORY.value else None) as fresh:
            by_size = fresh.submit(contenders.time_head_sizes, length, ROUNDS.value).result()
        ratios = {f"E = {size}": ratio(t, "auto", "PyTorch") for size, t in by_size.items()}
        rows.append({"T": length} | ratios)
        results[length] = {size: raw(t) for size, t in by_size.items()}
    return table(f"Speed over PyTorch by head size, on {native.instruction_set()}", rows, results)


def options() -> Finding:
    length, results = OPTION_LENGTH.value, {}
    for name, (sizes, chosen) in contenders.option_cases(length).items():
        print(f"option {name}", file=sys.stderr)
        calls = contenders.by_option(length, sizes, chosen)
        if "dropout_rate" not in chosen:
            contenders.check_agreement(calls)
        results[name] = alternate(calls, min(ROUNDS.value, 3))
    rows = [{"option": k, "speed-up": ratio(t, "auto", "PyTorch")} | t for k, t in results.items()]
    return table(f"Options at T={length}, ms", rows, {k: raw(t) for k, t in results.items()})


def flax() -> Finding:
    results = {
        f"{api}, T={length}": alternate(contenders.in_flax(length, api), min(ROUNDS.value, 3))
        for api in ("NNX", "Linen")
        for length in (OPTION_LENGTH.value // 8, OPTION_LENGTH.value)
    }
    rows = [
        {"layer": name, "speed-up": ratio(t, "flax_attention", "default")} | t
        for name, t in results.items()
    ]
    return table("Inside Flax's layers, ms", rows, {k: raw(t) for k, t in results.items()})


def memory() -> Finding:
    if sys.platform != "linux":
        return Finding("Peak memory", "It was skipped: it is read from Linux's /proc.")
    rows, longest = [], MEMORY_LENGTH.value
    for length in (longest // 4, longest):
        rows.append(row := {"T": length})
        for name in ("native", "xla"):
            with workers(1, None) as fresh:
                row[name] = round(fresh.submit(contenders.extra_bytes, length, name).result() / 1e6)
    return table("Peak memory beyond inputs and results, MB", rows, rows)


def main(_: list[str]) -> None:
    if KEEP_MEMORY.value:
        keep_freed_memory()
    require_kernels()
    if ISA.value:
        hold_to(ISA.value)
    run_parts(PARTS.value, OUT.value, lengths, heads, options, flax, memory)


if __name__ == "__main__":
    app.run(main)
