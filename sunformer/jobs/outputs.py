"""The file that a job on a stored model writes."""

from pathlib import Path

from sunformer.data.sources import Source
from sunformer.errors import UserError, argument
from sunformer.files import PathName, path_text
from sunformer.store.workdir import refuse_overwriting


def out_file(out: PathName, source: Source) -> Path:
    path = Path(path_text(out, "out")).expanduser()
    given = f"{argument('out')}={path}"
    if path.is_dir() or not path.parent.is_dir():
        raise UserError(f"{given} must be a file in a folder that exists")
    if path.resolve() in map(Path.resolve, [*source.files, *source.targets]):
        raise UserError(f"{given} would overwrite {argument('data')}; choose another file")
    refuse_overwriting(path)
    return path
