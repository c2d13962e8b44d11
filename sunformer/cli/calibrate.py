"""usage: sunformer calibrate --model=WORKDIR --data=PATH --out=FILE [--dtype=float16] [--batches=4]

Runs a few batches in float32, and writes the narrowest safe policy with its starting scales.
--dtype is float16, bfloat16, float8_e4m3 or float8_e5m2. Train on the result with
--config.precision.policy=FILE.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

from absl import flags

from sunformer.cli.main import parse
from sunformer.errors import UserError
from sunformer.precision.calibration import DTYPES
from sunformer.train.calibration import calibrate_run
from sunformer.train.workdir import to_json_text


def run(arguments: Sequence[str]) -> None:
    values = flags.FlagValues()
    model, data, out = (
        flags.DEFINE_string(name, None, "", flag_values=values, required=True)
        for name in ("model", "data", "out")
    )
    dtype = flags.DEFINE_enum("dtype", "float16", DTYPES, "", flag_values=values)
    batches = flags.DEFINE_integer("batches", 4, "", 1, flag_values=values)
    parse(values, arguments)
    path = Path(out.value).expanduser()
    if path.is_dir() or not path.parent.is_dir():
        raise UserError(f"--out={path} must be a file in a folder that exists")

    result = calibrate_run(Path(model.value).expanduser(), data.value, dtype.value, batches.value)
    result.policy.save(path)
    print(result, file=sys.stderr)
    answer = {"policy": str(path), "promoted": list(result.promoted), "reasons": result.promoted}
    print(to_json_text(answer))
