"""The flags that several commands have."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self, get_args

from absl import flags

from sunformer.cli.main import parse
from sunformer.data.sources import DataConfig, FileFormat, Source, open_source
from sunformer.data.templates import check_template
from sunformer.errors import UserError
from sunformer.infer.model import Model, Usage
from sunformer.infer.saved import load_model
from sunformer.store.workdir import refuse_overwriting

MODEL_HELP = "M is a name on the Hugging Face hub, a folder in that format, or a run's workdir.\n"
POLICY_HELP = "  --policy=float32     a precision preset or a policy file\n"
DATA_HELP = """\
  --text_column=NAME, --label_column=NAME, --target_column=NAME
                       in a table with no header, NAME is a number from 1
  --target_path=PATH   the targets of PATH, line by line
  --template='{text}'  what is made of each record; it may name any {column}
  --format=auto        or text, jsonl, json, csv, tsv or parquet
"""
SEARCH_HELP = """\
  --max_new_tokens=N, --temperature=0 (greedy), --top_k=K, --top_p=P, --seed=0, --beams=1
  --stop=TEXT          ends a continuation; it may be given several times
"""
_READING = ("text_column", "label_column", "target_column", "template")
_SEARCH = ("max_new_tokens", "temperature", "top_k", "top_p", "beams", "seed", "stop")


class Flags:
    """A command's flags. It starts with the names of the texts that are required."""

    def __init__(self, *required: str) -> None:
        self.values: Any = flags.FlagValues()
        for name in required:
            flags.DEFINE_string(name, None, "", self.values, required=True)

    def text(self, *names: str, default: str | None = None) -> Self:
        for name in names:
            flags.DEFINE_string(name, default, "", self.values)
        return self

    def integer(self, name: str, default: int | None = None, least: int = 1) -> Self:
        flags.DEFINE_integer(name, default, "", least, flag_values=self.values)
        return self

    def number(self, name: str, default: float | None = None) -> Self:
        flags.DEFINE_float(name, default, "", 0, flag_values=self.values)
        return self

    def texts(self, name: str) -> Self:
        flags.DEFINE_multi_string(name, [], "", self.values)
        return self

    def switch(self, name: str) -> Self:
        flags.DEFINE_bool(name, False, "", self.values)
        return self

    def choice(self, name: str, default: str | None, choices: Iterable[str]) -> Self:
        flags.DEFINE_enum(name, default, list(choices), "", self.values)
        return self

    def with_data(self) -> Self:
        return self.text(*_READING, "target_path").choice("format", None, get_args(FileFormat))

    def with_search(self, new_tokens: int) -> Self:
        self.number("temperature", 0.0).number("top_p").texts("stop")
        self.integer("max_new_tokens", new_tokens).integer("top_k").integer("beams", 1)
        return self.integer("seed", 0, least=0).text("policy", default="float32")

    def parse(self, arguments: Sequence[str]) -> Any:
        parse(self.values, arguments)
        return self.values

    def model(self) -> Model:
        policy = self.values.policy if "policy" in self.values else "float32"
        return load_model(self.values.model, policy=policy)

    def search(self) -> dict[str, Any]:
        return {name: self.values[name].value for name in _SEARCH}

    def reading(self, path: str, usage: Usage | None = None) -> DataConfig:
        """What the flags leave unsaid is as in the model's training, if the files have columns."""
        given = {name: self.values[name].value for name in (*_READING, "target_path", "format")}
        given = {name: value for name, value in given.items() if value is not None}
        check_template(given.get("template", "{text}"), "--template")
        usage = usage or Usage()
        given.setdefault("template", usage.template)
        given.setdefault("format", "text" if usage.format == "text" else "auto")
        return DataConfig(path, **given)

    def source(self, flag: str, model: Model) -> Source:
        usage = model.stored.usage
        source = open_source(self.reading(self.values[flag].value, usage), f"--{flag}")
        return source.preferring(usage.text_column, usage.target_column, usage.label_column)

    def out_file(self, source: Source) -> Path:
        path = Path(self.values.out).expanduser()
        if path.is_dir() or not path.parent.is_dir():
            raise UserError(f"--out={path} must be a file in a folder that exists")
        if path.resolve() in map(Path.resolve, [*source.files, *source.targets]):
            raise UserError(f"--out={path} would overwrite --data; choose another file")
        refuse_overwriting(path)
        return path
