"""Eight small runs as a sweep, against a loop of commands and a loop in one Python process.

python -m experiments.schedulers.speed [--parts=tiny,longer] [--rounds=3]

Each is timed from its command to its end, with an empty cache of its own. The target is 1.5×.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from absl import app, flags

from experiments.findings import Finding, Row, spread, table
from experiments.lab import run_parts

PARTS = flags.DEFINE_list("parts", "tiny,longer", "what to run")
ROUNDS = flags.DEFINE_integer("rounds", 3, "of each contender, in turns", 1)
OUT = flags.DEFINE_string("out", "results/sweep_speed", "the report, without its suffix")

RATES, SEEDS = (1e-3, 2e-3, 4e-3, 8e-3), 2
_SUNFORMER = [sys.executable, "-m", "sunformer"]
# It sets its process up as a command does, which a user's own loop would not.
_PYTHON_LOOP = """
import json, sys
from sunformer.perf.allocator import restart_with_huge_pages
from sunformer.perf.startup import collect_garbage_seldom, set_up_process
restart_with_huge_pages(), collect_garbage_seldom(), set_up_process()
import sunformer
for workdir, overrides in json.loads(sys.argv[1]).items():
    sunformer.train("tiny", workdir, overrides=overrides)
"""


def _contenders(overrides: dict[str, object]) -> dict[str, list[list[str]]]:
    """Returns each contender's commands, which give the same runs the same names."""
    runs = {
        f"runs/learning_rate={rate},seed={seed}": overrides
        | {"optimizer.learning_rate": rate, "train.seed": seed}
        for rate in RATES
        for seed in range(SEEDS)
    }

    def command(name: str, workdir: str, settings: dict[str, object]) -> list[str]:
        fields = (f"--config.{field}={x}" for field, x in settings.items())
        return [*_SUNFORMER, name, "--config=tiny", f"--workdir={workdir}", *fields]

    vary = f"--vary=optimizer.learning_rate={','.join(map(str, RATES))}", f"--seeds={SEEDS}"
    return {
        "sweep": [[*command("sweep", "runs", overrides), *vary]],
        "a loop of commands": [command("train", *run) for run in runs.items()],
        "a loop in Python": [[sys.executable, "-c", _PYTHON_LOOP, json.dumps(runs)]],
    }


def _timed(commands: list[list[str]]) -> tuple[float, dict[str, float]]:
    """Returns the seconds that the commands take, and each run's validation loss."""
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"XDG_CACHE_HOME": f"{folder}/cache"}
        start = time.perf_counter()
        for command in commands:
            subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)
        seconds = time.perf_counter() - start
        summaries = Path(folder).glob("runs/*/summary.json")
        return seconds, {x.parent.name: json.loads(x.read_text())["val_loss"] for x in summaries}


def _race(title: str, overrides: dict[str, object]) -> Finding:
    contenders = _contenders(overrides)
    rounds = [{k: _timed(x) for k, x in contenders.items()} for _ in range(ROUNDS.value)]
    ours = rounds[0]["sweep"][1]
    rows: list[Row] = []
    for name in contenders:
        gap = max(abs(loss - ours[run]) for run, loss in rounds[0][name][1].items())
        rows.append(
            {
                "way": name,
                "seconds": spread([x[name][0] for x in rounds], ".1f"),
                "over the sweep's": spread([x[name][0] / x["sweep"][0] for x in rounds], ".2f"),
                "largest gap in loss": f"{gap:.2g}",
            }
        )
    return table(title, rows, rounds)


def tiny() -> Finding:
    return _race("Eight runs of the preset tiny", {})


def longer() -> Finding:
    return _race("Eight runs of width 64 and 500 steps", {"model.width": 64, "train.steps": 500})


def main(_: list[str]) -> None:
    run_parts(PARTS.value, OUT.value, tiny, longer)


if __name__ == "__main__":
    app.run(main)
