"""`sunformer.export`, which `sunformer export` calls."""

import contextlib
import os
import shutil
from pathlib import Path

from safetensors import SafetensorError

from sunformer.checkpoints.model_source import ModelSource
from sunformer.checkpoints.opening import open_model
from sunformer.cleanup import cleaning_up
from sunformer.errors import UserError, argument
from sunformer.exporting.custom_backends import require_standard_ops
from sunformer.exporting.formats import FORMATS, write_files
from sunformer.exporting.gguf_model import QUANTIZATIONS
from sunformer.files import JsonObject, PathName, path_text
from sunformer.inference.model import Model
from sunformer.logs import log_shown
from sunformer.models.hub.repository import ADAPTER_CONFIG


@log_shown()
def export(
    model: Model | PathName, out: PathName, *, format: str = "hf", quantize: str | None = None
) -> JsonObject:
    """Writes a model, with its tokenizer. Returns the `format`, `out` and `files`.

    Args:
      model: a hub name, a folder in that format, a run's workdir, or from `load_model`, in which
        case its weights are written as they were stored, whatever its policy.
      out: a folder that is new or empty.
      format: "hf" for Transformers, "gguf" for llama.cpp, "stablehlo" for a `jax.export` program,
        or "peft" for adapters alone, which the others merge into the weights.
      quantize: "Q8_0" stores the matrices of a GGUF file in int8. By default all is float32.
    """
    if format not in FORMATS:
        raise UserError(f"format must be one of {', '.join(FORMATS)}; got {format!r}")
    if quantize is not None and quantize not in QUANTIZATIONS:
        raise UserError(
            f"{argument('quantize')} must be {' or '.join(QUANTIZATIONS)}; got {quantize!r}. For "
            "llama.cpp's other types, export in float32 and run llama-quantize"
        )
    if quantize and format != "gguf":
        raise UserError(f"{argument('quantize')} needs {argument('format')}=gguf; got {format!r}")
    folder = Path(path_text(out, "out")).expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or _entries(folder)):
        found = f", as it holds {_entries(folder)[0]}" if folder.is_dir() else ""
        raise UserError(
            f"{argument('out')}={out} exists and is not an empty folder{found}; choose a new one"
        )
    stored = model.source if isinstance(model, Model) else open_model(path_text(model, "model"))
    require_standard_ops(stored)
    options = {"quantize": quantize} if quantize else {}
    files = write_folder(stored, format, folder, **options)
    return {"format": format, "out": str(folder), "files": files}


def _entries(folder: Path) -> list[str]:
    """Lists a folder's names, without the one that a new ext4 volume starts with."""
    return sorted(path.name for path in folder.iterdir() if path.name != "lost+found")


def write_folder(model: ModelSource, format: str, out: Path, **options: str) -> list[str]:
    """Writes all of the files or none, and returns their names.

    A folder that exists is filled and not replaced: it may be a mount point or a working directory.
    """
    out = out.absolute()
    is_new = not out.exists()
    scratch = (out.parent if is_new else out) / f".export.{os.urandom(8).hex()}.partial"
    new_parents = [folder for folder in out.parents if not folder.exists()]
    moved: list[Path] = []

    def clean() -> None:
        shutil.rmtree(scratch, ignore_errors=True)
        for path in moved:
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink(missing_ok=True)
        for folder in new_parents:
            with contextlib.suppress(OSError):  # it was never made, or is no longer empty
                folder.rmdir()

    try:
        with cleaning_up(clean):
            scratch.mkdir(parents=True)
            write_files(model, format, scratch, **options)
            names = _entries(scratch)
            if is_new:
                scratch.rename(out)
            elif _entries(out) != [scratch.name]:
                raise OSError("something else has written to it meanwhile")
            else:
                # The config goes last, since it is what makes a folder a model.
                for name in sorted(names, key=lambda name: name in ("config.json", ADAPTER_CONFIG)):
                    moved.append(out / name)
                    (scratch / name).rename(out / name)
                moved.clear()
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"cannot write {out}, so nothing was exported: {cause}") from None
    return names
