"""usage: sunformer export --model=M --format=hf|stablehlo --out=DIR

Writes a new folder with the model in float32 and its tokenizer: for Transformers, or as a
`jax.export` program that runs without sunformer.
"""

from collections.abc import Sequence
from pathlib import Path

from sunformer.cli.shared import MODEL_HELP, Flags
from sunformer.errors import UserError
from sunformer.infer.export import FORMATS, export
from sunformer.infer.saved import open_model
from sunformer.store.workdir import to_json_text


def describe() -> str:
    return f"{__doc__}\n{MODEL_HELP}"


def run(arguments: Sequence[str]) -> None:
    given = Flags("model", "out").choice("format", "hf", FORMATS).parse(arguments)
    out = Path(given.out).expanduser().resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"--out={given.out} exists and is not an empty folder; choose a new one")
    files = export(open_model(given.model), given.format, out)
    print(to_json_text({"format": given.format, "out": str(out), "files": files}))
