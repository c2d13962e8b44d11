"""The preset `pictures` on Fashion-MNIST, from folders of PNG files as a user would have them."""

import functools
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import sunformer
from experiments.contender import Contender, in_turns, of_call
from experiments.findings import Finding, spread, table
from experiments.trials import new_loop
from sunformer.config.files import load_config
from sunformer.models.families import from_scratch
from sunformer.models.hub.config import write_architecture
from sunformer.ops import native
from third_party import hub_pictures
from third_party.fashion_mnist import CLASSES, read

_STEPS = 20  # in a turn
_POLICIES = ("float32", "int8")


def as_folders(data: Path, work: Path) -> Path:
    if not (folder := work / "pictures").exists():
        work.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=work) as scratch:
            for part in ("train", "t10k"):
                for number, (pixels, label) in enumerate(zip(*read(data, part), strict=True)):
                    path = Path(scratch, "all", part, CLASSES[label], f"{number}.png")
                    path.parent.mkdir(parents=True, exist_ok=True)
                    Image.fromarray(pixels).save(path)
            Path(scratch, "all").rename(folder)
    return folder


def accuracy(folder: Path, workdir: Path, epochs: float | None) -> Finding:
    """The checkpoint is chosen on held-out training pictures, and only then sees the test set."""
    settings: dict[str, object] = {
        "data.path": str(folder / "train"),
        "train.best_metric": "accuracy",
    }
    settings["data.validation_fraction"] = 0.03
    if epochs:
        settings["train.epochs"] = epochs
    else:
        settings["optimizer.warmup_steps"] = 400

    def score(policy: str) -> float:
        overrides = settings | {"precision.policy": policy}
        sunformer.train("pictures", workdir / policy, overrides=overrides)
        return sunformer.evaluate(workdir / policy, folder / "t10k")["accuracy"]

    scores = {policy: score(policy) for policy in _POLICIES}
    rows = [{"trained in": k, "test accuracy": f"{x:.2%}"} for k, x in scores.items()]
    return table("A small ViT on Fashion-MNIST", rows, scores)


def _ours(path: Path, policy: str) -> Contender:
    config = load_config("pictures", {"data.path": str(path), "precision.policy": policy})
    loop = new_loop(config)
    rows = loop.trainer.loader.rows
    return Contender(lambda: len(list(loop.run_until(loop.step + _STEPS))) * rows)


def speed(folder: Path, rounds: int) -> Finding:
    config = load_config("pictures", {"model.vocab_size": 1})
    stored = write_architecture(from_scratch(config.model), {})
    peer = functools.partial(
        hub_pictures.training, stored, len(CLASSES), config.train.batch_size, _STEPS
    )
    makers = {
        f"PyTorch, {dtype}{', compiled' * compiled}": functools.partial(
            of_call, functools.partial(peer, compiled, dtype == "bfloat16")
        )
        for dtype in ("float32", "bfloat16")
        for compiled in (False, True)
    }
    ours = {f"ours, {x}": functools.partial(_ours, folder / "t10k", x) for x in _POLICIES}
    found = in_turns(makers | ours, rounds)
    rates = {name: np.array(x.rates) for name, x in found.items()}
    best = max((rates[name] for name in makers), key=np.median)
    rows = [
        {"contender": k, "pictures/s": spread(x, ",.0f"), "speed": f"{np.median(x / best):.2f}×"}
        for k, x in rates.items()
    ]
    title = f"Training that model, on {native.instruction_set()}"
    return table(title, rows, {name: x.rates for name, x in found.items()})
