"""`sunformer train`, with faults at known places in its step. The detector is told nothing.

python -m experiments.cluster.victim FOLDER train [flags]

FOLDER/order names a rank, a fault and a number. The rank has that fault until the file goes, and
writes the time and the step of its onset to FOLDER/began.
"""

import contextlib
import functools
import json
import os
import signal
import sys
import time
from pathlib import Path
from typing import Any

import jax

from sunformer.batch import AnyBatch
from sunformer.cli.main import main
from sunformer.data.batches import Split
from sunformer.files import write_atomically
from sunformer.parallel import timestamps
from sunformer.parallel.timestamps import Phase, calling
from sunformer.perf.allocator import restart_with_huge_pages
from sunformer.training.loader import BatchLoader


class Victim:
    def __init__(self, folder: Path) -> None:
        self.order, self.began = folder / "order", folder / "began"
        self.fault, self.number, self.step = "", 0.0, 0
        self.phase, self.since, self.hops = Phase.DONE, 0.0, 0

    def before_input(self, step: int) -> None:
        self.fault, self.step = "", step
        with contextlib.suppress(FileNotFoundError):
            rank, fault, self.number = json.loads(self.order.read_text())
            self.fault = fault if rank == jax.process_index() else ""
        if self.strikes("slow input"):
            time.sleep(self.number)
        self.hang("in input")

    def before_mark(self, phase: Phase) -> None:
        if (self.phase, phase) == (Phase.COMPUTE, Phase.WAITING):  # the gradients are ready
            if self.strikes("delayed"):
                time.sleep((self.number - 1) * (time.monotonic() - self.since))
            self.hang("in compute")
            self.hops = 0
        self.phase, self.since = phase, time.monotonic()

    def after_hop(self) -> None:
        self.hops += 1
        if self.hops == self.number:
            self.hang("in the ring")

    def hang(self, where: str) -> None:
        if self.strikes(f"SIGSTOP {where}"):
            os.kill(os.getpid(), signal.SIGSTOP)
        while self.strikes(f"stuck {where}"):
            time.sleep(0.05)

    def strikes(self, fault: str) -> bool:
        if fault != self.fault or not self.order.exists():
            return False
        if not self.began.exists():
            write_atomically(self.began, json.dumps([time.time(), self.step - 1]))
        return True


def infect(victim: Victim) -> None:
    draw, write = BatchLoader.batch, timestamps._natively

    def batch(feed: BatchLoader, split: Split, seed: int, step: int) -> AnyBatch:
        victim.before_input(step)
        return draw(feed, split, seed, step)

    def mark(phase: Phase, device: jax.Array, leaves: list[jax.Array]) -> Any:
        if phase == Phase.HOP:
            return calling(victim.after_hop, list(write(phase, device, leaves)))
        return write(phase, device, calling(functools.partial(victim.before_mark, phase), leaves))

    BatchLoader.batch, timestamps._natively = batch, mark  # type: ignore[method-assign, assignment]


if __name__ == "__main__":
    restart_with_huge_pages()
    infect(Victim(Path(sys.argv[1])))
    main(sys.argv[2:])
