"""Runs every ablation, and writes report.html and results.json. Run it again to continue.

python -m experiments.reproduce [--size=quick|full|toy] [--only=fusion,precision] [--seeds=N]
"""

import contextlib
import importlib
import os
import pkgutil
import subprocess
import sys
import time
from pathlib import Path

from absl import app, flags, logging

from experiments import ablations
from experiments.harness import environment, table
from experiments.lab import ROOT, Finding, Lab, code_digest
from experiments.report import claim_rows, page
from sunformer.errors import UserError
from sunformer.files import write_atomically
from sunformer.perf.allocator import restart_with_huge_pages
from sunformer.store.workdir import write_json

SIZE = flags.DEFINE_enum("size", "quick", ["toy", "quick", "full"], "how long to run")
ONLY = flags.DEFINE_list("only", [], "the ablations to run; by default, all")
SEEDS = flags.DEFINE_integer("seeds", None, "runs of each trial; by default 2, or 3 in full", 1)
OUT = flags.DEFINE_string("out", "results/reproduce", "the folder to write")

_ORDER = ["fusion", "precision", "pretrained", "optimizer", "together", "cost", "scale"]
_NOT_QUICK = {"pretrained"}  # it downloads 900 MB of weights


def commit() -> str:
    command = ["git", "describe", "--always", "--dirty", "--abbrev=12"]
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        return subprocess.check_output(
            command, cwd=ROOT, text=True, stderr=subprocess.DEVNULL
        ).strip()
    return "unknown"


def main(arguments: list[str]) -> None:
    restart_with_huge_pages()
    logging.set_verbosity(logging.WARNING)
    known = [*dict.fromkeys(_ORDER + [x.name for x in pkgutil.iter_modules(ablations.__path__)])]
    if unknown := [*arguments[1:], *sorted(set(ONLY.value) - set(known))]:
        sys.exit(f"there is no ablation {unknown[0]!r}; use --only with some of {', '.join(known)}")
    chosen = ONLY.value or set(known) - (_NOT_QUICK if SIZE.value == "quick" else set())
    names, lab = (
        [x for x in known if x in chosen],
        Lab(out := Path(OUT.value), SIZE.value, SEEDS.value),
    )
    about = {"size": lab.size, "seeds": lab.seeds, "commit": commit(), "code": code_digest()[:12]}
    about |= {
        "machine": environment(),
        "left out": ", ".join(sorted(set(known) - set(names))) or "none",
    }

    findings, results, start = list[Finding](), {}, time.monotonic()
    for number, name in enumerate(names, start=1):
        print(
            f"[{number}/{len(names)}] {name}, after {time.monotonic() - start:.0f} s",
            file=sys.stderr,
        )
        try:
            with contextlib.closing(lab):
                findings.append(importlib.import_module(f"{ablations.__name__}.{name}").run(lab))
        except UserError as error:
            sys.exit(f"{name}: {error}")
        except KeyboardInterrupt:
            sys.exit("Interrupted. The same command continues from here.")
        results[name], lab.measured = lab.measured, []
        write_json(
            out / "results.json", about | {"claims": claim_rows(findings), "results": results}
        )
        write_atomically(out / "report.html", page(findings, about))
    print(table("The thesis's claims", claim_rows(findings)))
    print(f"Wrote {out}{os.sep}report.html and results.json in {time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    app.run(main)
