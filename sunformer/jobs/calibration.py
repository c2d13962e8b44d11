"""Calibrates a stored model on some data."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np
from flax import nnx

from sunformer.batch import Batch
from sunformer.checkpoints.model_source import ModelSource
from sunformer.config.files import load_config
from sunformer.data.batches import Windows
from sunformer.data.images import ImageSplit, decode
from sunformer.data.packing import Packed, pack
from sunformer.data.preprocessors import Preprocessor
from sunformer.data.shards import open_shards
from sunformer.data.sources import Source
from sunformer.errors import UserError
from sunformer.inference.int4_calibration import calibrate_int4
from sunformer.inference.model import Model
from sunformer.jobs.inputs import Reading
from sunformer.jobs.prepare import initial_state, prepare
from sunformer.models.layers import StandIn, named_layers
from sunformer.models.transformer import Transformer
from sunformer.precision.calibration import Calibration, calibrate
from sunformer.precision.observers import Observers
from sunformer.tasks.masked_lm import MaskedLM
from sunformer.training.losses import summed_loss
from sunformer.training.parts import CustomParts
from sunformer.trees import Params, Tree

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
    rows = min(batch_size, _MOST_EXAMPLES)
    split = _split(model, source, rows)
    examples = [split.get_batch(0, step) for step in range(batches)]
    return _calibrate(model.abstract, model.params, examples, batch_size / rows, dtype, budget)


def may_get_a_new_head(origin: ModelSource, reading: Reading) -> bool:
    """Returns whether `train` may give the model another head for data that is read so."""
    a = origin.architecture
    is_encoder = a.reads_images or a.is_masked_lm or a.embeds
    return not (a.labels or a.custom_task) and (is_encoder or bool(reading.get("label_column")))


def calibrate_job(
    name: str,
    source: Source,
    reading: Reading,
    dtype: str,
    batches: int,
    budget: float | None = None,
) -> Calibration:
    """Calibrates the model, head and task that `train` would begin with on that data."""
    settings = {f"data.{field}": x for field, x in reading.items() if x is not None}
    path = source.config.path
    settings |= {"model.pretrained": name, "data.path": path, "data.validation_path": path}
    if source.is_plain and not reading.get("label_column"):  # even in folders
        settings["task"] = MaskedLM.name
    settings |= {"precision.policy": "float32", "train.eval_every": 0}
    tables = {x: source.table for x in ("data.path", "data.validation_path") if source.table}
    job = prepare(load_config("finetune", settings), parts=CustomParts(tables=tables))
    trainer = job.trainer()
    state = initial_state(job, trainer)
    module = trainer.model_def.model(state.params, state.frozen)
    examples = [job.dataset.train.get_batch(0, step) for step in range(batches)]
    return _calibrate(module, nnx.to_pure_dict(nnx.state(module)), examples, 1, dtype, budget)


def _calibrate(
    module: Transformer,
    params: Params,
    batches: Sequence[Tree],
    per_step: float,
    dtype: str,
    budget: float | None,
) -> Calibration:
    """Calibrates on the module's own loss. A training step takes `per_step` such batches."""
    graph = nnx.graphdef(module)

    def loss(params: Tree, batch: Batch, scales: Observers) -> jax.Array:
        total = summed_loss(nnx.merge(graph, params), batch, scales)
        count = batch.weights.sum() * per_step  # so gradients are of training's size
        return total / count

    return calibrate(
        loss,
        params,
        batches,
        layers=module.layer_paths,
        branches=module.branches,
        dtype=dtype,
        budget=budget,
        optional_layers=[path for path, x in named_layers(module) if isinstance(x, StandIn)],
    )


def _split(model: Model, source: Source, rows: int) -> Packed | ImageSplit | Windows:
    if isinstance(model.tokenizer, Preprocessor):
        pixels = decode(source, model.tokenizer, None).pixels
        everything = np.arange(len(pixels))
        classes = everything % len(model.architecture.labels)
        return ImageSplit(model.tokenizer, pixels, everything, classes, rows)
    a, length = model.architecture, model.source.usage.seq_len or min(model.seq_len, _USUAL_LENGTH)
    task = model.task
    if source.is_shards and task.reads_running_text:
        shards = open_shards(source.files, a.vocab_size)
        return Windows(shards, rows, max(min(length, len(shards) - 1), 1))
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
