"""Compares embeddings, and the speed of tuning and of encoding, with other libraries'.

python -m experiments.embeddings [--parts=parity,tuning,encoding] [--data=FOLDER] [--isa=avx2]
"""

import os
from pathlib import Path

from absl import app, flags

from experiments.embeddings import encoding, parity, tuning
from experiments.lab import run_parts
from experiments.processes import HELD_TO, hold_to
from sunformer.perf.allocator import restart_with_huge_pages

PARTS = flags.DEFINE_list("parts", "parity,tuning,encoding", "which tables to make")
DATA = flags.DEFINE_string("data", os.environ.get("SUNFORMER_DATA", "."), "see docs/finetuning.md")
PAIRS = flags.DEFINE_integer("pairs", 6400, "that a job trains on", lower_bound=128)
PEERS = flags.DEFINE_list("peers", "loop,trainer", "sentence-transformers' kinds of job")
DTYPE = flags.DEFINE_enum("dtype", None, ["float32", "bfloat16"], "the peers'; default: by a heat")
TEXTS = flags.DEFINE_integer("texts", 2000, "sentences to encode", lower_bound=64)
ROUNDS = flags.DEFINE_integer("rounds", 3, "of each race", lower_bound=1)
ISA = flags.DEFINE_enum("isa", None, list(HELD_TO), "holds the tuning to this instruction set")
OUT = flags.DEFINE_string("out", "results/embeddings", "stem of the report's files")


def main(_: list[str]) -> None:
    restart_with_huge_pages()
    if ISA.value and "encoding" in PARTS.value:
        raise app.UsageError("ONNX Runtime cannot be held to an --isa; set --parts=tuning")
    if ISA.value:
        hold_to(ISA.value)
    data = Path(DATA.value).expanduser().absolute()
    models = Path(OUT.value).with_suffix(".models")
    run_parts(
        PARTS.value,
        OUT.value,
        parity=lambda: parity.compare(data),
        tuning=lambda: tuning.race(data, PAIRS.value, PEERS.value, DTYPE.value, ROUNDS.value),
        encoding=lambda: encoding.race(data, models, TEXTS.value, ROUNDS.value),
    )


if __name__ == "__main__":
    app.run(main)
