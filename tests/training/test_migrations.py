"""Configs of earlier format versions, as today's code reads them."""

import copy
import json
from pathlib import Path

import pytest

from sunformer.checkpoints.manager import Checkpoints
from sunformer.config.files import from_json, stored_settings
from sunformer.config.migrations import FORMAT_VERSION, migrate_config
from sunformer.errors import UserError

STORED = Path(__file__).with_name("stored")
WARMUP = "optimizer.warmup_steps"


def version4(warmup, steps, **rest):
    groups = {"model": {"capacity_factor": 2.0}, "optimizer": {"warmup_steps": warmup}}
    return {"format_version": 4, **groups, "train": {"steps": steps}, "chosen": {}, **rest}


@pytest.mark.parametrize(
    ("warmup", "steps", "ran", "asked"),
    [(60, 200, 20, 20), (5, 200, 5, 5), (100, 200, 20, None), (100, 5000, 100, None)],
)
def test_a_run_keeps_the_warmup_that_it_had(warmup, steps, ran, asked):
    stored = version4(warmup, steps)
    assert stored_settings(stored)[WARMUP] == ran
    assert from_json(stored).optimizer.warmup_steps == asked
    assert "model.capacity_factor" not in stored_settings(stored)


def test_a_file_that_no_run_wrote_keeps_the_warmup_that_it_asks_for():
    stored = version4(60, 200)
    del stored["chosen"]
    assert from_json(stored).optimizer.warmup_steps == 60


def test_the_history_has_the_warmups_that_ran():
    before = [
        {"step": 50, "settings": {"train.steps": 50}},
        {"step": 60, "settings": {WARMUP: 8, "model.capacity_factor": 1.0}},
        {"step": 70, "settings": {WARMUP: 90}},  # capped to 20, as the last is
    ]
    assert migrate_config(version4(60, 200, before=before))["before"] == [
        {"step": 50, "settings": {"train.steps": 50, WARMUP: 5}},
        {"step": 60, "settings": {WARMUP: 8}},
    ]


def test_an_edited_value_of_the_wrong_type_is_named():
    with pytest.raises(UserError, match=f"{WARMUP} must be of type int"):
        from_json(version4("many", 200))


@pytest.mark.parametrize("name", ["version1", "version2", "version3", "experts2"])
def test_a_stored_file_and_its_checkpoint_migrate_alike_and_once(name):
    stored = json.loads((STORED / name / "config.json").read_text())
    untouched = copy.deepcopy(stored)
    migrated = migrate_config(stored)
    assert stored == untouched
    assert migrated["format_version"] == FORMAT_VERSION
    assert migrate_config(migrated) == migrated

    info = Checkpoints(STORED / name).load(20).info
    assert info["config"] == migrated
    assert "capacity_factor" not in json.dumps(info["config"] | info.get("architecture", {}))


def test_a_comparison_shows_the_warmups_that_ran(command, tmp_path):
    runs = STORED / "038d10d/plain", STORED / "version2"  # which stored 60 and 100, and ran 2
    compared = command("report", *runs, STORED / "experts2", f"--out={tmp_path}/page.html")
    differing = compared["runs"][0]["settings"]
    assert "model.experts" in differing
    assert not differing.keys() & {WARMUP, "model.capacity_factor"}
