"""Sharding, the ring's shape, bucket sizes and the kind of weight decay."""

import numpy as np
import optax

from experiments import claims, workloads
from experiments.findings import Finding, dots, raw, spread
from experiments.lab import Lab
from experiments.traffic import compiled_optimizer
from experiments.trials import Runs, by_tokens, each_seed, job_of, small_run, values
from experiments.workloads import Settings
from sunformer.checkpoints.workdir import Record
from sunformer.perf.timing import alternate
from sunformer.training.groups import decay_mask
from sunformer.training.parts import CustomParts
from sunformer.training.trainer import make_trainer
from sunformer.training.update_rules import learning_rate
from sunformer.tuning.candidates import optimizer_call


def exchange(model: Settings, contenders: dict[str, Settings], rounds: int) -> Record:
    """The optimizer and its communication alone."""
    setups = {k: make_trainer(workloads.timing_config(model, x)) for k, x in contenders.items()}
    seconds = raw(alternate({k: optimizer_call(x) for k, x in setups.items()}, rounds))
    return {k: compiled_optimizer(x)._asdict() | {"seconds": seconds[k]} for k, x in setups.items()}


def decayed(settings: Settings, kind: str, rate: float, seeds: int) -> Runs:
    job, inner = job_of(settings | {"optimizer.weight_decay": rate}), None
    if kind == "L2":  # the penalty joins the gradient, and Adam then rescales it
        betas = job.config.optimizer.beta1, job.config.optimizer.beta2
        inner = optax.chain(
            optax.add_decayed_weights(rate, decay_mask),
            optax.adam(learning_rate(job.config), *betas),
        )
    return each_seed(job, job._replace(parts=CustomParts(optimizer=inner)).trainer(), seeds)


def _compare(
    lab: Lab, finding: Finding, caption: str, devices: int, contenders: dict[str, Settings]
) -> Record:
    layers, width = lab.pick((1, 16), (2, 256), (6, 384))
    model: Settings = {"model.layers": layers, "model.width": width, "mesh.data": devices}
    model |= {"optimizer.collective": "ring"}
    case = {"model": model, "contenders": contenders, "rounds": lab.rounds}
    (found,) = lab.sweep(exchange, [case], timed=True, devices=devices)
    finding.parts[caption] = [
        {"contender": name, "ms": spread(np.multiply(x["seconds"], 1e3), ".1f")}
        | {"state, MB": f"{x['state_bytes'] / 1e6:.2f}", "sent, MB": f"{x['sent_bytes'] / 1e6:.2f}"}
        | {"ring hops": x["hops"] or ""}
        for name, x in found.items()
    ]
    return found


def run(lab: Lab) -> Finding:
    finding = Finding(
        "Optimizer",
        "Times are of the optimizer and its communication, on simulated devices. Devices that "
        "share a core show correctness and memory, and no speed-up. Bytes and hops are one "
        "device's, read from the compiled program.",
    )
    contenders: dict[str, Settings] = {
        x: {"optimizer.collective": x} for x in ("replicated", "xla", "ring")
    }
    found = _compare(lab, finding, "Replicated against sharded, on 2 devices", 2, contenders)
    sizes = lab.pick([12], [15, 20, 24], [12, 15, 17, 20, 22, 24])
    contenders = {f"{2**n >> 10:,} KB": {"optimizer.bucket_bytes": 2**n} for n in sizes}
    _compare(lab, finding, "Bucket size, on 2 devices", 2, contenders)
    shapes = {"one ring of 12": {}, "2 chips of 6": {"mesh.chips": 2}}
    _compare(lab, finding, "One ring against two levels, on 12 devices", 12, shapes)

    kinds = [("none", 0.0), ("decoupled", 0.1), ("L2", 1e-4), ("L2", 0.1)][: lab.pick(3, 4, 4)]
    cases = [
        {"settings": small_run(lab), "kind": x, "rate": y, "seeds": lab.seeds} for x, y in kinds
    ]
    results = zip(kinds, lab.sweep(decayed, cases), strict=True)
    runs = {f"{kind} {rate:g}".removesuffix(" 0"): x for (kind, rate), x in results}
    losses = {name: values(x) for name, x in runs.items()}
    dots(finding.plot("Weight decay")[0], "validation loss", losses)
    finding.parts["Weight decay, by tokens"] = by_tokens(runs)
    finding.parts["Weight decay, as a table"] = [
        {"decay": k, "validation loss": spread(x)} for k, x in losses.items()
    ]

    best_l2 = min(
        (x for name, x in losses.items() if name.startswith("L2")),
        key=lambda x: np.nan_to_num(sum(x), nan=np.inf),
    )
    ours = losses["decoupled 0.1"]
    finding.claims += [
        claims.STATE.judge(found["replicated"]["state_bytes"] / found["ring"]["state_bytes"]),
        claims.DECAY.judge(np.subtract(best_l2, ours), other="the better L2 rate"),
        claims.DECAY.judge(np.subtract(losses["none"], ours), other="no decay"),
    ]
    return finding
