"""What the experiments share: tables, and results that say where they came from."""

import importlib.metadata
import platform
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sunformer.perf.machine import core_count, processor_name
from sunformer.train.workdir import write_json


def environment() -> str:
    versions = (f"{name} {importlib.metadata.version(name)}" for name in ("jax", "flax", "optax"))
    return (
        f"{processor_name()}, {core_count()} cores, Python {platform.python_version()}, "
        + ", ".join(versions)
    )


def table(title: str, rows: Sequence[Mapping[str, Any]]) -> str:
    """Markdown, with the union of the rows' keys as columns."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    cells = [columns, ["---"] * len(columns), *([row.get(c, "") for c in columns] for row in rows)]
    return f"## {title}\n\n" + "".join(f"| {' | '.join(map(str, line))} |\n" for line in cells)


def publish(stem: Path, sections: Sequence[str], raw: Any) -> None:
    """Prints a report, and writes it as STEM.md with the raw results as STEM.json."""
    report = "\n".join([f"Measured on {environment()}.\n", *sections])
    stem.parent.mkdir(parents=True, exist_ok=True)
    stem.with_suffix(".md").write_text(report, encoding="utf-8")
    write_json(stem.with_suffix(".json"), {"environment": environment(), "results": raw})
    print(report)
