"""usage: sunformer report DIR [DIR ...] [--out=FILE]

Writes one HTML page that needs no other file. For one run, finished or not: loss, scales, time and
memory by rank, links, faults, goodput and advice. For several: the settings that differ, loss by
step and by time, learning rate and gradient norm. FILE defaults to report.html, or for several
runs to comparison.html, in the first DIR.
"""

from collections.abc import Sequence
from pathlib import Path

from sunformer.analysis import comparison, report
from sunformer.analysis.history import History, read_history
from sunformer.cli.shared import Flags
from sunformer.errors import UserError
from sunformer.files import JsonObject
from sunformer.jobs.outputs import out_file, print_summary, writing


def run(arguments: Sequence[str]) -> None:
    given = Flags().text("out").values
    folders = [Path(name).expanduser() for name in given(["sunformer", *arguments])[1:]]
    runs = list(map(read_history, {folder.resolve(): folder for folder in folders}.values()))
    if not runs:
        raise UserError("report needs one workdir, or several to compare: sunformer report DIR...")
    usual = runs[0].workdir / ("comparison.html" if runs[1:] else "report.html")
    out = out_file(given.out or usual, {})  # which refuses the files of any run
    page = comparison.page(runs) if runs[1:] else report.page(runs[0])
    try:
        with writing(out) as file:
            file.write(page)
    except OSError as error:
        raise UserError(f"cannot write {out}: {error.strerror}; give another --out") from None
    print_summary(
        {"report": str(out)} | (_comparison_summary(runs) if runs[1:] else _run_summary(runs[0])),
        out,
    )


def _run_summary(run: History) -> JsonObject:
    return {
        "goodput": run.goodput,
        "communication_share": run.communication_share,
        "faults": len(run.faults),
    }


def _comparison_summary(runs: list[History]) -> JsonObject:
    settings = list(map(comparison.settings, runs))
    differing = comparison.differing(settings)
    return {
        "runs": [
            {"workdir": str(run.workdir), "state": run.state, "steps": run.steps}
            | {"seconds": run.training_seconds, "val_loss": run.last_validation.get("val_loss")}
            | {"settings": {name: own[name] for name in differing if name in own}}
            for run, own in zip(runs, settings, strict=True)
        ]
    }
