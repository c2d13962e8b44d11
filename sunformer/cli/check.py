"""usage: sunformer check [--only=TEXT]

Runs each op and option on this machine's device against a reference, then a few steps of each
family and policy, a save and a resume. It prints the counts `passed` and `failed`, each failure and
the versions, which a bug report should include. If any check fails, the exit status is 1.

  --only=TEXT   runs the checks with that in their names
"""

import json
import sys
from collections.abc import Sequence

from sunformer.checks.runner import run_checks
from sunformer.cli.shared import Flags


def run(arguments: Sequence[str]) -> None:
    report = run_checks(Flags().text("only", default="").parse(arguments).only)
    print(json.dumps(report))
    if report["failed"]:
        sys.exit(1)
