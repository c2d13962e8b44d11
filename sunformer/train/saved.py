"""Reads a run back from its workdir, and tells whether a config may continue it."""

import logging
from pathlib import Path
from typing import Any

from sunformer.errors import UserError
from sunformer.train.checkpoints import Checkpoint, Checkpoints
from sunformer.train.config import Config
from sunformer.train.config_files import from_json

log = logging.getLogger("sunformer")

# The model's fields that a resumed run may change: they alter neither its weights nor its meaning.
_FREE_MODEL_FIELDS = ("remat",)


def saved_config(checkpoint: Checkpoint) -> Config:
    return from_json(checkpoint.info["config"])


def saved_choices(checkpoint: Checkpoint, config: Config) -> dict[str, Any] | None:
    """What the run's level and tuning chose, unless `config` asks for something else."""
    before = saved_config(checkpoint)
    same = (before.boost, before.kernels) == (config.boost, config.kernels)
    return checkpoint.info["config"]["chosen"] if same else None


def load_best(workdir: Path) -> Checkpoint:
    """The checkpoint with the lowest validation loss, or the newest if none has one."""
    checkpoints = Checkpoints(workdir)
    ranked = checkpoints.ranked_steps()
    saved = checkpoints.load_first_whole(list(dict.fromkeys(ranked + checkpoints.steps()[::-1])))
    if not saved:
        raise UserError(f"{workdir} has no checkpoints; give the workdir of `sunformer train`")
    which = "best" if saved.step in ranked else "newest"
    log.info("Using the %s checkpoint of %s, step %d", which, workdir, saved.step)
    return saved


def refuse_changes(saved: Checkpoint, config: Config, data_sha256: str, workdir: Path) -> None:
    before = saved_config(saved)

    def changed(name: str) -> dict[str, tuple[Any, Any]]:
        old, new = vars(getattr(before, name)), vars(getattr(config, name))
        return {field: (old[field], new[field]) for field in new if old[field] != new[field]}

    changes = [
        f"model.{field} ({old}, now {new})"
        for field, (old, new) in changed("model").items()
        if field not in _FREE_MODEL_FIELDS
    ]
    if saved.info["data_sha256"] != data_sha256:
        fields = ", ".join(f"data.{field}" for field in changed("data"))
        changes.append(f"data set ({fields or 'the text in data.path'})")
    if saved.step > config.train.steps:
        changes.append(f"train.steps (it is at step {saved.step}, now {config.train.steps})")
    if changes:
        raise UserError(
            f"{workdir} holds a run with a different {'; '.join(changes)}. "
            "Undo the change, or use a new workdir"
        )
