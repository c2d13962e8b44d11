"""Opens a model by its name. Only a run's workdir needs the trainer's modules."""

from pathlib import Path

from sunformer.checkpoints.model_source import ModelSource
from sunformer.checkpoints.workdir import is_run
from sunformer.perf.gpu_share import follow_gpu_share
from sunformer.perf.machine import follow_cpu_quota


def open_model(name: str, revision: str | None = None) -> ModelSource:
    """Opens a run's workdir, a folder in Hugging Face's format, or a name on its hub.

    `revision` is a commit on the hub, and means nothing for a folder.
    """
    follow_cpu_quota()  # reading a checkpoint starts JAX
    follow_gpu_share()
    workdir = Path(name).expanduser()
    if not name or not is_run(workdir):
        return ModelSource.from_hub(name, revision)
    from sunformer.checkpoints.restoring import load_best, model_in_checkpoint

    return model_in_checkpoint(load_best(workdir), name)
