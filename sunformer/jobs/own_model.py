"""Sets up a user's whole model: Linen's variables, and which of its matmuls the policy reaches."""

import dataclasses

import jax
from flax import linen

from sunformer.batch import AnyBatch, Examples, row_keys
from sunformer.data.batches import Split
from sunformer.jobs.prepare import Job
from sunformer.models.linen import from_linen
from sunformer.parallel.axes import ALL, GROUP
from sunformer.precision.accelerate import Call
from sunformer.precision.policy import Policy
from sunformer.tasks.base import LossContext
from sunformer.training.model_def import set_mode
from sunformer.training.trainer import Trainer
from sunformer.trees import Params, Tree


def with_nnx_model(job: Job) -> Job:
    """Initialises a Linen model on the first batch, as its objective calls it."""
    parts, train = job.parts, job.config.train
    if not isinstance(parts.model, linen.Module):
        return job
    batch = job.dataset.train.get_batch(0, 0, range(job.dataset.train.rows))

    def use(model: Tree) -> object:
        rows = jax.tree.map(jax.numpy.asarray, batch)
        if parts.objective is None:
            return model(rows.inputs)
        context = LossContext(True, row_keys(rows), {})
        return parts.objective(model, rows.arrays if isinstance(rows, Examples) else rows, context)

    model = from_linen(parts.model, use, train.seed)
    return job._replace(parts=dataclasses.replace(parts, model=model))


def explain_matmuls(trainer: Trainer, split: Split) -> str | None:
    """Returns the table of a user's model's matmuls, unless its policy is plain float32.

    A policy that quantizes is refused if it would change nothing.
    """
    model_def, policy = trainer.model_def, trainer.model_def.policy
    if model_def.architecture or policy == Policy():
        return None
    calls: list[Call] = []

    def trace(weights: Params, batch: AnyBatch) -> None:
        model = model_def.model(weights)
        set_mode(model, batch)
        context = LossContext(True, row_keys(batch), {})
        calls.append(
            model_def.traced(lambda model: trainer.task.loss(model, batch, context), model)
        )

    batch = split.get_batch(0, 0, range(trainer.loader.micro_batch_rows))
    axes = dict.fromkeys(ALL, 1) | {GROUP: trainer.loader.groups}
    jax.make_jaxpr(trace, axis_env=list(axes.items()))(model_def.shapes, batch)
    if any(any(format.products) for format in model_def.formats.values()):
        calls[0].check(policy)
    return str(calls[0])
