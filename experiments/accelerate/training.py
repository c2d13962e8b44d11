"""Stock models' steps and losses, under plain `jit` and with the two lines of sunformer's."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import optax
from flax import linen

import sunformer
from experiments import workloads
from experiments.accelerate import stock, stock_equinox
from experiments.accelerate.stock import Built, Size
from experiments.findings import Finding, Row, raw, spread, table
from experiments.lab import Lab
from sunformer.ops import native
from sunformer.perf.timing import Timing, alternate
from sunformer.training.trainer import make_trainer
from sunformer.trees import Function, Params, Tree
from third_party import fashion_mnist, stock_packages

Batch = tuple[np.ndarray, np.ndarray]  # inputs and targets
VIT, PUBLIC = "ViT, Linen", "ViT of the package Equimo"
_CHARACTERS, _CLASSES, _SIDE = 65, 10, 28
_VALIDATION_BATCHES = 16


def _public(size: Size, key: jax.Array, *_: object) -> Built:
    return stock_packages.equimo_vit(*size, _SIDE, key)


class Stock(NamedTuple):
    build: Callable[[Size, jax.Array, Tree, Function | None], Built]
    attention: Function | None  # ours, if the model takes one


MODELS = {
    "GPT, Linen": Stock(stock.linen_gpt, sunformer.flax_attention),
    "GPT, NNX": Stock(stock.nnx_gpt, sunformer.flax_attention),
    "GPT, Equinox": Stock(stock_equinox.gpt, sunformer.dot_product_attention),
    VIT: Stock(stock.linen_vit, sunformer.flax_attention),
    "GPT, with eqx.nn.MultiheadAttention": Stock(stock_equinox.gpt_with_built_in_attention, None),
    PUBLIC: Stock(_public, None),
}


def _loss_of(apply: Function) -> Function:
    def loss(weights: Params, inputs: jax.Array, targets: jax.Array) -> jax.Array:
        logits = apply(weights, inputs)
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()

    return loss


class Learner:
    """A user's own loop: AdamW on a jitted step, with the weights and the state donated."""

    def __init__(self, weights: Params, loss: Function, rate: optax.ScalarOrSchedule) -> None:
        optimizer = optax.adamw(rate)

        @functools.partial(jax.jit, donate_argnums=(0, 1))
        def update(weights: Params, state: Tree, batch: Batch) -> tuple[Params, Tree, jax.Array]:
            value, grads = jax.value_and_grad(loss)(weights, *batch)
            updates, state = optimizer.update(grads, state, weights)
            return optax.apply_updates(weights, updates), state, value

        self.weights, self.loss = weights, jax.jit(loss)
        self._state, self._update = optimizer.init(weights), update

    def step(self, batch: Batch) -> float:
        results = self._update(self.weights, self._state, batch)
        self.weights, self._state, value = jax.block_until_ready(results)
        return float(value)


def _learner(
    model: str,
    size: Size,
    batch: Batch,
    policy: str | None,
    *,
    fused: bool,
    seed: int = 0,
    rate: optax.ScalarOrSchedule = 3e-4,
) -> Learner:
    build, attention = MODELS[model]
    weights, apply = build(size, jax.random.key(seed), batch[0], attention if fused else None)
    loss = _loss_of(apply)
    return Learner(weights, sunformer.accelerate(loss, policy) if policy else loss, rate)


def _random_batch(model: str, size: Size, rows: int) -> Batch:
    rng = np.random.default_rng(0)
    if model in (VIT, PUBLIC):
        return rng.random((rows, _SIDE, _SIDE, 1), "f"), rng.integers(size.classes, size=rows)
    tokens = rng.integers(size.classes, size=(rows, size.length + 1))
    return tokens[:, :-1], tokens[:, 1:]


def _our_block(size: Size, rows: int) -> Callable[[], float]:
    """Returns the step of sunformer's own GPT-2 of that size, in int8."""
    settings = {f"model.{name}": getattr(size, name) for name in ("layers", "width", "heads")}
    settings |= {"model.seq_len": size.length, "model.vocab_size": size.classes}
    settings |= {"model.bias": True, "train.batch_size": rows, "precision.policy": "int8"}
    return workloads.stepper(make_trainer(workloads.timing_config(settings)))


def _with_qwix(size: Size, batch: Batch) -> Learner:
    model = stock_packages.with_qwix(stock.LinenGPT(size, linen.dot_product_attention))
    return Learner(jax.jit(model.init)(jax.random.key(0), batch[0]), _loss_of(model.apply), 3e-4)


def time_steps(model: str, size: list[int], rows: int, rounds: int, qwix: bool) -> Tree:
    """Returns each contender's seconds in each round."""
    shape = Size(*size)
    batch = _random_batch(model, shape, rows)
    learner = functools.partial(_learner, model, shape, batch)
    learners = {"plain": learner(None, fused=False), "one line": learner("int8", fused=False)}
    if MODELS[model].attention:
        learners["two lines"] = learner("int8", fused=True)
        learners["two lines, float32"] = learner("float32", fused=True)
    if qwix:
        learners["Qwix"] = _with_qwix(shape, batch)
    steps = {name: functools.partial(x.step, batch) for name, x in learners.items()}
    steps["our block"] = functools.partial(_our_block(shape, rows))
    for step in steps.values():
        step()
    return raw(alternate(steps, rounds))


def _shapes(lab: Lab) -> Iterator[tuple[str, Size, int]]:
    """Yields each model with a size and a batch's rows."""
    if lab.size == "toy":
        yield "GPT, Equinox", Size(1, 16, 2, 8, _CHARACTERS), 2
        return
    gpt, vit = Size(3, 384, 6, 512, _CHARACTERS), Size(3, 384, 6, 196, _CLASSES)
    for model in MODELS:
        yield (model, vit, 10) if model in (VIT, PUBLIC) else (model, gpt, 4)
    yield VIT, Size(2, 768, 12, 196, _CLASSES), 8
    yield "GPT, Linen", Size(2, 768, 12, 128, _CHARACTERS), 8
    yield "GPT, Linen", Size(4, 128, 4, 64, _CHARACTERS), 12
    yield "GPT, Linen", Size(3, 384, 6, 256, 16384), 4


def steps(lab: Lab) -> Finding:
    has_qwix = importlib.util.find_spec("qwix") is not None
    shapes = list(_shapes(lab))
    cases = [
        {"model": model, "size": size, "rows": rows, "rounds": lab.pick(1, 5, 15)}
        | {"qwix": has_qwix and number == 0 and model == "GPT, Linen"}
        for number, (model, size, rows) in enumerate(shapes)
    ]
    results, lines = lab.sweep(time_steps, cases, timed=True), []
    for (model, size, rows), found in zip(shapes, results, strict=True):
        timings = {name: Timing(rounds) for name, rounds in found.items()}
        plain, ours = timings.pop("plain"), timings.pop("our block")
        shape = f"{size.layers} × {size.width}, {rows} × {size.length}, {size.classes:,}"
        row: Row = {"model": model, "layers × width, batch, classes": shape, "plain ms": str(plain)}
        row |= {name: f"{x.speedup_over(plain):.2f}×" for name, x in timings.items()}
        best = timings.get("two lines", timings["one line"])
        lines.append(row | {"of our block": f"{best.speedup_over(ours):.0%}"})
    return table(f"A step's speed over plain jit, on {native.instruction_set()}", lines, results)


def _batches(model: str, data: str, length: int, seed: int, held_out: bool) -> Iterator[Batch]:
    """Yields batches of about 1,000 tokens, of Tiny Shakespeare or Fashion-MNIST."""
    rng, rows = np.random.default_rng(seed), 1024 // length
    if model in (VIT, PUBLIC):
        pictures, labels = fashion_mnist.read(Path(data), "t10k" if held_out else "train")
        while True:
            chosen = rng.integers(len(labels), size=rows * (4 if held_out else 1))
            yield pictures[chosen, ..., None] / np.float32(255), labels[chosen].astype(np.int32)
    characters = np.unique(np.fromfile(data, np.uint8), return_inverse=True)[1]
    tokens = np.split(characters, [len(characters) * 9 // 10])[held_out]
    while True:
        windows = tokens[rng.integers(len(tokens) - length, size=(rows, 1)) + np.arange(length + 1)]
        yield windows[:, :-1], windows[:, 1:]


def final_loss(model: str, data: str, policy: str | None, seed: int, steps: int) -> float:
    """Trains with a warm-up and a cosine, and returns the loss on held-out data."""
    size = Size(3, 384, 6, *((49, _CLASSES) if model in (VIT, PUBLIC) else (128, _CHARACTERS)))
    batches = _batches(model, data, size.length, seed, held_out=False)
    rate = optax.warmup_cosine_decay_schedule(0, 3e-4, steps // 10, steps)
    learner = _learner(model, size, next(batches), policy, fused=bool(policy), seed=seed, rate=rate)
    for _ in range(steps):
        learner.step(next(batches))
    held_out = _batches(model, data, size.length, 0, held_out=True)
    each = [learner.loss(learner.weights, *next(held_out)) for _ in range(_VALIDATION_BATCHES)]
    return float(np.mean(each))


def losses(lab: Lab, text: Path, pictures: Path, steps: int) -> Finding:
    rows, results = [], {}
    for model in (name for name, x in MODELS.items() if x.attention or name == PUBLIC):
        shared = {
            "model": model,
            "data": str(pictures if model in (VIT, PUBLIC) else text),
            "steps": steps,
        }
        cases = [
            shared | {"seed": seed, "policy": policy}
            for policy in (None, "int8")
            for seed in range(lab.seeds)
        ]
        results[model] = lab.sweep(final_loss, cases)
        plain, ours = np.reshape(results[model], (2, -1))
        row = {"model": model, "plain, float32": spread(plain), "accelerated": spread(ours)}
        rows.append(row | {"difference": spread(ours - plain, "+.4f")})
    return table(f"Held-out loss after {steps} steps", rows, results)
