"""The card's memory with and without offload, as the compiler promises it and as it is measured."""

import gc

import jax

from experiments import workloads
from experiments.findings import Finding, Row, table
from experiments.gpu.steps import GPT2, config_of, take
from experiments.traffic import device_bytes
from sunformer.training.trainer import make_trainer


def _row(offloads: bool, toy: bool) -> Row:
    settings = {"train.batch_size": 1, "model.seq_len": 256, "optimizer.offload": offloads}
    trainer = make_trainer(config_of(GPT2 | settings, toy))
    promised = device_bytes(trainer)
    loop = workloads.random_loop(trainer)
    loss = take(loop, 3)[-1]
    gc.collect()
    counted = jax.local_devices()[0].memory_stats() or {}  # a CPU counts nothing
    sizes = {
        "weights and state, promised": promised.weights_and_state,
        "held between steps": counted.get("bytes_in_use"),
        "peak, promised": promised.peak,
        "peak, with compiling": counted.get("peak_bytes_in_use"),
    }
    megabytes = {name: "-" if x is None else f"{x / 1e6:,.1f}" for name, x in sizes.items()}
    return {"offload": offloads, **megabytes, "third loss": f"{loss:.4f}"}


def offload(toy: bool) -> Finding:
    rows = [_row(True, toy), _row(False, toy)]  # the smaller first, since a peak is never reset
    return table("MB on the card for GPT-2 124M, on one row of 256 tokens", rows, rows)
