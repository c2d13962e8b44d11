"""The one training loop. It yields each step's metrics, and leaves files to its caller."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import jax

from sunformer.data.batches import Batch
from sunformer.data.dataset import Dataset
from sunformer.parallel.timestamps import Phase, note
from sunformer.perf.allocator import release_freed_memory
from sunformer.training.diagnosis import check_progress
from sunformer.training.step import Metrics, State, Trainer


class Loop:
    """Advances `state` from `step`, and keeps compile time apart from the time of steps."""

    def __init__(self, trainer: Trainer, dataset: Dataset, state: State, step: int = 0) -> None:
        self.trainer, self.dataset = trainer, dataset
        self.state, self.step = state, step
        self.compile_seconds = self.step_seconds = 0.0
        self.stopped = False
        self._compiled: jax.stages.Compiled | None = None

    def run_until(self, end: int, stop: Callable[[], bool] = bool) -> Iterator[tuple[int, Metrics]]:
        """Takes steps up to `end`, or until `stop()`, and yields each one's number and metrics.

        Metrics are read a step late: the device never waits for the host, and at most two steps
        are in flight. `state` matches the last step yielded only when the iterator is exhausted.
        A wish to stop travels through a step, so that every process stops at the same one.
        """
        compiled = self.compiled()
        start, pending, batches = time.perf_counter(), None, self._batches(end)
        note(Phase.TRAINING)
        while self.step < end and not self.stopped:
            self._note(Phase.INPUT)
            inputs = next(batches), self.trainer.stop_flags(stop())
            self._note(Phase.COMPUTE)
            self.state, metrics = compiled(self.state, *inputs)
            self.step += 1
            if pending:
                yield self._read(*pending)
            pending = self.step, metrics
        self._note(Phase.COMPUTE)
        jax.block_until_ready(self.state)
        self.step_seconds += time.perf_counter() - start
        if pending:
            yield self._read(*pending)

    def _batches(self, end: int) -> Iterator[Batch]:
        """For an accelerator, a thread makes and copies each while the step before it runs."""
        trainer, split, steps = self.trainer, self.dataset.train, range(self.step, end)
        if jax.default_backend() == "cpu":  # whose cores are busy with the step
            yield from (trainer.batch(split, step) for step in steps)
            return

        def fetch(step: int) -> Batch:
            return trainer.on_devices(trainer.batch(split, step))

        with ThreadPoolExecutor(1) as pool:
            coming = pool.submit(fetch, steps.start)
            for step in steps:
                batch, coming = coming.result(), pool.submit(fetch, step + 1)
                yield batch

    def compiled(self) -> jax.stages.Compiled:
        if self._compiled is None:
            note(Phase.COMPILING)
            start = time.perf_counter()
            inputs = self.trainer.step_inputs(self.dataset.train, self.step)
            self._compiled = self.trainer.step.lower(self.state, *inputs).compile()
            self.compile_seconds = time.perf_counter() - start
            release_freed_memory()
        return self._compiled

    def _read(self, step: int, metrics: Metrics) -> tuple[int, Metrics]:
        metrics = jax.device_get(metrics)
        self._note(Phase.DONE)
        self.stopped |= bool(metrics.pop("stop"))
        check_progress(self.trainer, self.state.params, self.dataset.train, step, metrics)
        return step, metrics

    def _note(self, phase: Phase) -> None:
        """A step with no timestamps of its own is timed from the host."""
        if not self.trainer.timed:
            note(phase)

    def validation_loss(self) -> float:
        return self.trainer.evaluate(self.state.params, self.dataset.validation)
