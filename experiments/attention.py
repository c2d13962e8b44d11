"""Times attention, forward and backward, beside PyTorch and plain JAX.

python -m experiments.attention [--parts=lengths,options,flax,memory] [--lengths=128,2048]
"""

import multiprocessing
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import app, flags

import sunformer
from experiments import attention_contenders as contenders
from experiments.harness import Part, raw, run_parts, status_bytes, table
from sunformer.analysis.plots import new_figure
from sunformer.ops import native
from sunformer.perf.allocator import keep_freed_memory
from sunformer.perf.timing import Timing, alternate

PARTS = flags.DEFINE_list("parts", "lengths,options,flax,memory", "which tables to make")
LENGTHS = flags.DEFINE_list("lengths", "128,256,512,1024,2048,4096,8192,16384", "to compare at")
OPTION_LENGTH = flags.DEFINE_integer("option_length", 2048, "for the options and for Flax")
MEMORY_LENGTH = flags.DEFINE_integer("memory_length", 32768, "the longest for memory")
ROUNDS = flags.DEFINE_integer("rounds", 5, "turns per contender; at most 3 above 4,096")
KEEP_MEMORY = flags.DEFINE_bool("keep_memory", True, "tune the allocator, for every contender")
OUT = flags.DEFINE_string("out", "results/attention", "stem of the .md, .json and .png written")

Timings = dict[str, Timing]


def flops(length: int) -> int:
    """Seven products over half the scores, the backward pass's recomputation included."""
    return 7 * max(1, contenders.TOKENS // length) * contenders.HEADS * length**2 * 64


def ratio(timings: Timings, ours: str, other: str) -> str:
    return f"{timings[ours].speedup_over(timings[other]):.2f}×" if other in timings else "skipped"


def in_fresh_process(function: Callable[..., Any], *args: Any, tuned: bool) -> Any:
    """So that one measurement's heap does not crowd the next."""
    set_up = keep_freed_memory if tuned else None
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), set_up) as pool:
        return pool.submit(function, *args).result()


def check_agreement(calls: contenders.Contenders) -> None:
    """A ratio means nothing unless both sides compute the same thing."""
    if "PyTorch" in calls:
        ours, theirs = calls["auto"]()[0], calls["PyTorch"]()[0].transpose(1, 2).float().numpy()
        tolerance = 1e-4 if ours.dtype == np.float32 else 5e-2
        np.testing.assert_allclose(np.asarray(ours, np.float32), theirs, atol=tolerance)


def time_length(length: int, rounds: int) -> tuple[Timings, float]:
    """The timings, and the multiply-add peak as measured in the same rounds."""
    calls, peaks = contenders.by_length(length), []
    if length <= 4096:
        check_agreement(calls)
    timings = alternate({"peak": lambda: peaks.append(native.multiply_add_peak())} | calls, rounds)
    del timings["peak"]
    return timings, statistics.median(peaks)


def lengths() -> Part:
    results, times, ratios = {}, [], []
    for length in map(int, LENGTHS.value):
        print(f"length {length}", file=sys.stderr)
        rounds = ROUNDS.value if length <= 4096 else min(ROUNDS.value, 3)
        results[length] = timings, peak = in_fresh_process(
            time_length, length, rounds, tuned=KEEP_MEMORY.value
        )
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
    plot({length: timings for length, (timings, _) in results.items()})
    products = alternate(contenders.square_products(2048), ROUNDS.value)
    rates = {name: f"{2 * 2048**3 / timing.seconds / 1e9:.0f}" for name, timing in products.items()}
    tables = [
        table(f"Speed-ups of auto, on {native.instruction_set()}", ratios),
        table("Milliseconds per call, float32 unless marked", times),
        table("A float32 matrix product, GFLOP/s", [rates]),
    ]
    return tables, {length: raw(t) | {"peak": peak} for length, (t, peak) in results.items()}


def plot(results: dict[int, Timings]) -> None:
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


def options() -> Part:
    length, results = OPTION_LENGTH.value, {}
    for name, (sizes, chosen) in contenders.option_cases(length).items():
        print(f"option {name}", file=sys.stderr)
        calls = contenders.by_option(length, sizes, chosen)
        if "dropout_rate" not in chosen:
            check_agreement(calls)
        results[name] = alternate(calls, min(ROUNDS.value, 3))
    rows = [{"option": k, "speed-up": ratio(t, "auto", "PyTorch")} | t for k, t in results.items()]
    return [table(f"Options at T={length}, ms", rows)], {k: raw(t) for k, t in results.items()}


def flax() -> Part:
    results = {
        f"{api}, T={length}": alternate(contenders.in_flax(length, api), min(ROUNDS.value, 3))
        for api in ("NNX", "Linen")
        for length in (OPTION_LENGTH.value // 8, OPTION_LENGTH.value)
    }
    rows = [
        {"layer": name, "speed-up": ratio(t, "flax_attention", "default")} | t
        for name, t in results.items()
    ]
    return [table("Inside Flax's layers, ms", rows)], {k: raw(t) for k, t in results.items()}


def extra_bytes(length: int, backend: str) -> float:
    """In a fresh process: how far one call raises resident memory, beyond its results.

    The allocator must be untuned, or the call would reuse memory that is resident already.
    """
    inputs = jax.block_until_ready(contenders.make_inputs(length))
    call = contenders.on_jax(sunformer.attention, inputs, causal=True, backend=backend)
    assert call is not None
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = status_bytes("VmHWM")
    results = sum(x.nbytes for x in jax.tree.leaves(call()))
    return status_bytes("VmHWM") - before - results


def memory() -> Part:
    if sys.platform != "linux":
        return ["Memory was skipped: it is read from Linux's /proc.\n"], None
    rows, longest = [], MEMORY_LENGTH.value
    for length in (longest // 4, longest):
        sizes = {
            name: in_fresh_process(extra_bytes, length, name, tuned=False)
            for name in ("native", "xla")
        }
        rows.append({"T": length} | {name: round(size / 1e6) for name, size in sizes.items()})
    return [table("Peak memory beyond inputs and results, MB", rows)], rows


def main(_: list[str]) -> None:
    if KEEP_MEMORY.value:
        keep_freed_memory()
    if not native.library():
        sys.exit(native.NOT_BUILT)
    run_parts(PARTS.value, Path(OUT.value), lengths, options, flax, memory)


if __name__ == "__main__":
    app.run(main)
