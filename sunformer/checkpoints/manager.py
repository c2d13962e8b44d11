"""Checkpoints through Orbax, written in the background and renamed into place when whole.

A checkpoint holds the arrays of snapshot.py and a JSON object. One process writes it, and each
reads it alone, so Orbax is told of no other.

Since version 3 the object has a CRC-32 of each array, and one of itself: Orbax checks neither.
Since version 4 it may have `base`: the CRC-32 of each frozen weight that is left to the base model.
Version 5 changed the config and the architecture in it: see config/migrations.py. It renamed a
gated MLP's layers: see config/gated_names.py.
Version 6 has Muon's state as ops/muon.py keeps it, and may have an average of the weights.
Version 7 may have the groups of local steps, the state of a user's collective, and the record
of a step whose validation was cut short.
"""

import contextlib
import json
import logging
import math
import re
import shutil
import time
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp

from sunformer.checkpoints.ranking import cost_of
from sunformer.config.gated_names import has_gated_mlp, rename_in_checkpoint
from sunformer.config.migrations import FORMAT_VERSION, migrate_architecture, migrate_config
from sunformer.errors import UserError
from sunformer.files import write_atomically
from sunformer.perf.machine import core_count

_CHECKED_VERSIONS = range(3, FORMAT_VERSION + 1)
log = logging.getLogger("sunformer")


class Checkpoint(NamedTuple):
    step: int
    arrays: dict[str, np.ndarray]
    info: dict[str, Any]  # config, architecture, policy, tokenizer, the data's hash and val_loss
    written_at: float = math.inf  # the modification time of its folder, if it was read from one


class Checkpoints:
    """The checkpoints of one workdir, each a folder named by its step."""

    def __init__(self, workdir: Path) -> None:
        self._folder = workdir.resolve() / "checkpoints"
        me = jax.process_index()
        alone = ocp.options.MultiprocessingOptions(me, {me}, f"process{me}")
        options = ocp.CompositeOptions(multiprocessing_options=alone)
        # By default Orbax would copy each array once more, and that copy is a run's peak of memory.
        uncopied = ocp.type_handlers.create_type_handler_registry(
            (np.ndarray, ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=False)),
            (jax.Array, ocp.type_handlers.ArrayHandler()),  # unused, but it warns without one
        )
        handler = ocp.CompositeCheckpointHandler(
            composite_options=options,
            arrays=ocp.PyTreeCheckpointHandler(
                multiprocessing_options=alone, type_handler_registry=uncopied
            ),
            info=ocp.JsonCheckpointHandler(multiprocessing_options=alone),
        )
        self._orbax = ocp.AsyncCheckpointer(handler, multiprocessing_options=alone)

    def steps(self) -> list[int]:
        return _steps(self._folder)

    def save(self, checkpoint: Checkpoint, keep: int) -> None:
        """Starts a save, during which the arrays must not change.

        Old checkpoints go only once newer ones are whole.
        """
        self.finish(keep)
        for unfinished in self._folder.glob("*.orbax-checkpoint-tmp*"):  # of a run that was killed
            shutil.rmtree(unfinished)
        header = {"format_version": FORMAT_VERSION, "checksums": checksums(checkpoint.arrays)}
        info = checkpoint.info | header
        items = ocp.args.Composite(
            arrays=ocp.args.PyTreeSave(checkpoint.arrays),
            info=ocp.args.JsonSave(info | {"info_checksum": _json_checksum(info)}),
        )
        with self._reporting_failure():
            self._orbax.save(self._folder / str(checkpoint.step), args=items)

    def amend(self, step: int, changes: dict[str, Any]) -> None:
        """Replaces entries of a whole checkpoint's info, atomically."""
        info = _info(self._folder, step) | changes
        text = json.dumps(info | {"info_checksum": _json_checksum(info)})
        with self._reporting_failure():
            write_atomically(self._folder / str(step) / "info" / "metadata", text)

    def finish(self, keep: int) -> None:
        """Waits for the save in progress, then keeps only the newest `keep` and the best."""
        with self._reporting_failure():
            self._orbax.wait_until_finished()
        best = self.ranked_steps()[:1]
        for step in self.steps()[:-keep]:
            if step not in best:
                shutil.rmtree(self._folder / str(step))

    @contextlib.contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            cause = _first_line(error)
            raise UserError(
                f"could not save a checkpoint in {self._folder} ({cause}); earlier ones are intact"
            ) from None

    def ranked_steps(self) -> list[int]:
        """Returns the steps with a finite validation metric, best first, by the newest's metric."""
        costs, metric = {}, None
        for step in reversed(self.steps()):
            with contextlib.suppress(OSError, ValueError, TypeError, KeyError):  # damaged, or none
                info = _info(self._folder, step)
                metric = metric or info.get("best_metric", "loss")
                validation = info.get("validation") or {"val_loss": info["val_loss"]}
                cost = cost_of(validation, metric)
                if math.isfinite(cost):
                    costs[step] = cost
        return sorted(costs, key=lambda step: (costs[step], step))

    def load(self, step: int) -> Checkpoint:
        """Reads and verifies a checkpoint of any version, and returns it in today's format."""
        info = _info(self._folder, step)
        version = info.get("format_version", 0)
        if version not in range(1, FORMAT_VERSION + 1):
            raise UserError(
                f"checkpoint format {version} in {self._folder} needs a newer sunformer"
            )
        items = ocp.args.Composite(arrays=ocp.args.PyTreeRestore())
        arrays = self._orbax.restore(self._folder / str(step), items).arrays
        if version in _CHECKED_VERSIONS:
            wrong = checksums(arrays).items() ^ info["checksums"].items()
            if wrong:
                raise ValueError(f"{min(wrong)[0]} does not match its checksum")
        if version in (1, 2):  # AdamW was the only optimizer, and its state had no prefix
            arrays = {re.sub("^(?=mu/|nu/|count$)", "optimizer/", k): x for k, x in arrays.items()}
        if version < 5:
            if has_gated_mlp(info):
                arrays = rename_in_checkpoint(arrays, info)
            for policy in filter(None, [info.get("policy"), info.get("scaling", {}).get("policy")]):
                policy["format_version"] = 2
        if version < 6 and info.get("config", {}).get("optimizer", {}).get("name") == "muon":
            arrays = _with_muon_renamed(arrays)
        if "config" in info:
            info["config"] = migrate_config(info["config"])
        if "architecture" in info:
            info["architecture"] = migrate_architecture(info["architecture"])
        return Checkpoint(step, arrays, info, (self._folder / str(step)).stat().st_mtime)

    def load_first_whole(self, steps: list[int]) -> Checkpoint | None:
        """Loads the first undamaged checkpoint of `steps`, or returns None if that is empty."""
        for step in steps:
            try:
                return self.load(step)
            except (UserError, MemoryError):
                raise
            except Exception as error:  # Orbax and TensorStore raise many kinds
                log.warning("Checkpoint %d is damaged: %s", step, _first_line(error))
        if steps:
            raise UserError(f"every checkpoint in {self._folder} is damaged; use another workdir")
        return None

    def load_newest(self) -> Checkpoint | None:
        """Loads the newest whole checkpoint. Damaged newer ones are renamed, never deleted."""
        checkpoint = self.load_first_whole(self.steps()[::-1])
        for step in self.steps():
            if checkpoint and step > checkpoint.step:
                (self._folder / str(step)).rename(self._folder / f"{step}.damaged-{time.time_ns()}")
        return checkpoint


def _with_muon_renamed(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Renames the state of a chain of optax's Muon and Adam, without its equal counts."""
    new_prefixes = {
        "optimizer/0/inner_states/adam/inner_state/": "optimizer/adam/",
        "optimizer/0/inner_states/muon/inner_state/0/mu/": "optimizer/momentum/",
    }
    renamed = {name: x for name, x in arrays.items() if not name.startswith("optimizer/")}
    for old, new in new_prefixes.items():
        renamed |= {k.replace(old, new, 1): x for k, x in arrays.items() if k.startswith(old)}
    return renamed


def newest_info(workdir: Path) -> dict[str, Any] | None:
    """Returns the newest whole info as it was stored, unmigrated. This does not start JAX."""
    folder = workdir / "checkpoints"
    for step in reversed(_steps(folder)):
        with contextlib.suppress(OSError, ValueError):
            return _info(folder, step)
    return None


def _steps(folder: Path) -> list[int]:
    return sorted(int(path.name) for path in folder.glob("*") if path.name.isdecimal())


def _info(folder: Path, step: int) -> dict[str, Any]:
    """Reads a checkpoint's JSON. Its checksum is verified first, as the version may be damaged."""
    info = dict(json.loads((folder / str(step) / "info" / "metadata").read_bytes()))
    checksum = info.pop("info_checksum", None)
    is_checked = checksum is not None or info.get("format_version") in _CHECKED_VERSIONS
    if is_checked and checksum != _json_checksum(info):
        raise ValueError("its info does not match its checksum")
    if "format_version" not in info:
        raise ValueError("its info has no format_version")
    return info


def _json_checksum(value: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(value).encode())


def checksums(arrays: dict[str, np.ndarray]) -> dict[str, int]:
    """Returns a CRC-32 of each array's dtype, shape and bytes."""

    def checksum(x: np.ndarray) -> int:
        kind = zlib.crc32(f"{x.dtype.name}{x.shape}".encode())
        return zlib.crc32(x.ravel().view(np.uint8).data, kind)

    with ThreadPoolExecutor(core_count()) as pool:  # zlib releases the interpreter's lock
        return dict(zip(arrays, pool.map(checksum, map(np.asarray, arrays.values())), strict=True))


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:200] or type(error).__name__
