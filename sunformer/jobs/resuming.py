"""Resumes from a checkpoint: checks what changed, and restores the state and the history."""

import dataclasses
import json
import math
from pathlib import Path
from typing import NamedTuple

from sunformer.checkpoints.manager import Checkpoint, Checkpoints
from sunformer.checkpoints.ranking import cost_of, value_of
from sunformer.checkpoints.restoring import saved_config
from sunformer.checkpoints.workdir import read_metrics, read_settings, write_json
from sunformer.config.fields import Config, TrainConfig
from sunformer.config.files import flatten, to_json, updated
from sunformer.config.migrations import migrate_config
from sunformer.errors import UserError
from sunformer.files import JsonObject
from sunformer.jobs.prepare import Job
from sunformer.precision.policy import PRESETS, Policy
from sunformer.training import snapshot
from sunformer.training.boost import Choices
from sunformer.training.parts import is_from_python
from sunformer.training.state import TrainState
from sunformer.training.trainer import Trainer

# The model's fields that a resumed run may change: they alter neither its weights nor its meaning.
_FREE_MODEL_FIELDS = ("remat",)
# The settings that leave a run's weights and validations as they are, to rounding. What `boost`
# chooses is compared by itself, and a user's back end by its fingerprint.
_SAME_RESULT = (
    *("boost", "mesh.", "kernels.", "checkpoint.", "model.remat", "model.pretrained"),
    *("train.micro_batches", "train.log_every", "train.sample_tokens"),
    *("optimizer.collective", "optimizer.both_directions", "optimizer.bucket_bytes"),
    *("optimizer.overlap", "optimizer.offload"),
)
_GROUPS = "mesh.data", "mesh.chips"  # which with local steps do change the result


def newest(workdir: Path) -> Checkpoint | None:
    """Returns the newest whole checkpoint of a run that exists. All processes must call this."""
    read_metrics(workdir)  # damage there is reported before anything changes
    saved = Checkpoints(workdir).load_newest()
    if not saved and (workdir / "summary.json").exists():
        raise UserError(
            f"{workdir} holds the results of a finished run, but no checkpoint to go on from; "
            "use a new workdir"
        )
    return saved


def choices(saved: Checkpoint | None, config: Config) -> Choices | None:
    """Returns what the run's boost level and tuning chose, or None if `config` asks otherwise."""
    if saved is None:
        return None
    before = saved_config(saved)
    if (before.boost, before.kernels) != (config.boost, config.kernels):
        return None
    # The rates are the job's to restore, since the head's goes only with the rate that it had.
    chosen = {k: x for k, x in saved.info["config"]["chosen"].items() if "learning_rate" not in k}
    if config.optimizer.collective in ("auto", "ring", "xla") and not config.mesh.fsdp:
        return chosen
    return {k: x for k, x in chosen.items() if not k.endswith("transport")}  # it cannot carry them


def chips(saved: Checkpoint | None, trainer: Trainer) -> int | None:
    """Returns the number of groups in a resumed run's ring. Another would change the sum order."""
    if saved is None or trainer.config.optimizer.collective != "auto":
        return None
    devices, groups = saved.info.get("groups", (trainer.sharding.layout.mesh.data, 1))
    return groups if devices == trainer.sharding.layout.mesh.data else None


def refuse_changes(saved: Checkpoint, job: Job, workdir: Path) -> None:
    """Refuses to resume with another model, objective or data set, and names what changed."""
    config = job.config
    # A base model may move, since its checksums tell whether it is the same.
    before, has_base = saved_config(saved), "base" in saved.info

    def changed(name: str) -> dict[str, tuple[object, object]]:
        old, new = vars(getattr(before, name)), vars(getattr(config, name))
        pairs = {field: (old[field], new[field]) for field in new if old[field] != new[field]}
        # The same part may have another label, once it is renamed or moved into the config.
        return {k: x for k, x in pairs.items() if not (all(x) and any(map(is_from_python, x)))}

    changes = [
        f"model.{field} ({old}, now {new})"
        for field, (old, new) in changed("model").items()
        if field not in _FREE_MODEL_FIELDS and not (field == "pretrained" and new and has_base)
    ]
    changes += [
        f"train.{field} ({old}, now {new})"
        for field, (old, new) in changed("train").items()
        if field in ("objective", "trainable", "frozen")
    ]
    labels = job.dataset.labels_fingerprint
    is_same = saved.info["data_sha256"] == job.dataset.fingerprint
    is_same = is_same and saved.info.get("labels_sha256", labels) == labels
    if not is_same and not job.rereads_data:
        task = [] if before.task in ("auto", config.task) else ["task"]
        fields = ", ".join(task + [f"data.{field}" for field in changed("data")])
        contents = f"the text in data.{'mixture' if config.data.mixture else 'path'}"
        contents = "the arrays' contents" if config.data.arrays else contents
        contents = "the records that were passed" if job.parts.tables else contents
        changes.append(f"data set ({fields or contents})")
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


def refuse_new_settings(replaced: JsonObject, config: Config, workdir: Path) -> None:
    """Refuses settings that would change a finished run's result, which is not computed again."""
    now = flatten(dataclasses.asdict(config))
    changes = [
        field if isinstance(old, dict) else f"{field} ({old}, now {now[field]})"
        for field, old in replaced.items()
        if not field.startswith(_SAME_RESULT) or (field in _GROUPS and config.optimizer.local_steps)
    ]
    if changes:
        raise UserError(
            f"{workdir} holds a finished run with a different {'; '.join(changes)}. "
            "Use a new workdir, or raise its length (and any patience) to go on with these"
        )


def restore(trainer: Trainer, saved: Checkpoint) -> TrainState:
    same = saved.info["scaling"] == _scaling_identity(trainer)
    return snapshot.from_arrays(trainer, saved.arrays, keep_scales=same)


def _scaling_identity(trainer: Trainer) -> JsonObject:
    """Returns what must be unchanged for saved loss scales to keep their meaning."""
    scaling, policy = trainer.optimizer.scaling, trainer.model_def.policy.to_json()
    names, rule = scaling.layout.names(), trainer.config.precision.rule
    return {"mode": scaling.mode, "names": names, "rule": rule, "policy": policy}


class Best(NamedTuple):
    step: int
    cost: float  # lower is better
    value: float
    worse_since: int  # evaluations


@dataclasses.dataclass
class History:
    """All that a checkpoint holds besides its arrays."""

    about: JsonObject  # the settings, the model and the data
    replaced: JsonObject  # the settings that the steps so far had, where this attempt has others
    losses: list[float]  # of the run's first step and of its latest
    seconds: float  # that its steps took; NaN if it began before checkpoints held that
    interval: tuple[float, int]  # the sum and the number of losses since the last record
    validation: JsonObject  # at the latest step, if there was one
    first_errors: dict[str, dict[str, float]]  # by format and layer, when first measured
    best: Best | None = None  # of the validations after step 0, which the metrics' log has
    tokens_seen: float = 0  # NaN for a user's arrays, or if it began before checkpoints held that
    # The latest step's record, until it is logged. A checkpoint has one if a signal cut that
    # step's validation short, and the resumed run begins with it.
    unlogged: JsonObject | None = None

    @classmethod
    def of(
        cls,
        job: Job,
        trainer: Trainer,
        saved: Checkpoint | None,
        base: dict[str, int],
        fingerprint: JsonObject,
    ) -> "History":
        """Restores or starts a history. `base` has checksums of a new run's frozen weights."""
        policy, info = trainer.model_def.policy, saved.info if saved else {}
        settings = to_json(trainer.config, trainer.chosen)
        replaced = _replaced_settings(saved, trainer.config, policy) if saved else {}
        before = migrate_config(info["config"]).get("before", []) if saved else []
        if saved and replaced:
            before = [*before, {"step": saved.step, "settings": replaced}]
        if trainer.config.precision.policy not in PRESETS:  # the run keeps its own copy
            settings["precision"]["policy"] = "policy.json"
        about: JsonObject = {
            "config": settings | ({"before": before} if before else {}),
            "policy": policy.to_json(),
            "scaling": _scaling_identity(trainer),
            "tokenizer": job.dataset.tokenizer.to_json(),
            "data_sha256": job.dataset.fingerprint,
            "labels_sha256": job.dataset.labels_fingerprint,
            "data_rules": job.dataset.rules(),
            "architecture": dataclasses.asdict(job.architecture),
            "hub_files": job.origin.hub_files if job.origin else {},
            "best_metric": trainer.config.train.best_metric,
            "fingerprint": fingerprint,
        }
        if trainer.embedding_rows is not None:
            about["named_rows"] = True
        if base := info.get("base", base):
            about["base"] = base
            revision = info.get("base_revision") if saved else job.origin and job.origin.revision
            about["base_revision"] = revision
        if under := info.get("adapted_model") if saved else job.origin and job.origin.base:
            about["adapted_model"] = under  # since model.pretrained is itself an adapter
        if (mesh := trainer.sharding.layout.mesh).chips != trainer.config.mesh.chips:
            about["groups"] = mesh.data, mesh.chips
        val_loss = {} if info.get("val_loss") is None else {"val_loss": info["val_loss"]}
        seconds = info.get("seconds", math.nan) if saved else 0.0
        interval, validation = info.get("interval", (0.0, 0)), info.get("validation", val_loss)
        errors = {k.removesuffix("_error"): x for k, x in info.items() if k.endswith("_error")}
        kept = info.get("losses", []), seconds, interval, validation, errors
        tokens = info.get("tokens_seen", math.nan) if saved else 0
        return cls(about, replaced, *kept, tokens_seen=tokens, unlogged=info.get("unlogged"))

    def note_policy(self, trainer: Trainer) -> None:
        """Records the formats that a guarded run has come to, for its next checkpoint."""
        policy = trainer.model_def.policy.to_json()
        self.about |= {"policy": policy, "scaling": _scaling_identity(trainer), "guarded": True}

    def compare(self, step: int, validation: JsonObject, metric: str) -> None:
        """Notes whether a validation is the best so far."""
        cost = cost_of(validation, metric)
        if math.isfinite(cost) and (not self.best or cost < self.best.cost):
            self.best = Best(step, cost, value_of(validation, metric), 0)
        elif self.best:
            self.best = self.best._replace(worse_since=self.best.worse_since + 1)

    def is_out_of_patience(self, train: TrainConfig) -> bool:
        """Returns whether early stopping is due: `train.patience` validations were no better."""
        return bool(self.best and train.patience and self.best.worse_since >= train.patience)

    @property
    def mean_loss(self) -> float:
        return self.interval[0] / self.interval[1]

    def add(self, step: int, loss: float, seconds: float) -> None:
        if self.losses or step == 1:  # a run from before checkpoints kept the first goes without
            self.losses = [self.losses[0] if self.losses else loss, loss]
        self.seconds, self.interval = seconds, (self.interval[0] + loss, self.interval[1] + 1)

    def write_settings(self, workdir: Path, policy: Policy) -> None:
        if self.about["config"]["precision"]["policy"] == "policy.json":
            policy.save(workdir / "policy.json")
        write_json(workdir / "config.json", self.about["config"])

    def write_place_of_base(self, workdir: Path) -> None:
        """Updates model.pretrained in a finished run's config.json, which otherwise stays."""
        path = workdir / "config.json"
        name = self.about["config"]["model"]["pretrained"]
        if "base" not in self.about or read_settings(workdir).get("model.pretrained", name) == name:
            return
        stored = json.loads(path.read_bytes())
        stored["model"]["pretrained"] = name
        write_json(path, stored)

    def info(self) -> JsonObject:
        kept = {x: getattr(self, x) for x in ("losses", "seconds", "interval", "validation")}
        kept["tokens_seen"] = self.tokens_seen
        kept |= {
            f"{format}_error": errors for format, errors in self.first_errors.items() if errors
        }
        if self.unlogged:
            kept["unlogged"] = self.unlogged
        return self.about | kept | {"val_loss": self.validation.get("val_loss")}


def _replaced_settings(saved: Checkpoint, config: Config, policy: Policy) -> JsonObject:
    """Returns the values that `saved` was trained with, where the resolved `config` has others.

    `refuse_changes` has seen to it that the task and the data are the same.
    """
    before = updated(saved_config(saved), migrate_config(saved.info["config"])["chosen"])
    old, new = (flatten(dataclasses.asdict(x)) for x in (before, config))
    same = ("task", "data.", "precision.policy")
    replaced = {k: x for k, x in old.items() if x != new[k] and not k.startswith(same)}
    for name in list(replaced):
        is_default = name.endswith("transport") and {old[name], new[name]} == {"auto", "float32"}
        values = str(old[name]), str(new[name])
        # Both stand for a part of the user's, which its fingerprint judges.
        is_label = any(map(is_from_python, values)) and all(":" in x for x in values)
        if is_default or is_label:
            del replaced[name]
    if json.dumps(saved.info["policy"]) != json.dumps(policy.to_json()):  # under any file name
        replaced["precision.policy"] = saved.info["policy"]
    return replaced
