"""usage: sunformer export --model=M --format=hf|peft|stablehlo --out=DIR

Writes a new folder with the model in float32 and its tokenizer: for Transformers, or as a
`jax.export` program that runs without sunformer. Both merge any adapters into the weights, and peft
writes those alone.
"""

from collections.abc import Sequence

from sunformer.cli.shared import MODEL_HELP, Flags
from sunformer.infer.export import FORMATS
from sunformer.jobs.export import export


def describe() -> str:
    return f"{__doc__}\n{MODEL_HELP}"


def run(arguments: Sequence[str]) -> None:
    Flags("model", "out").choice("format", "hf", FORMATS).call(export, arguments)
