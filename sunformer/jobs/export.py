"""`sunformer.export`, which `sunformer export` calls."""

import contextlib
import tempfile
from pathlib import Path

from safetensors import SafetensorError

from sunformer.errors import UserError, argument
from sunformer.files import JsonObject, PathName, path_text
from sunformer.infer.export import FORMATS, write_files
from sunformer.infer.loading import open_model
from sunformer.infer.model import Model
from sunformer.infer.stored import StoredModel


def export(model: Model | PathName, out: PathName, *, format: str = "hf") -> JsonObject:
    """Writes a model in float32, with its tokenizer. Returns the `format`, `out` and `files`.

    Args:
      model: a hub name, a folder in that format, a run's workdir, or from `load_model`, in which
        case its weights are written as they were stored, whatever its policy.
      out: a folder that is new or empty.
      format: "hf" for Transformers, "gguf" for llama.cpp, "stablehlo" for a `jax.export` program,
        or "peft" for adapters alone, which the others merge into the weights.
    """
    if format not in FORMATS:
        raise UserError(f"format must be one of {', '.join(FORMATS)}; got {format!r}")
    folder = Path(path_text(out, "out")).expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(
            f"{argument('out')}={out} exists and is not an empty folder; choose a new one"
        )
    stored = model.stored if isinstance(model, Model) else open_model(path_text(model, "model"))
    return {"format": format, "out": str(folder), "files": write_folder(stored, format, folder)}


def write_folder(model: StoredModel, format: str, out: Path) -> list[str]:
    """Makes the folder whole or not at all, and returns the names of its files."""
    out = out.absolute()
    new_parents = [folder for folder in out.parents if not folder.exists()]
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=out.parent) as scratch:
            (folder := Path(scratch, "partial")).mkdir()
            write_files(model, format, folder)
            folder.rename(out)
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"cannot write {out}, so nothing was exported: {cause}") from None
    finally:
        for folder in [] if out.exists() else new_parents:
            with contextlib.suppress(OSError):  # it was never made, or is no longer empty
                folder.rmdir()
    return sorted(path.name for path in out.iterdir())
