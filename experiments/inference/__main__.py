"""Times decoding, classifying and translating beside the inference engines, and a warm start.

python -m experiments.inference [--parts=decoding,sentences,translation,loss,starting]
"""

import shutil
from pathlib import Path

from absl import app, flags

from experiments.inference import costs, races
from experiments.inference.peers import Peers
from experiments.lab import run_parts
from sunformer.perf.allocator import restart_with_huge_pages
from sunformer.perf.startup import set_up_process

_ON_PATH = [f"installed={Path(x).parent}" for x in [shutil.which("llama-batched-bench")] if x]
_CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

PARTS = flags.DEFINE_list("parts", "decoding,sentences,translation,loss,starting", "the tables")
DECODER = flags.DEFINE_list("decoder", "openai-community/gpt2,HuggingFaceTB/SmolLM2-135M", "models")
ENCODER = flags.DEFINE_string("encoder", _CLASSIFIER, "a model")
TRANSLATOR = flags.DEFINE_string("translator", "google/flan-t5-small", "a model")
LLAMA_CPP = flags.DEFINE_list(
    "llama_cpp", _ON_PATH, "LABEL=FOLDER, with the programs of each build"
)
NEW_TOKENS = flags.DEFINE_integer("new_tokens", 64, "after each prompt", lower_bound=1)
SENTENCES = flags.DEFINE_integer("sentences", 256, "to classify or translate", lower_bound=1)
TEXT_BYTES = flags.DEFINE_integer("text_bytes", None, "of WikiText-2; by default, all of its test")
ROUNDS = flags.DEFINE_integer("rounds", 3, "turns per contender", lower_bound=1)
OUT = flags.DEFINE_string("out", "results/inference", "stem of the report's files")


def main(_: list[str]) -> None:
    restart_with_huge_pages()
    set_up_process()
    builds = {label: Path(x) for label, _, x in (x.rpartition("=") for x in LLAMA_CPP.value)}
    peers = Peers(Path(OUT.value).with_suffix(".models"), builds)
    rounds = ROUNDS.value
    run_parts(
        PARTS.value,
        OUT.value,
        decoding=lambda: races.decoding(DECODER.value, peers, NEW_TOKENS.value, rounds),
        sentences=lambda: races.sentences(ENCODER.value, peers, SENTENCES.value, rounds),
        translation=lambda: races.translation(TRANSLATOR.value, peers, SENTENCES.value, rounds),
        loss=lambda: costs.loss(DECODER.value, TEXT_BYTES.value),
        starting=lambda: costs.starting(DECODER.value, rounds),
    )


if __name__ == "__main__":
    app.run(main)
