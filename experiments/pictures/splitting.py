"""One step on a large picture, whole and over the sequence axis."""

import tempfile
from pathlib import Path

import jax
import numpy as np
import optax
from PIL import Image

from experiments.findings import Finding, table
from sunformer.config.files import load_config
from sunformer.jobs.prepare import initial_state, prepare
from sunformer.training import snapshot
from sunformer.training.parts import CustomParts

PATCH, DEVICES = 32, 4


def _step(folder: str, side: int, devices: int) -> tuple[np.ndarray, int, int]:
    """The gradient, and a device's bytes of the picture and of temporaries."""
    settings = {"data.path": folder, "train.batch_size": 1, "model.layers": 2, "model.heads": 1}
    settings |= {"model.image_size": side, "model.patch_size": PATCH, "model.channels": 3}
    settings |= {"mesh.data": 1, "mesh.sequence": devices, "optimizer.max_grad_norm": 0}
    job = prepare(
        load_config("pictures", settings), parts=CustomParts(optimizer=optax.trace(decay=0))
    )
    state, inputs = (
        initial_state(job, trainer := job.trainer()),
        trainer.inputs(job.dataset.train, 0),
    )
    step = trainer.step.lower(state, *inputs).compile()
    arrays = snapshot.to_arrays(trainer, step(state, *inputs)[0])
    gradient = np.concatenate([x.ravel() for k, x in sorted(arrays.items()) if "/trace/" in k])
    patches = trainer.loader.on_devices(inputs[0]).packing.patches  # type: ignore[union-attr]
    held = max(x.data.nbytes for x in patches.addressable_shards)  # type: ignore[union-attr]
    return gradient, held, step.memory_analysis().temp_size_in_bytes  # type: ignore[union-attr]


def compare(side: int) -> Finding:
    """In a process that has not computed yet."""
    jax.config.update("jax_num_cpu_devices", DEVICES)
    with tempfile.TemporaryDirectory() as folder:
        for label in range(2):
            noise = np.random.default_rng(label).integers(256, size=(side, side, 3), dtype=np.uint8)
            Path(folder, str(label)).mkdir()
            Image.fromarray(noise).save(Path(folder, str(label), "noise.bmp"))
        found = {devices: _step(folder, side, devices) for devices in (1, DEVICES)}
    want, *whole = found[1]
    rows = [
        {
            "devices": devices,
            "picture, MB": f"{held / 1e6:.1f}",
            "temporaries, MB": f"{own / 1e6:.1f}",
        }
        | {
            "share of temporaries": f"{own / whole[1]:.2f}",
            "of both": f"{(held + own) / sum(whole):.2f}",
        }
        | {"gradient's error": f"{np.linalg.norm(got - want) / np.linalg.norm(want):.1e}"}
        for devices, (got, held, own) in found.items()
    ]
    return table(f"A picture of {side} × {side}, in patches of {PATCH}", rows, rows)
