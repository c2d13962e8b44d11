"""The baseline, each method alone, each left out, and all three."""

import itertools

import numpy as np

from experiments import claims, workloads
from experiments.findings import Finding, dots, raw, spread
from experiments.lab import Lab
from experiments.traffic import step_memory
from experiments.trials import Runs, each_seed, job_of, small_run, values
from experiments.workloads import Settings
from sunformer.checkpoints.workdir import Record
from sunformer.training.loop import Loop

BASELINE = {
    "kernels.attention_fusion": "none",
    "precision.policy": "float32",
    "optimizer.collective": "replicated",
    "mesh.data": 2,
}
METHODS: dict[str, Settings] = {
    "fusion": {"kernels.attention_fusion": "auto"},
    "precision": {"precision.policy": "int8"},
    "ring": {"optimizer.collective": "ring"},
}
_EVALUATE_EVERY = 5


def steps_to_reach(settings: Settings, target: float, seeds: int) -> Runs:
    def run(loop: Loop) -> Record:
        last = loop.trainer.config.train.steps
        while (loss := loop.validate()["loss"]) > target and loop.step < last:
            list(loop.run_until(min(loop.step + _EVALUATE_EVERY, last)))
        return {"steps": loop.step if loss <= target else None, "loss": loss}

    return each_seed(job := job_of(settings), job.trainer(), seeds, run)


def race(contenders: dict[str, Settings], rounds: int) -> Record:
    trainers = {name: job_of(settings).trainer() for name, settings in contenders.items()}
    seconds = raw(workloads.time_steps(trainers, rounds, turn_seconds=0.5))
    return {
        name: {"seconds": seconds[name], "memory": step_memory(x)} for name, x in trainers.items()
    }


def _name(methods: tuple[str, ...]) -> str:
    left_out = next((x for x in METHODS if x not in methods), "")
    return ["baseline", f"{methods and methods[0]} alone", f"without {left_out}", "all three"][
        len(methods)
    ]


def _times(steps: list[float], seconds: list[float]) -> np.ndarray:
    """Each seed gets rounds of its own, so that the samples are independent."""
    return np.multiply(steps, [np.mean(seconds[n :: len(steps)]) for n in range(len(steps))])


def run(lab: Lab) -> Finding:
    length, rows, steps, target = lab.pick(
        (32, 2, 10, 4.6), (256, 4, 100, 2.8), (512, 8, 1500, 2.45)
    )
    shared = small_run(lab) | BASELINE
    shared |= {"model.seq_len": length, "train.batch_size": rows, "train.steps": steps}
    shared |= lab.pick(
        {"optimizer.learning_rate": 0.03},
        {"data.validation_fraction": 0.004},
        {"data.validation_fraction": 0.004, "optimizer.learning_rate": 3e-3},
    )
    contenders = {
        _name(methods): shared | {k: x for method in methods for k, x in METHODS[method].items()}
        for count in lab.pick((0, 3), range(4), range(4))
        for methods in itertools.combinations(METHODS, count)
    }
    # Fusion and the ring change a loss only by rounding, so the steps are counted for each policy.
    fastest = {x["precision.policy"]: x | METHODS["fusion"] for x in contenders.values()}
    cases = [{"settings": x, "target": target, "seeds": lab.seeds} for x in fastest.values()]
    runs = dict(zip(fastest, lab.sweep(steps_to_reach, cases, devices=2), strict=True))
    needed = {name: values(runs[x["precision.policy"]], "steps") for name, x in contenders.items()}
    case = {"contenders": contenders, "rounds": max(lab.rounds, lab.seeds)}
    (timed,) = lab.sweep(race, [case], timed=True, devices=2)

    finding = Finding(
        "All together",
        f"A small GPT at length {length} on 2 devices, with the other fused ops on throughout. The "
        "precision method is the preset `int8`. "
        f"Time to a validation loss of {target} is the steps that it took, checked every "
        f"{_EVALUATE_EVERY}, times a step's time. The steps are counted once for each precision, "
        f"on a schedule of {steps:,}. Memory is one device's, in the compiled step.",
    )
    panels = {
        "tokens/s": {k: np.divide(rows * length, x["seconds"]) for k, x in timed.items()},
        "memory, MB": {k: [x["memory"] / 1e6] for k, x in timed.items()},
        f"seconds to a loss of {target}": {
            k: _times(needed[k], x["seconds"]) for k, x in timed.items()
        },
    }
    for axes, (title, samples) in zip(
        finding.plot("Each combination", 3), panels.items(), strict=True
    ):
        dots(axes, title, samples)
        axes.set_xlim(0, 1.05 * axes.get_xlim()[1])
    finding.parts["The same as a table"] = [
        {"methods": name, "steps": spread(needed[name], ".0f")}
        | {
            title: spread(x[name], ",.0f" if title == "tokens/s" else ".1f")
            for title, x in panels.items()
        }
        for name in contenders
    ]

    _, memory, time = panels.values()
    finding.claims += [
        claims.TIME_TO_LOSS.judge(np.divide(time["baseline"], time["all three"]), target=target),
        claims.MEMORY.judge(np.divide(memory["baseline"], memory["all three"])),
    ]
    return finding
