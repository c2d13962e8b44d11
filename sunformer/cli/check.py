"""usage: sunformer check [--only=TEXT] [--backend=NAME]

Runs each op and option on this machine's device against a reference. So it does with decoding, a
few steps of each family and policy, experts, offload, a save and a resume. It prints the counts
`passed` and `failed`, each failure and the versions, which a bug report should include. If any
check fails, the exit status is 1.

  --only=TEXT      runs the checks with that in their names
  --backend=NAME   checks the ops of one back end: ours by name, or your own as module:name.
                   `refused` lists the cases that it says it cannot run
"""

import json
import sys
from collections.abc import Sequence

from sunformer.checks.runner import check
from sunformer.cli.shared import Flags


def run(arguments: Sequence[str]) -> None:
    flags = Flags().text("only", default="").text("backend", default="auto").parse(arguments)
    report = check(flags.backend, only=flags.only)
    print(json.dumps(report))
    if report["failed"]:
        sys.exit(1)
