import html.parser
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from sunformer.analysis.plots import curves_figure
from sunformer.analysis.run_settings import differing
from sunformer.checkpoints.provenance import FILE, record_start
from sunformer.checkpoints.workdir import read_settings, write_json
from sunformer.cluster.detector import Fault, Kind
from sunformer.cluster.links import Links
from sunformer.cluster.planning import plan
from sunformer.cluster.records import Attempt, Status, Step
from sunformer.config.files import flatten
from sunformer.jobs.train import train

STORED = Path(__file__).parents[1] / "training/stored"
HOSTILE = "<img src=x onerror=alert(1)>{{7*7}}$\\x$"


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.text, self.tags, self.images = "", set(), {}
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            self.images[dict(attributes).get("alt")] = dict(attributes)["src"]

    def handle_data(self, data):
        self.text += data


def attempt_with(workdir, started, ended, steps):
    """Records three ranks, of which the second is a straggler. A step takes a second."""
    attempt = Attempt.begin(workdir, started)
    for rank, compute in enumerate((0.25, 0.75, 0.25)):
        attempt.add_steps(rank, [Step(n, 0, compute, 0.75 - compute, 0.25) for n in steps])
        attempt.write_status(rank, Status(host=HOSTILE, time=ended, paused={"saving": 5}))
    return attempt


@pytest.mark.parametrize(("transfer", "is_advised"), [(1.5, True), (0.05, False)])
def test_local_steps_are_advised_with_their_gain(command, tmp_path, transfer, is_advised):
    attempt = Attempt.begin(tmp_path, 0)
    for rank in range(2):
        attempt.add_steps(rank, [Step(n, 0, 0.5, 0, transfer) for n in range(1, 9)])
        attempt.write_status(rank, Status(time=20))
    text = Page(command("report", tmp_path)["report"]).text
    assert ("optimizer.local_steps" in text) == is_advised
    assert ("predicted to be 4.0 times as fast" in text) == is_advised


def test_a_run_with_faults_and_hostile_names(command, tmp_path):
    workdir = tmp_path / HOSTILE
    first = attempt_with(workdir, 0, 40, range(1, 31))
    fault = Fault(Kind.DEAD, 31, HOSTILE, (1,))
    first.log_event("fault", **vars(fault), place=HOSTILE, output=[HOSTILE], time=50)
    first.log_event("left out", place=HOSTILE, faults=2, time=50)
    second = attempt_with(workdir, 1000, 1050, range(11, 41))
    bandwidth = np.array([[0, 1e6, 1e9], [1e9, 0, 1e9], [1e9, 1e9, 0]])
    plan(Links(np.zeros((3, 3)), bandwidth), (1, 3), 1e6, one_way=True).save(second.links)

    results = command("report", workdir)
    assert results["goodput"] == 0.4
    assert results["communication_share"] == pytest.approx(1 - 1.25 / 3)
    page = Page(results["report"])
    assert page.images.keys() == {"Time by rank", "Links"}
    assert all(source.startswith("data:image/png") for source in page.images.values())
    assert not page.tags & {"script", "link", "iframe", "a"}
    for words in (
        f"The run in {workdir}",
        f"After 1 fault, {HOSTILE} was left out",
        "Rank 1 spends 500 ms a step longer in compute",
        "The link from rank 0 to rank 1 is slow. The planned order works round that",
        "20% of the time went on steps that were lost and taken again",
    ):
        assert words in page.text


@pytest.mark.slow
def test_a_single_process(command, small_config, tmp_path):
    train(small_config(precision__policy="float16"), tmp_path / "run")
    results = command("report", tmp_path / "run", f"--out={tmp_path}/page.html")
    assert 0 < results["goodput"] < 1
    assert results["communication_share"] is None
    page = Page(tmp_path / "page.html")
    others = {f"{x} by step" for x in ("grad_norm", "perplexity", "skipped_steps", "learning_rate")}
    assert page.images.keys() == {"Loss", "Loss scales by layer", "Time by rank", *others}
    assert "peak host MB" in page.text


def test_a_run_from_before_there_were_records(command, tmp_path):
    stored = STORED / "version1"
    assert command("report", stored, f"--out={tmp_path}/page.html")["goodput"] is None
    loss = json.loads((stored / "summary.json").read_text())["val_loss"]
    assert f"{loss:.4f}" in Page(tmp_path / "page.html").text


def logged_run(workdir, losses, settings=None, **more):
    """Writes a run whose steps take 2 seconds, of which every tenth is logged."""
    workdir.mkdir(parents=True)
    (workdir / ".lock").touch()
    write_json(workdir / "config.json", {"model": {}} | (settings or {}))
    records = [{"step": 0, "val_loss": 5.0}] + [
        {"step": 10 * n, "seconds": 20.0 * n, "loss": x and x + 1, "mean_loss": x, "val_loss": x}
        | more
        for n, x in enumerate(losses, start=1)
    ]
    (workdir / "metrics.jsonl").write_text("".join(json.dumps(x) + "\n" for x in records))
    return workdir


@pytest.fixture
def figures(monkeypatch):
    """Collects the figures that a page draws, by their description."""
    drawn, save = {}, Figure.savefig

    def keep(figure, *arguments, **options):
        drawn[figure.get_label()] = figure
        save(figure, *arguments, **options)

    monkeypatch.setattr(Figure, "savefig", keep)
    return drawn


def curves(figure):
    labels = [text.get_text() for text in figure.legends[0].get_texts()]
    return {k: x.get_xydata().tolist() for k, x in zip(labels, figure.axes[0].lines, strict=True)}


def test_runs_are_compared(command, figures, tmp_path):
    odd = {"data": {"path": HOSTILE}, "optimizer": {"learning_rate": 9.0}}
    runs = [
        logged_run(tmp_path / "a/run", [4.0, 3.0], learning_rate=0.1, grad_norm=1.0),
        logged_run(tmp_path / "b/run", [6.0, 1e30, None], odd, learning_rate=None, grad_norm=None),
        logged_run(tmp_path / "_$\\x$<b>漢", [], {"model": {"module": "my:Net", "width": 1}}),
    ]
    write_json(runs[0] / "summary.json", {"steps": 20, "mfu": None})
    record_start(runs[0], 0)
    (runs[1] / FILE).write_text((runs[0] / FILE).read_text().replace('"jax": "', '"jax": "<i>'))

    results = command("report", *runs, runs[0])
    assert results["report"] == str(runs[0] / "comparison.html")
    assert [(x["state"], x["steps"], x["seconds"], x["val_loss"]) for x in results["runs"]] == [
        ("finished", 20, 40, 3),
        ("diverged", 30, 60, None),
        ("unfinished", 0, 0, 5),
    ]
    assert results["runs"][1]["settings"].items() >= flatten(odd).items()
    page = Page(results["report"])
    assert not page.tags & {"script", "b", "i"}
    assert page.images.keys() == figures.keys()
    assert len(figures) == 6
    for words in (HOSTILE, "3. _$\\x$<b>漢", "optimizer.learning_rate", "versions.jax"):
        assert words in page.text
    for words in ("model.width", "train.seed", "versions.flax", "worked out", "is unknown"):
        assert words not in page.text

    assert curves(figures["training loss by step"])["1. a/run"] == [[10, 4], [20, 3]]
    by_time = figures["validation loss by seconds of training"]
    assert list(curves(by_time)) == ["1. a/run", "2. b/run", "3. _$\\x$<b>?"]
    assert curves(by_time)["1. a/run"] == [[0, 5], [20, 4], [40, 3]]
    assert by_time.axes[0].get_ylim()[1] == 1.25 * 6
    assert curves(figures["learning rate by step"]) == {"1. a/run": [[10, 0.1], [20, 0.1]]}


def test_runs_of_earlier_releases_are_compared(command, tmp_path):
    bare = shutil.copytree(STORED / "version2", tmp_path / "bare", ignore=lambda *_: ["cluster"])
    results = command("report", bare, STORED / "version1", STORED / "version2")
    lines = (STORED / "version2/cluster/2/rank0.jsonl").read_text().splitlines()
    recorded = sum(Step(**json.loads(line)).seconds for line in lines)
    seconds = [run["seconds"] for run in results["runs"]]
    assert seconds == pytest.approx([None, 20 * 8 * 8 / 1860.875, recorded])
    text = Page(results["report"]).text
    assert "no curve by time is drawn: 1. bare" in text
    assert "from other records: 2. version1; 3. version2" in text


def test_policy_files_differ_by_their_content(tmp_path):
    other = shutil.copytree(STORED / "version2", tmp_path / "other")
    write_json(other / "policy.json", {"format_version": 1, "preset": "bfloat16"})
    assert differing([read_settings(other), read_settings(STORED / "version2")]) == [
        "precision.policy"
    ]


def test_forty_runs_each_look_different():
    figure = curves_figure({f"run {n}": {1: n, 2: 0} for n in range(40)}, "step", "loss")
    assert len({(to_hex(x.get_color()), x.get_linestyle()) for x in figure.axes[0].lines}) == 40
    assert list(curves(figure)) == [str(n + 1) for n in range(40)]
