"""Whole pretraining jobs, ours and PyTorch's, on the same tokens. Each result is kept."""

import hashlib
import json
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from experiments.commands import TUNED_MALLOC, Timed, run_timed, train_flags
from experiments.lab import ROOT, code_digest, origin
from experiments.workloads import Settings
from sunformer.checkpoints.workdir import Record, write_json
from sunformer.config.fields import warmup_steps
from sunformer.config.files import load_config
from sunformer.config.tables import parse_table
from sunformer.data.batches import Windows
from sunformer.jobs.prepare import prepare
from sunformer.jobs.settings import settings_of

TUNING_SEED = 100  # no race uses it
_DRIVERS = [ROOT / f"third_party/torch_{name}.py" for name in ("gpt", "pretraining")]
_NOT_LIBRARY = {"test", "site-packages"}


class Contender(NamedTuple):
    preset: str
    settings: Settings
    # None is sunformer. For PyTorch, what only its driver reads: `compiled` and `seconds`.
    torch: Settings | None = None

    def changed(self, settings: Settings) -> "Contender":
        return self._replace(settings=self.settings | settings)


class Jobs:
    """Runs contenders as whole commands, one at a time. A result in `folder` is not run again."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        (self.folder / "kept").mkdir(parents=True, exist_ok=True)

    def run(self, contender: Contender, seed: int) -> Record:
        """Returns what the job printed, with its `seconds`."""
        contender = contender.changed({"train.seed": seed})
        if contender.torch is None:
            return self._kept([contender, code_digest()], lambda: _ours(contender))
        tokens, settings = self._for_torch(contender)
        drivers = hashlib.sha256(b"".join(x.read_bytes() for x in _DRIVERS)).hexdigest()
        command = ["third_party.torch_pretraining", tokens, json.dumps(settings)]
        chosen = {name: x for name, x in settings.items() if x not in (None, "auto")}
        key = [contender, tokens.name, chosen, drivers, origin()["machine"]]
        return self._kept(key, lambda: run_timed(command, TUNED_MALLOC))

    def best_rate(self, contender: Contender, rates: Sequence[float]) -> dict[float, float]:
        """Returns the loss at each rate, best first, on the tuning seed."""
        losses = {
            rate: self.run(contender.changed({"optimizer.learning_rate": rate}), TUNING_SEED)
            for rate in rates
        }
        ranked = sorted(rates, key=lambda rate: losses[rate]["val_loss"])
        return {rate: losses[rate]["val_loss"] for rate in ranked}

    def _kept(self, key: Sequence[object], run: Callable[[], Timed]) -> Record:
        name = hashlib.sha256(json.dumps(key).encode()).hexdigest()[:20]
        path = self.folder / "kept" / f"{name}.json"
        if not path.exists():
            timed = run()
            write_json(path, {"job": key[0], "result": timed.printed | {"seconds": timed.seconds}})
        result = json.loads(path.read_bytes())["result"]
        print(key[0], f"{result['seconds']:.1f} s, {result['val_loss']:.4f}", file=sys.stderr)
        return result

    def _for_torch(self, contender: Contender) -> tuple[Path, Settings]:
        """Writes the job's tokens, which PyTorch so gets for nothing, and resolves its settings."""
        job = prepare(load_config(contender.preset, contender.settings))
        folder = self.folder / job.dataset.fingerprint[:20]
        folder.mkdir(exist_ok=True)
        for name, split in (("train", job.dataset.train), ("val", job.dataset.validation)):
            assert isinstance(split, Windows)
            np.save(folder / f"{name}.npy", split.take(np.arange(split.size)))
        groups = parse_table("optimizer.rate_multipliers", job.config.optimizer.rate_multipliers)
        read = ("model.", "optimizer.", "train.steps", "train.batch_size", "train.seed")
        settings = {k: x for k, x in settings_of(job.config).items() if k.startswith(read)}
        settings |= {"optimizer.warmup_steps": warmup_steps(job.config), "multipliers": groups}
        return folder, settings | (contender.torch or {})


def _ours(contender: Contender) -> Timed:
    with tempfile.TemporaryDirectory() as out:
        flags = f"--config={contender.preset}", *train_flags(contender.settings)
        return run_timed(["sunformer", "train", *flags, f"--workdir={out}/run"])


def library_corpus(folder: Path) -> Settings:
    """Writes Python's standard library with its packages, about 13 MB, and returns its settings.

    Every 25th file is held out, and the start of each of those is validated on.
    """
    top = Path(sysconfig.get_path("stdlib"))
    files = sorted(
        x for x in top.rglob("*.py") if _NOT_LIBRARY.isdisjoint(x.relative_to(top).parts)
    )
    texts = [path.read_text("utf-8", errors="replace") for path in files]
    held_out = [text[:12_000] for text in texts[::25]]
    del texts[::25]
    folder.mkdir(parents=True, exist_ok=True)
    paths = {"data.path": folder / "library.txt", "data.validation_path": folder / "held_out.txt"}
    for path, parts in zip(paths.values(), (texts, held_out), strict=True):
        path.write_text("\n".join(parts), "utf-8")
    return {field: str(path.absolute()) for field, path in paths.items()}
