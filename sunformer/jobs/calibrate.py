"""`sunformer.calibrate_policy`, which `sunformer calibrate` calls."""

import tempfile
from pathlib import Path
from typing import Unpack

from sunformer.checkpoints.opening import open_model
from sunformer.data.in_memory import Records
from sunformer.errors import UserError, argument
from sunformer.files import PathName, path_text
from sunformer.inference.model import Model
from sunformer.jobs.calibration import calibrate_job, calibrate_model, may_get_a_new_head
from sunformer.jobs.inputs import Reading, open_data, open_for, refuse_unknown
from sunformer.jobs.outputs import inputs_of, out_file, writing
from sunformer.logs import log_shown
from sunformer.ops.number_formats import is_custom
from sunformer.precision.calibration import DTYPES, Calibration
from sunformer.precision.policy import Policy


@log_shown()
def calibrate_policy(
    model: PathName,
    data: PathName | Records,
    out: PathName | None = None,
    *,
    dtype: str = "float16",
    batches: int = 4,
    budget: float | None = None,
    **reading: Unpack[Reading],
) -> Calibration:
    """Finds a stored model's precision policy for `dtype`, and writes it to `out` if that is given.

    Args:
      model: a hub name, a folder in that format, or a run's workdir.
      data: a file, a folder or a glob, or a list, a DataFrame or an Arrow table.
      dtype, budget: as for `sunformer.calibrate`, or "int4" with the loss that it may add.
      reading: the columns, `template` and `format` of the data.
    """
    refuse_unknown(reading, Reading.__annotations__)
    if dtype not in (*DTYPES, "int4") and not is_custom(dtype):
        raise UserError(
            f"{argument('dtype')} must be one of {', '.join(DTYPES)}, int4 or module:name; got "
            f"{dtype!r}"
        )
    if batches < 1:
        raise UserError(f"batches must be positive, got {batches}")
    name = path_text(model, "model")
    origin = open_model(name)
    if dtype != "int4" and may_get_a_new_head(origin, reading):
        source = open_for(origin.architecture, origin.usage, data, reading)
        path = None if out is None else out_file(out, inputs_of(origin, source))
        result = calibrate_job(name, source, reading, dtype, batches, budget)
    else:
        loaded = Model(origin, Policy("int8" if dtype == "int4" else "float32"))
        source = open_data(loaded, data, reading)
        path = None if out is None else out_file(out, inputs_of(origin, source))
        result = calibrate_model(loaded, source, dtype, batches, budget)
    if path is not None:
        _write(result.policy, path)
    return result


def _write(policy: Policy, path: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:  # `save` replaces what it is given
        policy.save(Path(scratch, "policy"))
        text = Path(scratch, "policy").read_text(encoding="utf-8")
    with writing(path) as file:
        file.write(text)
