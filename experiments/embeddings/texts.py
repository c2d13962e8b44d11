"""The pairs and the texts of the benchmarks, each in a seeded order."""

import csv
from pathlib import Path
from typing import TypeVar

import numpy as np

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
Pairs = list[tuple[str, str]]
T = TypeVar("T")


def _shuffled(items: list[T]) -> list[T]:
    return [items[n] for n in np.random.default_rng(0).permutation(len(items))]


def tatoeba(data: Path) -> Pairs:
    """Returns German sentences with their English. No sentence is in two pairs."""
    stem = data / "tatoeba-deu-eng/tatoeba-test-v2021-08-07"
    german, english = (Path(f"{stem}.{x}").read_text("utf-8").splitlines() for x in ("deu", "eng"))
    by_english = {b: a for a, b in dict(zip(german, english, strict=True)).items()}
    return _shuffled([(a, b) for b, a in by_english.items()])


def banking(data: Path, split: str) -> Pairs:
    """Returns Banking77's questions, each with the name of its intent."""
    with (data / f"banking77/{split}.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return _shuffled([(x["text"], x["category"].replace("_", " ")) for x in rows])


def passages(data: Path) -> list[str]:
    """Returns WikiText's paragraphs."""
    lines = (data / "wikitext-2-raw/test.txt").read_text("utf-8").splitlines()
    return _shuffled([line.strip() for line in lines if len(line) > 200])
