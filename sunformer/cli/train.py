"""usage: sunformer train [--config=FILE_OR_PRESET] [--config.GROUP.FIELD=VALUE] [--workdir=DIR]
                       [--profile] [--noprobe] [--order=RANK,RANK,...] [--[no]timestamps]

Trains a model, or resumes the run in DIR. Without --config, a resumed run keeps its own settings.
A new one starts from the preset `default`, or from `finetune` if model.pretrained is set. The
latter chooses the learning rates, length, batch size and validation interval from the job, and the
log gives them.
DIR defaults to a new folder under runs/. --profile records a trace of a few steps in DIR/profile.
With several processes, --noprobe keeps them in order without measuring their links, and --order
gives their places on the mesh. Timestamps in the step tell a slow process from the rest, and are on
by default with the native CPU kernels.

<config>
"""

import logging
import os
import shlex
import sys
from collections.abc import Sequence

import jax

from sunformer.cli.results import print_result
from sunformer.cli.train_flags import parse_training
from sunformer.cluster.records import ATTEMPT
from sunformer.jobs.signals import Interrupted
from sunformer.jobs.train import train
from sunformer.parallel import processes

# Of the summary, which summary.json has whole.
_DETAILS = (
    *("hfu", "peak_flops", "peak_method", "attention_backend", "attention_fusion", "boost"),
    *("loss_scale", "collective", "devices", "processes", "compile_seconds", "parameters"),
)


def run(arguments: Sequence[str]) -> None:
    config, workdir, is_named, options = parse_training(arguments)
    logging.getLogger("sunformer").addFilter(_is_for_this_rank)
    try:
        summary = train(config, workdir if is_named else None, **options._asdict())
    except Interrupted as stop:
        resume = shlex.join(["sunformer", "train", f"--workdir={stop.workdir}"])
        advice = f", in {stop.workdir}" if ATTEMPT in os.environ else f"; continue with: {resume}"
        if stop.step is None:  # and there may be no workdir yet
            advice = ""
        if processes.is_rank_zero():
            print(f"sunformer: {stop}{advice}", file=sys.stderr)
        sys.exit(128 + stop.signal_number)
    if summary:
        print_result(summary, left_out=_DETAILS)


def _is_for_this_rank(record: logging.LogRecord) -> bool:
    """Leaves all but errors to rank 0, once the processes have met."""
    has_met = jax.distributed.is_initialized()
    return record.levelno >= logging.ERROR or not has_met or processes.is_rank_zero()
