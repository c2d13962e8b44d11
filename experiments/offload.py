"""Measures the device memory that optimizer offload saves, and the step time that it costs.

python -m experiments.offload [--parts=memory,steps] [--toy]
"""

import numpy as np
from absl import app, flags

from experiments.findings import Finding, raw, table
from experiments.lab import run_parts
from experiments.traffic import device_bytes
from experiments.workloads import SIX_LAYERS, Settings, stepper, timing_config
from sunformer.perf.startup import set_up_process
from sunformer.perf.timing import alternate
from sunformer.training.trainer import Trainer, make_trainer

PARTS = flags.DEFINE_list("parts", "memory,steps", "which tables to make")
TOY = flags.DEFINE_bool("toy", False, "a tiny model")
OUT = flags.DEFINE_string("out", "results/offload", "stem of the report's files")

_GPT2: Settings = {"model.layers": 12, "model.width": 768, "model.heads": 12}
_GPT2 |= {"model.vocab_size": 50257, "model.seq_len": 256}
_POLICIES, _STEPS = ("float32", "bfloat16"), 10


def _without_and_with(model: Settings, policy: str) -> list[Trainer]:
    settings = {"model.layers": 1, "model.width": 16} if TOY.value else model
    settings = settings | {"train.batch_size": 1, "precision.policy": policy}
    return [make_trainer(timing_config(settings, {"optimizer.offload": x})) for x in (False, True)]


def memory() -> Finding:
    rows = []
    for policy in _POLICIES:
        both = map(device_bytes, _without_and_with(_GPT2, policy))
        for what, whole, offloaded in zip(("weights and state", "all"), *both, strict=True):
            sizes = {"MB": f"{whole / 1e6:,.0f}", "with offload": f"{offloaded / 1e6:,.0f}"}
            change = {"change": f"{offloaded / whole - 1:+.0%}"}
            rows.append({"policy": policy, "peak of": what} | sizes | change)
    return table("GPT-2 124M, on one row of 256 tokens", rows, rows)


def steps() -> Finding:
    def row(policy: str) -> dict[str, object]:
        whole, offloaded = map(stepper, _without_and_with(SIX_LAYERS, policy))
        gap = max(abs(whole() - offloaded()) for _ in range(_STEPS))
        seconds = raw(alternate({"whole": whole, "offloaded": offloaded}, 5, turn_seconds=0.5))
        ratio = np.median(np.divide(seconds["offloaded"], seconds["whole"]))
        return {"policy": policy, "largest gap in loss": f"{gap:.1e}", "step time": f"{ratio:.2f}×"}

    rows = list(map(row, _POLICIES))
    return table(f"Six layers on one such row, for {_STEPS} steps", rows, rows)


def main(_: list[str]) -> None:
    set_up_process()
    run_parts(PARTS.value, OUT.value, memory, steps)


if __name__ == "__main__":
    app.run(main)
