"""Reads a run back from its workdir, as a model or as weights."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
from flax import linen, nnx, traverse_util

from sunformer.checkpoints.arrays import StoredArrays, checksums, require_weights, weights_in
from sunformer.checkpoints.manager import Checkpoint, Checkpoints
from sunformer.checkpoints.model_source import ModelSource, Usage
from sunformer.checkpoints.opening import open_model
from sunformer.checkpoints.workdir import read_settings
from sunformer.config.fields import Config, KernelConfig
from sunformer.config.files import from_json
from sunformer.data.tokenizers import tokenizer_from_json
from sunformer.errors import UserError
from sunformer.files import JsonObject, PathName, path_text
from sunformer.models.architecture import Architecture
from sunformer.models.families import from_scratch
from sunformer.models.hub.config import read_architecture
from sunformer.models.hub.weights import Weights, has_same_outputs
from sunformer.ops.backends import custom_backends
from sunformer.parallel.regions import loaded
from sunformer.plugins import require_trust
from sunformer.trees import Params, by_name, map_named

log = logging.getLogger("sunformer")


def saved_config(checkpoint: Checkpoint) -> Config:
    """Returns the run's config. Before data version 4, Parquet's classes were read as numbers."""
    info = checkpoint.info
    config = from_json(info["config"])
    labels = list(info.get("architecture", {}).get("labels", ()))
    are_numbers = labels and labels == [str(number) for number in range(len(labels))]
    may_be_parquet = Path(config.data.path).suffix in ("", ".parquet")
    if are_numbers and may_be_parquet and info.get("data_rules", {"version": 1})["version"] < 4:
        config.data.label_names = ",".join(labels)
    return config


def load_best(workdir: Path) -> Checkpoint:
    """Loads the weights of the checkpoint with the best metric, or the newest if none has one.

    One of several processes only opens them, since it may need no more than its own part.
    """
    checkpoints = Checkpoints(workdir)
    ranked = checkpoints.ranked_steps()
    steps = list(dict.fromkeys(ranked + checkpoints.steps()[::-1]))
    if jax.process_count() > 1:
        saved = checkpoints.load_first_whole(steps, checkpoints.open)
    else:
        load = functools.partial(checkpoints.load, for_weights=True)
        saved = checkpoints.load_first_whole(steps, load)
    if not saved:
        raise UserError(f"{workdir} has no checkpoints; give the workdir of `sunformer train`")
    which = "best" if saved.step in ranked else "newest"
    log.info("Using the %s checkpoint of %s, step %d", which, workdir, saved.step)
    return with_base(saved, read_settings(workdir).get("model.pretrained"))


def with_base(
    saved: Checkpoint,
    name: str | None,
    checksums_of: Callable[[StoredArrays], dict[str, int]] = checksums,
) -> Checkpoint:
    """Adds the frozen weights that a checkpoint left to its base model, which is now at `name`."""
    expected = saved.info.get("base")
    if not expected:
        return saved
    name = name or str(saved_config(saved).model.pretrained)
    remedy = "set model.pretrained, or that entry of the run's config.json, to the original"
    try:
        base = _open_base(name, saved.info.get("base_revision"))
        difference = _config_difference(saved.info["hub_files"], base.hub_files)
        a = Architecture.from_json(saved.info["architecture"])
        frozen = {} if difference else base.read_for(a)
    except UserError as error:
        raise UserError(f"the run needs its base model, and {error}; {remedy}") from None
    frozen = {key: x for key, x in frozen.items() if key in expected}
    changed = expected.items() - checksums_of(frozen).items()
    if difference or changed:
        raise UserError(
            f"the base model {name} has changed since the run began: "
            f"{difference or min(changed)[0]} differs; {remedy}"
        )

    settings = saved.info["config"]
    info = saved.info | {"config": settings | {"model": settings["model"] | {"pretrained": name}}}
    info["base_revision"] = base.revision
    if base.base:  # it is itself an adapter, whose own base may have moved too
        info["adapted_model"] = base.base
        info["adapted_revision"] = base.base_revision
    arrays = saved.arrays | {f"weights/{key}": x for key, x in frozen.items()}
    return Checkpoint(saved.step, arrays, info)


def _open_base(name: str, revision: str | None) -> ModelSource:
    """Opens the base model at the run's revision, or else at the newest, which may be equal."""
    if revision:
        with contextlib.suppress(UserError):  # a history may be squashed, or a name be a mirror's
            return open_model(name, revision)
    return open_model(name)


def _config_difference(before: JsonObject, now: JsonObject) -> str | None:
    """Names a key of config.json, if the two sets of hub files describe different models."""
    old = before.get("config.json")
    new = now.get("config.json")
    if not (old and new) or old == new:
        return None
    a = read_architecture(old)
    if read_architecture(new) == a:
        return None
    for key in sorted(old.keys() & new.keys()):
        with contextlib.suppress(UserError):  # some keys can change only together
            if read_architecture(old | {key: new[key]}) != a:
                return f"{key} in its config.json"
    return "its config.json"


def load_weights(model: nnx.Module | linen.Module, workdir: PathName) -> Params | None:
    """Fills a model of your own with the weights of a run's best checkpoint.

    A Linen module holds none, so for that it returns `{"params": ...}`.
    """
    arrays = load_best(Path(path_text(workdir, "workdir")).expanduser()).arrays
    weights = loaded(weights_in(arrays))
    if isinstance(model, linen.Module):
        return {"params": traverse_util.unflatten_dict(jax.tree.map(jnp.asarray, weights), sep="/")}
    load_into(model, weights)
    return None


def load_into(model: nnx.Module, weights: Weights) -> None:
    params = nnx.state(model, nnx.Param)
    shapes = {name: x.shape for name, x in by_name(params).items()}
    require_weights({name: x for name, x in weights.items() if x.size}, shapes)
    nnx.update(model, map_named(lambda k, x: jnp.asarray(weights.get(k, x), x.dtype), params))


def model_in_checkpoint(saved: Checkpoint, name: str) -> ModelSource:
    """Returns the model in a checkpoint of the workdir `name`, with its block and back ends."""
    config, info = saved_config(saved), saved.info
    if config.model.module:
        raise UserError(
            f"{name} holds a model of your own; make it in Python, and fill it with "
            "sunformer.load_weights"
        )
    if "architecture" in info:
        a = Architecture.from_json(info["architecture"])
    else:  # version 1 had only GPTs, which their config describes
        a = from_scratch(config.model)
    kernels = custom_backends(config.kernels)
    named = {f"kernels.{field}": x for field, x in vars(kernels or KernelConfig()).items()}
    require_trust(named | {"model.block": a.block, "task": a.custom_task}, Path(name).expanduser())
    weights = weights_in(saved.arrays)

    def read(variant: Architecture) -> StoredArrays:
        same_head = has_same_outputs(variant, a)
        return {k: x for k, x in weights.items() if same_head or not k.startswith("head/")}

    settings = vars(config.data) | vars(config.model) | vars(config.train)
    usage = Usage(**{field.name: settings[field.name] for field in dataclasses.fields(Usage)})
    tokenizer = tokenizer_from_json(info["tokenizer"])
    base = info.get("adapted_model", config.model.pretrained) if a.adapted else None
    revision = info.get("adapted_revision" if "adapted_model" in info else "base_revision")
    hub_files = info.get("hub_files", {})
    source = ModelSource(name, a, read, tokenizer, hub_files, usage, base, kernels=kernels)
    return dataclasses.replace(source, base_revision=revision if base else None)
