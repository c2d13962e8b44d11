"""The processes of shards.py. Each starts or resumes a run as `train` does, and saves by its hook.

It takes no step, whose own memory is not the subject. Random moments stand for trained ones, since
zeros would compress to nothing.
"""

import contextlib
import functools
import json
import sys
import threading
from collections.abc import Mapping
from pathlib import Path

import jax
import ml_dtypes
import numpy as np

import sunformer.cli.train  # noqa: F401 - so that all of the command's libraries count
from experiments.processes import status_bytes
from sunformer.checkpoints import shard_files
from sunformer.checkpoints.manager import Checkpoints
from sunformer.checkpoints.model_source import ModelSource, Usage
from sunformer.cli.main import set_up_process
from sunformer.config.fields import ModelConfig, Options
from sunformer.config.files import load_config
from sunformer.data.tokenizers import ByteTokenizer
from sunformer.files import JsonObject, write_atomically
from sunformer.jobs.export import write_folder
from sunformer.jobs.hooks import saving
from sunformer.jobs.resolve import resolve
from sunformer.models.families import from_scratch
from sunformer.models.hub.weights import weight_shapes
from sunformer.parallel import processes
from sunformer.perf.allocator import release_freed_memory
from sunformer.training import snapshot
from sunformer.training.loop import Loop
from sunformer.training.parts import CustomParts

_SETTINGS: JsonObject = {"boost": "O1", "precision.policy": "float32", "optimizer.name": "adamw"}
_SETTINGS |= {"model.seq_len": 16, "model.remat": True, "train.batch_size": 4}
_SETTINGS |= {"train.steps": 10, "checkpoint.every": 1}


def write_model(folder: Path, shape: Mapping[str, int]) -> int:
    """Writes a random Llama in Hugging Face's format, in bfloat16. Returns its parameter count."""
    a = from_scratch(ModelConfig(family="llama", seq_len=16, **shape))  # type: ignore[arg-type]
    rng = np.random.default_rng(0)
    weights = {
        name: (0.02 * rng.standard_normal(size, np.float32)).astype(ml_dtypes.bfloat16)
        for name, size in weight_shapes(a).items()
    }
    write_folder(ModelSource("", a, lambda _: weights, ByteTokenizer(), {}, Usage()), "hf", folder)
    return sum(x.size for x in weights.values())


def _peaks() -> list[float]:
    """Returns every process's peak since it began, or since `_reset_peak`."""
    return processes.all_gather(status_bytes("VmHWM"))


def _reset_peak() -> None:
    release_freed_memory()
    with contextlib.suppress(OSError):  # then the earlier peak still counts
        Path("/proc/self/clear_refs").write_text("5")


def _randomize_moments(loop: Loop) -> None:
    sharding = loop.trainer.sharding.each_device
    rng = np.random.default_rng(jax.process_index())

    def replace(x: jax.Array) -> jax.Array:
        if x.ndim < 3:  # a counter, or a gain's moment
            return x
        shape = x.shape
        x.delete()
        draw = functools.partial(rng.random, (1, *shape[1:]), np.float32)
        return jax.make_array_from_callback(shape, sharding, lambda _: draw())

    ring = loop.state.optimizer
    ring = ring._replace(inner_state=jax.tree.map(replace, ring.inner_state))
    loop.state = loop.state._replace(optimizer=ring)


def _digest(loop: Loop) -> dict[str, int]:
    """Sums each array's bits, weighted by each of their indices. The mesh does not change that."""
    sums = {}
    for name, shards in snapshot.to_shards(loop.trainer, loop.state, with_frozen=()).items():
        sums[name] = 0
        for box, view in (pair for x in shards for pair in x.region.views(x.data)):
            bits = view.view(f"u{view.itemsize}")
            sums[name] += int(bits.sum(dtype=np.uint64))
            for axis, indices in enumerate(box):
                others = tuple(n for n in range(bits.ndim) if n != axis)
                weights = np.arange(indices.start, indices.stop, dtype=np.uint64)
                sums[name] += int(bits.sum(others, np.uint64) @ weights)
    of_all = processes.all_gather(sums)
    return {name: sum(x[name] for x in of_all) % 2**64 for name in sums}


def main(folder: Path, settings: JsonObject, saves: bool) -> None:
    def publish() -> None:
        if processes.is_rank_zero():
            write_atomically(folder / "report.json", json.dumps(report))

    set_up_process()
    config = load_config("finetune", _SETTINGS | settings)
    processes.start(config.mesh.devices)
    report: JsonObject = {"idle": _peaks()}
    with resolve(config, CustomParts(), folder / "run", Options(False, False, False, None)) as run:
        loop = run.loop
        jax.block_until_ready(loop.state)
        report |= {"start": _peaks(), "step": loop.step}
        if not loop.step:
            _randomize_moments(loop)
        report["digest"] = _digest(loop)
        publish()
        if saves:
            _reset_peak()
            if loop.step and jax.process_index() == 1:  # so that the kill cannot come too late
                shard_files.write_durably = lambda *_: threading.Event().wait()  # type: ignore[assignment]
            loop.step += 1
            checkpoints = Checkpoints(run.workdir)
            saving(loop, run.history, checkpoints, run.originals)(loop.step, {})
            checkpoints.finish(config.checkpoint.keep)
            report["save"] = _peaks()
            publish()


if __name__ == "__main__":
    orders = json.loads(sys.argv[1])
    main(Path(orders["folder"]), orders["settings"], orders["saves"])
