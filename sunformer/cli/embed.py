"""usage: sunformer embed --model=M --data=PATH --out=FILE [--prompt_name=query|document]

Writes a vector for each row or line, in their order. It is pooled, normalised and cut as the
model's sentence-transformers files say. FILE is a .npy array of float32, or .jsonl with each
`row` and its `embedding`.

<model>
<policy>
  --prompt_name=NAME   one of the model's prompts; by default, its default one
  --prompt=TEXT        what to put before each text, in place of those
  --text_column=NAME   in a table with no header, NAME is a number from 1
  --template='{text}'  what is made of each record; it may name any {column}
  --format=auto        or text, jsonl, json, csv, tsv, parquet or conll
"""

from collections.abc import Sequence
from typing import get_args

from sunformer.cli.shared import Flags
from sunformer.config.fields import FileFormat
from sunformer.jobs.embed import embed
from sunformer.jobs.outputs import print_summary


def run(arguments: Sequence[str]) -> None:
    flags = Flags("model", "data", "out").text("prompt_name", "prompt", "text_column", "template")
    flags.text("policy", default="float32").choice("format", None, get_args(FileFormat))
    given = flags.parse(arguments)
    print_summary(embed(**given.flag_values_dict()), given.out)
