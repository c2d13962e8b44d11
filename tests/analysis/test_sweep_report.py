import csv
import json
import math
import re
import xml.etree.ElementTree

import numpy as np
import pytest
from matplotlib.collections import LineCollection
from scipy import stats

from sunformer.analysis import paper, sweep_report
from sunformer.analysis.intervals import estimate
from sunformer.analysis.plots import curves_figure
from sunformer.checkpoints.provenance import record_start
from sunformer.checkpoints.sweep_file import Sweep, SweepRun, Trial, write_sweep
from sunformer.checkpoints.workdir import write_json
from sunformer.config.fields import Config
from sunformer.config.files import to_json, updated
from sunformer.errors import UserError

RATE, WIDTH, PATH = "optimizer.learning_rate", "model.width", "data.path"
HOSTILE = "=<b>$\\x${{7*7}}漢\ud800"
T_OF_THREE = 4.302653  # Student's 97.5% quantile with two degrees of freedom, from tables


def write_run(workdir, settings, result, tokens=100):
    """Writes a run whose validation loss falls to `result` in two steps of `tokens`."""
    workdir.mkdir(parents=True)
    (workdir / ".lock").touch()
    write_json(workdir / "config.json", to_json(updated(Config(), settings)))
    write_json(workdir / "summary.json", {"steps": 2, "val_loss": result, "parameters": 1234})
    records = [
        {"step": step, "seconds": step / 2, "loss": loss + 1, "val_loss": loss}
        | {"val_f1": {"spam": 1 / loss}}
        | ({"tokens_seen": step * tokens} if tokens else {})
        for step, loss in enumerate([9.0, result + 1, result])
    ]
    (workdir / "metrics.jsonl").write_text("".join(json.dumps(x) + "\n" for x in records))
    return workdir


def make_sweep(folder, trials, metric="loss", tokens=100):
    """`trials` has pairs of settings and seeds. A seed is a result, or a state and a result."""
    folder.mkdir(exist_ok=True)
    made = []
    for number, (settings, seeds) in enumerate(trials):
        made.append(Trial(settings, []))
        for seed, outcome in enumerate(seeds):
            state, result = outcome if isinstance(outcome, tuple) else ("finished", outcome)
            error = HOSTILE if state == "failed" else None
            made[-1].runs.append(SweepRun(f"t{number}s{seed}", seed, state, result, error))
            if result:
                own = settings | {"train.seed": seed}
                write_run(folder / f"t{number}s{seed}", own, result, tokens * (seed + 1))
    varied = list(trials[0][0]) if trials else []
    write_sweep(folder, Sweep({WIDTH: 128}, varied, metric, made, {"prune": True, "base": {}}))
    return folder


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def bars(figure):
    collections = (x for x in figure.axes[0].collections if isinstance(x, LineCollection))
    segments = (x for collection in collections for x in collection.get_segments() if len(x))
    return sorted([x[0, 0], x[0, 1], x[1, 1]] for x in segments)


@pytest.mark.parametrize("count", [2, 3, 30])
def test_the_interval_is_students(count):
    samples = np.random.default_rng(count).normal(size=count)
    expected = stats.ttest_1samp(samples, 0).confidence_interval(0.95)
    assert estimate(samples) == pytest.approx((samples.mean(), *expected, count))


def test_one_seed_has_no_interval_and_a_diverged_one_leaves_no_mean():
    assert (estimate([2.0]).mean, estimate([2.0]).interval()) == (2, "")
    assert all(math.isnan(estimate(x).mean) for x in ([], [1, math.inf], [1, None]))
    assert estimate([1e300, -1e300]).interval() == ""


def test_a_grid_is_grouped_by_seed_and_never_pooled(tmp_path):
    means = {(1e-3, 32): 4, (1e-3, 64): 3, (1e-2, 32): 5, (1e-2, 64): 2}
    trials = [({RATE: r, WIDTH: w}, [x - 0.1, x, x + 0.1]) for (r, w), x in means.items()]
    parts = sweep_report.paper_parts(make_sweep(tmp_path, trials))
    half = T_OF_THREE * 0.1 / math.sqrt(3)
    assert [row["trial"] for row in parts["trials"]] == [4, 2, 1, 3]
    best = [parts["trials"][0][x] for x in ("mean", "95% low", "95% high", "n")]
    assert best == pytest.approx([2, 2 - half, 2 + half, 3])

    by_rate = parts[f"best validation loss by {RATE}"]
    expected = sorted([rate, x - half, x + half] for (rate, _), x in means.items())
    np.testing.assert_allclose(bars(by_rate), expected, rtol=1e-6)
    assert by_rate.axes[0].get_xscale() == "log"
    assert [x.get_text() for x in by_rate.legends[0].get_texts()] == ["32", "64"]
    by_tokens = parts["validation loss by tokens"].axes[0]
    np.testing.assert_allclose(by_tokens.lines[0].get_xydata(), [[0, 9], [200, 3], [400, 2]])
    band = by_tokens.collections[0].get_paths()[0].vertices
    assert band[band[:, 0] == 400, 1].min() == pytest.approx(2 - half)


def test_a_sweep_in_any_state_with_any_text(command, tmp_path):
    trials = [
        ({PATH: "-2+3"}, [0.5, ("failed", None)]),
        ({PATH: HOSTILE}, [3.0, 3.5]),
        ({PATH: "pruned"}, [("pruned", 7.0), ("pruned", 8.0)]),
        ({PATH: "later"}, [("pending", None), ("finished", None)]),
    ]
    folder = make_sweep(tmp_path / "<i>", trials)
    record_start(folder / "t1s0", 0)
    (folder / "t2s1/metrics.jsonl").write_text("damaged\n\n")
    results = command("report", folder / "t1s0/..", f"--paper={tmp_path}/paper")
    assert results["best"] == {PATH: HOSTILE}
    page = (folder / "report.html").read_text(encoding="utf-8")
    assert page == sweep_report.page(folder)
    assert not re.search("<[bi]>|<script", page)
    for words in ("=&lt;b&gt;$\\x${{7*7}}漢", "t2s1/metrics.jsonl, line 1", "1 finished, 1 failed"):
        assert words in page

    rows = read_csv(tmp_path / "paper/trials.csv")
    means = [(row[PATH][:5], row["mean"]) for row in rows]
    assert means == [("'=<b>", "3.25"), ("'-2+3", ""), ("prune", ""), ("later", "")]
    first = read_csv(tmp_path / "paper/runs.csv")[0]
    assert (first["seed"], first["tokens"], first["best validation loss"]) == ("0", "200", "3.0")
    settings = {x["setting"]: x["value"] for x in read_csv(tmp_path / "paper/settings.csv")}
    stated = {"seeds": "[0, 1]", "parameters": "1234", "optimizer.beta2": "0.99"}
    assert settings.items() >= stated.items()
    assert settings.keys() >= {"versions.jax", "machine.processor", "sweep.prune"}
    assert not settings.keys() & {"optimizer.outer_momentum", "checkpoint.keep", "model.experts"}

    figure = tmp_path / "paper/best-validation-loss-by-data-path"
    assert xml.etree.ElementTree.parse(figure.with_suffix(".svg")).getroot().tag.endswith("svg")
    pdf = figure.with_suffix(".pdf").read_bytes()
    assert (pdf[:5], b"/Type3" in pdf, b"/FontFile2" in pdf) == (b"%PDF-", False, True)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("{}/t0s0", "is a sweep; report it alone"),
        ("--out={}/sweep.json", "lists the runs of a sweep"),
        ("--paper={}/sweep.json", "must be a folder"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(
    command, capsys, tmp_path, argument, message
):
    with pytest.raises(SystemExit):
        command("report", make_sweep(tmp_path, [({}, [2.0])]), argument.format(tmp_path))
    assert message in capsys.readouterr().err
    assert not (tmp_path / "report.html").exists()


def test_a_search_with_one_seed_and_a_metric_that_rises(tmp_path):
    rng = np.random.default_rng(0)
    trials = [({RATE: 10 ** rng.uniform(-5, -1), WIDTH: 4 * n}, [n / 2]) for n in range(1, 15)]
    parts = sweep_report.paper_parts(make_sweep(tmp_path, trials, "f1/spam", tokens=0))
    assert [row["trial"] for row in parts["trials"]] == list(range(14, 0, -1))
    assert all(math.isnan(row["95% low"]) for row in parts["trials"] + parts["curves"])
    by_rate = parts[f"best validation f1/spam by {RATE}"]
    assert (bars(by_rate), by_rate.legends) == ([], [])
    points = by_rate.axes[0].lines[0]
    assert (points.get_linestyle(), len(points.get_xdata())) == ("None", 14)
    by_step = parts["validation f1/spam by step"].axes[0]
    assert (len(by_step.lines), len(by_step.collections)) == (10, 0)
    assert by_step.lines[0].get_xydata()[-1].tolist() == [2, 1 / 7]


def test_a_run_that_blew_up_does_not_flatten_the_others(tmp_path):
    trials = [({RATE: 0.1}, [2.0]), ({RATE: 0.2}, [3.0]), ({RATE: 0.3}, [1e30])]
    parts = sweep_report.paper_parts(make_sweep(tmp_path, trials))
    (axes,) = parts[f"best validation loss by {RATE}"].axes
    assert axes.get_ylim() == pytest.approx((1.9, 3.1))
    assert [list(x.get_xdata()) for x in axes.lines if x.get_marker() == "^"] == [[0.3]]
    assert parts["validation loss by tokens"].axes[0].get_ylim()[1] == 1.25 * 9


@pytest.mark.parametrize("trials", [[], [({}, [2.0])], [({WIDTH: 8}, [("pending", None)])]])
def test_a_sweep_with_little_in_it(tmp_path, trials):
    page = sweep_report.page(make_sweep(tmp_path, trials))
    assert "With one seed there is no interval" in page
    assert "95% interval" not in page
    assert (WIDTH in page) == bool(trials)


def test_plain_runs_are_grouped_by_seed_for_a_paper(command, tmp_path):
    runs = [write_run(tmp_path / f"{n}", {"train.seed": n}, 2 + n / 10) for n in range(3)]
    runs.append(write_run(tmp_path / "wide", {WIDTH: 256}, 1.0))
    files = command("report", *runs, f"--paper={tmp_path}/paper")["paper"]
    assert str(tmp_path / "paper/validation-loss-by-tokens.pdf") in files
    assert "1.8516 to 2.3484" in (runs[0] / "comparison.html").read_text(encoding="utf-8")
    (group,) = read_csv(tmp_path / "paper/seeds.csv")
    assert float(group["last validation loss, mean"]) == pytest.approx(2.1)
    last = read_csv(tmp_path / "paper/runs.csv")[-1]
    assert (last[WIDTH], last["val_loss"], last["tokens"]) == ("256", "1.0", "200")
    assert len(read_csv(tmp_path / "paper/metrics.csv")) == 12


def test_only_our_own_files_are_replaced(tmp_path):
    figure = curves_figure({"a": {0: 1}}, "step", "loss")
    rows = [{"@x": -1e-7, "y": "\t=1"}]
    names = paper.write(tmp_path, {"../A b": rows, "a/B": rows, "図": figure, "none": []})
    assert names == ["a-b.csv", "a-b-2.csv", "results.svg", "results.pdf"]
    assert read_csv(tmp_path / "a-b.csv") == [{"'@x": "-1e-07", "y": "'\t=1"}]

    for name in ("results.svg", "runs.csv"):
        (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match=r"runs\.csv is not as sunformer wrote it"):
        paper.write(tmp_path, {"runs": rows})
    assert (tmp_path / "a-b-2.csv").exists()
    paper.write(tmp_path, {"a b": [{"x": 2}]})
    left = {x.name: x.read_text() for x in tmp_path.iterdir() if x.name != paper.MANIFEST}
    assert left == {"a-b.csv": "x\n2\n", "results.svg": "mine", "runs.csv": "mine"}
