import html.parser
import json
from pathlib import Path

import numpy as np
import pytest

from sunformer.cluster.detector import Fault, Kind
from sunformer.cluster.links import Links
from sunformer.cluster.planning import plan
from sunformer.cluster.records import Attempt, Status, Step
from sunformer.jobs.train import train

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
    """Three ranks, of which the second is slow. A step takes a second."""
    attempt = Attempt.begin(workdir, started)
    for rank, compute in enumerate((0.25, 0.75, 0.25)):
        attempt.add_steps(rank, [Step(n, 0, compute, 0.75 - compute, 0.25) for n in steps])
        attempt.write_status(rank, Status(host=HOSTILE, time=ended, paused={"saving": 5}))
    return attempt


def test_a_run_with_faults_and_hostile_names(command, tmp_path):
    workdir = tmp_path / HOSTILE
    first = attempt_with(workdir, 0, 40, range(1, 31))
    fault = Fault(Kind.DEAD, 31, HOSTILE, (1,))
    first.log_event("fault", **vars(fault), place=HOSTILE, output=[HOSTILE], time=50)
    first.log_event("left out", place=HOSTILE, faults=2, time=50)
    second = attempt_with(workdir, 1000, 1050, range(11, 41))
    bandwidth = np.array([[0, 1e6, 1e9], [1e9, 0, 1e9], [1e9, 1e9, 0]])
    plan(Links(np.zeros((3, 3)), bandwidth), (1, 3), 1e6, one_way=True).save(second)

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


def test_a_single_process(command, small_config, tmp_path):
    train(small_config(precision__policy="float16"), tmp_path / "run")
    results = command("report", tmp_path / "run", f"--out={tmp_path}/page.html")
    assert 0 < results["goodput"] < 1
    assert results["communication_share"] is None
    page = Page(tmp_path / "page.html")
    assert page.images.keys() == {"Loss", "Loss scales by layer", "Time by rank"}
    assert "peak host MB" in page.text


def test_a_run_from_before_there_were_records(command, tmp_path):
    stored = Path(__file__).parents[1] / "training/stored/version1"
    assert command("report", stored, f"--out={tmp_path}/page.html")["goodput"] is None
    loss = json.loads((stored / "summary.json").read_text())["val_loss"]
    assert f"{loss:.4f}" in Page(tmp_path / "page.html").text
