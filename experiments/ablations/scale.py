"""Models that outgrow a device: what each axis saves, experts against a dense model, and 200B."""

import collections
import math

import jax
import numpy as np

from experiments import workloads
from experiments.findings import Finding, dots, spread
from experiments.lab import Lab
from experiments.traffic import compiled_step
from experiments.trials import Runs, each_seed, job_of, small_run, step_times, values
from experiments.workloads import Settings
from sunformer.analysis.cost import CostModel
from sunformer.analysis.machines import load_machine
from sunformer.config.files import load_config
from sunformer.store.workdir import Record
from sunformer.training.loop import Loop
from sunformer.training.setup import Setup, make_setup
from sunformer.trees import Tree

_LONG: Settings = {
    "model.layers": 1,
    "model.heads": 8,
    "model.seq_len": 8192,
    "train.batch_size": 1,
}
_LONG |= {"model.family": "llama", "model.vocab_size": 256, "kernels.loss_chunk": 256}


def _bytes_by_kind(shapes: Tree, shardings: Tree) -> collections.Counter[str]:
    found = collections.Counter[str]()
    for x, where in zip(jax.tree.leaves(shapes), jax.tree.leaves(shardings), strict=True):
        found[where.memory_kind] += x.dtype.itemsize * math.prod(where.shard_shape(x.shape))
    return found


def _footprint(setup: Setup) -> dict[str, int]:
    """One device's bytes, in the compiled step."""
    compiled = compiled_step(setup)
    pairs = zip(compiled.out_info[0], compiled.output_shardings[0], strict=True)
    trained, state, frozen, _ = (_bytes_by_kind(*pair) for pair in pairs)
    temporaries = compiled.memory_analysis().temp_size_in_bytes
    return {
        "weights": trained.total() + frozen.total(),
        "state": state.total(),
        "on_host": state["pinned_host"],
        "temporaries": temporaries,
    }


def footprint(settings: Settings) -> dict[str, int]:
    return _footprint(make_setup(workloads.timing_config(settings)))


def giant(settings: Settings) -> Record:
    config = load_config("encoder_200b", settings | {"precision.policy": "bfloat16"})
    setup = make_setup(config)
    return _footprint(setup) | {
        "parameters": sum(x.size for x in jax.tree.leaves(setup.network.shapes)),
        "live_bytes": sum(x.nbytes for x in jax.live_arrays()),
        "predicted": CostModel(config, load_machine("tpuv4")).predict(config.mesh)["memory"],
    }


def routed(settings: Settings, seeds: int) -> Runs:
    def run(loop: Loop) -> Record:
        steps = loop.setup.config.train.steps
        late = [metrics for step, metrics in loop.run_until(steps) if step > 0.8 * steps]
        if "load" not in late[0]:
            return {"loss": loop.validate()["loss"]}
        load, dropped = (
            np.mean([metrics[name] for metrics in late], 0) for name in ("load", "dropped")
        )
        least = float((load / load.sum(1, keepdims=True)).min())
        return {"loss": loop.validate()["loss"], "least": least, "dropped": float(dropped)}

    return each_seed(job := job_of(settings), job.setup(), seeds, run)


def run(lab: Lab) -> Finding:
    finding = Finding(
        "Models that outgrow a device",
        "Bytes are one device's, read from programs that are compiled from shapes alone. On a CPU "
        "the host's memory is the device's, so offload shows placement only.",
    )
    _axes(lab, finding)
    _experts(lab, finding)
    _giant(lab, finding)
    return finding


def _axes(lab: Lab, finding: Finding) -> None:
    meshes: dict[str, Settings] = {"1 device": {}}
    for count in lab.pick([2], [8], [2, 4, 8]):
        meshes[f"tensor={count}"] = {"mesh.tensor": count}
        meshes[f"data={count}, fsdp"] = {"mesh.data": count, "mesh.fsdp": True}
        meshes[f"sequence={count}"] = {"mesh.sequence": count}
    meshes["bfloat16, offload"] = {"precision.policy": "bfloat16", "optimizer.offload": True}
    results = lab.sweep(footprint, [{"settings": _LONG | x} for x in meshes.values()], devices=8)
    finding.parts["A Llama block on one sequence of 8,192, against one device"] = [
        {"mesh": name}
        | {x: f"{found[x] / results[0][x]:.3f}" for x in ("weights", "state", "temporaries")}
        | {"on the host": f"{found['on_host'] / (found['weights'] + found['state']):.0%}"}
        for name, found in zip(meshes, results, strict=True)
    ]


def _experts(lab: Lab, finding: Finding) -> None:
    size = {"model.width": 128, "train.batch_size": 16}
    shared = small_run(lab) | lab.pick(
        {}, size | {"train.steps": 200}, size | {"train.steps": 1000}
    )
    models = {"dense": shared, "8 experts, top 1": shared | {"model.experts": 8}}
    cases = [{"settings": x, "seeds": max(lab.seeds, lab.pick(1, 3, 3))} for x in models.values()]
    results = dict(zip(models, lab.sweep(routed, cases), strict=True))

    caption = "Experts against a dense model of equal FLOPs per token"
    dots(finding.plot(caption)[0], "validation loss", {k: values(x) for k, x in results.items()})
    rows = [
        {"model": name, "validation loss": spread(values(runs))} for name, runs in results.items()
    ]
    sparse = results["8 experts, top 1"]
    rows[1]["least share of any expert, late in any run"] = f"{min(values(sparse, 'least')):.1%}"
    rows[1]["tokens dropped then"] = spread(values(sparse, "dropped"), ".1%")
    finding.parts[f"{caption}, as a table"] = rows

    # Copying and updating 8 times the weights costs the same at any batch.
    batches = lab.pick([8], [16, 64], [16, 64, 256])
    sized = [{k: x | {"train.batch_size": n} for k, x in models.items()} for n in batches]
    cases = [{"contenders": x, "rounds": 2 * lab.rounds} for x in sized]
    finding.parts["Their steps"] = [
        {"rows of 64 tokens": batch}
        | {f"{name}, ms": spread(np.multiply(x, 1e3), ".1f") for name, x in seconds.items()}
        | {"ratio": spread(np.divide(seconds["8 experts, top 1"], seconds["dense"]), ".2f")}
        for batch, seconds in zip(batches, lab.sweep(step_times, cases, timed=True), strict=True)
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
