"""Chooses the layers whose weights can be stored in 4 bits, by how far each moves the outputs."""

import bisect
import math
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array
from tqdm import tqdm

from sunformer.batch import Batch
from sunformer.errors import UserError
from sunformer.inference.model import Model
from sunformer.inference.weights import RuntimeWeights, storable
from sunformer.ops.quantized import Quantized, to_int4, to_int8
from sunformer.precision.calibration import Calibration
from sunformer.precision.policy import Policy, columns

BUDGET = 0.02


def calibrate_int4(model: Model, batches: Sequence[Batch], budget: float | None) -> Calibration:
    """Picks an int8 model's layers for int4, lowest cost per byte first, within `budget`.

    The cost is the mean Kullback-Leibler divergence from `model`'s predictions, which is the loss
    that is added if those are right. For a head with scores, it is half their squared change.
    """
    budget = BUDGET if budget is None else budget
    if not 0 < budget < math.inf:
        raise UserError(f"budget must be above 0, such as {BUDGET}; got {budget}")
    layers = storable(model.abstract)
    candidates = {name: model.weights[name] for name in layers}
    int8 = {name: x for name, x in candidates.items() if isinstance(x, Quantized)}
    int4 = {name: to_int8(to_int4(x)) for name, x in int8.items()}  # so one program serves

    @jax.jit
    def predict(weights: RuntimeWeights, batch: Batch) -> Array:
        logits = model.with_weights(weights)(jnp.asarray(batch.inputs), None, batch.packing)
        return jax.nn.log_softmax(logits) if model.task.has_softmax else logits

    @jax.jit
    def divergence(weights: RuntimeWeights, batch: Batch, reference: Array) -> Array:
        gaps = reference - predict(weights, batch)
        is_read = jnp.atleast_3d(batch.weights > 0)
        each = jnp.exp(reference) * gaps if model.task.has_softmax else gaps**2 / 2
        return jnp.where(is_read, each, 0).sum() / is_read.sum().clip(1)

    pairs = [(batch, predict(model.weights, batch)) for batch in batches]

    def cost(names: Iterable[str]) -> float:
        weights = model.weights | {name: int4[name] for name in names}
        return sum(float(divergence(weights, *pair)) for pair in pairs) / len(pairs)

    alone = {x: cost([x]) for x in tqdm(int8, "Calibrating", unit=" layers", delay=2, leave=False)}
    sizes = {name: math.prod(x.shape) for name, x in int8.items()}
    order = sorted(int8, key=lambda name: alone[name] / sizes[name])
    count = bisect.bisect(range(1, len(order) + 1), budget, key=lambda n: cost(order[:n]))
    chosen = [name for name in int8 if name in order[:count]]

    rows = [("layer", "weights", "cost alone", "stored")]
    rows += [
        (layers[x], f"{sizes[x]:,}", f"{alone[x]:.5f}", "int4" if x in chosen else "int8")
        for x in int8
    ]
    share = sum(map(sizes.__getitem__, chosen)) / sum(sizes.values())
    report = f"{columns(rows)}\n{share:.0%} of the weights are in 4 bits, at {cost(chosen):.4f}"
    reason = "costs {:.5f} in 4 bits, and the budget is spent on cheaper layers"
    promoted = {layers[x]: reason.format(alone[x]) for x in int8 if x not in chosen}
    return Calibration(
        Policy("int8", {layers[x]: {"stored": "int4"} for x in chosen}), promoted, report
    )
