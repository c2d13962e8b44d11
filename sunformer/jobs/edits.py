"""Refuses to resume a run whose own parts, such as its objective or optimizer, were edited."""

import collections
import logging
import math
import re
from pathlib import Path

from sunformer.checkpoints.manager import Checkpoint
from sunformer.checkpoints.restoring import saved_config
from sunformer.errors import UserError
from sunformer.files import JsonObject
from sunformer.jobs.settings import settings_of
from sunformer.training.fingerprint import parts_of_the_loss
from sunformer.training.loop import Loop
from sunformer.training.parts import FIELDS, is_from_python
from sunformer.training.trainer import Trainer

# With another value of these, a validation loss may differ by more than rounding.
_BEAR_ON_VALIDATION = ("precision.", "mesh.", "train.batch_size", "train.micro_batches")
log = logging.getLogger("sunformer")


def refuse_edits(saved: Checkpoint, now: JsonObject, trainer: Trainer, workdir: Path) -> list[str]:
    """Compares the checkpoint's fingerprint with `now`, and returns the parts that it cannot judge.

    Those are all of them in a run that has none, and those whose trace an upgrade may have changed.
    """
    before = saved.info.get("fingerprint")
    new = now["digests"]
    if before is None:
        return list(new)
    old = before["digests"]
    # A rule or a collective has its module:name here, and a resumed run may name another.
    replaced = [part for part in old.keys() ^ new.keys() if part in ("loss", "optimizer")]
    different = [part for part in new if part in old and new[part] != old[part]]
    if before["software"] == now["software"]:
        edited = different + replaced
    else:
        edited = [part for part in different if part in ("trainable", "frozen model")] + replaced
    if edited:
        raise _edited(_named(edited[0], trainer), workdir)
    return different


def refuse_visible_edits(
    saved: Checkpoint, parts: list[str], loop: Loop, replaced: JsonObject | None, workdir: Path
) -> None:
    """Refuses edits of the `parts` that no fingerprint can judge, by what else a checkpoint has.

    That is the numbers in their labels, and its validation loss, unless the settings that were
    `replaced` bear on that. Those are None if the data reads differently than it did. Every
    process must call this.
    """
    trainer = loop.trainer
    old = settings_of(saved_config(saved))
    new = settings_of(trainer.config)
    for part, field in FIELDS.items():
        was = _numbers(old[field])
        if any(was.get(name, values) != values for name, values in _numbers(new[field]).items()):
            raise _edited(part, workdir)

    val_loss = saved.info.get("val_loss")
    is_comparable = replaced is not None and not any(
        field.startswith(_BEAR_ON_VALIDATION) for field in replaced
    )
    if "loss" in parts and val_loss is not None and math.isfinite(val_loss) and is_comparable:
        tolerance = 1e-3 if trainer.config.precision.policy == "float32" else 2e-2
        if not math.isclose(loop.validate()["loss"], val_loss, rel_tol=tolerance, abs_tol=1e-5):
            raise _edited(_named("loss", trainer), workdir)
    log.warning(
        "The run began on other versions of sunformer or JAX, or another processor, so a small "
        "edit of its %s would go unnoticed",
        " or ".join(_named(part, trainer) for part in parts),
    )


def _numbers(label: object) -> dict[str, list[str]]:
    """Parses the numbers that a part closes over out of its label, by name."""
    found = collections.defaultdict(list)
    if is_from_python(label):
        for name, number in re.findall(r"(\w+)=([^,()]+)", str(label)):
            found[name].append(number)
    return found


def _named(part: str, trainer: Trainer) -> str:
    if part != "loss":
        return part
    return " or ".join(parts_of_the_loss(trainer)) or "back end"


def _edited(part: str, workdir: Path) -> UserError:
    return UserError(
        f"{workdir} holds a run whose {part} computed something else than it does now. "
        "Undo the change, or use a new workdir"
    )
