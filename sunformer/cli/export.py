"""usage: sunformer export --model=M --format=hf|peft|gguf|stablehlo --out=DIR [--quantize=Q8_0]

Fills a new or empty folder with the model in float32 and its tokenizer: for Transformers, as one
GGUF file for llama.cpp, or as a `jax.export` program that runs without sunformer. These merge any
adapters into the weights, and peft writes those alone. With --quantize=Q8_0, a GGUF file has its
matrices in int8, and is about a quarter of the size.

<model>
"""

from collections.abc import Sequence

from sunformer.cli.shared import Flags
from sunformer.exporting.formats import FORMATS
from sunformer.jobs.export import export


def run(arguments: Sequence[str]) -> None:
    Flags("model", "out").choice("format", "hf", FORMATS).text("quantize").call(export, arguments)
