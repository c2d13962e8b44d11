"""What loss scaling costs, and the whole recipe in each policy. `make reproduce` has the ablation.

python -m experiments.precision [--parts=cost,recipe]
"""

import tempfile
from pathlib import Path
from typing import Any

from absl import app, flags

from experiments import workloads
from experiments.findings import Finding, raw, table
from experiments.lab import run_parts
from experiments.workloads import timing_config
from sunformer.config.files import load_config
from sunformer.jobs.train import train
from sunformer.perf.allocator import restart_with_huge_pages
from sunformer.perf.startup import set_up_process
from sunformer.training.parts import CustomParts
from sunformer.training.trainer import make_trainer

PARTS = flags.DEFINE_list("parts", "cost,recipe", "which tables to make")
POLICIES = flags.DEFINE_list("policies", "float32,bfloat16,float16", "for the whole recipe")
OUT = flags.DEFINE_string("out", "results/precision", "stem of the report's files")


def bytes_per_example(policy: str) -> float:
    """The step's temporary memory for one more example, in a model deep enough to be all saved."""

    def temporary(rows: int) -> int:
        changes = {"precision.policy": policy, "train.batch_size": rows, "model.layers": 12}
        trainer = make_trainer(timing_config(changes))
        inputs = trainer.inputs(workloads.random_tokens(trainer.config), 0)
        compiled: Any = trainer.step.lower(trainer.init(), *inputs).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    return (temporary(128) - temporary(64)) / 64


def cost() -> Finding:
    rows, results = [], {}
    for model, size in {"shakespeare_char": {}, "6 layers": workloads.SIX_LAYERS}.items():
        trainers = {}
        for mode in ("none", "global", "layer"):
            config = timing_config(
                size, {"precision.policy": "float16", "precision.loss_scale": mode}
            )
            trainers[mode] = make_trainer(config, parts=CustomParts(markers=mode != "none"))
        timings = results[model] = workloads.time_steps(trainers, 7)
        added = {
            f"{x} adds": f"{timings['none'].speedup_over(timings[x]) - 1:+.1%}"
            for x in ("global", "layer")
        }
        rows.append({"model": model} | timings | added)
    sizes = {policy: bytes_per_example(policy) for policy in ("float32", "bfloat16", "float16")}
    shares = {
        policy: f"{size / 1e6:.2f} MB, {size / sizes['float32']:.0%}"
        for policy, size in sizes.items()
    }
    return Finding(
        "What loss scaling costs, and what a narrow format saves",
        parts={
            "A float16 step, ms; none has no markers or metrics": rows,
            "Saved activations of one example": [shares],
        },
        results={"seconds": {k: raw(x) for k, x in results.items()}, "bytes": sizes},
    )


def recipe() -> Finding:
    rows = []
    for policy in POLICIES.value:
        with tempfile.TemporaryDirectory() as workdir:
            summary = (
                train(load_config("shakespeare_char", {"precision.policy": policy}), Path(workdir))
                or {}
            )
        fields = {name: summary[name] for name in ("loss_scale", "skipped_steps")}
        rows.append({"policy": policy, "validation loss": round(summary["val_loss"], 4)} | fields)
    return table("The whole shakespeare_char recipe", rows, rows)


def main(_: list[str]) -> None:
    restart_with_huge_pages()
    set_up_process()
    run_parts(PARTS.value, OUT.value, cost, recipe)


if __name__ == "__main__":
    app.run(main)
