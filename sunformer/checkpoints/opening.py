"""From a model's name to the model. Only a run's workdir needs the trainer's modules."""

from pathlib import Path

from sunformer.checkpoints.model_source import ModelSource
from sunformer.checkpoints.workdir import is_run
from sunformer.files import PathName, path_text
from sunformer.inference.model import Model
from sunformer.perf.machine import follow_cpu_quota
from sunformer.precision.policy import Policy


def open_model(name: str, revision: str | None = None) -> ModelSource:
    """Opens a run's workdir, a folder in Hugging Face's format, or a name on its hub.

    `revision` is a commit on the hub, and means nothing for a folder.
    """
    follow_cpu_quota()  # reading a checkpoint starts JAX
    workdir = Path(name).expanduser()
    if not name or not is_run(workdir):
        return ModelSource.from_hub(name, revision)
    from sunformer.checkpoints.restoring import load_best, model_in_checkpoint

    return model_in_checkpoint(load_best(workdir), name)


def load_model(name: PathName, *, policy: Policy | str = "float32") -> Model:
    """A model that is ready to run, from a hub name, a folder in that format, or a run's workdir.

    `policy` is a `Policy`, a preset's name or a file. The weights are stored as it says.
    """
    policy = policy if isinstance(policy, Policy) else Policy.load(policy)
    return Model(open_model(path_text(name, "model")), policy)
