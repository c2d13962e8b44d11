"""Attention without fusion, and with each grain of it."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import sunformer
from experiments import claims
from experiments.attention_contenders import HEADS, both_ways, make_inputs, on_jax, present
from experiments.findings import Finding, raw, spread
from experiments.lab import Lab
from experiments.traffic import temporary_bytes
from sunformer.analysis.kernel_costs import attention_kernel
from sunformer.checkpoints.workdir import Record
from sunformer.ops.attention.tiling import working_set
from sunformer.perf.machine import core_count
from sunformer.perf.timing import alternate

FUSIONS = ("none", "coarse", "fine")


def by_length(length: int, fusions: list[str], rounds: int) -> Record:
    inputs, calls, found = make_inputs(length), {}, Record()
    for fusion in fusions:
        program, arguments = both_ways(sunformer.attention, inputs, causal=True, fusion=fusion)
        if (call := on_jax(sunformer.attention, inputs, causal=True, fusion=fusion)) is None:
            continue
        plan = sunformer.attention_plan(*inputs[:3], causal=True, fusion=fusion)
        tiles = plan.query_tile or length, plan.key_tile or length
        shape = len(inputs[0]) * HEADS, length, length, 64
        memory = temporary_bytes(jax.jit(program).lower(*arguments).compile())
        memory += core_count() * working_set(*tiles, 64) * (plan.backend == "native")
        kernel = attention_kernel(*shape, sunformer.Tiling._make((fusion, *tiles)), 4, True, False)
        found[fusion], calls[fusion] = {"memory": memory, "moved": kernel.traffic}, call
        call()
    for fusion, seconds in raw(alternate(calls, rounds)).items():
        found[fusion]["seconds"] = seconds
    return {"auto": sunformer.attention_plan(*inputs[:3]).fusion, "fusions": found}


def by_tiles(length: int, sizes: list[int], rounds: int) -> dict[str, list[float]]:
    fine = functools.partial(
        on_jax, sunformer.attention, make_inputs(length), causal=True, fusion="fine"
    )
    calls = {f"{q} × {k}": fine(tiles=(q, k)) for q in sizes for k in sizes}
    return raw(alternate(present({"auto": fine()} | calls), rounds))


def _plain(
    q: jax.Array, k: jax.Array, v: jax.Array, scale: float, stabilised: bool = True
) -> jax.Array:
    scores = jnp.where(
        np.tri(q.shape[1], dtype=bool), jnp.einsum("BTHE,BSHE->BHTS", q, k) * scale, -np.inf
    )
    weights = jnp.exp(scores - scores.max(-1, keepdims=True) if stabilised else scores)
    return jnp.einsum("BHTS,BSHE->BTHE", weights / weights.sum(-1, keepdims=True), v)


def errors(dtype: str, sizes: list[float], seeds: int) -> dict[str, list[list[float]]]:
    """By contender, size of score and seed: the worst relative error in output or gradients."""

    def results(attend: Callable[..., jax.Array], inputs: jax.Array) -> tuple[jax.Array, ...]:
        out, pull_back = jax.vjp(attend, *inputs[:3])
        return out, *pull_back(inputs[3])

    plain = functools.partial(_plain, scale=1 / 8)
    attends = {
        x: functools.partial(sunformer.attention, causal=True, fusion=x, tiles=(64, 64))
        for x in FUSIONS
    }
    attends["no stabilising step"] = functools.partial(plain, stabilised=False)
    run = jax.jit(results, static_argnums=0)
    found = {name: np.zeros((len(sizes), seeds)) for name in attends}
    for at, seed in np.ndindex(len(sizes), seeds):
        drawn = np.random.default_rng(seed).normal(size=(4, 1, 256, 2, 64))
        drawn[0] *= sizes[at]
        inputs = drawn.astype(jnp.dtype(dtype))
        with jax.enable_x64():
            wanted = jax.device_get(run(plain, inputs.astype(float)))
        for name, attend in attends.items():
            pairs = zip(run(attend, inputs), wanted, strict=True)
            gaps = [np.linalg.norm(np.float64(x) - y) / np.linalg.norm(y) for x, y in pairs]
            found[name][at, seed] = np.nan_to_num(np.max(gaps), nan=1, posinf=1)
    return {name: x.tolist() for name, x in found.items()}


def run(lab: Lab) -> Finding:
    finding = Finding(
        "Fusion",
        "Causal attention, forward and backward, with 8 heads of 64, on 4,096 tokens or one longer "
        "sequence. Memory is the compiled program's temporaries and the kernel's scratch space. "
        "Bytes moved are counted by the cost model from the tiles that ran, and not measured.",
    )
    _lengths(lab, finding)
    length = lab.pick(128, 2048, 4096)
    sizes = lab.pick([64], [64, 256, 1024], [64, 128, 256, 512, 1024])
    (tiles,) = lab.sweep(
        by_tiles, [{"length": length, "sizes": sizes, "rounds": lab.rounds}], timed=True
    )
    finding.parts[f"Fine fusion by tile size, at length {length:,}"] = [
        {"queries × keys": name, "ms": spread(np.multiply(x, 1e3), ".0f")}
        | {"speed over auto": spread(np.divide(tiles["auto"], x), ".2f")}
        for name, x in tiles.items()
    ]
    _errors(lab, finding)
    return finding


def _lengths(lab: Lab, finding: Finding) -> None:
    lengths = lab.pick([64, 128], [2**n for n in range(7, 14)], [2**n for n in range(7, 15)])
    cases = [
        {"length": x, "fusions": FUSIONS[x > lab.pick(128, 2048, 8192) :], "rounds": lab.rounds}
        for x in lengths
    ]
    results = dict(zip(lengths, lab.sweep(by_length, cases, timed=True), strict=True))
    found = {length: result["fusions"] for length, result in results.items()}
    ratios = {T: np.divide(x["coarse"]["seconds"], x["fine"]["seconds"]) for T, x in found.items()}
    crossover = next(
        (T for T in lengths if all(np.median(ratios[x]) > 1 for x in lengths if x >= T)), None
    )
    switch = next((T for T, result in results.items() if result["auto"] == "fine"), None)

    all_axes = finding.plot("Time, memory and bytes moved, by length", 3)
    panels = {
        "seconds": ("ms", 1e3),
        "memory": ("MB of memory", 1e-6),
        "moved": ("MB moved (counted)", 1e-6),
    }
    for axes, (field, (label, unit)) in zip(all_axes, panels.items(), strict=True):
        for fusion in FUSIONS:
            points = {
                T: np.median(x[fusion][field]) * unit for T, x in found.items() if fusion in x
            }
            axes.loglog(list(points), list(points.values()), "o-", label=fusion)
        for place, name, style in (
            (switch, "auto turns to fine", ":"),
            (crossover, "fine is faster from here", "--"),
        ):
            if place:
                axes.axvline(place, color="grey", linestyle=style, label=name)
        axes.set(xlabel="sequence length", ylabel=label)
        axes.set_xticks(lengths, [f"{T:,}" for T in lengths])
        axes.set_xticks([], minor=True)
    all_axes[0].legend()
    finding.parts["The same as a table"] = [
        {"length": T, "fusion": fusion, "ms": spread(np.multiply(x["seconds"], 1e3), ".1f")}
        | {"memory, MB": f"{x['memory'] / 1e6:.1f}", "moved, MB": f"{x['moved'] / 1e6:.0f}"}
        for T, each in found.items()
        for fusion, x in each.items()
    ]

    long, first, last = max(T for T in lengths if "none" in found[T]), lengths[0], lengths[-1]
    unfused, fused = found[long]["none"], found[long][results[long]["auto"]]
    finding.claims += [
        claims.FUSION_SPEED.judge(np.divide(unfused["seconds"], fused["seconds"]), length=long),
        claims.FUSION_TRAFFIC.judge(unfused["moved"] / fused["moved"]),
        claims.COARSE.judge(1 / ratios[first], length=first),
        claims.FINE.judge(ratios[last], length=last),
    ]


def _errors(lab: Lab, finding: Finding) -> None:
    sizes, dtypes = [1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 100.0], ["float32", "bfloat16", "float16"]
    dtypes = dtypes[: lab.pick(1, 3, 3)]
    cases = [{"dtype": x, "sizes": sizes, "seeds": lab.seeds} for x in dtypes]
    results = lab.sweep(errors, cases)
    all_axes = finding.plot(
        "Error against float64. It is drawn as 1 where a result is not finite", len(cases)
    )
    for axes, case, found in zip(all_axes, cases, results, strict=True):
        for (name, values), marker in zip(found.items(), "osx^", strict=True):
            axes.loglog(sizes, np.max(values, axis=1), f"{marker}-", label=name, fillstyle="none")
        axes.set(
            title=case["dtype"], xlabel="standard deviation of the scores", ylabel="relative error"
        )
    all_axes[0].legend()
    fused = np.maximum(results[0]["coarse"], results[0]["fine"])
    finding.claims += [claims.EXACT.judge(fused[0]), claims.STABLE.judge(fused[-1])]
