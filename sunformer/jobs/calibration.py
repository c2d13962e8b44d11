"""Calibrates a stored model on some data."""

import dataclasses

import jax
import numpy as np
from flax import nnx

from sunformer.batch import Batch
from sunformer.data.batches import Windows
from sunformer.data.images import ImageSplit, decode
from sunformer.data.packing import Packed, pack
from sunformer.data.preprocessors import Preprocessor
from sunformer.data.sources import Source
from sunformer.errors import UserError
from sunformer.inference.int4_calibration import calibrate_int4
from sunformer.inference.model import Model
from sunformer.precision.calibration import Calibration, calibrate
from sunformer.precision.observers import Observers
from sunformer.training.losses import summed_loss
from sunformer.trees import Tree

_USUAL_LENGTH = 128  # for a model that does not say what it is trained on
_MOST_EXAMPLES = 8  # at once


def calibrate_model(
    model: Model, source: Source, dtype: str, batches: int, budget: float | None = None
) -> Calibration:
    """Calibrates a precision policy for `dtype`. `model` is in float32, or for "int4" in int8."""
    if dtype == "int4":  # it runs them once for each layer, and keeps their logits
        split = _split(model, source, _MOST_EXAMPLES if model.architecture.labels else 2)
        return calibrate_int4(model, [split.get_batch(0, step) for step in range(batches)], budget)
    batch_size = model.source.usage.batch_size
    rows, graph = min(batch_size, _MOST_EXAMPLES), nnx.graphdef(model.abstract)
    split = _split(model, source, rows)

    def loss(params: Tree, batch: Batch, scales: Observers) -> jax.Array:
        total = summed_loss(nnx.merge(graph, params), batch, scales)
        count = batch.weights.sum() * batch_size / rows  # so gradients are of training's size
        return total / count

    return calibrate(
        loss,
        model.params,
        (split.get_batch(0, step) for step in range(batches)),
        layers=model.abstract.layer_paths,
        branches=model.abstract.branches,
        dtype=dtype,
        budget=budget,
    )


def _split(model: Model, source: Source, rows: int) -> Packed | ImageSplit | Windows:
    if isinstance(model.tokenizer, Preprocessor):
        pixels = decode(source, model.tokenizer, None).pixels
        everything = np.arange(len(pixels))
        classes = everything % len(model.architecture.labels)
        return ImageSplit(model.tokenizer, pixels, everything, classes, rows)
    a, length = model.architecture, model.source.usage.seq_len or min(model.seq_len, _USUAL_LENGTH)
    task = model.task
    encoder = dataclasses.replace(model.encoder(source.config.template), seq_len=length)
    # Any labels give gradients of about the right size, but only a custom task knows its own form.
    data = task.tokenize(source, encoder, with_labels=task.is_custom)
    if len(data.entries):
        targets = (task.targets if task.is_custom else task.dummy_targets)(data.labels, a)
        everything = np.arange(len(data.entries))
        return pack(task.collator(a, model.tokenizer), data, everything, targets, rows, length)
    if len(data.tokens) < 2:
        raise UserError(f"{source.name} has only 1 token, and a loss needs 2; use more text")
    return Windows(data.tokens, rows, min(length, len(data.tokens) - 1))
