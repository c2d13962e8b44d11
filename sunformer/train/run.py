"""A whole run in a workdir: start or resume, train, evaluate, save and report."""

import contextlib
import json
import logging
import math
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import optax
from tqdm import tqdm

from sunformer.data.dataset import Dataset, load_dataset
from sunformer.errors import UserError
from sunformer.infer.sample import sample
from sunformer.models.gpt import ModelConfig
from sunformer.train import config_files, efficiency
from sunformer.train.checkpoints import Checkpoint, Checkpoints, state_from_arrays, state_to_arrays
from sunformer.train.config import Config, check, resolve
from sunformer.train.loop import Loop
from sunformer.train.step import Metrics, Trainer
from sunformer.train.workdir import MetricsLog, Record, claim, write_atomically, write_json

log = logging.getLogger("sunformer")

# The model's fields that a resumed run may change: they alter neither its weights nor its meaning.
_FREE_MODEL_FIELDS = ("remat", "attention_fusion", "attention_backend")
_SAMPLE_TEMPERATURE = 0.8
_PROMPT_TOKENS = 16


class Interrupted(Exception):
    """A signal ended the run, after a checkpoint was saved."""

    def __init__(self, signal_number: int, step: int) -> None:
        super().__init__(f"stopped and saved at step {step}")
        self.signal_number = signal_number


def train(config: Config, workdir: Path) -> dict[str, Any]:
    """Trains, or resumes what is in `workdir`, and returns the summary."""
    check(config)
    dataset = load_dataset(config.data, config.model.seq_len)
    trainer = Trainer(resolve(config, dataset))
    with claim(workdir):
        return _Run(trainer, dataset, workdir).complete()


class _Run:
    def __init__(self, trainer: Trainer, dataset: Dataset, workdir: Path) -> None:
        self.config, self.dataset, self.workdir = trainer.config, dataset, workdir
        self.checkpoints = Checkpoints(workdir)
        self.info = {
            "config": config_files.to_json(self.config),
            "tokenizer": dataset.tokenizer.to_json(),
            "data_sha256": dataset.fingerprint(),
        }
        if saved := self.checkpoints.load_newest():
            self._refuse_changes(saved)
            state = trainer.place(state_from_arrays(saved.arrays, jax.eval_shape(trainer.init)))
            self.loop = Loop(trainer, dataset, state, saved.step)
            log.info("Resuming from step %d", saved.step)
        else:
            self.loop = Loop(trainer, dataset, trainer.init())
        self.first_step = self.loop.step
        self.val_loss = saved.info["val_loss"] if saved else None

    def _refuse_changes(self, saved: Checkpoint) -> None:
        before = vars(ModelConfig()) | saved.info["config"]["model"]
        changes = [
            f"model.{name} ({before[name]}, now {value})"
            for name, value in vars(self.config.model).items()
            if value != before[name] and name not in _FREE_MODEL_FIELDS
        ]
        if saved.info["data_sha256"] != self.info["data_sha256"]:
            old = saved.info["config"]["data"]
            fields = [f"data.{k}" for k, value in vars(self.config.data).items() if value != old[k]]
            changes.append(f"data set ({', '.join(fields) or 'the text in data.path'})")
        if saved.step > self.config.train.steps:
            changes.append(
                f"train.steps (it is at step {saved.step}, now {self.config.train.steps})"
            )
        if changes:
            raise UserError(
                f"{self.workdir} holds a run with a different {'; '.join(changes)}. "
                "Undo the change, or use a new workdir"
            )

    def complete(self) -> dict[str, Any]:
        write_json(self.workdir / "config.json", self.info["config"])
        log.info(
            "Training %s parameters on %s tokens, in %s",
            f"{optax.tree.size(self.loop.state.params):,}",
            f"{len(self.dataset.train):,}",
            self.workdir,
        )
        plan = self.loop.trainer.attention_plan
        log.info("Attention: %s", ", ".join(f"{k}={v}" for k, v in vars(plan).items() if v))
        summary_path = self.workdir / "summary.json"
        if self.first_step < self.config.train.steps:
            summary_path.unlink(missing_ok=True)  # of a shorter run that this one extends
            self._train()
        elif summary_path.exists():
            return json.loads(summary_path.read_text())
        self._write_sample()
        summary = self._summary()
        write_json(summary_path, summary)
        return summary

    def _train(self) -> None:
        loop, train, checkpoint = self.loop, self.config.train, self.config.checkpoint
        with (
            contextlib.closing(MetricsLog(self.workdir, loop.step)) as metrics_log,
            tqdm(initial=loop.step, total=train.steps, unit="step", mininterval=1) as bar,
            _deferred_signals() as signals,
        ):
            while loop.step < train.steps and not signals:
                next_evaluation = _next_multiple(loop.step, train.eval_every, train.steps)
                pause = _next_multiple(loop.step, checkpoint.every, next_evaluation)
                before = loop.step
                for step, metrics in loop.run_until(pause, stop=lambda: bool(signals)):
                    bar.set_postfix(loss=f"{metrics['loss']:.3f}", refresh=False)
                    bar.update()
                    self.val_loss = loop.validation_loss() if step == next_evaluation else None
                    if step % train.log_every == 0 or self.val_loss is not None:
                        metrics_log.write(self._record(step, metrics))
                if loop.step > before:
                    info = self.info | {"val_loss": self.val_loss}
                    arrays = state_to_arrays(loop.state)
                    self.checkpoints.save(Checkpoint(loop.step, arrays, info), checkpoint.keep)
            self.checkpoints.finish(checkpoint.keep)
        if loop.step < train.steps:
            raise Interrupted(signals[0], loop.step)

    def _record(self, step: int, metrics: Metrics) -> Record:
        record = {"step": step} | jax.tree.map(lambda x: x.item(), metrics)
        return record if self.val_loss is None else record | {"val_loss": self.val_loss}

    def _write_sample(self) -> None:
        if not (count := self.config.train.sample_tokens):
            return
        tokenizer, prompt = (
            self.dataset.tokenizer,
            self.dataset.validation[:_PROMPT_TOKENS].tolist(),
        )
        tokens = sample(
            self.loop.trainer.model(self.loop.state.params),
            prompt,
            count,
            vocab_size=tokenizer.size,
            seed=self.config.train.seed,
            temperature=_SAMPLE_TEMPERATURE,
        )
        text = tokenizer.decode(prompt + tokens)
        write_atomically(self.workdir / "sample.txt", text)
        harmless = (
            c if c.isprintable() or c in "\n\t" else "\ufffd" for c in text
        )  # to a terminal
        log.info("Sample:\n%s", "".join(harmless))

    def _summary(self) -> dict[str, Any]:
        loop, model, plan = self.loop, self.config.model, self.loop.trainer.attention_plan
        tokens = (loop.step - self.first_step) * self.config.train.batch_size * model.seq_len
        speed = tokens / loop.step_seconds if tokens else math.nan
        peak, peak_method = efficiency.measure_peak()
        return {
            "steps": loop.step,
            "val_loss": loop.validation_loss() if self.val_loss is None else self.val_loss,
            "skipped_steps": 0,
            "parameters": optax.tree.size(loop.state.params),
            "tokens_per_second": speed,
            "compile_seconds": loop.compile_seconds,
            "mfu": speed * efficiency.flops_per_token(model) / peak,
            "peak_flops": peak,
            "peak_method": peak_method,
            "attention_backend": plan.backend,
            "attention_fusion": plan.fusion,
            "workdir": str(self.workdir),
        }


def _next_multiple(step: int, every: int, limit: int) -> int:
    return min((step // every + 1) * every, limit) if every else limit


@contextlib.contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Collects the first SIGINT or SIGTERM instead of dying of it. A second acts at once."""
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield received
        return

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def note(number: int, _: Any) -> None:
        received.append(number)
        restore()

    previous = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        restore()
