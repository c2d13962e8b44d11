"""The public way to a model and its text. What they need is imported when they are first used."""

import os
from typing import TYPE_CHECKING

from sunformer.precision.policy import Policy

if TYPE_CHECKING:
    from sunformer.infer.model import Model


def load_model(name: str | os.PathLike[str], *, policy: Policy | str = "float32") -> "Model":
    """A model for `generate`, from a hub name, a folder in that format, or a run's workdir.

    `policy` is a `Policy`, a preset's name or a file. The weights are stored as it says.
    """
    from sunformer.infer.model import Model
    from sunformer.infer.saved import open_model

    policy = policy if isinstance(policy, Policy) else Policy.load(policy)
    return Model(open_model(os.fspath(name)), policy)
