"""A run's float8 by layer: where it pays, its calibration, and promotion if an error grows."""

import logging
from collections.abc import Collection

from sunformer.precision import float8_layers
from sunformer.precision.float8_layers import BUDGET, error
from sunformer.precision.policy import Policy
from sunformer.training.int8_errors import Measured
from sunformer.training.trainer import Trainer

RUNNING_BUDGET = 2 * BUDGET  # as for int8, since each promotion compiles the step again
log = logging.getLogger("sunformer")


def savings(trainer: Trainer) -> dict[str, float]:
    """Returns the seconds a step that float8 saves, for each trained layer in which it pays."""
    layout, loader = trainer.sharding.layout, trainer.loader
    rows = loader.micro_batch_rows * loader.length // layout.mesh.sequence
    found = {}
    for layer in filter(float8_layers.is_candidate, trainer.model_def.formats):
        kernel = f"{layer}/kernel"
        if len(layout.shapes.get(kernel, ())) == 2 and kernel not in trainer.model_def.frozen:
            saving = float8_layers.saving(rows, *layout.block_shape(kernel))
            found[layer] = saving * loader.micro_batches
    return {layer: seconds for layer, seconds in found.items() if seconds}


def calibrated(measured: Measured, paying: Collection[str], layers: Collection[str]) -> Policy:
    """Returns the policy with float8 in each of `layers` where it pays and is within the budget."""
    chosen = [name for name in measured if name in paying and error(measured[name]) <= BUDGET]
    log.info(
        "Calibration put %d layers in float8, of %d in which it pays", len(chosen), len(paying)
    )
    return float8_layers.only_in(chosen, layers)


def promoted(policy: Policy, measured: Measured, step: int) -> Policy:
    """Returns the policy with bfloat16 for each layer in float8 that is past the budget."""
    rules = dict(policy.rules)
    for name, layer in measured.items():
        if policy.format(name).forward == "float8" and not error(layer) <= RUNNING_BUDGET:
            rules[name] = {"compute": "bfloat16"}
            off = f"{error(layer):.1%}"
            log.info("Step %d promotes %s to bfloat16, from %s off in float8", step, name, off)
    return Policy(policy.preset, rules)
