"""Makes the paths in a config absolute, so that it can be resumed from any working folder."""

from pathlib import Path

from sunformer.config.fields import Config
from sunformer.config.files import updated
from sunformer.config.tables import parse_table, table_text
from sunformer.data import corpora
from sunformer.training.parts import is_from_python


def with_absolute_paths(config: Config) -> Config:
    data, changes = vars(config.data), {}
    for field in ("path", "validation_path", "target_path", "validation_target_path"):
        if data[field] and not is_from_python(data[field]):
            changes[f"data.{field}"] = corpora.absolute(data[field])
    if config.data.mixture:
        weights = parse_table("data.mixture", config.data.mixture)
        changes["data.mixture"] = table_text({corpora.absolute(k): x for k, x in weights.items()})
        changes["data.path"] = ""  # so that config.json names no data that the run did not read
    for field, name in (
        ("data.tokenizer", config.data.tokenizer),
        ("model.pretrained", config.model.pretrained),
        ("train.teacher", config.train.teacher),
        ("train.dpo_reference", config.train.dpo_reference),
    ):
        if name and absolute_name(name) != name:
            changes[field] = absolute_name(name)
    return updated(config, changes)


def absolute_name(name: str) -> str:
    """Returns a model's or a tokenizer's name, as an absolute path if it is a folder."""
    is_folder = name not in ("byte", "char") and Path(name).expanduser().is_dir()
    return str(Path(name).expanduser().absolute()) if is_folder else name
