"""Opens the executor that `Resources` names."""

from pathlib import Path

from sunformer.sweeps.executor import Executor, Resources
from sunformer.sweeps.local import LocalExecutor
from sunformer.sweeps.ray import RayExecutor
from sunformer.sweeps.slurm import SlurmExecutor


def open_executor(resources: Resources, folder: Path) -> Executor:
    """Returns an executor, to be closed after use. A cluster's calls go through `folder`."""
    if resources.executor == "ray":
        return RayExecutor(resources, folder)
    if resources.executor == "slurm":
        return SlurmExecutor(resources, folder)
    return LocalExecutor(resources)
