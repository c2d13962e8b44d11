"""The baseline, each method alone, each left out, and all three."""

import itertools

import numpy as np

from experiments import claims, workloads
from experiments.cluster.networks import NO_RIGHTS, Limits, Switched, built
from experiments.findings import Finding, dots, spread
from experiments.lab import Lab
from experiments.network import races
from experiments.network.worker import Race
from experiments.traffic import step_memory
from experiments.trials import Runs, each_seed, job_of, small_run, values
from experiments.workloads import Settings
from sunformer.checkpoints.workdir import Record
from sunformer.cluster.launcher import Local
from sunformer.training.loop import Loop
from sunformer.training.trainer import make_trainer

BASELINE = {
    "kernels.attention_fusion": "none",
    "precision.policy": "float32",
    "optimizer.collective": "replicated",
    "optimizer.overlap": False,
}
METHODS: dict[str, Settings] = {
    "fusion": {"kernels.attention_fusion": "auto"},
    "precision": {"precision.policy": "int8"},
    "ring": {"optimizer.collective": "ring", "optimizer.overlap": None},
}
_EVALUATE_EVERY = 5
_HOSTS, _LINK = 2, Limits(250)


def steps_to_reach(settings: Settings, target: float, seeds: int) -> Runs:
    def run(loop: Loop) -> Record:
        last = loop.trainer.config.train.steps
        while (loss := loop.validate()["loss"]) > target and loop.step < last:
            list(loop.run_until(min(loop.step + _EVALUATE_EVERY, last)))
        return {"steps": loop.step if loss <= target else None, "loss": loss}

    return each_seed(job := job_of(settings), job.trainer(), seeds, run)


def race(contenders: dict[str, Settings], rounds: int) -> Record:
    """Times each in real processes: on the limited link, or without the rights on loopback."""
    with built(Switched(_HOSTS)) as hosts:
        plan = Race(hosts.owner if hosts else 0, {}, contenders, [], [_LINK], rounds)
        (found,) = races.run(hosts or Local(_HOSTS), plan).values()
    return {"seconds": {name: x["seconds"] for name, x in found.items()}, "limited": bool(hosts)}


def memory_of(settings: Settings) -> int:
    in_one_program = {"mesh.data": _HOSTS, "optimizer.overlap": False}
    return step_memory(make_trainer(workloads.timing_config(settings, in_one_program)))


def _name(methods: tuple[str, ...]) -> str:
    left_out = next((x for x in METHODS if x not in methods), "")
    return ["baseline", f"{methods and methods[0]} alone", f"without {left_out}", "all three"][
        len(methods)
    ]


def _times(steps: list[float], seconds: list[float]) -> np.ndarray:
    """Each seed gets rounds of its own, so that the samples are independent."""
    return np.multiply(steps, [np.mean(seconds[n :: len(steps)]) for n in range(len(steps))])


def run(lab: Lab) -> Finding:
    width, length, steps, target = lab.pick(
        (16, 32, 10, 4.6), (256, 512, 100, 2.9), (384, 1024, 300, 2.6)
    )
    rows = _HOSTS
    shared = small_run(lab) | BASELINE | {"train.batch_size": rows, "train.steps": steps}
    shared |= {"model.width": width, "model.seq_len": length}
    real = {"model.layers": 2, "model.heads": width // 64, "data.validation_fraction": 0.002}
    real |= {"optimizer.learning_rate": 2e-3}
    shared |= lab.pick({"optimizer.learning_rate": 0.03}, real, real)
    contenders = {
        _name(methods): shared | {k: x for method in methods for k, x in METHODS[method].items()}
        for count in lab.pick((0, 3), range(4), range(4))
        for methods in itertools.combinations(METHODS, count)
    }
    # Fusion and the ring change a loss only by rounding, so the steps are counted for each policy.
    alone = METHODS["fusion"] | {"optimizer.collective": "replicated"}
    fastest = {x["precision.policy"]: x | alone for x in contenders.values()}
    cases = [{"settings": x, "target": target, "seeds": lab.seeds} for x in fastest.values()]
    runs = dict(zip(fastest, lab.sweep(steps_to_reach, cases), strict=True))
    needed = {name: values(runs[x["precision.policy"]], "steps") for name, x in contenders.items()}
    case = {"contenders": contenders, "rounds": max(lab.rounds, lab.seeds)}
    (timed,) = lab.sweep(race, [case], timed=True)
    sizes = lab.sweep(memory_of, [{"settings": x} for x in contenders.values()], devices=_HOSTS)
    link = (
        f"a link of {races.label(_LINK)}" if timed["limited"] else f"loopback: a limit {NO_RIGHTS}"
    )

    finding = Finding(
        "All together",
        f"A GPT of width {width} at length {length:,}, in 2 processes on {link}. The other fused "
        "ops are on throughout. The precision method is the preset `int8`, and the ring sends "
        "float32 while it computes. "
        f"Time to a validation loss of {target} is the steps that it took, checked every "
        f"{_EVALUATE_EVERY}, times a step's time. The steps are counted once for each precision, "
        f"on a schedule of {steps:,}. Memory is one device's, in a step compiled as one program.",
    )
    panels = {
        "tokens/s": {k: np.divide(rows * length, x) for k, x in timed["seconds"].items()},
        "memory, MB": {k: [x / 1e6] for k, x in zip(contenders, sizes, strict=True)},
        f"seconds to a loss of {target}": {
            k: _times(needed[k], x) for k, x in timed["seconds"].items()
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
