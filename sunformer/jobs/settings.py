"""Which config a run starts from: the one that is named, the workdir's own, or a preset."""

import dataclasses
import json
import logging
import os
import time
from collections.abc import Mapping
from pathlib import Path

from sunformer import plugins
from sunformer.checkpoints.workdir import is_run, refuse_url, write_json
from sunformer.config.fields import Config, refuse_two_lengths
from sunformer.config.files import flatten, load_config, updated
from sunformer.config.gated_names import has_gated_mlp, rename_in_config
from sunformer.files import PathName, decode_file, path_text
from sunformer.jobs.config_checks import check_config

log = logging.getLogger("sunformer")


def workdir_for(name: PathName | None) -> Path:
    """Returns the workdir's path, which by default is a new folder under runs/."""
    if name is None or name == "":
        return Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
    workdir = Path(path_text(name, "workdir")).expanduser()
    refuse_url(workdir)
    return workdir


def config_for(
    named: Config | PathName | None, workdir: Path, overrides: Mapping[str, object] | None
) -> Config:
    """Loads and checks the config with its overrides. A stored one may name only trusted code."""
    changes = dict(overrides or {})
    stored = workdir / "config.json"
    if not stored.exists() and is_run(workdir):
        _restore(stored)
    plugins.allow(changes)
    refuse_two_lengths(changes)
    if not named and stored.is_file() and is_run(workdir):
        config = load_config(str(stored), changes)
        config = updated(config, _migrated_patterns(stored) | changes)
        plugins.require_trust(settings_of(config), workdir)
    else:
        config = named_config(named, changes)
    check_config(config)
    plugins.allow(settings_of(config))
    return config


def named_config(named: Config | PathName | None, changes: dict[str, object]) -> Config:
    """Loads a preset or a file, unchecked. With none named, a pretrained model picks `finetune`."""
    if isinstance(named, Config):
        return updated(named, changes)
    if named:
        return load_config(path_text(named, "config"), changes)
    return load_config("finetune" if changes.get("model.pretrained") else "default", changes)


def settings_of(config: Config) -> dict[str, object]:
    """Returns every field's value, by dotted name."""
    return flatten(dataclasses.asdict(config))


def _migrated_patterns(path: Path) -> dict[str, object]:
    """Returns the patterns of an earlier release's config.json that name a gated MLP's layers."""
    config = json.loads(decode_file(path))
    if config.get("format_version", 5) >= 5:
        return {}
    from sunformer.checkpoints.manager import newest_info

    before = flatten(config)
    if has_gated_mlp(newest_info(path.parent) or {}):
        rename_in_config(config)
    return {name: x for name, x in flatten(config).items() if x != before[name]}


def _restore(path: Path) -> None:
    from sunformer.checkpoints.manager import newest_info  # a launcher needs Orbax for nothing else

    if info := newest_info(path.parent):
        write_json(path, info["config"])
        policy = path.with_name("policy.json")
        if not policy.exists() and info["config"]["precision"]["policy"] == policy.name:
            write_json(policy, info["policy"])
        log.warning("%s was missing, and is restored from the newest checkpoint", path)
