"""What a run tells its user: the log, the records of steps, the sample and the summary."""

import logging
import math
from pathlib import Path
from typing import Any

import jax

from sunformer.files import harmless, write_atomically
from sunformer.infer.generation import free_run
from sunformer.infer.model import Model
from sunformer.infer.saved import model_in
from sunformer.ops import cuda
from sunformer.ops.attention import AttentionPlan
from sunformer.precision.formats import Format
from sunformer.precision.policy import Policy, describe
from sunformer.precision.scaling import own_state
from sunformer.store.checkpoints import Checkpoints
from sunformer.store.workdir import Record
from sunformer.training import efficiency
from sunformer.training.loop import Loop
from sunformer.training.step import Metrics, Trainer
from sunformer.tuning import profile

log = logging.getLogger("sunformer")

_SAMPLE_TEMPERATURE = 0.8
_PROMPT_TOKENS = 16
_SKIPS_LOGGED = 5


def _parameters(trainer: Trainer) -> int:
    return sum(x.size for x in jax.tree.leaves(trainer.shapes))


def log_start(loop: Loop, workdir: Path) -> None:
    trainer, mesh = loop.trainer, loop.trainer.mesh
    a, split, task = trainer.architecture, loop.dataset.train, trainer.config.task
    log.info(
        "Training a %s of %s parameters for %s, in %s",
        a.family,
        f"{_parameters(trainer):,}",
        task,
        workdir,
    )
    log.info("Data: %s", split.describe())
    if a.labels:
        log.info("Labels: %s", harmless(", ".join(a.labels)))
    log.info(
        "Devices: %s, on %s; processes: %d; collective: %s",
        " x ".join(f"{size} {axis}" for axis, size in mesh.shape.items() if size > 1) or 1,
        jax.default_backend(),
        jax.process_count(),
        trainer.collective,
    )
    chosen = ", ".join(f"{field}={value}" for field, value in trainer.chosen.items())
    log.info("Boost %s chose %s", trainer.config.boost, chosen or "nothing")
    log.info("Precision: %s; loss scale: %s", trainer.config.precision.policy, trainer.scaling.mode)
    if set(trainer.formats.values()) != {Format()}:
        log.info("%s", describe(trainer.formats))


def _plans(loop: Loop) -> list[AttentionPlan]:
    """Of the compiled step. Its calls may differ, as a T5's three kinds do."""
    loop.compiled()
    return list(dict.fromkeys(loop.trainer.traced_plans))


def log_attention(loop: Loop) -> None:
    for plan in _plans(loop):
        log.info("Attention: %s", ", ".join(f"{k}={x}" for k, x in vars(plan).items() if x))
        if (gpu := cuda.gpu()) and plan.backend != "cudnn" and not gpu.is_built:
            log.warning("%s", cuda.NOT_BUILT)


def log_skip(trainer: Trainer, step: int, metrics: Metrics) -> None:
    scaling = metrics["scaling"]
    if scaling.skipped_in_a_row == 1 and scaling.skipped_steps <= _SKIPS_LOGGED:
        log.info("Skipped step %d: %s", step, trainer.scaling.explain(scaling))


def record(trainer: Trainer, step: int, metrics: Metrics, val_loss: float | None) -> Record:
    scaling = metrics["scaling"]
    values = {name: x.tolist() for name, x in metrics.items() if name != "scaling"}
    values["skipped_steps"] = scaling.skipped_steps.item()
    if schedule := trainer.optimizer.schedule:
        taken = step - 1 - values["skipped_steps"] + bool(scaling.skipped_in_a_row)  # before this
        values["learning_rate"] = float(schedule(taken))
    if trainer.scaling.mode != "none" or trainer.scaling.layout.branches:
        for field, column in trainer.scaling.metrics(scaling).items():
            values[field] = {name: x.item() for name, x in column.items()}
    return {"step": step} | values | ({} if val_loss is None else {"val_loss": val_loss})


def write_profile(loop: Loop, workdir: Path) -> None:
    folder = workdir / "profile" / f"process{jax.process_index()}"
    text = profile.describe(profile.record(loop, folder))
    write_atomically(folder / "breakdown.txt", text + "\n")
    log.info("Wrote a trace to %s\n%s", folder, text)


def write_sample(loop: Loop, workdir: Path, checkpoints: Checkpoints) -> None:
    config, tokenizer = loop.trainer.config, loop.dataset.tokenizer
    if not config.train.sample_tokens or config.task != "next_token":
        return
    if loop.trainer.placement.stacks_weights and jax.default_backend() != "cpu":
        log.info("No sample is drawn, since the model may not fit on one device")
        return
    stored = model_in(
        checkpoints.load(loop.step), str(workdir)
    )  # this process may lack some weights
    prompt = loop.dataset.validation.opening(_PROMPT_TOKENS)
    how = config.train.sample_tokens, config.train.seed, _SAMPLE_TEMPERATURE
    text = tokenizer.decode(
        prompt + free_run(Model(stored, Policy(), config.kernels), prompt, *how)
    )
    write_atomically(workdir / "sample.txt", text)
    log.info("Sample:\n%s", harmless(text))


def _recomputed(trainer: Trainer) -> efficiency.Recomputed:
    return efficiency.Recomputed(
        scores=trainer.attention_plan.fusion != "none",
        blocks=trainer.architecture.remat,
        logits=trainer.model(trainer.shapes).head.recomputes(trainer.rows_at_once * trainer.length),
    )


def summary(loop: Loop, steps_taken: int, val_loss: float | None, workdir: Path) -> dict[str, Any]:
    trainer, config = loop.trainer, loop.trainer.config
    a, work = trainer.architecture, loop.dataset.train.work
    speed = steps_taken / loop.step_seconds if steps_taken else math.nan
    peak, peak_method = efficiency.measure_peak(
        trainer.mesh, trainer.formats["blocks/0/attention/qkv"].operand_dtype
    )
    local = jax.tree.map(lambda x: x.addressable_data(0), loop.state.optimizer)
    return {
        "task": config.task,
        "steps": loop.step,
        "val_loss": val_loss,
        "skipped_steps": int(own_state(local).skipped_steps),
        "parameters": _parameters(trainer),
        "tokens_per_second": speed * (work.tokens + work.source_tokens),
        "compile_seconds": loop.compile_seconds,
        "mfu": speed * efficiency.step_flops(a, work) / peak,
        "hfu": speed * efficiency.step_flops(a, work, _recomputed(trainer)) / peak,
        "peak_flops": peak,
        "peak_method": peak_method,
        "attention_backend": "+".join(sorted({x.backend for x in _plans(loop)})),
        "attention_fusion": "+".join(sorted({x.fusion for x in _plans(loop)})),
        "boost": config.boost,
        "chosen": trainer.chosen,
        "loss_scale": trainer.scaling.mode,
        "collective": trainer.collective,
        "devices": trainer.mesh.size,
        "processes": jax.process_count(),
        "workdir": str(workdir),
    }
