"""Reads a run back from its workdir, as a model or to tell whether a config may continue it."""

import dataclasses
import json
import logging
from pathlib import Path

from sunformer.config.fields import Config
from sunformer.config.files import flatten, from_json, updated
from sunformer.data.tokenizers import tokenizer_from_json
from sunformer.errors import UserError
from sunformer.files import JsonObject, PathName, path_text
from sunformer.infer.model import Model, StoredModel, Usage
from sunformer.models.architecture import Architecture
from sunformer.models.families import from_scratch
from sunformer.models.hub.weights import Weights
from sunformer.precision.policy import Policy
from sunformer.store.checkpoints import Checkpoint, Checkpoints
from sunformer.store.workdir import is_run

log = logging.getLogger("sunformer")

# The model's fields that a resumed run may change: they alter neither its weights nor its meaning.
_FREE_MODEL_FIELDS = ("remat",)


def saved_config(checkpoint: Checkpoint) -> Config:
    return from_json(checkpoint.info["config"])


def saved_choices(checkpoint: Checkpoint, config: Config) -> JsonObject | None:
    """What the run's level and tuning chose, unless `config` asks for something else."""
    before = saved_config(checkpoint)
    same = (before.boost, before.kernels) == (config.boost, config.kernels)
    return checkpoint.info["config"]["chosen"] if same else None


def replaced_settings(saved: Checkpoint, config: Config, policy: Policy) -> JsonObject:
    """The values that `saved` was trained with, where `config` has others. Both are resolved.

    `refuse_changes` has seen to it that the task and the data are the same.
    """
    before = updated(saved_config(saved), saved.info["config"]["chosen"])
    old, new = (flatten(dataclasses.asdict(x)) for x in (before, config))
    same = ("task", "data.", "precision.policy")
    replaced = {k: x for k, x in old.items() if x != new[k] and not k.startswith(same)}
    if json.dumps(saved.info["policy"]) != json.dumps(policy.to_json()):  # under any file name
        replaced["precision.policy"] = saved.info["policy"]
    return replaced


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


def open_model(name: str) -> StoredModel:
    """A run's workdir, a folder in Hugging Face's format, or a name on its hub."""
    if not name or not is_run(workdir := Path(name).expanduser()):
        return StoredModel.from_hub(name)
    return model_in(load_best(workdir), name)


def load_model(name: PathName, *, policy: Policy | str = "float32") -> Model:
    """A model that is ready to run, from a hub name, a folder in that format, or a run's workdir.

    `policy` is a `Policy`, a preset's name or a file. The weights are stored as it says.
    """
    policy = policy if isinstance(policy, Policy) else Policy.load(policy)
    return Model(open_model(path_text(name, "model")), policy)


def model_in(saved: Checkpoint, name: str) -> StoredModel:
    config, info = saved_config(saved), saved.info
    if "architecture" in info:
        a = Architecture.from_json(info["architecture"])
    else:  # version 1 had only GPTs, which their config describes
        a = from_scratch(config.model)
    prefix, arrays = "weights/", saved.arrays.items()
    weights = {name.removeprefix(prefix): x for name, x in arrays if name.startswith(prefix)}

    def read(variant: Architecture) -> Weights:
        same_head = variant.labels == a.labels
        return {k: x for k, x in weights.items() if same_head or not k.startswith("head/")}

    settings = vars(config.data) | vars(config.model) | vars(config.train)
    usage = Usage(**{field.name: settings[field.name] for field in dataclasses.fields(Usage)})
    tokenizer = tokenizer_from_json(info["tokenizer"])
    return StoredModel(name, a, read, tokenizer, info.get("hub_files", {}), usage)


def refuse_changes(saved: Checkpoint, config: Config, data_sha256: str, workdir: Path) -> None:
    before = saved_config(saved)

    def changed(name: str) -> dict[str, tuple[object, object]]:
        old, new = vars(getattr(before, name)), vars(getattr(config, name))
        return {field: (old[field], new[field]) for field in new if old[field] != new[field]}

    changes = [
        f"model.{field} ({old}, now {new})"
        for field, (old, new) in changed("model").items()
        if field not in _FREE_MODEL_FIELDS
    ]
    if saved.info["data_sha256"] != data_sha256:
        task = ["task"] * (before.task not in ("auto", config.task))
        fields = ", ".join(task + [f"data.{field}" for field in changed("data")])
        changes.append(f"data set ({fields or 'the text in data.path'})")
    if config.train.epochs is not None:  # the place in the data follows from these and the step
        changes += [
            f"train.{field} ({old}, now {new}, with which train.epochs would skip or repeat data)"
            for field, (old, new) in changed("train").items()
            if field in ("batch_size", "seed")
        ]
    if saved.step > config.train.steps and not changes:
        changes.append(f"train.steps (it is at step {saved.step}, now {config.train.steps})")
    if changes:
        raise UserError(
            f"{workdir} holds a run with a different {'; '.join(changes)}. "
            "Undo the change, or use a new workdir"
        )
