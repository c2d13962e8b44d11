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
import tempfile
from collections.abc import Sequence
from pathlib import Path

from sunformer.checkpoints.opening import open_model
from sunformer.cli.shared import Flags
from sunformer.data.sources import open_images, open_source
from sunformer.errors import UserError
from sunformer.inference.model import Model
from sunformer.jobs.calibration import calibrate_job, calibrate_model, may_get_a_new_head
from sunformer.jobs.inputs import data_config, open_data
from sunformer.jobs.outputs import inputs_of, out_file, print_summary, writing
from sunformer.ops.number_formats import is_custom
from sunformer.precision.calibration import DTYPES
from sunformer.precision.policy import Policy


def run(arguments: Sequence[str]) -> None:
    flags = Flags("model", "data", "out").with_data().integer("batches", 4).number("budget")
    given = flags.text("dtype", default="float16").parse(arguments)
    if given.dtype not in (*DTYPES, "int4") and not is_custom(given.dtype):
        raise UserError(
            f"--dtype must be one of {', '.join(DTYPES)}, int4 or module:name; got {given.dtype!r}"
        )
    origin, reading = open_model(given.model), flags.reading()
    how = given.dtype, given.batches, given.budget
    if given.dtype != "int4" and may_get_a_new_head(origin, reading):
        opener = open_images if origin.architecture.reads_images else open_source
        source = opener(data_config(given.data, origin.usage, **reading), "--data")
        path = out_file(given.out, inputs_of(origin, source))
        result = calibrate_job(given.model, source, reading, *how)
    else:
        model = Model(origin, Policy("int8" if given.dtype == "int4" else "float32"))
        source = open_data(model, given.data, reading)
        path = out_file(given.out, inputs_of(origin, source))
        result = calibrate_model(model, source, *how)
    with tempfile.TemporaryDirectory() as scratch:  # `save` replaces what it is given
        result.policy.save(Path(scratch, "policy"))
        text = Path(scratch, "policy").read_text(encoding="utf-8")
    with writing(path) as file:
        file.write(text)
    print(result, file=sys.stderr)
    answer = {"policy": str(path), "promoted": list(result.promoted), "reasons": result.promoted}
    print_summary(answer, path)
