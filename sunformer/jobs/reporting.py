"""What a run tells its user: the log, the sample and the summary."""

import logging
import math
from pathlib import Path

import jax

from sunformer.checkpoints.manager import Checkpoints
from sunformer.checkpoints.restoring import model_in_checkpoint, with_base
from sunformer.data.mixture import BY_SOURCE, Mixture
from sunformer.files import JsonObject, harmless, write_atomically
from sunformer.inference.generation import free_run
from sunformer.inference.model import Model
from sunformer.jobs.mixing import log_epochs
from sunformer.jobs.resuming import History
from sunformer.ops import cuda, int8
from sunformer.ops.attention import AttentionPlan
from sunformer.ops.number_formats import simulation_notice
from sunformer.precision.formats import Format
from sunformer.precision.policy import Policy, describe
from sunformer.precision.scaling import scaling_state
from sunformer.training import efficiency
from sunformer.training.local_steps import LocalStepsUpdater
from sunformer.training.loop import Loop
from sunformer.training.optimizer import splits_weights
from sunformer.training.trainer import Trainer
from sunformer.tuning import profile

log = logging.getLogger("sunformer")

_SAMPLE_TEMPERATURE = 0.8
_PROMPT_TOKENS = 16


def _task(trainer: Trainer) -> str:
    return trainer.task.name if trainer.parts.objective else trainer.config.task


def log_start(loop: Loop, workdir: Path, is_guarded: bool) -> None:
    trainer, mesh = loop.trainer, loop.trainer.sharding.mesh
    a, task = trainer.model_def.architecture, _task(trainer)
    module = getattr(trainer.parts.model, "linen_module", trainer.parts.model)
    name = a.family if a else type(module).__name__
    size = trainer.model_def.size
    log.info("Training a %s of %s parameters for %s, in %s", name, f"{size:,}", task, workdir)
    if trainer.model_def.frozen:
        trained = sum(x.size for x in jax.tree.leaves(trainer.sharding.shapes))
        log.info("Of those, %s are not frozen", f"{trained:,}")
    log.info("Data: %s", loop.dataset.train.describe())
    if isinstance(loop.dataset.train, Mixture):
        log_epochs(loop.dataset.train, trainer.config.train.steps)
    if a and a.labels[1:]:
        log.info("Labels: %s", harmless(", ".join(a.labels)))
    overlap = ", beside the compute" if trainer.optimizer.exchange.overlaps else ""
    log.info(
        "Devices: %s, on %s; processes: %d; collective: %s",
        " x ".join(f"{size} {axis}" for axis, size in mesh.shape.items() if size > 1) or 1,
        jax.default_backend(),
        jax.process_count(),
        trainer.optimizer.collective + overlap,
    )
    if isinstance(trainer.updater, LocalStepsUpdater):
        _log_local_steps(trainer.updater)
    chosen = ", ".join(f"{field}={value}" for field, value in trainer.chosen.items())
    log.info("Boost %s chose %s", trainer.config.boost, chosen or "nothing")
    log.info(
        "Precision: %s; loss scale: %s",
        trainer.config.precision.policy + ", guarded" * is_guarded,
        trainer.optimizer.scaling.mode,
    )
    if not a:  # whose matmuls have been listed
        return
    if set(trainer.model_def.formats.values()) != {Format()} and not is_guarded:
        log.info("%s", describe(trainer.model_def.formats))
    for format in trainer.model_def.policy.custom_formats:
        log.info("%s", simulation_notice(format))


def _log_local_steps(updater: LocalStepsUpdater) -> None:
    groups, outer = updater.sharding.groups, updater.loop
    log.info(
        "Local steps: %d groups exchange every %d steps, in %d fragments. The training loss is the "
        "first group's",
        groups,
        outer.period,
        outer.fragments,
    )
    if groups == 1:
        log.warning("One group has nobody to exchange with; add processes, or set mesh.data")


def _plans(loop: Loop) -> list[AttentionPlan]:
    """Returns the compiled step's distinct attention plans, such as a T5's three kinds."""
    loop.compiled()
    return list(dict.fromkeys(loop.attention_plans))


def log_attention(loop: Loop) -> None:
    for plan in _plans(loop):
        log.info("Attention: %s", ", ".join(f"{k}={x}" for k, x in vars(plan).items() if x))
    if (gpu := cuda.gpu()) and gpu.has_bfloat16 and not gpu.is_built:
        log.warning("%s", cuda.NOT_BUILT)


def write_profile(loop: Loop, workdir: Path) -> None:
    folder = workdir / "profile" / f"process{jax.process_index()}"
    text = profile.describe(profile.record(loop, folder))
    write_atomically(folder / "breakdown.txt", text + "\n")
    log.info("Wrote a trace to %s\n%s", folder, text)


def write_sample(loop: Loop, workdir: Path) -> None:
    config, tokenizer = loop.trainer.config, loop.dataset.tokenizer
    a = loop.trainer.model_def.architecture
    if not (config.train.sample_tokens and a and a.is_causal_lm):
        return
    if not loop.trainer.is_ours or "<locals>" in (config.model.block or ""):
        return
    sharding = loop.trainer.sharding
    is_split = jax.process_count() > 1 and splits_weights(sharding.layout)
    if is_split or (sharding.stacks_weights and jax.default_backend() != "cpu"):
        log.info("No sample is drawn, since the model may not fit on one device")
        return
    # This process may lack some weights.
    saved = Checkpoints(workdir).load(loop.step, for_weights=True)
    stored = model_in_checkpoint(with_base(saved, config.model.pretrained), str(workdir))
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
        blocks=trainer.model_def.transformer.remat,
        logits=trainer.model_def.model(trainer.model_def.shapes).head.recomputes(
            trainer.loader.micro_batch_rows * trainer.loader.length
        ),
    )


def _efficiency(loop: Loop, speed: float) -> JsonObject:
    """Returns the throughput, MFU and HFU at `speed` steps a second.

    The FLOPs of a user's own model or loss are not counted.
    """
    trainer, work = loop.trainer, loop.dataset.train.work
    found: JsonObject = {"tokens_per_second": speed * (work.tokens + work.source_tokens)}
    if not trainer.is_ours or trainer.model_def.frozen:
        return found | dict.fromkeys(("mfu", "hfu", "peak_flops", "peak_method"))
    a, format = trainer.model_def.transformer, trainer.model_def.formats["blocks/0/attention/qkv"]
    dtype = "int8" if format.forward in int8.FORMATS else format.operand_dtype
    peak, peak_method = efficiency.measure_peak(trainer.sharding.mesh, dtype)
    return found | {
        "mfu": speed * efficiency.step_flops(a, work) / peak,
        "hfu": speed * efficiency.step_flops(a, work, _recomputed(trainer)) / peak,
        "peak_flops": peak,
        "peak_method": peak_method,
    }


def summary(loop: Loop, steps_taken: int, history: History, workdir: Path) -> JsonObject:
    trainer, config, best = loop.trainer, loop.trainer.config, history.best
    local = jax.tree.map(lambda x: x.addressable_data(0), loop.state.optimizer)
    return {
        "task": _task(trainer),
        "steps": loop.step,
        **{
            name: x
            for name, x in history.validation.items()
            if not isinstance(x, dict) or name.endswith(BY_SOURCE)
        },
        "best": best and {"step": best.step, config.train.best_metric: best.value},
        "skipped_steps": int(scaling_state(local).skipped_steps),
        "parameters": trainer.model_def.size,
        "compile_seconds": loop.compile_seconds,
        **_efficiency(loop, steps_taken / loop.step_seconds if steps_taken else math.nan),
        "attention_backend": "+".join(sorted({x.backend for x in _plans(loop)})),
        "attention_fusion": "+".join(sorted({x.fusion for x in _plans(loop)})),
        "boost": config.boost,
        "chosen": trainer.chosen,
        "loss_scale": trainer.optimizer.scaling.mode,
        "collective": trainer.optimizer.collective,
        "devices": trainer.sharding.mesh.size,
        "processes": jax.process_count(),
        "workdir": str(workdir),
    }
