"""Whole training steps through the trainer's own loop, with a new batch for each."""

import functools
import itertools
import re
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np

from experiments import workloads
from experiments.findings import Finding, Rows, raw, table
from experiments.workloads import Settings, Weights
from sunformer.analysis.machines import load_machine
from sunformer.config.fields import Config
from sunformer.data.batches import Windows
from sunformer.perf.timing import Timing, alternate
from sunformer.precision.formats import PRODUCTS
from sunformer.precision.policy import Policy
from sunformer.precision.scaling import scaling_state
from sunformer.training import efficiency
from sunformer.training.loop import Loop
from sunformer.training.parts import CustomParts
from sunformer.training.trainer import make_trainer
from sunformer.tuning import profile

Steps = Callable[[int], list[float]]  # takes so many, and returns their losses

# The vocabulary is GPT-2's, padded to a multiple of 64 as PyTorch needs it to be fast.
GPT2 = {"model.layers": 12, "model.width": 768, "model.heads": 12, "model.vocab_size": 50_304}
GPT2 |= {"model.bias": True, "model.seq_len": 1024, "train.batch_size": 48}
BILLION = {"model.layers": 24, "model.width": 2048, "model.heads": 16, "model.vocab_size": 50_304}
BILLION |= {"model.seq_len": 1024, "train.batch_size": 16}
_TOY = {"model.layers": 1, "model.width": 96, "model.heads": 2, "model.seq_len": 32}
_TOY |= {"model.vocab_size": 256, "train.batch_size": 2}
_ROUNDS = 5


def config_of(shape: Settings, toy: bool) -> Config:
    return workloads.timing_config(
        shape, _TOY if toy else {}, {"precision.policy": "bfloat16", "mesh.data": 1}
    )


def start(config: Config, weights: Weights | None = None) -> Loop:
    loop = workloads.random_loop(make_trainer(config), weights)
    loop.compiled()
    return loop


def take(loop: Loop, count: int) -> list[float]:
    return [float(metrics["loss"]) for _, metrics in loop.run_until(loop.step + count)]


def _peak() -> tuple[float, str]:
    """Returns the peak FLOP/s for MFU, and its source: an H100's data sheet, or a measurement."""
    if "H100 80GB HBM3" in (kind := jax.local_devices()[0].device_kind) or kind == "NVIDIA H200":
        return load_machine("h100").peak_half, "data sheet"
    return efficiency.local_peak("bfloat16")


def _rows(config: Config, timings: dict[str, Timing], base: str) -> tuple[Rows, str]:
    (peak, method), tokens = _peak(), config.train.batch_size * config.model.seq_len
    rows = [
        {
            "contender": name,
            "ms": timing,
            "tokens/s": f"{tokens / timing.seconds:,.0f}",
            "MFU": f"{workloads.flops_of(config) / timing.seconds / peak:.1%}",
            f"speed over {base}": f"{timing.speedup_over(timings[base]):.2f}×",
        }
        for name, timing in timings.items()
    ]
    shape = f"{config.train.batch_size} × {config.model.seq_len:,} tokens"
    return rows, f"{shape}; MFU is of {peak / 1e12:.3g} TFLOP/s in bfloat16 ({method})"


def _race(contenders: dict[str, Steps], turn: int) -> dict[str, Timing]:
    calls = {name: functools.partial(steps, turn) for name, steps in contenders.items()}
    timings = alternate(calls, _ROUNDS, turn_seconds=0, settle_seconds=0)
    return workloads.per_call(timings, turn)


def _torch_steps(config: Config, tokens: Windows, weights: Weights, compiled: bool) -> Steps:
    from third_party import torch_gpt, torch_gpu

    model = torch_gpt.GPT(**vars(config.model)).load(weights).to(torch_gpu.DEVICE)
    training = torch_gpt.Training(model, "bfloat16", compiled=compiled)
    batches = (
        map(np.asarray, tokens.get_batch(config.train.seed, step)[:2]) for step in itertools.count()
    )

    def steps(count: int) -> list[float]:
        with torch_gpu.using("cuDNN" if "cuDNN" in torch_gpu.KERNELS else "FlashAttention"):
            losses = [training.start_step(*x) for x in itertools.islice(batches, count)]
        return [loss.item() for loss in losses]

    return steps


def gpt2(toy: bool) -> Finding:
    """PyTorch is compiled, with fused AdamW and cuDNN's attention, and waits for no loss."""
    config = config_of(GPT2, toy)
    tokens, weights = workloads.random_tokens(config), workloads.initial_weights(config)
    contenders: dict[str, Steps] = {
        "ours": functools.partial(take, start(config, weights)),
        "PyTorch": _torch_steps(config, tokens, weights, compiled=not toy),
    }
    losses = {name: steps(3) for name, steps in contenders.items()}
    np.testing.assert_allclose(losses["ours"], losses["PyTorch"], rtol=0, atol=0.02)
    timings = _race(contenders, turn=10)
    rows, about = _rows(config, timings, "PyTorch")
    return table(f"GPT-2 124M, {about}", rows, {"timings": raw(timings), "first_losses": losses})


def breakdown(toy: bool) -> Finding:
    config = config_of(GPT2, toy)
    with tempfile.TemporaryDirectory() as folder:
        seconds = profile.record(start(config), Path(folder))
    text = f"```\n{profile.describe(seconds)}\n```"
    return Finding("Where GPT-2's step goes", text, results=seconds)


def _in_8_bits(name: str, policy: Policy, toy: bool) -> Finding:
    """The two take turns on one state, which has the same arrays under both policies."""
    config = config_of(BILLION, toy)
    wide = workloads.random_loop(make_trainer(config))
    loops = {
        "bfloat16": wide,
        name: Loop(
            make_trainer(config, parts=CustomParts(policy=policy)), wide.dataset, wide.state
        ),
    }
    with ThreadPoolExecutor() as pool:
        list(pool.map(Loop.compiled, loops.values()))
    shared = [wide.state]

    def steps(loop: Loop, count: int) -> list[float]:
        loop.state = shared.pop()
        losses = take(loop, count)
        shared.append(loop.state)
        return losses

    contenders: dict[str, Steps] = {k: functools.partial(steps, x) for k, x in loops.items()}
    losses = {k: x(2) for k, x in contenders.items()}
    timings = _race(contenders, turn=3)
    if skipped := int(scaling_state(shared[0].optimizer).skipped_steps):
        raise RuntimeError(f"{skipped} steps were skipped, so their numbers were not finite")
    rows, about = _rows(config, timings, "bfloat16")
    # If XLA missed the pattern, it would multiply in a wider format and say nothing.
    program = loops[name].compiled().as_text() or ""
    narrow = len(re.findall(r"(s32\[.*__cublas|__cublas\$lt\$matmul\$f8)", program))
    text = f"cuBLAS takes {narrow} of the {12 * config.model.layers} products in {name}."
    results = {"timings": raw(timings), "first_losses": losses, "narrow_products": narrow}
    return table(f"A GPT of 1.3B, {about}", rows, results, text)


def float8(toy: bool) -> Finding:
    return _in_8_bits("float8", Policy("float8"), toy)


def int8(toy: bool) -> Finding:
    layers = ("*/attention/qkv", "*/attention/out", "*/mlp/hidden", "*/mlp/out")
    rules = dict.fromkeys(layers, dict.fromkeys(PRODUCTS, "int8"))
    return _in_8_bits("int8", Policy("bfloat16", rules), toy)
