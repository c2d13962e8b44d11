"""Runs lm-evaluation-harness with our model and with its own `hf`, on tasks made from our corpora.

python -m experiments.scoring [--parts=warm,rounding,whole] [--model=NAME]

The claims are for the task `choice` in float32: each log-likelihood within 1e-3 of `hf`'s, at 1.5
times its speed with its best batch size.
"""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from absl import app, flags

from experiments.commands import TUNED_MALLOC, run_timed
from experiments.findings import Finding, Row, spread, table
from experiments.lab import run_parts
from experiments.processes import workers
from experiments.scoring import job
from sunformer.data.corpora import corpus_files
from sunformer.perf.allocator import restart_with_huge_pages

PARTS = flags.DEFINE_list("parts", "warm,rounding,whole", "the tables")
MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "a decoder")
DOCUMENTS = flags.DEFINE_list("documents", "16,2,6", "of each task, for `warm`")
QUESTIONS = flags.DEFINE_integer("questions", 250, "for `whole`", lower_bound=1)
BATCHES = flags.DEFINE_list("batches", "1,4,16,64", "that `warm` tries for `hf`")
BATCH = flags.DEFINE_integer("batch", 4, "of `hf` in `whole`: the best that `warm` found")
ROUNDS = flags.DEFINE_integer("rounds", 3, "turns per contender", lower_bound=1)
OUT = flags.DEFINE_string("out", "results/scoring", "stem of the report's files")

_CHOICES, _EXAMPLES = 4, 100
_HF, _OURS = ("hf", "float32"), ("ours", "float32")
_CONTENDERS = _HF, _OURS, ("hf", "bfloat16"), ("ours", "int8")


def _lines(corpus: str) -> list[str]:
    return corpus_files(corpus)[0].read_text(encoding="utf-8").splitlines()


def _questions(count: int, seed: int) -> list[Row]:
    """Makes questions that ask for a German sentence's translation, among three random others."""
    german, english = _lines("tatoeba-deu"), _lines("tatoeba-eng")
    rng = np.random.default_rng(seed)
    drawn = rng.choice(len(german), (count, _CHOICES), replace=False)
    answers = rng.integers(_CHOICES, size=count).tolist()
    return [
        {"german": german[rows[answer]], "choices": [english[n] for n in rows], "answer": answer}
        for rows, answer in zip(drawn, answers, strict=True)
    ]


@contextlib.contextmanager
def _documents(counts: dict[str, int]) -> Iterator[Path]:
    """Writes each task's documents into a temporary folder."""
    paragraphs = [{"text": x} for x in _lines("wikitext2-test") if len(x) > 500]
    with tempfile.TemporaryDirectory() as folder:
        for task, count in counts.items():
            splits: dict[str, object] = {"test": paragraphs[:count]}
            if task != "perplexity":
                splits = {"test": _questions(count, 0), "train": _questions(_EXAMPLES, 1)}
            Path(folder, f"{task}.json").write_text(json.dumps(splits))
        yield Path(folder)


def _difference(one: list[float], other: list[float]) -> str:
    return f"{abs(np.array(one) - np.array(other)).max():.1e}"


def warm() -> Finding:
    """Times the harness's `evaluate` on loaded models, after a turn that compiles."""
    counts = dict(zip(job.TASKS, map(int, DOCUMENTS.value), strict=True))
    rows, results = [], {}
    with _documents(counts) as folder, workers() as theirs, workers() as ours:

        def turn(contender: tuple[str, str], task: str, batch: int) -> tuple[float, list[float]]:
            engine, setting = contender
            pool = theirs if engine == "hf" else ours
            return pool.submit(job.run, engine, MODEL.value, setting, batch, folder, task).result()

        for task, count in counts.items():
            likelihoods = {x: turn(x, task, 16)[1] for x in _CONTENDERS}
            sizes = sorted({min(int(x), len(likelihoods[_HF])) for x in BATCHES.value})
            trials = {size: turn(_HF, task, size)[0] for size in sizes}
            batch = min(trials, key=trials.__getitem__)
            rounds = [[turn(x, task, batch)[0] for x in _CONTENDERS] for _ in range(ROUNDS.value)]
            seconds = dict(zip(_CONTENDERS, np.transpose(rounds), strict=True))
            results[task] = {"seconds by batch size": trials, "rounds": rounds}
            rows += [
                {
                    "task": f"{task}, {count} documents",
                    "model": ", ".join(x) + f", batch {batch}" * (x[0] == "hf"),
                    "seconds": spread(seconds[x], ".2f"),
                    "speed": f"{np.median(seconds[_HF] / seconds[x]):.2f}×",
                    "largest difference": _difference(likelihoods[x], likelihoods[_HF]),
                }
                for x in _CONTENDERS
            ]
    return table(f"The harness on {MODEL.value}, warm", rows, results)


def rounding() -> Finding:
    """Finds whose rounding parts the two on long texts, by `hf` with its softmax in float64."""
    exact = "hf", "float32, softmax in float64"
    with _documents({"perplexity": int(DOCUMENTS.value[-1])}) as folder:
        found = {
            (engine, setting): job.run(engine, MODEL.value, setting, 1, folder, "perplexity")[1]
            for engine, setting in (exact, _HF, _OURS)
        }
    rows = [
        {"model": ", ".join(x), "largest difference": _difference(found[x], found[exact])}
        for x in (_HF, _OURS)
    ]
    return table("Beside a softmax in float64", rows, list(found.values()))


def whole() -> Finding:
    """Times the task `choice` from the start of a process to its end, with cold caches."""
    timed: dict[str, list] = {"hf": [], "ours": []}
    with _documents({"choice": QUESTIONS.value}) as folder:
        for _ in range(ROUNDS.value):
            for engine, runs in timed.items():
                arguments = engine, MODEL.value, "float32", BATCH.value, folder, "choice"
                runs.append(run_timed([job.__name__, *arguments], TUNED_MALLOC))
    seconds = {engine: np.array([x.seconds for x in runs]) for engine, runs in timed.items()}
    likelihoods = {engine: runs[0].printed["likelihoods"] for engine, runs in timed.items()}
    rows = [
        {
            "model": f"hf, batch {BATCH.value}" if engine == "hf" else engine,
            "seconds": spread(seconds[engine], ".1f"),
            "speed": f"{np.median(seconds['hf'] / seconds[engine]):.2f}×",
            "peak GB": f"{max(x.peak for x in runs) / 1e9:.1f}",
            "largest difference": _difference(likelihoods[engine], likelihoods["hf"]),
        }
        for engine, runs in timed.items()
    ]
    title = f"The harness on {MODEL.value} and {QUESTIONS.value} questions, as a whole job"
    return table(title, rows, {engine: x.tolist() for engine, x in seconds.items()})


def main(_: list[str]) -> None:
    restart_with_huge_pages()
    run_parts(PARTS.value, OUT.value, warm, rounding, whole)


if __name__ == "__main__":
    app.run(main)
