"""The flags that several commands have."""

from collections.abc import Callable, Iterable, Sequence
from typing import Self, cast, get_args

from absl import flags

from sunformer.checkpoints.workdir import to_json_text
from sunformer.cli.main import parse
from sunformer.config.fields import FileFormat
from sunformer.inference.generation import Search
from sunformer.jobs.inputs import Reading


class Flags:
    """A command's flags. It starts with the names of the texts that are required."""

    def __init__(self, *required: str) -> None:
        self.values = flags.FlagValues()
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
        self.text(*(f"{x}_column" for x in ("text", "pair", "label", "target")))
        self.text("template", "target_path", "ignore_columns", "label_names")
        return self.choice("format", None, get_args(FileFormat))

    def with_search(self, new_tokens: int) -> Self:
        self.number("temperature", 0.0).number("top_p").number("min_p").texts("stop")
        self.number("repetition_penalty", 1.0)
        self.integer("max_new_tokens", new_tokens).integer("top_k").integer("beams", 1)
        return self.integer("seed", 0, least=0).text("policy", default="float32")

    def parse(self, arguments: Sequence[str]) -> flags.FlagValues:
        parse(self.values, arguments)
        return self.values

    def call(self, job: Callable[..., object], arguments: Sequence[str]) -> None:
        """Passes each flag as the argument of its name, and prints the result."""
        print(to_json_text(job(**self.parse(arguments).flag_values_dict())))

    def search(self) -> Search:
        return cast(Search, {name: self.values[name].value for name in Search.__annotations__})

    def reading(self) -> Reading:
        return cast(Reading, {name: self.values[name].value for name in Reading.__annotations__})
