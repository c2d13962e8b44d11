"""The cases of the attention benchmark, and each contender as a function ready to be timed."""

import functools
import os
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx

import sunformer
from experiments.lab import HAS_TORCH
from experiments.processes import status_bytes
from experiments.traffic import temporary_bytes
from sunformer.ops import native
from sunformer.perf.timing import Timing, alternate
from sunformer.trees import Params, Tree

HEADS, TOKENS = 8, 4096  # a call has this many tokens, or one sequence if that is longer

Call = Callable[[], Tree]  # returns once its results are ready
Contenders = dict[str, Call]
Options = dict[str, Any]  # keyword arguments


def make_inputs(
    length: int, dtype: str = "float32", head_size: int = 64, key_heads: int = HEADS
) -> list[jax.Array]:
    """q, k, v and a cotangent for the output."""
    rng, batch = np.random.default_rng(0), max(1, TOKENS // length)
    shapes = [(batch, length, heads, head_size) for heads in (HEADS, key_heads, key_heads, HEADS)]
    return [jnp.asarray(rng.standard_normal(shape, np.float32), dtype) for shape in shapes]


def option_cases(length: int) -> dict[str, tuple[Options, Options]]:
    """By name: arguments for `make_inputs`, and options on top of causality."""
    rng, batch, at = np.random.default_rng(0), max(1, TOKENS // length), np.arange(length)
    mask = jnp.asarray((rng.random((length, length)) < 0.9) | (at == 0))
    bias = jnp.asarray(rng.standard_normal((1, HEADS, length, length), np.float32))
    return {
        "none": ({}, {}),
        "head size 128": ({"head_size": 128}, {}),
        "head size 128, bfloat16": ({"head_size": 128, "dtype": "bfloat16"}, {}),
        "float16": ({"dtype": "float16"}, {}),
        "2 key heads": ({"key_heads": 2}, {}),
        "not causal": ({}, {"causal": False}),
        "q_offset per example": ({}, {"q_offset": jnp.zeros(batch, int)}),
        "window of 1/8": ({}, {"window": length // 8}),
        "8 segments": ({}, {"segment_ids": jnp.tile(at * 8 // length, (batch, 1))}),
        "padding mask, 1/4 hidden": ({}, {"mask": jnp.asarray(at < length * 3 // 4)}),
        "random mask": ({}, {"mask": mask}),
        "bias (1, H, T, S), with its gradient": ({}, {"bias": bias}),
        "softcap": ({}, {"softcap": 30.0}),
        "dropout": ({}, {"dropout_rate": 0.1, "dropout_key": jax.random.key(0)}),
    }


def _compiled(function: Callable[..., Tree], *args: Tree) -> Call | None:
    """`function` compiled for `args`, or None if it might not fit in memory.

    XLA's figure leaves out its libraries' scratch space, and the heap fragments, hence the factor.
    """
    compiled = jax.jit(function).lower(*args).compile()
    if 3 * temporary_bytes(compiled) > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        return None
    return lambda: jax.block_until_ready(compiled(*args))


def both_ways(
    attend: Callable[..., jax.Array], inputs: list[jax.Array], **options: object
) -> tuple[Callable[..., Tree], tuple[Tree, ...]]:
    """A program for both passes, and its arguments. Array options are among them."""
    arrays = {name: x for name, x in options.items() if isinstance(x, jax.Array)}
    bias = {"bias": arrays.pop("bias")} if "bias" in arrays else {}

    def program(qkv: list[jax.Array], bias: Options, d_out: jax.Array, arrays: Options) -> Tree:
        out, pull_back = jax.vjp(
            lambda qkv, bias: attend(*qkv, **(options | arrays | bias)), qkv, bias
        )
        return out, pull_back(d_out)

    return program, (inputs[:3], bias, inputs[3], arrays)


def on_jax(
    attend: Callable[..., jax.Array], inputs: list[jax.Array], **options: object
) -> Call | None:
    program, arguments = both_ways(attend, inputs, **options)
    return _compiled(program, *arguments)


def on_torch(inputs: list[jax.Array], **options: Any) -> Call | None:
    """None if PyTorch is not installed, or lacks an option."""
    if not HAS_TORCH or options.keys() & {"softcap", "q_offset"}:
        return None
    from third_party import torch_attention

    return torch_attention.prepare(*inputs, **options)


def present(contenders: dict[str, Call | None]) -> Contenders:
    return {name: call for name, call in contenders.items() if call is not None}


def by_length(length: int) -> Contenders:
    wide, narrow = make_inputs(length), make_inputs(length, "bfloat16")
    ours = functools.partial(on_jax, sunformer.attention, causal=True)
    return present(
        {
            "native coarse": ours(wide, backend="native", fusion="coarse"),
            "auto": ours(wide),
            "native fine": ours(wide, backend="native", fusion="fine"),
            "PyTorch": on_torch(wide, causal=True),
            "auto bf16": ours(narrow),
            "PyTorch bf16": on_torch(narrow, causal=True),
            "XLA fine": ours(wide, backend="xla", fusion="fine"),
            "XLA coarse": ours(wide, backend="xla", fusion="coarse"),
            "none": ours(wide, fusion="none"),
            "jax.nn": on_jax(jax.nn.dot_product_attention, wide, is_causal=True),
        }
    )


def by_option(length: int, sizes: Options, options: Options) -> Contenders:
    inputs, options = make_inputs(length, **sizes), {"causal": True} | options
    ours, theirs = on_jax(sunformer.attention, inputs, **options), on_torch(inputs, **options)
    return present({"auto": ours, "PyTorch": theirs})


def in_flax(length: int, api: str) -> Contenders:
    """A causal attention layer of Flax's, projections included, with and without our function."""
    x = make_inputs(length)[0].reshape(-1, length, HEADS * 64)

    def layer(**hook: Any) -> Call | None:
        if api == "NNX":
            module = nnx.MultiHeadAttention(
                HEADS, x.shape[-1], decode=False, rngs=nnx.Rngs(0), **hook
            )
            return _compiled(jax.grad(lambda m, x: m(x, is_causal=True).var(), (0, 1)), module, x)
        attention = linen.MultiHeadDotProductAttention(HEADS, **hook)

        def loss(params: Params, x: jax.Array) -> jax.Array:
            mask = linen.make_causal_mask(x[..., 0])
            return jnp.asarray(attention.apply(params, x, mask=mask)).var()

        return _compiled(jax.grad(loss, (0, 1)), attention.init(jax.random.key(0), x[:1, :1]), x)

    return present(
        {"flax_attention": layer(attention_fn=sunformer.flax_attention), "default": layer()}
    )


def square_products(size: int) -> Contenders:
    """A float32 matrix product in each library: PyTorch's is weak on some processors."""
    x = jnp.ones((size, size))
    contenders = {"XLA": _compiled(jnp.matmul, x, x)}
    if HAS_TORCH:
        from third_party import torch_gpt

        contenders["PyTorch"] = torch_gpt.product(size, "float32")
    return present(contenders)


def check_agreement(calls: Contenders) -> None:
    """A ratio means nothing unless both sides compute the same thing."""
    if "PyTorch" in calls:
        ours, theirs = calls["auto"]()[0], calls["PyTorch"]()[0].transpose(1, 2).float().numpy()
        tolerance = 1e-4 if ours.dtype == np.float32 else 5e-2
        np.testing.assert_allclose(np.asarray(ours, np.float32), theirs, atol=tolerance)


def time_length(length: int, rounds: int) -> tuple[dict[str, Timing], float]:
    """The timings, and the multiply-add peak as measured in the same rounds."""
    calls, peaks = by_length(length), []
    if length <= 4096:
        check_agreement(calls)
    timings = alternate({"peak": lambda: peaks.append(native.multiply_add_peak())} | calls, rounds)
    del timings["peak"]
    return timings, statistics.median(peaks)


def time_head_sizes(length: int, rounds: int) -> dict[int, dict[str, Timing]]:
    """Times us and PyTorch in float32, by head size."""
    sizes = 32, 64, 96, 128
    return {x: alternate(by_option(length, {"head_size": x}, {}), rounds) for x in sizes}


def extra_bytes(length: int, backend: str) -> float:
    """In a fresh process: how far one call raises resident memory, beyond its results.

    The allocator must be untuned, or the call would reuse memory that is resident already.
    """
    inputs = jax.block_until_ready(make_inputs(length))
    call = on_jax(sunformer.attention, inputs, causal=True, backend=backend)
    assert call is not None
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = status_bytes("VmHWM")
    results = sum(x.nbytes for x in jax.tree.leaves(call()))
    return status_bytes("VmHWM") - before - results
