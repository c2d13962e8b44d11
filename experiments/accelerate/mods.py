"""Attention with a mask function and a learned score function, beside FlexAttention."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen

import sunformer
from experiments.findings import Finding, Row, raw
from experiments.lab import HAS_TORCH, Lab
from sunformer.perf.timing import Timing, alternate
from sunformer.trees import Function, Tree

_DISTANCES = 128  # that have a learned bias of their own


class Case(NamedTuple):
    causal: bool = False
    mask_mod: Function | None = None
    score_mod: Callable[[jax.Array], Function] | None = None  # of the learned table
    as_array: bool = False  # the causal mask is made by Flax


def _biased(table: jax.Array) -> Function:
    return lambda score, b, h, i, j: score + table[h, jnp.clip(i - j, 0, _DISTANCES - 1)]


def _tempered(table: jax.Array) -> Function:
    return lambda score, b, h, i, j: score * jnp.exp(table[h, 0])


def _cases(length: int) -> dict[str, Case]:
    document = length // 8
    return {
        "no mask": Case(),
        "eight documents": Case(mask_mod=lambda b, h, i, j: i // document == j // document),
        "every eighth block of 128": Case(
            mask_mod=lambda b, h, i, j: (i // 128 - j // 128) % 8 == 0
        ),
        "causal": Case(causal=True),
        "causal, as Flax's array": Case(as_array=True),
        "causal, with a learned bias by distance": Case(True, score_mod=_biased),
        "causal, with a learned temperature": Case(True, score_mod=_tempered),
    }


def _ours(case: Case, q: jax.Array, k: jax.Array, v: jax.Array, table: jax.Array) -> jax.Array:
    if case.as_array:
        return sunformer.flax_attention(q, k, v, mask=linen.make_causal_mask(q[:, :, 0, 0]))
    score_mod = case.score_mod(table) if case.score_mod else None
    return sunformer.attention(
        q, k, v, causal=case.causal, mask_mod=case.mask_mod, score_mod=score_mod
    )


def _flex(case: Case, arrays: list[jax.Array], backward: bool = False) -> Callable[[], Tree]:
    from third_party import torch_flex

    mask_mod = (lambda b, h, i, j: j <= i) if case.causal else case.mask_mod
    return torch_flex.prepare(arrays[:3], mask_mod, arrays[3] if case.score_mod else None, backward)


def measure(shape: list[int], rounds: int, with_flex: bool) -> Tree:
    """Returns each case's temporaries and times, and FlexAttention's where it has the case."""
    rng = np.random.default_rng(0)
    sizes = [shape] * 3 + [(shape[2], _DISTANCES), shape]
    *arrays, d_out = (jnp.asarray(rng.standard_normal(size, "f")) for size in sizes)
    calls: dict[str, Callable[[], object]] = {}
    temporaries, refusal = {}, None
    for name, case in _cases(shape[1]).items():

        def loss(arrays: list[jax.Array], d_out: jax.Array, case: Case = case) -> jax.Array:
            return (_ours(case, *arrays) * d_out).sum()

        both = jax.jit(jax.grad(loss)).lower(arrays, d_out).compile()
        forward = jax.jit(_ours, static_argnums=0).lower(case, *arrays).compile()
        temporaries[name] = both.memory_analysis().temp_size_in_bytes  # type: ignore[union-attr]
        calls[f"{name}: both"] = lambda run=both: jax.block_until_ready(run(arrays, d_out))  # type: ignore[misc]
        calls[f"{name}: forward"] = lambda run=forward: run(*arrays).block_until_ready()  # type: ignore[misc]
        if with_flex and not case.as_array and case.score_mod is not _tempered:
            calls[f"{name}: flex"] = theirs = _flex(case, arrays)
            np.testing.assert_allclose(theirs().numpy().swapaxes(1, 2), forward(*arrays), atol=1e-4)
    for call in calls.values():
        call()
    seconds = raw(alternate(calls, rounds))
    if with_flex:  # last, as PyTorch no longer compiles a function that has once failed to
        try:
            _flex(Case(), arrays, backward=True)()
        except NotImplementedError as error:
            refusal = str(error)
    return {"bytes": temporaries, "seconds": seconds, "refusal": refusal}


def run(lab: Lab) -> Finding:
    shapes = [(1, 64, 1, 8)] if lab.size == "toy" else [(1, 8192, 4, 64), (4, 2048, 6, 64)]
    options = {"rounds": lab.pick(1, 3, 7), "with_flex": HAS_TORCH and lab.size != "toy"}
    results = []
    for shape in shapes:  # each in a new process, for PyTorch's limit on recompiling
        results += lab.sweep(measure, [{"shape": shape} | options], timed=True)
        lab.close()
    refusal = results[0]["refusal"]
    text = f"FlexAttention's backward pass: {refusal}" if refusal else ""
    finding = Finding("Attention with mods, in float32", text, results=results)
    for shape, found in zip(shapes, results, strict=True):
        timings = {name: Timing(rounds) for name, rounds in found["seconds"].items()}
        rows: list[Row] = []
        for name, size in found["bytes"].items():
            both = timings[f"{name}: both"]
            base = "causal" if name.startswith("causal") else "no mask"
            rows.append(
                {
                    "case": name,
                    "both passes, ms": str(both),
                    "speed over no mod": f"{both.speedup_over(timings[f'{base}: both']):.2f}×",
                    "temporaries over causal's": f"{size / found['bytes']['causal']:.1f}×",
                    "forward, ms": str(timings[f"{name}: forward"]),
                    "FlexAttention's": str(timings.get(f"{name}: flex", "")),
                }
            )
        finding.parts[f"(B, T, H, E) = {tuple(shape)}"] = rows
    return finding
