"""Short training runs on the library's own loop, one for each seed, on one compiled step."""

from collections.abc import Callable, Mapping

import numpy as np
from matplotlib.figure import Figure

from experiments.findings import raw
from experiments.lab import Lab
from experiments.workloads import Settings, time_steps
from sunformer.analysis.plots import Curve
from sunformer.analysis.seed_plots import MeanCurve, mean_curve, mean_curves_figure
from sunformer.checkpoints.workdir import Record
from sunformer.config.fields import Config
from sunformer.config.files import load_config, to_json
from sunformer.errors import UserError
from sunformer.jobs.prepare import Job, initial_state, prepare
from sunformer.training.loop import Loop
from sunformer.training.trainer import Trainer

Runs = list[Record]  # one for each seed
_CURVE_POINTS = 30


def small_run(lab: Lab) -> Settings:
    """Returns the settings of the model that the ablations share, at the lab's size."""
    toy = {"model.layers": 1, "model.width": 16, "train.steps": 4, "data.path": "corpus:stdlib"}
    toy |= {"data.validation_fraction": 1e-4}
    quick = {"model.layers": 2, "train.steps": 150, "optimizer.learning_rate": 3e-3}
    usual = {"model.width": 64, "train.batch_size": 8, "data.validation_fraction": 0.02}
    return usual | lab.pick(toy, quick, {"train.steps": 300})


def config_of(settings: Settings) -> Config:
    return load_config("shakespeare_char", {"boost": "O1"} | settings)


def job_of(settings: Settings) -> Job:
    return prepare(config_of(settings))


def new_loop(config: Config) -> Loop:
    """Returns a training loop at step 0, with the config's data and first weights."""
    job = prepare(config)
    trainer = job.trainer()
    return Loop(trainer, job.dataset, initial_state(job, trainer))


def final_loss(loop: Loop) -> Record:
    losses = [float(x["loss"]) for _, x in loop.run_until(loop.trainer.config.train.steps)]
    return {"loss": loop.validate()["loss"], "curve": loss_curve(loop, losses)}


def loss_curve(loop: Loop, losses: list[float]) -> list[tuple[float, float]]:
    """Turns the losses of the loop's last steps into some points: the tokens and the mean loss."""
    tokens = np.cumsum([loop.dataset.train.tokens_in(loop.seed, n) for n in range(loop.step)])
    pairs = np.column_stack([tokens[loop.step - len(losses) :], losses])
    intervals = np.array_split(pairs, _CURVE_POINTS)
    return [(float(x[-1, 0]), float(x[:, 1].mean())) for x in intervals if len(x)]


def by_tokens(contenders: Mapping[str, Runs]) -> Figure:
    """Plots each contender's training loss by tokens: the mean over seeds, and its interval."""
    curves: dict[str, MeanCurve] = {}
    for name, runs in contenders.items():
        points = [np.array(run["curve"], float) for run in runs if "curve" in run]
        tokens, losses = ([Curve(enumerate(x[:, n])) for x in points] for n in range(2))
        curves[name] = mean_curve(losses, tokens) if len(points) == len(runs) else {}
    return mean_curves_figure(curves, "tokens", "training loss")


def each_seed(
    job: Job, trainer: Trainer, seeds: int, run: Callable[[Loop], Record] = final_loss
) -> Runs:
    """Returns `run`'s result for each seed, with its config. A run that overflows has `stopped`."""
    results = []
    for seed in range(seeds):
        trainer = trainer.with_seed(seed)
        try:
            found = run(Loop(trainer, job.dataset, initial_state(job, trainer)))
        except UserError as error:
            found = {"stopped": str(error)}
        parts = [name for name, part in vars(trainer.parts).items() if part is not None]
        results.append(found | {"seed": seed, "config": to_json(trainer.config), "parts": parts})
    return results


def train(settings: Settings, seeds: int) -> Runs:
    return each_seed(job := job_of(settings), job.trainer(), seeds)


def step_times(contenders: dict[str, Settings], rounds: int) -> dict[str, list[float]]:
    trainers = {name: job_of(x).trainer() for name, x in contenders.items()}
    return raw(time_steps(trainers, rounds, turn_seconds=0.5))


def values(runs: Runs, measure: str = "loss") -> list[float]:
    """Returns that measure of each run, or NaN for a run that stopped."""
    return [float("nan") if run.get(measure) is None else run[measure] for run in runs]
