"""Tells whether a run's own back ends are part of its model, which no export could carry."""

import dataclasses

import jax
import numpy as np

from sunformer.batch import Packing
from sunformer.checkpoints.model_source import ModelSource
from sunformer.config.fields import KernelConfig
from sunformer.errors import UserError
from sunformer.inference.model import Model
from sunformer.inference.weights import RuntimeWeights
from sunformer.precision.policy import Policy

_TOLERANCE = 2e-3  # of the largest logit


def require_standard_ops(source: ModelSource) -> None:
    """Refuses a run whose own back ends give other logits than ours, on a row of random input."""
    if source.kernels is None:
        return
    custom = _logits(source)
    standard = _logits(dataclasses.replace(source, kernels=KernelConfig("xla")))
    if not abs(custom - standard).max() <= _TOLERANCE * abs(standard).max():
        named = [
            f"kernels.{k}={x}" for k, x in vars(source.kernels).items() if x not in (None, "auto")
        ]
        raise UserError(
            f"{source.name} was trained with {', '.join(named)}, which changes its logits, and "
            "other tools cannot run that; use the run's workdir as the model"
        )


def _logits(source: ModelSource) -> np.ndarray:
    model = Model(source, Policy())
    a = model.architecture
    rng = np.random.default_rng(0)
    tokens = rng.integers(a.vocab_size, size=(1, model.seq_len), dtype=np.int32)
    packing = Packing(gather_positions=np.zeros((1, 1), np.int32) if a.pools else None)
    if a.pools and a.causal:
        packing = Packing(gather_positions=np.full((1, 1), model.seq_len - 1, np.int32))
    if a.encoder_layers:
        ones = np.ones_like(tokens)
        packing = Packing(ones, None, tokens, ones)
    if a.reads_images:
        shape = (1, model.seq_len, a.channels * a.patch_size**2)
        packing = packing._replace(patches=rng.standard_normal(shape, np.float32))

    @jax.jit
    def forward(weights: RuntimeWeights, tokens: jax.Array, packing: Packing) -> jax.Array:
        return model.with_weights(weights)(tokens, None, packing)

    with jax.default_matmul_precision("highest"):
        return np.asarray(forward(model.weights, tokens, packing))
