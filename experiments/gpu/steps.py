"""Whole training steps through the trainer's own loop, with a new batch for each."""

import functools
import itertools
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np

from experiments import workloads
from experiments.findings import Finding, Rows, raw, table
from experiments.workloads import Settings, Weights
from sunformer.analysis.machines import load_machine
from sunformer.batch import AnyBatch
from sunformer.config.fields import Config
from sunformer.perf.timing import Timing, alternate
from sunformer.precision import float8_layers
from sunformer.precision.formats import PRODUCTS
from sunformer.precision.policy import Policy
from sunformer.precision.scaling import scaling_state
from sunformer.training import efficiency, float8_guard
from sunformer.training.loop import Loop
from sunformer.training.parts import CustomParts
from sunformer.training.state import TrainState
from sunformer.training.trainer import Trainer, make_trainer
from sunformer.trees import Function
from sunformer.tuning import profile

Steps = Callable[[int], list[float]]  # takes so many, and returns their losses

# The vocabulary is GPT-2's, padded to a multiple of 64 as PyTorch needs it to be fast.
GPT2: Settings = {"model.layers": 12, "model.width": 768, "model.heads": 12, "model.bias": True}
GPT2 |= {"model.activation": "gelu_tanh", "model.vocab_size": 50_304}
GPT2 |= {"model.seq_len": 1024, "train.batch_size": 48}
QWEN: Settings = {"model.family": "qwen2", "model.layers": 28, "model.width": 1536}  # 2.5, of 1.5B
QWEN |= {"model.heads": 12, "model.kv_heads": 2, "model.feed_forward": 8960}
QWEN |= {"model.vocab_size": 151_936, "model.tied_head": True}
QWEN |= {"model.seq_len": 1024, "train.batch_size": 16}
_TOY = {"model.layers": 1, "model.width": 96, "model.heads": 2, "model.feed_forward": 384}
_TOY |= {"model.vocab_size": 256, "model.seq_len": 32, "train.batch_size": 2}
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


def on_one_state(loops: Mapping[str, Loop], state: TrainState) -> dict[str, Steps]:
    """Returns the steps of loops that take turns on one state, which must suit them all."""
    shared = [state]

    def steps(loop: Loop, count: int) -> list[float]:
        loop.state = shared.pop()
        losses = take(loop, count)
        shared.append(loop.state)
        return losses

    return {name: functools.partial(steps, loop) for name, loop in loops.items()}


def on_one_batch(trainer: Trainer, step: Function, state: TrainState, batch: AnyBatch) -> Steps:
    """Returns steps on a batch that stays on the device, which wait only for the last one."""
    inputs = trainer.loader.on_devices(batch), trainer.loader.stop_flags()

    def steps(count: int) -> list[float]:
        nonlocal state
        losses = []
        for _ in range(count):
            state, metrics = step(state, *inputs)
            losses.append(metrics["loss"])
        jax.block_until_ready(state)
        return list(map(float, losses))

    return steps


def _peak() -> tuple[float, str]:
    """Returns the peak FLOP/s for MFU, and its source: an H100's data sheet, or a measurement."""
    if "H100 80GB HBM3" in (kind := jax.local_devices()[0].device_kind) or kind == "NVIDIA H200":
        return load_machine("h100").peak_half, "data sheet"
    return efficiency.local_peak("bfloat16")


def rows_of(config: Config, timings: dict[str, Timing], base: str) -> tuple[Rows, str]:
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


def race(contenders: dict[str, Steps], turn: int) -> dict[str, Timing]:
    calls = {name: functools.partial(steps, turn) for name, steps in contenders.items()}
    timings = alternate(calls, _ROUNDS, turn_seconds=0, settle_seconds=0)
    return workloads.per_call(timings, turn)


def torch_steps(
    config: Config, batches: Iterator[Iterable[np.ndarray]], weights: Weights, compiled: bool
) -> Steps:
    from third_party import torch_gpt, torch_gpu

    model = torch_gpt.GPT(**vars(config.model)).load(weights).to(torch_gpu.DEVICE)
    training = torch_gpt.Training(model, "bfloat16", compiled=compiled)

    def steps(count: int) -> list[float]:
        with torch_gpu.using("cuDNN" if "cuDNN" in torch_gpu.KERNELS else "FlashAttention"):
            losses = [training.start_step(*x) for x in itertools.islice(batches, count)]
        return [loss.item() for loss in losses]

    return steps


def gpt2(toy: bool) -> Finding:
    """PyTorch is compiled, with fused AdamW and cuDNN's attention, and waits for no loss."""
    config = config_of(GPT2, toy)
    tokens, weights = workloads.random_tokens(config), workloads.initial_weights(config)
    batches = (
        map(np.asarray, tokens.get_batch(config.train.seed, step)[:2]) for step in itertools.count()
    )
    contenders: dict[str, Steps] = {
        "ours": functools.partial(take, start(config, weights)),
        "PyTorch": torch_steps(config, batches, weights, compiled=not toy),
    }
    losses = {name: steps(3) for name, steps in contenders.items()}
    np.testing.assert_allclose(losses["ours"], losses["PyTorch"], rtol=0, atol=0.02)
    timings = race(contenders, turn=10)
    rows, about = rows_of(config, timings, "PyTorch")
    return table(f"GPT-2 124M, {about}", rows, {"timings": raw(timings), "first_losses": losses})


def breakdown(toy: bool) -> Finding:
    """The step with no loop around it tells how much of the time is the host's."""
    config = config_of(GPT2, toy)
    loop = start(config)
    with tempfile.TemporaryDirectory() as folder:
        seconds = profile.record(loop, Path(folder))
    trainer, batch = loop.trainer, workloads.first_batch(config)
    contenders: dict[str, Steps] = {
        "in the loop": functools.partial(take, loop),
        "with no loop": on_one_batch(trainer, loop.compiled(), trainer.init(), batch),
    }
    timings = race(contenders, turn=10)
    rows, about = rows_of(config, timings, "in the loop")
    text = f"```\n{profile.describe(seconds)}\n```"
    return table(f"Where GPT-2's step goes, {about}", rows, seconds | raw(timings), text)


def _in_8_bits(title: str, wide: Trainer, policies: Mapping[str, Policy]) -> Finding:
    """They take turns with bfloat16 on one state, which has the same arrays under each policy."""
    first = workloads.random_loop(wide)
    loops = {"bfloat16": first}
    for name, policy in policies.items():
        trainer = make_trainer(wide.config, parts=CustomParts(policy=policy))
        loops[name] = Loop(trainer, first.dataset, first.state)
    with ThreadPoolExecutor() as pool:
        list(pool.map(Loop.compiled, loops.values()))
    contenders = on_one_state(loops, first.state)
    losses = {k: x(2) for k, x in contenders.items()}
    timings = race(contenders, turn=3)
    *_, last = loops.values()
    if skipped := int(scaling_state(last.state.optimizer).skipped_steps):
        raise RuntimeError(f"{skipped} steps were skipped, so their numbers were not finite")
    rows, about = rows_of(wide.config, timings, "bfloat16")
    # If XLA missed the pattern, it would multiply in a wider format and say nothing.
    pattern = r"s32\[.*__cublas|__cublas\$lt\$matmul\$f8"
    narrow = {k: len(re.findall(pattern, loops[k].compiled().as_text() or "")) for k in policies}
    text = " ".join(f"With {k}, cuBLAS has {x} matmuls in 8 bits." for k, x in narrow.items())
    results = {"timings": raw(timings), "first_losses": losses, "narrow_products": narrow}
    return table(f"{title}, {about}", rows, results, text)


def float8(toy: bool) -> Finding:
    """By layer, it goes by the table that the part `float8_layers` has written."""
    wide = make_trainer(config_of(QWEN, toy))
    paying = float8_guard.savings(wide)
    by_layer = float8_layers.only_in(paying, wide.model_def.formats)
    policies = {"float8 by layer": by_layer} if paying else {}
    if by_layer.rules:
        policies["float8 in every layer"] = Policy("float8")
    title = "Qwen2.5 1.5B" if paying else "Qwen2.5 1.5B (the table has no layer that pays)"
    return _in_8_bits(title, wide, policies)


def int8(toy: bool) -> Finding:
    layers = ("*/attention/qkv", "*/attention/out", "*/mlp/hidden", "*/mlp/out")
    policy = Policy("bfloat16", dict.fromkeys(layers, dict.fromkeys(PRODUCTS, "int8")))
    return _in_8_bits("GPT-2 124M", make_trainer(config_of(GPT2, toy)), {"int8": policy})
