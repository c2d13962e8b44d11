"""Time to a loss, as whole commands: on Tiny Shakespeare, and for a model of 10M parameters.

The thresholds were fixed first: a fifth of PyTorch's time over nanoGPT's recipe, 1.5 times its
speed on ours, and half of the 15 minutes of a tuned GPT-2.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from experiments.findings import Finding, Row, spread
from experiments.pretraining.jobs import Contender, Jobs, library_corpus
from experiments.workloads import Settings
from sunformer.checkpoints.workdir import Record
from sunformer.ops import native

BUDGET_SECONDS = 900
TEN_MILLION: Settings = {"model.layers": 5, "model.width": 384, "model.heads": 6}
TEN_MILLION |= {"model.seq_len": 128, "data.tokenizer": "bpe:4096"}
GPT2: Settings = {"train.batch_size": 8, "optimizer.schedule": "wsd"}
GPT2 |= {"optimizer.decay_fraction": 0.6, "optimizer.final_fraction": 0.05}
OURS: Settings = {"train.batch_size": 16, "train.steps": 320, "model.rope_base": 1e4}


class Entrant(NamedTuple):
    contender: Contender
    rates: Sequence[float] = ()  # to tune over; none keeps its own
    shortened: Contender | None = None  # what is tuned, if the job itself would take too long


def _race(jobs: Jobs, title: str, entrants: Mapping[str, Entrant], seeds: int) -> Finding:
    """Tunes each entrant's rate, and then runs them in turns. The first is the one to compare."""
    tuned, tuning = {}, list[Row]()
    for name, (contender, rates, shortened) in entrants.items():
        losses = jobs.best_rate(shortened or contender, rates)
        best = {"optimizer.learning_rate": next(iter(losses))} if rates else {}
        tuned[name] = contender.changed(best)
        if rates:
            shown = ", ".join(f"{rate:g}: {losses[rate]:.3f}" for rate in rates)
            tuning.append({"contender": name, "validation loss by rate": shown})
    turns = [{name: jobs.run(x, seed) for name, x in tuned.items()} for seed in range(seeds)]
    runs = {name: [turn[name] for turn in turns] for name in tuned}
    first = _column(next(iter(runs.values())), "seconds")

    def row(name: str, each: list[Record]) -> Row:
        seconds = _column(each, "seconds")
        return {
            "contender": name,
            "parameters": f"{each[0]['parameters']:,}",
            "steps": spread(_column(each, "steps"), ",.0f").removesuffix(" ±0"),
            "tokens/s": spread(_column(each, "tokens_per_second"), ",.0f"),
            "validation loss": spread(_column(each, "val_loss")),
            "seconds": spread(seconds, ".1f"),
            "over ours": f"{np.median(seconds / first):.2f}×",
        }

    parts = {"Whole commands": [row(*x) for x in runs.items()], "Tuning": tuning}
    title = f"{title}, on {native.instruction_set()}"
    return Finding(title, "Cold caches. PyTorch is given its tokens.", [], dict(parts), runs)


def _column(runs: list[Record], name: str) -> np.ndarray:
    return np.array([run[name] for run in runs])


def shakespeare(jobs: Jobs, seeds: int) -> Finding:
    rates = 1e-2, 1.4e-2, 2e-2
    shorter = Contender("shakespeare_char", {"train.steps": 1200}, {})
    entrants = {
        "`shakespeare_fast`": Entrant(Contender("shakespeare_fast", {}), rates),
        "PyTorch on that recipe": Entrant(Contender("shakespeare_fast", {}, {}), rates),
        "PyTorch on nanoGPT's": Entrant(Contender("shakespeare_char", {}, {})),
        "The same, tuned and shortened": Entrant(
            shorter, (2e-3, 4e-3, 8e-3), shorter.changed({"train.steps": 400})
        ),
    }
    return _race(jobs, "To a loss of 1.88 on Tiny Shakespeare", entrants, seeds)


def ten_million_entrants(jobs: Jobs) -> dict[str, Entrant]:
    job = library_corpus(jobs.folder) | TEN_MILLION
    ours = Contender("shakespeare_fast", job | OURS)
    gpt2 = Contender("shakespeare_char", job | GPT2, {"seconds": BUDGET_SECONDS})
    quick = {"data.validation_tokens": 20_000}
    return {
        "sunformer": Entrant(ours, (2.5e-3, 5e-3), ours.changed(quick | {"train.steps": 50})),
        "GPT-2 with AdamW in PyTorch": Entrant(
            gpt2, (5e-4, 1e-3, 2e-3), gpt2.changed(quick | {"train.steps": 220})._replace(torch={})
        ),
    }


def ten_million(jobs: Jobs, seeds: int) -> Finding:
    title = "To the loss that GPT-2 has after 15 minutes"
    return _race(jobs, title, ten_million_entrants(jobs), seeds)
