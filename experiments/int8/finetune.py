"""The second method's ablation: fine-tuning in float32, all in int8, and by a calibrated policy."""

import collections
import functools
import tempfile

import jax

import sunformer
from experiments.findings import Finding, Row, raw, within
from experiments.processes import workers
from experiments.trials import new_loop
from sunformer.checkpoints.workdir import Record
from sunformer.config.files import load_config
from sunformer.jobs.calibration import calibrate_model
from sunformer.jobs.inputs import open_data
from sunformer.ops import native
from sunformer.perf.timing import Timing, alternate
from sunformer.training.loop import Loop

DATA, ROWS, MOST_LOSS_ADDED = "corpus:wikitext2-valid", 4, 0.01


def _calibrated(name: str) -> sunformer.Policy:
    """Returns the policy that `sunformer calibrate --dtype=int8` finds."""
    model = sunformer.load_model(name)
    return calibrate_model(model, open_data(model, DATA, {}), "int8", batches=4).policy


def _loop(name: str, policy: str, length: int, steps: int) -> Loop:
    settings = {"model.pretrained": name, "model.seq_len": length, "precision.policy": policy}
    settings |= {"data.path": DATA, "data.validation_fraction": length / 8000}
    settings |= {"train.steps": steps, "train.batch_size": ROWS, "optimizer.learning_rate": 1e-4}
    return new_loop(load_config("finetune", settings))


def _race(name: str, calibrated: sunformer.Policy, length: int, steps: int) -> dict[str, Record]:
    """The runs see the same batches, and take their steps in turns."""
    with tempfile.TemporaryDirectory() as folder:
        calibrated.save(path := f"{folder}/policy.json")
        policies = {"float32": "float32", "all int8": "int8", "calibrated": path}
        loops = {k: _loop(name, x, length, steps) for k, x in policies.items()}
    exact = loops["float32"]
    before = exact.validate()["loss"]

    def step(loop: Loop) -> None:
        jax.block_until_ready((list(loop.run_until(loop.step + 1)), loop.state))

    turns = {kind: functools.partial(step, loop) for kind, loop in loops.items()}
    seconds = raw(alternate(turns, steps, turn_seconds=0, settle_seconds=0))

    def record(kind: str, loop: Loop) -> Record:
        formats = loop.trainer.model_def.formats.values()
        counts = collections.Counter(x for format in formats for x in format.products if x)
        losses = {"before": before, "loss": loop.validate()["loss"]}
        losses["widened"] = losses["loss"]
        if loop is not exact:
            weights = exact.state._replace(params=loop.state.params)
            losses["widened"] = exact.trainer.evaluate(weights, loop.dataset.validation)["loss"]
        return losses | {"seconds": seconds[kind][1:], "products": dict(counts)}  # 0 compiles

    return {kind: record(kind, loop) for kind, loop in loops.items()}


def compare(models: list[str], length: int, steps: int) -> Finding:
    finding = Finding(
        f"Fine-tuning in int8, on {native.instruction_set()}",
        f"{steps} steps of {ROWS} × {length} tokens of WikiText-2. Each run is validated in its "
        "own formats, and its final weights in float32 too.",
        results=(results := {}),
    )
    for name in models:
        with workers() as pool:
            calibrated = pool.submit(_calibrated, name).result()
        with workers() as pool:
            results[name] = runs = pool.submit(_race, name, calibrated, length, steps).result()
        finding.parts[name] = [{"policy": k} | _row(x, runs["float32"]) for k, x in runs.items()]
        gap = abs(runs["calibrated"]["loss"] - runs["float32"]["loss"])
        claim = f"Calibrated int8 tracks float32 on {name}"
        finding.claims.append(within(claim, "gap in validation loss", [gap], MOST_LOSS_ADDED))
    return finding


def _row(run: Record, exact: Record) -> Row:
    timing = Timing(run["seconds"])
    return {
        "products": ", ".join(f"{count} {format}" for format, count in run["products"].items()),
        "validation loss": f"{run['before']:.4f} to {run['loss']:.4f}",
        "over float32's": f"{run['loss'] - exact['loss']:+.4f}",
        "the same, in float32": f"{run['widened'] - exact['loss']:+.4f}",
        "ms": timing,
        "speed": f"{timing.speedup_over(Timing(exact['seconds'])):.2f}×",
    }
