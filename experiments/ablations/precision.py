"""Policies by loss scaling, one narrow layer type at a time, and where the scalings part."""

import numpy as np

from experiments import claims, precision_trials
from experiments.findings import Finding, dots, spread
from experiments.lab import Lab
from experiments.precision_trials import LAYER_TYPES, RULES, SETTLING_STEPS, Trial
from experiments.trials import Runs, by_tokens, small_run, step_times, values
from experiments.workloads import SIX_LAYERS, Settings

Results = dict[Trial, Runs]
SCALINGS = ("none", "global", "layer")
_MODELS: dict[str, Settings] = {
    "ordinary": {},
    "constructed": {"model.layers": 4},
    "deep": {"model.width": 32, "model.heads": 2, "model.layers": 24},
    "post-norm": {"model.layers": 8, "model.post_norm": True},
}


def measure(lab: Lab, trials: list[Trial], settings: dict[str, Settings]) -> Results:
    """`settings` is by model. Each gets a float32 trial too."""
    trials = list(dict.fromkeys([Trial(x.model, "float32") for x in trials] + trials))
    cases = [{"trial": x, "settings": settings[x.model], "seeds": lab.seeds} for x in trials]
    return dict(zip(trials, lab.sweep(precision_trials.run, cases), strict=True))


def over_float32(results: Results, trial: Trial) -> np.ndarray:
    return np.subtract(values(results[trial]), values(results[Trial(trial.model, "float32")]))


def publish(finding: Finding, caption: str, results: Results) -> None:
    names = {
        trial: " ".join(x for x in trial if x not in ("default", "ordinary")) for trial in results
    }
    losses, errors = finding.plot(caption, 2)
    gaps = {names[x]: over_float32(results, x) for x in results}
    dots(losses, "validation loss over float32's", gaps)
    worst = {names[x]: values(runs, "worst_error") for x, runs in results.items()}
    dots(errors, "gradient error in the worst weight", worst)
    if max(map(abs, losses.get_xlim())) > 0.1:  # a narrower one would have hardly a tick
        losses.set_xscale("symlog", linthresh=0.01)
    errors.set_xscale("symlog", linthresh=1e-4)
    for axes in (losses, errors):
        axes.autoscale(axis="x")
    errors.set_xlim(left=-2e-5)
    finding.parts[f"{caption}, by tokens"] = by_tokens({names[k]: x for k, x in results.items()})
    finding.parts[f"{caption}, as a table"] = [
        trial._asdict()
        | {
            "validation loss": spread(values(runs)),
            "over float32": spread(over_float32(results, trial), "+.3f"),
            "steps skipped": spread(values(runs, "skipped"), ".1f"),
            "flushed in the worst branch": spread(values(runs, "flushed"), ".2%"),
            "gradient error": spread(values(runs, "error"), ".2%"),
            "in the worst weight": spread(values(runs, "worst_error"), ".2%"),
        }
        for trial, runs in results.items()
    ]


def against_global(finding: Finding, results: Results, model: str, where: str) -> None:
    one, each = (values(results[Trial(model, "float8_e4m3", x)]) for x in SCALINGS[1:])
    finding.claims.append(claims.PER_LAYER.judge(np.subtract(one, each), where=where))


def run(lab: Lab) -> Finding:
    finding = Finding(
        "Precision",
        "Short runs on Tiny Shakespeare. A float8 policy rounds only the gradients in the blocks' "
        "products. Gradient error is against float32 at the same final weights. In the constructed "
        "model each block's gradients are 2^4 smaller than the last's, for the same function.",
    )
    settings = {name: small_run(lab) | changes for name, changes in _MODELS.items()}
    short = ["float8_e4m3", "float16", "pure_float16", "float8_e5m2"][: lab.pick(1, 2, 4)]
    trials = [Trial("ordinary", "bfloat16"), Trial("ordinary", "float16", "layer")]
    trials += [Trial("ordinary", policy, scaling) for policy in short for scaling in SCALINGS]
    cross = measure(lab, sorted(set(trials)), settings)
    publish(finding, "Policy by scaling", cross)

    types = list(LAYER_TYPES)[: lab.pick(1, None, None)]
    trials = [Trial("ordinary", f"bfloat16 {name}") for name in types]
    publish(finding, "One layer type at a time in bfloat16", measure(lab, trials, settings))

    models = lab.pick(["ordinary"], ["constructed"], list(_MODELS))
    rules = lab.pick(["default"], ["default"], list(RULES))  # both scalings get the same ones
    trials = [Trial(x, "float8_e4m3", y, z) for x in models for y in SCALINGS[1:] for z in rules]
    publish(finding, "Where the scalings part", search := measure(lab, trials, settings))

    if lab.size == "full":
        trials = [Trial("deep", "float16", "layer", rule) for rule in ("default", "backoff")]
        longer = measure(lab, trials, {"deep": settings["deep"] | {"train.steps": 600}})
        finding.parts[f"Steps skipped after the first {SETTLING_STEPS}, at 48 branches"] = [
            x._asdict() | {"skipped": spread(values(longer[x], "late_skips"), ".2%")}
            for x in trials
        ]

    gaps = over_float32(cross, Trial("ordinary", "float16", "layer"))
    unscaled, scaled = (
        values(cross[Trial("ordinary", "float8_e4m3", x)]) for x in ("none", "layer")
    )
    finding.claims += [
        claims.ACCURACY.judge(gaps),
        claims.SCALING.judge(np.subtract(unscaled, scaled)),
    ]
    against_global(finding, cross, "ordinary", "on an ordinary model")
    if "constructed" in models:
        against_global(finding, search, "constructed", "on a model constructed to be uneven")
    _speed(lab, finding)
    return finding


def _speed(lab: Lab, finding: Finding) -> None:
    """On a model whose step is mostly products, in the narrow format that a CPU is fast in."""
    model = small_run(lab) | lab.pick({}, SIX_LAYERS | {"model.layers": 2}, SIX_LAYERS)
    contenders = {x: model | {"precision.policy": x} for x in ("float32", "int8")}
    (seconds,) = lab.sweep(
        step_times, [{"contenders": contenders, "rounds": lab.rounds}], timed=True
    )
    speeds = np.divide(seconds["float32"], seconds["int8"])
    finding.claims.append(claims.NARROW_SPEED.judge(speeds, width=model["model.width"]))
