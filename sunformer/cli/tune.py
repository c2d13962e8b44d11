"""usage: sunformer tune [--config=FILE_OR_PRESET] [--config.GROUP.FIELD=VALUE]

Times the kernel choices for a config's shapes, and caches the winners for this processor.
`sunformer train` then uses them for the settings that its config leaves open.
"""

from collections.abc import Sequence

from absl import flags

from sunformer.analysis.footprint import check_fit
from sunformer.checkpoints.workdir import to_json_text
from sunformer.cli.config_flags import split_overrides
from sunformer.cli.main import parse
from sunformer.config import files as config_files
from sunformer.errors import UserError
from sunformer.jobs.config_checks import check_config
from sunformer.jobs.precision import automatic_policy
from sunformer.jobs.prepare import prepare
from sunformer.parallel import processes
from sunformer.training.parts import CustomParts, resolve_parts
from sunformer.tuning.search import tune


def run(arguments: Sequence[str]) -> None:
    overrides, rest = split_overrides(arguments)
    values = flags.FlagValues()
    name = flags.DEFINE_string("config", "default", "a file or a preset", flag_values=values)
    parse(values, rest)
    config = config_files.load_config(name.value, overrides)
    check_config(config)
    if config.boost == "O0":
        raise UserError("boost=O0 is the untuned baseline; tune at O1 or above")
    processes.start(config.mesh.devices)
    config, parts = resolve_parts(config, CustomParts())
    job = prepare(config, parts=parts)
    trainer = job.trainer(automatic_policy(job))
    check_fit(trainer, job.dataset)
    tuned = tune(trainer)
    if processes.is_rank_zero():
        print(to_json_text(tuned._asdict()))
