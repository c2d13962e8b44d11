"""Calibrates the model of a saved run."""

from pathlib import Path

import jax
from flax import nnx

from sunformer.data.dataset import Batch, random_windows
from sunformer.data.text import read_text
from sunformer.data.tokenizers import tokenizer_from_json
from sunformer.errors import UserError
from sunformer.models.gpt import GPT
from sunformer.precision.calibration import Calibration, calibrate
from sunformer.precision.probes import Probes
from sunformer.train import snapshot
from sunformer.train.saved import load_best, saved_config
from sunformer.train.step import summed_loss
from sunformer.trees import Tree


def calibrate_run(workdir: Path, data: str, dtype: str, batches: int) -> Calibration:
    saved = load_best(workdir)
    config = saved_config(saved)
    tokens = tokenizer_from_json(saved.info["tokenizer"]).encode(read_text(data, "--data"))
    if len(tokens) < 2:
        raise UserError(f"--data={data} has only 1 token, and a loss needs 2; use more text")
    train, length = config.train, min(config.model.seq_len, len(tokens) - 1)
    model = nnx.eval_shape(lambda: GPT(config.model, rngs=nnx.Rngs(0)))
    graph, shapes = nnx.split(model)

    def loss(params: Tree, batch: Batch, scales: Probes) -> jax.Array:
        total = summed_loss(nnx.merge(graph, params), batch, scales, training=True)
        return total / (train.batch_size * length)  # so that gradients are of training's size

    rows = -(-train.batch_size // train.micro_batches)
    return calibrate(
        loss,
        snapshot.group(saved.arrays, "weights", nnx.to_pure_dict(shapes)),
        (random_windows(tokens, rows, length, train.seed, step) for step in range(batches)),
        layers=model.layer_paths,
        branches=model.branches,
        dtype=dtype,
    )
