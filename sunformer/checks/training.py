"""Checks of a few training steps of each family, policy and option, and of a save and a resume."""

import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx

from sunformer.batch import Batch, Packing
from sunformer.checkpoints.arrays import Arrays
from sunformer.checkpoints.manager import Checkpoint, Checkpoints
from sunformer.checks.oracle import require
from sunformer.config.fields import Config, KernelConfig
from sunformer.config.files import updated
from sunformer.data.batches import Windows
from sunformer.models.architecture import Architecture
from sunformer.models.families import FAMILIES
from sunformer.models.transformer import abstract_model
from sunformer.ops.dispatch import CUBLASLT
from sunformer.parallel.mesh import on_host
from sunformer.precision import float8_layers
from sunformer.precision.policy import PRESETS
from sunformer.training import snapshot
from sunformer.training.groups import decays_of
from sunformer.training.int8_errors import ErrorMeter
from sunformer.training.losses import summed_loss
from sunformer.training.parts import CustomParts
from sunformer.training.state import TrainState
from sunformer.training.trainer import Trainer, make_trainer
from sunformer.training.update_rules import update_rule
from sunformer.trees import Tree, by_name, map_named

_ROWS, _LENGTH, _VOCABULARY, _STEPS = 2, 80, 50, 4
SETTINGS = {
    **{"model.layers": 1, "model.width": 32, "model.heads": 2, "model.vocab_size": _VOCABULARY},
    **{"model.seq_len": _LENGTH, "train.batch_size": _ROWS, "mesh.data": 1},
    **{"optimizer.warmup_steps": 0, "optimizer.max_grad_norm": 0, "precision.tf32": False},
}
# Of the whole gradient, relative to its norm.
ERRORS = {"float32": 1e-4, "bfloat16": 0.03, "float16": 0.01, "pure_float16": 0.01}
ERRORS |= {"float8": 0.2, "int8": 0.05}


def packed_batch(trainer: Trainer) -> Batch:
    """Returns a random batch of three packed records a row, and then padding.

    A model of images has patches for its tokens.
    """
    a = trainer.model_def.transformer
    rng = np.random.default_rng(0)
    shape = trainer.loader.rows, trainer.loader.length
    inputs, targets = rng.integers(a.vocab_size, size=(2, *shape), dtype=np.int32)
    segments = (np.sort(rng.integers(1, 5, shape)) % 4).astype(np.int32)
    source = (targets, segments) if a.encoder_layers else ()
    keys = rng.integers(2**32, size=(shape[0], 2), dtype=np.uint32)
    packing = Packing(segments, None, *source)
    if a.reads_images:
        packing = packing._replace(
            patches=rng.standard_normal((*shape, a.channels * a.patch_size**2), "f")
        )
    return Batch(inputs, targets, (segments > 0).astype("f"), keys, packing)


def random_weights(shapes: Tree) -> Tree:
    """Returns random weights, large enough that attention is far from uniform."""
    rng = np.random.default_rng(0)
    return map_named(
        lambda name, x: np.float32(rng.normal(name.endswith("gain"), 0.1, x.shape)), shapes
    )


def reference_graph(a: Architecture) -> nnx.GraphDef:
    """Returns the model's graph for the standard method in float32."""
    return nnx.graphdef(abstract_model(a, kernels=KernelConfig("xla", attention_fusion="none"))[0])


def _reference(trainer: Trainer, weights: Tree) -> tuple[jax.Array, Tree]:
    """Returns the first loss and gradient, by the standard method in float32 on the CPU."""
    graph, batch = reference_graph(trainer.model_def.transformer), packed_batch(trainer)

    def loss(weights: Tree, batch: Batch) -> jax.Array:
        return summed_loss(nnx.merge(graph, weights), batch) / batch.weights.sum()

    with on_host():
        return jax.jit(jax.value_and_grad(loss))(weights, batch)


def _take(trainer: Trainer, state: TrainState, steps: int) -> tuple[TrainState, list[float]]:
    inputs, losses = (packed_batch(trainer), trainer.loader.stop_flags(False)), []
    for _ in range(steps):
        state, metrics = trainer.step(state, *inputs)
        losses.append(float(metrics["loss"]))
    return state, losses


def _check_resume(trainer: Trainer, arrays: Arrays, unbroken: list[float]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        checkpoints = Checkpoints(Path(folder))
        checkpoints.save(Checkpoint(1, arrays, {}), keep=1)
        checkpoints.finish(keep=1)
        state = snapshot.from_arrays(trainer, checkpoints.load(1).arrays)
    for name, x in snapshot.to_arrays(trainer, state).items():
        require(np.array_equal(x, arrays[name]), f"{name} changed in a checkpoint")
    # On a GPU, cuDNN and XLA sum some gradients in no fixed order.
    rounding = 0 if jax.default_backend() == "cpu" else 1e-3
    _, resumed = _take(trainer, state, len(unbroken))
    same = np.allclose(resumed, unbroken, rtol=rounding, atol=0)
    require(same, f"the losses are {resumed} after a resume, and {unbroken} without one")


def check_steps(settings: dict[str, object], resume: bool = False) -> None:
    """Checks the first loss and gradient against a reference, and that the loss then falls."""
    config = updated(Config(), SETTINGS | settings)
    keep_gradient = optax.trace(decay=0)
    rule, _ = update_rule(config, decays_of(config.optimizer, []))
    trainer = make_trainer(config, parts=CustomParts(optimizer=optax.chain(keep_gradient, rule)))
    weights = random_weights(trainer.model_def.shapes)
    state, (first,) = _take(trainer, trainer.init(by_name(weights)), 1)
    arrays = snapshot.to_arrays(trainer, state)
    loss, gradients = _reference(trainer, weights)

    want = by_name(jax.device_get(gradients))
    errors = [np.linalg.norm(arrays[f"optimizer/0/trace/{name}"] - x) for name, x in want.items()]
    error = np.linalg.norm(errors) / np.linalg.norm([np.linalg.norm(x) for x in want.values()])
    allowed, worst = ERRORS[trainer.config.precision.policy], list(want)[np.argmax(errors)]
    require(abs(first - loss) <= allowed, f"the first loss is {first:.5f}, not {loss:.5f}")
    require(error <= allowed, f"the gradient is off by {error:.2%}, most of all in {worst}")

    later = _take(trainer, state, _STEPS - 1)[1]
    require(later[-1] < first, f"the loss went from {first:.4f} to {later[-1]:.4f}")
    if resume:
        _check_resume(trainer, arrays, later)


def check_float8_errors() -> None:
    """Checks that calibration measures the error of float8's rounding in each layer."""
    trainer = make_trainer(updated(Config(), SETTINGS | {"precision.policy": "float8"}))
    state = trainer.init(by_name(random_weights(trainer.model_def.shapes)))
    text = Windows(np.random.default_rng(0).integers(_VOCABULARY, size=1000), _ROWS, _LENGTH)
    measured = ErrorMeter(trainer, of_float8=True).measure(state, text, 0)
    require(len(measured) == 4, f"it measured {list(measured)}, and not a block's four layers")
    for name, layer in measured.items():
        error = float8_layers.error(layer)
        require(0.02 < error <= float8_layers.BUDGET, f"float8's error is {error:.1%} in {name}")


def _options() -> dict[str, dict[str, object]]:
    """Returns the settings of each option that changes the step's programs."""
    experts = {"model.experts_per_token": 2, "model.balance_weight": 0, "model.z_weight": 0}
    bfloat16 = {"precision.policy": "bfloat16", "model.bias": True}
    options: dict[str, dict[str, object]] = {
        # Rounding would change a router's choices, unless every token goes to every expert.
        "experts in float32": experts | {"model.experts": 4, "precision.policy": "float32"},
        "experts in bfloat16": experts | bfloat16 | {"model.experts": 2},
        "offload": {"optimizer.offload": True},
        "the loss in chunks": {"kernels.loss_chunk": 64},
    }
    for passes in ("none", "forward", "both"):
        options[f"split_qkv={passes}"] = bfloat16 | {"kernels.split_qkv": passes}
    if not CUBLASLT.unavailable():
        fused = {"kernels.backend": CUBLASLT.name, "model.activation": "gelu_tanh"}
        options["the epilogues of cublaslt"] = bfloat16 | fused
    return options


def checks() -> Iterator[tuple[str, Callable[[], object]]]:
    for option, settings in _options().items():
        yield f"steps with {option}", functools.partial(check_steps, settings)
    yield "the calibration of float8", check_float8_errors
    for family in FAMILIES:
        yield f"steps of {family}", functools.partial(check_steps, {"model.family": family})
    usual = make_trainer(updated(Config(), SETTINGS)).config.precision.policy
    for policy in PRESETS:
        if policy != usual:
            yield f"steps in {policy}", functools.partial(check_steps, {"precision.policy": policy})
    yield (
        "dropout, a save and a resume",
        functools.partial(check_steps, {"model.dropout": 0.1}, True),
    )
