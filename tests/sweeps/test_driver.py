"""A sweep's decisions, with its calls made in this process."""

import dataclasses
import json
import pickle
import shutil

import optax
import pytest

import sunformer
from sunformer import UserError
from sunformer.checkpoints.sweep_file import read_sweep, write_sweep
from sunformer.checkpoints.workdir import read_metrics
from sunformer.jobs import sweep_runs
from sunformer.sweeps.calls import Failed, Returned, read_call
from sunformer.sweeps.local import LocalExecutor
from tests.docs.test_examples import run

RATE = "optimizer.learning_rate"


@pytest.fixture(autouse=True)
def trained(monkeypatch):
    """Lists the names of the runs that were handed to the executor."""
    names = []

    def attempt(self, paths, memory_bytes):
        for index, path in paths.items():
            function = pickle.loads(read_call(path).function)
            if function.func is sweep_runs.train_run:
                names.append(function.args[0].workdir.name)
            try:
                yield index, Returned(function())
            except UserError as error:
                yield index, Failed(str(error))

    monkeypatch.setattr(LocalExecutor, "_attempt", attempt)
    return names


def pretend_to_train(monkeypatch, train):
    """Passes every check, and takes each run's result from `train(spec, executor, calls)`."""

    def attempt(self, paths, memory_bytes):
        for index, path in paths.items():
            function = pickle.loads(read_call(path).function)
            if function.func is sweep_runs.check_run:
                yield index, Returned(sweep_runs.Needs(10, 5, 0))
            else:
                result = train(function.args[0], self, len(paths))
                yield index, Returned(sweep_runs.Ended(False, result))

    monkeypatch.setattr(LocalExecutor, "_attempt", attempt)
    monkeypatch.setattr("sunformer.analysis.sweep_report.page", lambda folder: "")


@pytest.mark.slow
def test_a_grid_gives_trains_results_and_then_does_only_what_is_left(
    small_config, tmp_path, trained, command, text_file
):
    folder = tmp_path / "sweep"
    first = sunformer.sweep(small_config(), folder, vary={RATE: [1e-4, 5e-3]})
    alone = sunformer.train(small_config(), tmp_path / "alone")
    assert (first["best"], first["best_mean"]) == ({RATE: 5e-3}, alone["val_loss"])
    assert "learning_rate" in (folder / "report.html").read_text(encoding="utf-8")

    trained.clear()
    assert command("sweep", f"--workdir={folder}") == first
    assert trained == []
    shutil.rmtree(folder / "learning_rate=0.005,seed=0")
    more = command("sweep", f"--workdir={folder}", f"--vary={RATE}=5e-3", "--seeds=2")
    assert trained == ["learning_rate=0.005,seed=0", "learning_rate=0.005,seed=1"]
    assert more["runs"][0]["result"] == alone["val_loss"] != more["runs"][1]["result"]
    assert (folder / "learning_rate=0.0001,seed=0/summary.json").exists()

    with pytest.raises(UserError, match=r"different train.steps \(10, now 20\)"):
        sunformer.sweep(None, folder, overrides={"train.steps": 20})
    with pytest.raises(UserError, match="different list of varied fields"):
        sunformer.sweep(None, folder, vary={"model.width": [16, 32]})
    text_file.write_text(text_file.read_text().replace("times", "mites"))
    with pytest.raises(UserError, match="different data set"):
        sunformer.sweep(None, folder)
    with pytest.raises(UserError, match="different data set"):
        sunformer.sweep(None, folder, vary={RATE: [3e-3]})


@pytest.mark.slow
def test_results_outlive_their_checkpoints(small_config, tmp_path, trained):
    first = sunformer.sweep(small_config(), tmp_path / "s", seeds=2)
    (tmp_path / "s/seed=0/checkpoints/10/info/metadata").write_text("x")
    assert sunformer.sweep(None, tmp_path / "s") == first
    for folder in tmp_path.glob("s/*/checkpoints"):
        shutil.rmtree(folder)
    assert sunformer.sweep(None, tmp_path / "s") == first
    assert len(trained) == 2
    with pytest.raises(UserError, match=r"different train\.steps"):
        sunformer.sweep(None, tmp_path / "s", overrides={"train.steps": 20})


def test_a_sweep_goes_on_where_and_as_it_ran(small_config, tmp_path, monkeypatch):
    threads = []

    def train(spec, executor, calls):
        threads.append(executor._slots(calls, 0, 1)[0].cpus)
        spec.workdir.mkdir()
        return 1.0

    pretend_to_train(monkeypatch, train)
    monkeypatch.setattr("sunformer.sweeps.local.core_count", lambda: 8)
    folder = tmp_path / "s"
    sunformer.sweep(small_config(), folder, seeds=2)
    sunformer.sweep(None, folder, seeds=3)
    assert threads == [4, 4, 4]

    write_sweep(folder, dataclasses.replace(read_sweep(folder), executor="slurm"))
    with pytest.raises(UserError, match="this sweep ran on slurm"):
        sunformer.sweep(None, folder)
    assert sunformer.sweep(None, folder, executor="local")["failed"] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"vary": {"model.heads": [2, 3]}}, "with heads=3: model.heads=3 must divide"),
        ({"vary": {"data.path": ["corpus:stdlib", "missing.txt"]}}, "with path=missing.txt"),
        ({"vary": {RATE: [1e-3, 1e-2]}, "optimizer": optax.sgd(1)}, "has no effect"),
        ({"vary": {RATE: [1e-3]}, "overrides": {RATE: 1}}, "both set and varied"),
        ({"vary": {RATE: "1e-3..1"}}, "needs a search"),
        ({"vary": {"train.steps": [10, 20]}, "prune": True}, "step by step"),
        ({"overrides": {"train.best_metric": "f1"}}, "not a metric of this run"),
        ({"seeds": 20_000}, "the limit is 10,000"),
        ({"optimiser": 1}, "no argument optimiser"),
    ],
)
def test_a_mistake_is_refused_before_any_run(arguments, message, small_config, tmp_path, trained):
    with pytest.raises(UserError, match=message):
        sunformer.sweep(small_config(), tmp_path / "sweep", **arguments)
    assert trained == []
    assert not (tmp_path / "sweep").exists()


def test_a_users_report_is_never_replaced(small_config, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(UserError, match="has its own report"):
        sunformer.sweep(small_config(), tmp_path)


@pytest.mark.slow
def test_a_poor_run_is_pruned_and_a_failed_one_stops_no_other(small_config, tmp_path):
    config, rates = small_config(train__eval_every=2), [1e30, 5e-3, 6e-3, 7e-3, 1e-6, 1e-2]
    result = sunformer.sweep(config, tmp_path / "s", vary={RATE: rates}, prune=True)
    states = [x["state"] for x in result["runs"]]
    assert states == ["failed", *["finished"] * 3, "pruned", "finished"]
    assert (result["best"], result["failed"]) == ({RATE: 1e-2}, 1)
    records = read_metrics(tmp_path / "s/learning_rate=1e-06,seed=0")
    assert records[-1]["step"] < 5
    assert result["runs"][4]["result"] == records[2]["val_loss"]


def test_an_interrupted_search_makes_the_choices_of_an_unbroken_one(
    small_config, tmp_path, monkeypatch
):
    calls = []

    def train(spec, *_):
        calls.append(spec.workdir.name)
        if len(calls) == 30:
            raise KeyboardInterrupt
        (spec.workdir / "checkpoints/10").mkdir(parents=True)
        return abs(spec.config.optimizer.learning_rate - 0.01)

    pretend_to_train(monkeypatch, train)
    arguments = {"vary": {RATE: "1e-4..1"}, "trials": 16}
    sunformer.sweep(small_config(), tmp_path / "a", **arguments)
    with pytest.raises(KeyboardInterrupt):
        sunformer.sweep(small_config(), tmp_path / "b", **arguments)
    sunformer.sweep(None, tmp_path / "b")
    assert read_sweep(tmp_path / "a").trials == read_sweep(tmp_path / "b").trials
    assert len(calls) == 2 * 16 + 1

    stored = json.loads((tmp_path / "b/sweep.json").read_text())
    stored["plan"]["base"]["train"]["objective"] = "a_strangers_module:loss"
    (tmp_path / "b/sweep.json").write_text(json.dumps(stored))
    with pytest.raises(UserError, match="if you trust that"):
        sunformer.sweep(None, tmp_path / "b")


@pytest.mark.slow
@pytest.mark.full
def test_the_documented_sweep(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run("docs/sweeps.md", "From Python")["result"]["best"] == {"model.width": 64}
