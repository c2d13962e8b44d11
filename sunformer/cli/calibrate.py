"""usage: sunformer calibrate --model=M --data=PATH --out=FILE [--dtype=float16] [--batches=4]

Runs a few batches in float32, and writes a policy. Plain text serves for any model. With labelled
data, a model that has no head for labels gets the one that `train` would give it. Train on the
result with --config.precision.policy=FILE.

  --dtype=float16      or bfloat16, float8_e4m3 or float8_e5m2: the narrowest safe policy, with
                       its starting scales
  --dtype=int8         the fastest policy on this machine that keeps within the budget
  --dtype=module:name  that rounding function's format, wherever it keeps within the budget
  --dtype=int4         for running a model: as many of its weights in 4 bits as the budget allows
  --budget=0.02        the relative error that each product may have in int8, or the loss that
                       4 bits may add to int8's

<model>
<data>
"""

import sys
from collections.abc import Sequence
from pathlib import Path

from sunformer.cli.shared import Flags
from sunformer.jobs.calibrate import calibrate_policy
from sunformer.jobs.outputs import print_summary


def run(arguments: Sequence[str]) -> None:
    flags = Flags("model", "data", "out").with_data().integer("batches", 4).number("budget")
    given = flags.text("dtype", default="float16").parse(arguments)
    result = calibrate_policy(**given.flag_values_dict())
    print(result, file=sys.stderr)
    path = Path(given.out).expanduser()
    answer = {"policy": str(path), "promoted": list(result.promoted), "reasons": result.promoted}
    print_summary(answer, path)
