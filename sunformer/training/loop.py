"""The one training loop. It takes steps, and leaves all else to hooks."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax

from sunformer.batch import AnyBatch
from sunformer.data.dataset import Dataset
from sunformer.ops.attention.plan import AttentionPlan, recording
from sunformer.ops.dispatch import tracing_for_this_device
from sunformer.parallel.timestamps import Phase, note
from sunformer.perf.allocator import release_freed_memory
from sunformer.training.diagnosis import check_progress
from sunformer.training.losses import Metrics
from sunformer.training.state import TrainState
from sunformer.training.trainer import Trainer
from sunformer.training.updater import BetweenSteps
from sunformer.trees import Tree

Hook = Callable[[int, Metrics], None]  # is given each step's number and metrics


class Loop:
    """Advances `state` from `step`, and keeps compile time apart from the time of steps."""

    def __init__(
        self, trainer: Trainer, dataset: Dataset, state: TrainState, step: int = 0
    ) -> None:
        self.trainer, self.dataset = trainer, dataset
        self.seed = trainer.config.train.seed
        self.state, self.step = state, step
        self.compile_seconds = self.step_seconds = 0.0
        self.last = trainer.config.train.steps  # a hook may bring it forward, at a pause
        self.stopped = False
        self.attention_plans: list[AttentionPlan] = []  # of the step's calls, once it is compiled
        self._compiled: Tree = None
        self._between = BetweenSteps()

    def run(
        self, hooks: Sequence[Hook], pauses: Sequence[int] = (), stop: Callable[[], bool] = bool
    ) -> None:
        """Takes the remaining steps, and calls the hooks in order after each.

        A hook may use `state` only if its step is `self.step`. That is so at the last step, at a
        stop, and at each multiple of a number in `pauses`.
        """
        while self.step < self.last and not self.stopped:
            pause = min([self.last, *((self.step // each + 1) * each for each in pauses if each)])
            for step, metrics in self.run_until(pause, stop):
                for hook in hooks:
                    hook(step, metrics)

    def run_until(self, end: int, stop: Callable[[], bool] = bool) -> Iterator[tuple[int, Metrics]]:
        """Takes steps up to `end`, or until `stop()`, and yields each one's number and metrics.

        Metrics are read a step late: the device never waits for the host, and at most two steps
        are in flight. A wish to stop travels through a step, so that every process stops at the
        same one.
        """
        compiled = self.compiled()
        batches = self._batches(end)
        pending = None
        origin = time.perf_counter() - self.step_seconds
        note(Phase.TRAINING)
        while self.step < end and not self.stopped:
            self._note(Phase.INPUT)
            inputs = next(batches), self.trainer.loader.stop_flags(stop())
            self._note(Phase.COMPUTE)
            self.state, metrics = compiled(self.state, *inputs)
            self.step += 1
            self.state, metrics = self._between.after(self.step, self.state, metrics)
            if pending:
                yield self._read(*pending, origin)
            pending = self.step, metrics
        self._note(Phase.COMPUTE)
        self.state = jax.block_until_ready(self._between.flush(self.state))
        if pending:
            yield self._read(*pending, origin)

    def _batches(self, end: int) -> Iterator[AnyBatch]:
        """Yields the batches up to step `end`. On an accelerator, a thread prefetches the next."""
        loader, split, steps = self.trainer.loader, self.dataset.train, range(self.step, end)
        if jax.default_backend() == "cpu":  # whose cores are busy with the step
            yield from (loader.batch(split, self.seed, step) for step in steps)
            return

        def fetch(step: int) -> AnyBatch:
            return loader.on_devices(loader.batch(split, self.seed, step))

        with ThreadPoolExecutor(1) as pool:
            coming = pool.submit(fetch, steps.start)
            for step in steps:
                batch, coming = coming.result(), pool.submit(fetch, step + 1)
                yield batch

    def replace_trainer(self, trainer: Trainer) -> None:
        """Goes on from the same state with another trainer. A hook may call it, at a pause."""
        self.trainer = trainer
        self._compiled = None

    @property
    def is_compiled(self) -> bool:
        return self._compiled is not None

    def compiled(self) -> Tree:
        """Returns `Trainer.step` compiled ahead of time, and compiles it on the first call."""
        if self._compiled is None:
            note(Phase.COMPILING)
            start = time.perf_counter()
            inputs = self.trainer.inputs(self.dataset.train, self.step)
            with recording(self.attention_plans), tracing_for_this_device():
                lowered = self.trainer.step.lower(self.state, *inputs)
            self._compiled = self.trainer.updater.compile(lowered)
            self._between = self.trainer.updater.between_steps(self.state, self.trainer.timestamps)
            self.compile_seconds += time.perf_counter() - start
            release_freed_memory()
        return self._compiled

    def _read(self, step: int, metrics: Metrics, origin: float) -> tuple[int, Metrics]:
        metrics = jax.device_get(metrics)
        self._note(Phase.DONE)
        self.step_seconds = time.perf_counter() - origin
        self.stopped |= bool(metrics.pop("stop"))
        skipping = metrics.pop("skipping", None)
        check_progress(self.trainer, self.state, self.dataset.train, step, metrics, skipping)
        return step, metrics

    def _note(self, phase: Phase) -> None:
        """Records the phase from the host, unless the step emits timestamps of its own."""
        if not self.trainer.timestamps:
            note(phase)

    def validate(self, before_batch: Callable[[], object] = bool) -> Metrics:
        return self.trainer.evaluate(self.state, self.dataset.validation, before_batch)
