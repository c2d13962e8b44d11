"""usage: sunformer report DIR [DIR ...] [--out=FILE] [--paper=FOLDER]

Writes one HTML page that needs no other file. For one run, finished or not: loss, scales, time and
memory by rank, links, faults, goodput and advice. For several: the settings that differ, loss by
step, time and tokens, learning rate and gradient norm. For a sweep: each trial's mean over seeds
with its interval, by each varied field and by tokens. FILE defaults to report.html, or for several
runs to comparison.html, in the first DIR.

--paper also writes the figures as SVG and PDF, and the results and settings as CSV, into FOLDER.
"""

from collections.abc import Sequence
from pathlib import Path

from sunformer.analysis import comparison, paper, report, sweep_report
from sunformer.analysis.history import History, read_history
from sunformer.analysis.run_settings import differing
from sunformer.checkpoints.sweep_file import Sweep, is_sweep, read_sweep
from sunformer.cli.shared import Flags
from sunformer.errors import UserError
from sunformer.files import JsonObject
from sunformer.jobs.outputs import out_file, print_summary, writing


def run(arguments: Sequence[str]) -> None:
    given = Flags().text("out", "paper").values
    named = [Path(name).expanduser() for name in given(["sunformer", *arguments])[1:]]
    folders = list({folder.resolve(): folder for folder in named}.values())
    if not folders:
        raise UserError("report needs one workdir, or several to compare: sunformer report DIR...")
    sweep = next(filter(is_sweep, folders), None)
    if sweep and folders[1:]:
        raise UserError(f"{sweep} is a sweep; report it alone, or name the runs in it to compare")
    runs = [] if sweep else list(map(read_history, folders))
    usual = folders[0] / ("comparison.html" if runs[1:] else "report.html")
    out = out_file(given.out or usual, {})  # which refuses the files of any run
    paper_folder = _paper_folder(given.paper)

    if sweep:
        page, summary = sweep_report.page(sweep), _sweep_summary(read_sweep(sweep))
    elif runs[1:]:
        page, summary = comparison.page(runs), _comparison_summary(runs)
    else:
        page, summary = report.page(runs[0]), _run_summary(runs[0])
    try:
        with writing(out) as file:
            file.write(page)
    except OSError as error:
        raise UserError(f"cannot write {out}: {error.strerror}; give another --out") from None
    if paper_folder:
        parts = sweep_report.paper_parts(sweep) if sweep else comparison.paper_parts(runs)
        summary["paper"] = [str(paper_folder / x) for x in paper.write(paper_folder, parts)]
    print_summary({"report": str(out)} | summary, out)


def _paper_folder(given: str | None) -> Path | None:
    if given is None:
        return None
    folder = Path(given).expanduser()
    if not given or (folder.exists() and not folder.is_dir()):
        raise UserError(f"--paper={given} must be a folder, for the figures and tables")
    return folder


def _sweep_summary(sweep: Sweep) -> JsonObject:
    best = sweep.best()
    return {"trials": len(sweep.trials), "best": best and best.settings}


def _run_summary(run: History) -> JsonObject:
    return {
        "goodput": run.goodput,
        "communication_share": run.communication_share,
        "faults": len(run.faults),
    }


def _comparison_summary(runs: list[History]) -> JsonObject:
    settings = list(map(comparison.settings, runs))
    varying = differing(settings)
    return {
        "runs": [
            {"workdir": str(run.workdir), "state": run.state, "steps": run.steps}
            | {"seconds": run.training_seconds, "val_loss": run.last_validation.get("val_loss")}
            | {"settings": {name: own[name] for name in varying if name in own}}
            for run, own in zip(runs, settings, strict=True)
        ]
    }
