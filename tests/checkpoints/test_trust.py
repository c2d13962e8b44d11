"""A stored run may name only code that the user has imported, named or trusted."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import sunformer
from sunformer import UserError
from sunformer.checkpoints.manager import Checkpoint, Checkpoints
from sunformer.jobs.settings import config_for

STORED = Path(__file__).parents[1] / "training/stored"
FIELDS = [
    *("model.block", "model.module", "data.arrays", "data.validation_arrays"),
    *("train.objective", "train.trainable", "optimizer.name", "optimizer.collective"),
    *("precision.rule", "kernels.backend", "kernels.attention_backend", "kernels.product_backend"),
]
AGAIN = {"data.path": "squares.csv"}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """A run from elsewhere, with the module `theirs` in the working folder."""
    shutil.copy(STORED / "squares.csv", tmp_path)
    (tmp_path / "theirs.py").write_text("import sunformer\nclass Thing(sunformer.Block): pass\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield shutil.copytree(STORED / "version3", tmp_path / "run")
    sys.modules.pop("theirs", None)


def name_in_config(run, field, reference="theirs:Thing"):
    stored = json.loads((run / "config.json").read_text())
    group, name = field.split(".")
    stored[group][name] = reference
    (run / "config.json").write_text(json.dumps(stored))


def name_in_checkpoint(run, path):
    checkpoints = Checkpoints(run)
    saved = checkpoints.load(20)
    group = saved.info
    for key in path[:-1]:
        group = group[key]
    group[path[-1]] = "theirs:Thing"
    shutil.rmtree(run / "checkpoints/20")
    checkpoints.save(Checkpoint(20, saved.arrays, saved.info), keep=1)
    checkpoints.finish(keep=1)


@pytest.mark.parametrize("field", FIELDS)
def test_resuming_imports_nothing_that_the_runs_config_names(run, field):
    name_in_config(run, field)
    with pytest.raises(UserError, match=f"{field}='theirs:Thing'.*SUNFORMER_TRUST=theirs"):
        sunformer.train(None, run, overrides=AGAIN)
    assert "theirs" not in sys.modules


def test_the_launcher_refuses_and_a_report_needs_no_code(run, command, capsys):
    name_in_config(run, "train.objective")
    with pytest.raises(SystemExit, match="2"):
        command("launch", "--processes=1", "--", "train", f"--workdir={run}")
    assert "SUNFORMER_TRUST" in capsys.readouterr().err
    command("report", run)
    assert "theirs" not in sys.modules


@pytest.mark.parametrize(
    "path",
    [
        ("architecture", "block"),
        ("config", "kernels", "backend"),
        ("config", "chosen", "optimizer.collective"),
    ],
)
def test_nor_what_its_checkpoint_names(run, path):
    name_in_checkpoint(run, path)
    with pytest.raises(UserError, match="SUNFORMER_TRUST"):
        sunformer.train(None, run, overrides=AGAIN)
    if "chosen" not in path:
        with pytest.raises(UserError, match="SUNFORMER_TRUST"):
            sunformer.load_model(run)
        with pytest.raises(UserError, match="SUNFORMER_TRUST"):
            sunformer.train(None, "new", overrides=AGAIN | {"model.pretrained": str(run)})
    assert "theirs" not in sys.modules


@pytest.mark.parametrize("reference", ["os:getpid", "numpy:empty", "sunformer:check"])
def test_what_is_imported_anyway_is_not_called(run, reference):
    name_in_config(run, "data.arrays", reference)
    with pytest.raises(UserError, match="SUNFORMER_TRUST"):
        config_for(None, run, None)


@pytest.mark.parametrize("how", ["imported", "named", "trusted"])
def test_the_user_can_choose_the_module(run, how, monkeypatch):
    name_in_checkpoint(run, ("architecture", "block"))
    if how == "imported":
        __import__("theirs")
    elif how == "named":
        config_for(None, Path("new"), {"model.block": "theirs:Thing"})
    else:
        monkeypatch.setenv("SUNFORMER_TRUST", "other, theirs")
    assert type(sunformer.load_model(run).abstract.blocks[0]).__name__ == "Thing"


@pytest.mark.slow
def test_ones_own_run_opens_but_not_its_copy_or_another_file(run, small_config, monkeypatch):
    settings = {"model__block": "theirs:Thing", "train__steps": 1, "train__eval_every": 0}
    mine = run.with_name("mine")
    sunformer.train(small_config(**settings), mine)
    del sys.modules["theirs"]
    with pytest.raises(UserError, match="SUNFORMER_TRUST"):
        sunformer.load_model(shutil.copytree(mine, "copy"))
    with monkeypatch.context() as patch:
        shutil.copy("theirs.py", run)
        patch.syspath_prepend(run)
        with pytest.raises(UserError, match="SUNFORMER_TRUST"):
            sunformer.load_model(mine)
    assert sunformer.train(None, mine)["steps"] == 1
