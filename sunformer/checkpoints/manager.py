"""Checkpoints through Orbax, written in the background and renamed into place when whole.

A checkpoint holds the arrays of snapshot.py and a JSON object. A process that is alone writes them
whole. Several write a part each (see shard_files.py), and the last to finish renames the folder.

Since version 3 the object has a CRC-32 of each array, and one of itself: Orbax checks neither.
Since version 4 it may have `base`: the CRC-32 of each frozen weight that is left to the base model.
Version 5 changed the config and the architecture in it: see config/migrations.py. It renamed a
gated MLP's layers: see config/gated_names.py.
Version 6 has Muon's state as ops/muon.py keeps it, and may have an average of the weights.
Version 7 may have shards, the groups of local steps, the state of a user's collective, and the
record of a step whose validation was cut short.
"""

import contextlib
import json
import logging
import math
import re
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp

from sunformer.checkpoints.arrays import WEIGHT_PREFIXES, Shards, checksums, json_checksum
from sunformer.checkpoints.ranking import cost_of
from sunformer.checkpoints.shard_files import INDEX, ShardReader, write_durably, write_part
from sunformer.config.gated_names import has_gated_mlp, rename_in_checkpoint
from sunformer.config.migrations import FORMAT_VERSION, migrate_architecture, migrate_config
from sunformer.errors import UserError
from sunformer.files import write_atomically
from sunformer.parallel import processes

_CHECKED_VERSIONS = range(3, FORMAT_VERSION + 1)
_UNFINISHED = "orbax-checkpoint-tmp"
log = logging.getLogger("sunformer")


class Checkpoint(NamedTuple):
    step: int
    arrays: dict[str, Any]  # in NumPy, or each a `LazyArray` if it was only opened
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
        self._writing: tuple[int, Future[None]] | None = None  # a step, and this process's part

    def steps(self) -> list[int]:
        return _steps(self._folder)

    def save(self, checkpoint: Checkpoint, keep: int) -> None:
        """Starts a save of whole arrays by this process alone, during which they must not change.

        Old checkpoints go only once newer ones are whole.
        """
        self._make_room(keep)
        items = ocp.args.Composite(
            arrays=ocp.args.PyTreeSave(checkpoint.arrays),
            info=ocp.args.JsonSave(
                _sealed(checkpoint.info, checksums=checksums(checkpoint.arrays))
            ),
        )
        with self._reporting_failure():
            self._orbax.save(self._folder / str(checkpoint.step), args=items)

    def amend(self, step: int, changes: dict[str, Any]) -> None:
        """Replaces entries of a whole checkpoint's info, atomically."""
        info = _info(self._folder, step) | changes
        text = json.dumps(info | {"info_checksum": json_checksum(info)})
        with self._reporting_failure():
            write_atomically(self._folder / str(step) / "info" / "metadata", text)

    def save_shards(self, step: int, shards: Shards, info: dict[str, Any], keep: int) -> None:
        """Starts a save in which each process writes its own shards. All must call this."""
        self._make_room(keep)
        processes.all_gather(None)  # nobody writes before what a killed run left is gone
        # A copy, since the caller's goes on changing.
        sealed = json.loads(json.dumps(_sealed(info, processes=jax.process_count())))
        folder = self._unfinished(step)

        def write() -> None:
            if processes.is_rank_zero():
                (folder / "info").mkdir(parents=True)
                write_durably(folder / "info" / "metadata", sealed)
            write_part(folder / "shards" / str(jax.process_index()), shards)
            # So the checkpoint counts at once, though a kill comes before `finish`.
            ranks = range(jax.process_count())
            if all((folder / "shards" / str(rank) / INDEX).exists() for rank in ranks):
                self._commit(step)

        pool = ThreadPoolExecutor(1)
        self._writing = step, pool.submit(write)
        pool.shutdown(wait=False)

    def wait(self) -> None:
        """Waits for this process's own writing. Unlike `finish`, it needs no other process."""
        if self._writing:
            wait([self._writing[1]])
        with self._reporting_failure():
            self._orbax.wait_until_finished()

    def finish(self, keep: int) -> None:
        """Waits for the save in progress, then keeps only the newest `keep` and the best.

        After `save_shards`, all processes must call this, and all raise if any has failed.
        """
        self.wait()
        if self._writing:
            (step, part), self._writing = self._writing, None
            self._together(part.result)
            # A network file system may have hidden the others' parts from the last to finish.
            self._together(lambda: self._commit(step) if processes.is_rank_zero() else None)
        if processes.is_rank_zero():
            best = self.ranked_steps()[:1]
            for step in self.steps()[:-keep]:
                if step not in best:
                    shutil.rmtree(self._folder / str(step))

    def _make_room(self, keep: int) -> None:
        self.finish(keep)
        if processes.is_rank_zero():
            for unfinished in self._folder.glob(f"*.{_UNFINISHED}*"):  # of a run that was killed
                shutil.rmtree(unfinished)

    def _unfinished(self, step: int) -> Path:
        return self._folder / f"{step}.{_UNFINISHED}"

    def _commit(self, step: int) -> None:
        with contextlib.suppress(FileNotFoundError):  # another process has
            self._unfinished(step).rename(self._folder / str(step))

    def _together(self, action: Callable[[], None]) -> None:
        """Runs a step of a save in every process, and raises in all if it fails in one."""
        cause = None
        try:
            action()
        except (OSError, ValueError) as error:
            cause = f"rank {jax.process_index()}: {_first_line(error)}"
        if causes := list(filter(None, processes.all_gather(cause))):
            raise self._failure(causes[0])

    @contextlib.contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            raise self._failure(_first_line(error)) from None

    def _failure(self, cause: str) -> UserError:
        return UserError(
            f"could not save a checkpoint in {self._folder} ({cause}); earlier ones are intact"
        )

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

    def load(self, step: int, *, for_weights: bool = False) -> Checkpoint:
        """Reads and verifies a checkpoint of any version, and returns it in today's format.

        `for_weights` leaves out the other arrays of several processes, which may not fit in one.
        """
        info = self._readable_info(step)
        if "processes" in info:
            arrays = self._reader(step, info).whole_arrays(
                WEIGHT_PREFIXES if for_weights else ("",)
            )
            return self._migrated(step, arrays, info)
        items = ocp.args.Composite(arrays=ocp.args.PyTreeRestore())
        arrays = self._orbax.restore(self._folder / str(step), items).arrays
        if info["format_version"] in _CHECKED_VERSIONS:
            wrong = checksums(arrays).items() ^ info["checksums"].items()
            if wrong:
                raise ValueError(f"{min(wrong)[0]} does not match its checksum")
        return self._migrated(step, arrays, info)

    def open(self, step: int, *, verify_share: bool = False) -> Checkpoint:
        """Returns a checkpoint whose arrays are read, and verified, as far as they are needed.

        With `verify_share`, this process first verifies its share of all that is stored.
        """
        info = self._readable_info(step)
        if info["format_version"] not in _CHECKED_VERSIONS:  # whose info lists no arrays
            return self.load(step)
        reader = self._reader(step, info)
        if verify_share:
            reader.verify(jax.process_index(), jax.process_count())
        return self._migrated(step, reader.lazy_arrays(), info)

    def _readable_info(self, step: int) -> dict[str, Any]:
        info = _info(self._folder, step)
        version = info.get("format_version", 0)
        if version not in range(1, FORMAT_VERSION + 1):
            raise UserError(
                f"checkpoint format {version} in {self._folder} needs a newer sunformer"
            )
        return info

    def _reader(self, step: int, info: dict[str, Any]) -> ShardReader:
        folder = self._folder / str(step)
        if "processes" in info:
            return ShardReader.of_parts(folder / "shards", info["processes"])
        return ShardReader.of_whole_arrays(folder / "arrays", info["checksums"])

    def _migrated(self, step: int, arrays: dict[str, Any], info: dict[str, Any]) -> Checkpoint:
        version = info["format_version"]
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

    def load_first_whole(
        self, steps: list[int], load: Callable[[int], Checkpoint] | None = None
    ) -> Checkpoint | None:
        """Loads the first undamaged checkpoint of `steps`, or returns None if that is empty."""
        for step in steps:
            try:
                return (load or self.load)(step)
            except (UserError, MemoryError):
                raise
            except Exception as error:  # Orbax and TensorStore raise many kinds
                if processes.is_lost_contact(error) and jax.process_count() > 1:
                    raise
                log.warning("Checkpoint %d is damaged: %s", step, _first_line(error))
        if steps:
            raise UserError(f"every checkpoint in {self._folder} is damaged; use another workdir")
        return None

    def load_newest(self) -> Checkpoint | None:
        """Loads the newest whole checkpoint. Damaged newer ones are renamed, never deleted.

        All processes must call this. Several verify it between them, and each then only opens it.
        """
        steps = processes.broadcast(self.steps())
        load = self._open_together if jax.process_count() > 1 else self.load
        checkpoint = self.load_first_whole(steps[::-1], load)
        for step in steps if processes.is_rank_zero() else ():
            if checkpoint and step > checkpoint.step:
                (self._folder / str(step)).rename(self._folder / f"{step}.damaged-{time.time_ns()}")
        return checkpoint

    def _open_together(self, step: int) -> Checkpoint:
        """Opens a checkpoint in every process, and raises in all if one finds damage."""
        damage = None
        try:
            checkpoint = self.open(step, verify_share=True)
        except (UserError, MemoryError):
            raise
        except Exception as error:
            damage = _first_line(error)
        if found := list(filter(None, processes.all_gather(damage))):
            raise ValueError(found[0])
        return checkpoint


def _sealed(info: dict[str, Any], **contents: object) -> dict[str, Any]:
    """Adds the format's version, what describes the arrays, and a checksum of it all."""
    kept = {k: x for k, x in info.items() if k not in ("checksums", "processes")}
    kept |= {"format_version": FORMAT_VERSION, **contents}
    return kept | {"info_checksum": json_checksum(kept)}


def _with_muon_renamed(arrays: dict[str, Any]) -> dict[str, Any]:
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
    if is_checked and checksum != json_checksum(info):
        raise ValueError("its info does not match its checksum")
    if "format_version" not in info:
        raise ValueError("its info has no format_version")
    return info


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:200] or type(error).__name__
