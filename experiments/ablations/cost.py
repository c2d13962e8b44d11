"""Checks the cost model three ways, and then predicts the Sunway machine."""

import dataclasses
import math

import numpy as np

import sunformer
from experiments import workloads
from experiments.findings import Finding, spread
from experiments.lab import Lab
from experiments.traffic import compiled_optimizer, step_memory
from experiments.workloads import Settings
from sunformer.analysis.cost import CostModel
from sunformer.analysis.kernel_costs import attention_kernel
from sunformer.analysis.machines import Machine, load_machine, measure_host
from sunformer.checkpoints.workdir import Record
from sunformer.config.fields import MeshConfig
from sunformer.config.files import load_config
from sunformer.perf.timing import alternate
from sunformer.training.trainer import make_trainer


def _shape(layers: int, width: int, length: int, rows: int, vocab: int) -> Settings:
    sizes = {"layers": layers, "width": width, "heads": max(width // 64, 1), "seq_len": length}
    sizes["vocab_size"] = vocab
    return {f"model.{k}": x for k, x in sizes.items()} | {"train.batch_size": rows}


SHAPES = {
    "shakespeare_char": {},
    "wide": _shape(2, 768, 128, 4, 256),
    "long": _shape(2, 192, 2048, 1, 256),
    "large vocabulary": _shape(2, 256, 256, 4, 16384),
    "llama, with remat": _shape(3, 320, 512, 2, 2048)
    | {"model.family": "llama", "model.remat": True},
    "6 layers": workloads.SIX_LAYERS,
    "6 layers in bfloat16": workloads.SIX_LAYERS | {"precision.policy": "bfloat16"},
}
MESHES: dict[str, Settings] = {
    "2 chips of 6, float16": {"mesh.data": 12, "mesh.chips": 2, "precision.policy": "float16"},
    "a ring of 5": {"mesh.data": 5},
    "a ring of 8, narrow both ways": {"mesh.data": 8, "optimizer.transport": "bfloat16"}
    | {"optimizer.weight_transport": "int8"},
}
# Wu et al., "SWattention", 2024: float32, forward and backward, at lengths from 1,024 to 8,192.
PUBLISHED_SPEED_UPS = {64: (2.35, 2.44), 128: (1.51, 1.65)}


def counted(settings: Settings) -> dict[str, list[float]]:
    """Each figure as predicted, and as the compiled program has it."""
    ring = {"optimizer.collective": "ring", "optimizer.bucket_bytes": 1 << 14}
    config = workloads.timing_config({"model.layers": 1, "model.width": 28}, ring, settings)
    said = CostModel(config, load_machine("sw26010pro")).predict(config.mesh)
    found = compiled_optimizer(make_trainer(config))
    return {
        "ring bytes": [said["ring"]["sent_bytes"], found.ring_bytes],
        "hops": [said["ring"]["hops"], found.hops],
        "state bytes": [said["memory"]["optimizer_state"], found.state_bytes],
    }


def timed(settings: Settings, rounds: int) -> Record:
    """The host is measured just before the step, since its speed drifts."""
    step = workloads.stepper(trainer := make_trainer(config := workloads.timing_config(settings)))
    step()
    machine = measure_host()
    seconds = alternate({"": step}, rounds, turn_seconds=0.5)[""].rounds
    said = CostModel(config, machine).predict(MeshConfig(1))
    return {
        "seconds": seconds,
        "memory": step_memory(trainer),
        "predicted": said,
        "machine": dataclasses.asdict(machine),
    }


def run(lab: Lab) -> Finding:
    finding = Finding(
        "The cost model",
        "It is fitted to nothing. For this host it measures one large product, one pass over "
        "memory and one chain of tiny products. All that is said of the Sunway is a prediction.",
    )
    meshes = list(MESHES)[: lab.pick(1, None, None)]
    counts = lab.sweep(counted, [{"settings": MESHES[x]} for x in meshes], devices=12)
    finding.parts["Against the compiled program"] = [
        {"mesh": mesh, "figure": name, "predicted": f"{x:,}", "compiled": f"{y:,}", "equal": x == y}
        for mesh, found in zip(meshes, counts, strict=True)
        for name, (x, y) in found.items()
    ]

    shapes = list(SHAPES)[: lab.pick(1, 5, None)]
    results = lab.sweep(
        timed, [{"settings": SHAPES[x], "rounds": lab.rounds} for x in shapes], timed=True
    )
    finding.parts["Against this host"] = [
        {
            "shape": shape,
            "predicted ms": f"{x['predicted']['step_seconds'] * 1e3:.0f}",
            "measured ms": spread(np.multiply(x["seconds"], 1e3), ".0f"),
            "error": f"{x['predicted']['step_seconds'] / np.median(x['seconds']) - 1:+.0%}",
            "predicted MB": f"{x['predicted']['memory_bytes'] / 1e6:.0f}",
            "compiled MB": f"{x['memory'] / 1e6:.0f}",
        }
        for shape, x in zip(shapes, results, strict=True)
    ]
    _against_swattention(finding)
    _scaling(lab, finding)
    return finding


def swattention_tiles(E: int, memory: float) -> dict[str, tuple[int, int]]:
    """By its published rule: the most keys, and then queries, that leave over 8 KB spare."""
    floats = {
        "forward": lambda r, c: 2 * r * E + 3 * c * E + r * c,
        "backward": lambda r, c: 4 * (r + c) * E + 3 * r * c + c * max(r, E),
    }
    pairs = [(2**r, 2**c) for c in range(9, 3, -1) for r in range(9, 3, -1)]
    return {k: next(x for x in pairs if 4 * need(*x) < memory - 8192) for k, need in floats.items()}


def _against_swattention(finding: Finding) -> None:
    sunway = load_machine("sw26010pro")

    def ours(T: int, E: int) -> sunformer.Tiling:
        return sunformer.choose_tiling(T, T, E, sunway.fast_memory_bytes)

    def theirs(_: int, E: int) -> sunformer.Tiling:
        """The forward pass owns tiles of queries, and the backward pass tiles of keys."""
        tiles = swattention_tiles(E, sunway.fast_memory_bytes)
        return sunformer.Tiling("fine", tiles["forward"][0], tiles["backward"][1])

    def speed_up(T: int, E: int, tiling: sunformer.Tiling, machine: Machine) -> float:
        tilings = sunformer.Tiling("none", T, T), tiling
        kernels = (attention_kernel(64, T, T, E, x, 4, causal=False, dropout=True) for x in tilings)
        unfused, fused = (sum(kernel.seconds(machine).values()) for kernel in kernels)
        return unfused / fused

    cases = {
        "our planner's tiles": (ours, sunway),
        "its tiles": (theirs, sunway),
        "its tiles, and no DMA beside the arithmetic": (
            theirs,
            dataclasses.replace(sunway, overlap=0),
        ),
    }
    rows = [{"with": "published"}] + [{"with": name} for name in cases]
    for E, published in PUBLISHED_SPEED_UPS.items():
        rows[0][f"head size {E}"] = "{} to {}".format(*published)
        for row, (tiling, machine) in zip(rows[1:], cases.values(), strict=True):
            said = np.mean(
                [speed_up(T, E, tiling(T, E), machine) for T in (1024, 2048, 4096, 8192)]
            )
            row[f"head size {E}"] = f"{said:.2f} ({said / np.mean(published) - 1:+.0%})"
    finding.parts["Predicted speed-up of fused attention against SWattention's"] = rows


def _scaling(lab: Lab, finding: Finding) -> None:
    machine = load_machine("sw26010pro")
    config = load_config("gpt_1b", lab.pick({"model.layers": 1}, {}, {}))
    model, groups, T = CostModel(config, machine), machine.devices_per_chip, config.model.seq_len
    chips = [1, 4, 16, 64, 256, 1024, 4096, 16384, 100_000]
    meshes = [MeshConfig(n * groups, n) for n in chips]
    waits = {
        "one ring": [model.ring(MeshConfig(x.data)).seconds for x in meshes],
        "two levels: core groups, chips": [model.ring(x).seconds for x in meshes],
        "the best two levels": [model.ring(x, best=True).seconds for x in meshes],
    }

    strong, weak = finding.plot("Predicted scaling of a 1.3B GPT in float16 on the SW26010-Pro", 2)
    whole, rows = chips[-1] * groups, []
    for axes, title, sizes in (
        (strong, f"strong: {whole:,} sequences a step", [whole] * len(chips)),
        (weak, "weak: one sequence per core group", [n * groups for n in chips]),
    ):
        # A device takes its sequences one at a time, so that they fit in its memory.
        turns = [math.ceil(size / (n * groups)) for size, n in zip(sizes, chips, strict=True)]
        busy = np.array(
            [model.busy_seconds(mesh, 1, x) for mesh, x in zip(meshes, turns, strict=True)]
        )
        axes.loglog(
            chips, np.multiply(sizes, T) / busy, ":", color="grey", label="no communication"
        )
        for name, wait in waits.items():
            axes.loglog(chips, speeds := np.multiply(sizes, T) / (busy + wait), "o-", label=name)
            cells = {f"{n:,}": f"{x:.3g}" for n, x in zip(chips, speeds, strict=True)}
            rows.append({"scaling": title.partition(":")[0], "ring": name} | cells)
        axes.set(title=f"Prediction, {title}", xlabel="chips", ylabel="tokens/s")
    weak.legend()
    finding.parts["Predicted tokens/s, by the number of chips"] = rows
