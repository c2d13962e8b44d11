"""A command's help is its module's docstring. Importing that takes seconds, so it is only read."""

import ast
import contextlib
import re
from pathlib import Path

from sunformer.files import cache_folder, write_atomically
from sunformer.perf.cache_keys import code_version

# What a line such as <model> stands for.
_SHARED = {
    "model": """\
M is a name on the Hugging Face hub, a folder in that format, an adapter or a run's workdir.""",
    "policy": """\
  --policy=float32     a precision preset or a policy file; int8 is the fastest preset""",
    "data": """\
  --text_column=NAME, --pair_column=NAME, --label_column=NAME, --target_column=NAME
                       in a table with no header, NAME is a number from 1
  --target_path=PATH   the targets of PATH, line by line
  --ignore_columns=A,B columns to go without, where they could be the target
  --label_names=A,B    what the labels 0, 1, ... stand for
  --template='{text}'  what is made of each record; it may name any {column}
  --format=auto        or text, jsonl, json, csv, tsv, parquet or conll""",
    "search": """\
  --max_new_tokens=N, --temperature=0 (greedy), --top_k=K, --top_p=P, --min_p=P, --seed=0
  --repetition_penalty=1 (none), --beams=1
  --stop=TEXT          ends a continuation; it may be given several times""",
}


def help_of(command: str) -> str:
    module = ast.parse(Path(__file__).with_name(f"{command}.py").read_bytes())
    return re.sub(
        r"(?m)^<(\w+)>$",
        lambda line: _config_fields() if line[1] == "config" else _SHARED[line[1]],
        ast.get_docstring(module, clean=False) or "",
    )


def _config_fields() -> str:
    """Returns the help's list of config fields, from a cache, since making it is slow."""
    path = cache_folder("help") / code_version()
    with contextlib.suppress(OSError):
        return path.read_text(encoding="utf-8")
    from sunformer.cli.config_flags import describe_config

    text = describe_config()
    with contextlib.suppress(OSError):
        write_atomically(path, text, private=True)
    return text
