"""What a run tells its user: the log, the records of steps, the sample and the summary."""

import logging
import math
from pathlib import Path
from typing import Any

import jax

from sunformer.files import write_atomically
from sunformer.infer.sample import sample
from sunformer.precision.formats import Format
from sunformer.precision.master import widen
from sunformer.precision.policy import describe
from sunformer.precision.scaling import own_state
from sunformer.train import efficiency, profile
from sunformer.train.loop import Loop
from sunformer.train.optimizer import collective_name
from sunformer.train.step import Metrics, Trainer
from sunformer.train.workdir import Record

log = logging.getLogger("sunformer")

_SAMPLE_TEMPERATURE = 0.8
_PROMPT_TOKENS = 16
_SKIPS_LOGGED = 5


def _parameters(trainer: Trainer) -> int:
    return sum(x.size for x in jax.tree.leaves(trainer.shapes))


def log_start(loop: Loop, workdir: Path) -> None:
    trainer, mesh = loop.trainer, loop.trainer.mesh
    sizes = f"{_parameters(trainer):,} parameters on {len(loop.dataset.train):,} tokens"
    log.info("Training %s, in %s", sizes, workdir)
    plan = (f"{name}={value}" for name, value in vars(trainer.attention_plan).items() if value)
    log.info("Attention: %s", ", ".join(plan))
    log.info(
        "Devices: %s %s; processes: %d; collective: %s",
        " x ".join(map(str, mesh.devices.shape)) if len(mesh.devices) > 1 else mesh.size,
        jax.default_backend(),
        jax.process_count(),
        collective_name(trainer.config.optimizer, mesh.size),
    )
    chosen = ", ".join(f"{field}={value}" for field, value in trainer.chosen.items())
    log.info("Boost %s chose %s", trainer.config.boost, chosen or "nothing")
    log.info("Precision: %s; loss scale: %s", trainer.config.precision.policy, trainer.scaling.mode)
    if set(trainer.formats.values()) != {Format()}:
        log.info("%s", describe(trainer.formats))


def log_skip(trainer: Trainer, step: int, metrics: Metrics) -> None:
    scaling = metrics["scaling"]
    if scaling.skipped_in_a_row == 1 and scaling.skipped_steps <= _SKIPS_LOGGED:
        log.info("Skipped step %d: %s", step, trainer.scaling.explain(scaling))


def record(trainer: Trainer, step: int, metrics: Metrics, val_loss: float | None) -> Record:
    scaling = metrics["scaling"]
    values = {name: x.item() for name, x in metrics.items() if name != "scaling"}
    values["skipped_steps"] = scaling.skipped_steps.item()
    if trainer.scaling.mode != "none" or trainer.scaling.layout.branches:
        for field, column in trainer.scaling.metrics(scaling).items():
            values[field] = {name: x.item() for name, x in column.items()}
    return {"step": step} | values | ({} if val_loss is None else {"val_loss": val_loss})


def write_profile(loop: Loop, workdir: Path) -> None:
    folder = workdir / "profile" / f"process{jax.process_index()}"
    text = profile.describe(profile.record(loop, folder))
    write_atomically(folder / "breakdown.txt", text + "\n")
    log.info("Wrote a trace to %s\n%s", folder, text)


def write_sample(loop: Loop, workdir: Path) -> None:
    if not (count := loop.trainer.config.train.sample_tokens):
        return
    tokenizer, prompt = loop.dataset.tokenizer, loop.dataset.validation[:_PROMPT_TOKENS].tolist()
    tokens = sample(
        loop.trainer.model(widen(jax.device_get(loop.state.params))),
        prompt,
        count,
        vocab_size=tokenizer.size,
        seed=loop.trainer.config.train.seed,
        temperature=_SAMPLE_TEMPERATURE,
    )
    text = tokenizer.decode(prompt + tokens)
    write_atomically(workdir / "sample.txt", text)
    harmless = (c if c.isprintable() or c in "\n\t" else "\ufffd" for c in text)  # to a terminal
    log.info("Sample:\n%s", "".join(harmless))


def _recomputed(trainer: Trainer) -> efficiency.Recomputed:
    config, rows = trainer.config, trainer.rows_at_once
    return efficiency.Recomputed(
        scores=trainer.attention_plan.fusion != "none",
        blocks=config.model.remat,
        logits=trainer.model(trainer.shapes).head.recomputes(
            rows * config.model.seq_len, config.model.vocab_size
        ),
    )


def summary(loop: Loop, steps_taken: int, val_loss: float | None, workdir: Path) -> dict[str, Any]:
    trainer, config = loop.trainer, loop.trainer.config
    tokens = steps_taken * config.train.batch_size * config.model.seq_len
    speed = tokens / loop.step_seconds if tokens else math.nan
    peak, peak_method = efficiency.measure_peak(
        trainer.mesh, trainer.formats["blocks/0/mlp/hidden"].compute
    )
    local = jax.tree.map(lambda x: x.addressable_data(0), loop.state.optimizer)
    return {
        "steps": loop.step,
        "val_loss": val_loss,
        "skipped_steps": int(own_state(local).skipped_steps),
        "parameters": _parameters(trainer),
        "tokens_per_second": speed,
        "compile_seconds": loop.compile_seconds,
        "mfu": speed * efficiency.flops_per_token(config.model) / peak,
        "hfu": speed * efficiency.flops_per_token(config.model, _recomputed(trainer)) / peak,
        "peak_flops": peak,
        "peak_method": peak_method,
        "attention_backend": trainer.attention_plan.backend,
        "attention_fusion": trainer.attention_plan.fusion,
        "boost": config.boost,
        "chosen": trainer.chosen,
        "loss_scale": trainer.scaling.mode,
        "collective": collective_name(config.optimizer, trainer.mesh.size),
        "devices": trainer.mesh.size,
        "processes": jax.process_count(),
        "workdir": str(workdir),
    }
