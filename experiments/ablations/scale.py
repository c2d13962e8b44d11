"""Models that outgrow a device: what each axis saves, and one of 200B parameters."""

import math

import jax

from experiments import workloads
from experiments.findings import Finding
from experiments.lab import Lab
from experiments.traffic import compiled_step
from experiments.workloads import Settings
from sunformer.analysis.cost import CostModel
from sunformer.analysis.machines import load_machine
from sunformer.checkpoints.workdir import Record
from sunformer.config.files import load_config
from sunformer.training.trainer import Trainer, make_trainer
from sunformer.trees import Tree

_LONG: Settings = {
    "model.layers": 1,
    "model.heads": 8,
    "model.seq_len": 8192,
    "train.batch_size": 1,
}
_LONG |= {"model.family": "llama", "model.vocab_size": 256, "kernels.loss_chunk": 256}


def _bytes(shapes: Tree, shardings: Tree) -> int:
    pairs = zip(jax.tree.leaves(shapes), jax.tree.leaves(shardings), strict=True)
    return sum(x.dtype.itemsize * math.prod(where.shard_shape(x.shape)) for x, where in pairs)


def _footprint(trainer: Trainer) -> dict[str, int]:
    """One device's bytes, in the compiled step."""
    compiled = compiled_step(trainer)
    trained, state, frozen, *_ = map(_bytes, compiled.out_info[0], compiled.output_shardings[0])
    temporaries = compiled.memory_analysis().temp_size_in_bytes
    return {"weights": trained + frozen, "state": state, "temporaries": temporaries}


def footprint(settings: Settings) -> dict[str, int]:
    return _footprint(make_trainer(workloads.timing_config(settings)))


def giant(settings: Settings) -> Record:
    config = load_config("encoder_200b", settings | {"precision.policy": "bfloat16"})
    trainer = make_trainer(config)
    return _footprint(trainer) | {
        "parameters": sum(x.size for x in jax.tree.leaves(trainer.model_def.shapes)),
        "live_bytes": sum(x.nbytes for x in jax.live_arrays()),
        "predicted": CostModel(config, load_machine("tpuv4")).predict(config.mesh)["memory"],
    }


def run(lab: Lab) -> Finding:
    finding = Finding(
        "Models that outgrow a device",
        "Bytes are one device's, read from programs that are compiled from shapes alone.",
    )
    _axes(lab, finding)
    _giant(lab, finding)
    return finding


def _axes(lab: Lab, finding: Finding) -> None:
    meshes: dict[str, Settings] = {"1 device": {}}
    for count in lab.pick([2], [8], [2, 4, 8]):
        meshes[f"tensor={count}"] = {"mesh.tensor": count}
        meshes[f"data={count}, fsdp"] = {"mesh.data": count, "mesh.fsdp": True}
        meshes[f"sequence={count}"] = {"mesh.sequence": count}
    results = lab.sweep(footprint, [{"settings": _LONG | x} for x in meshes.values()], devices=8)
    finding.parts["A Llama block on one sequence of 8,192, against one device"] = [
        {"mesh": name}
        | {x: f"{found[x] / results[0][x]:.3f}" for x in ("weights", "state", "temporaries")}
        for name, found in zip(meshes, results, strict=True)
    ]


def _giant(lab: Lab, finding: Finding) -> None:
    settings = lab.pick({"model.layers": 1, "mesh.data": 2}, {"model.layers": 2}, {})
    (found,) = lab.sweep(giant, [{"settings": settings}], devices=lab.pick(16, 1024, 1024))
    said = found["predicted"]
    rest = sum(said.values()) - said["weights"] - said["optimizer_state"]
    pairs = {"weights": said["weights"], "state": said["optimizer_state"], "temporaries": rest}
    pairs["all"], found["all"] = sum(pairs.values()), sum(found[name] for name in pairs)
    caption = (
        f"{found['parameters']:,} parameters compiled, with {found['live_bytes']:,} bytes in arrays"
    )
    finding.parts[caption] = [
        {"one device's": name, "plan, bytes": f"{size:,}", "compiled": f"{found[name]:,}"}
        | {"error": f"{size / found[name] - 1:+.1%}"}
        for name, size in pairs.items()
    ]
