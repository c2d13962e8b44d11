import contextlib
import json
import subprocess
import sys
import time

import pytest

from experiments import lab as lab_module
from experiments.lab import Finding, Lab, gain, within
from experiments.report import page
from tests.docs.test_examples import ROOT, example
from tests.models.test_real_weights import on_the_hub


def stamp(number):
    return number, time.time_ns()


@pytest.mark.processes
def test_results_are_reused_only_for_the_same_case_and_code(tmp_path, monkeypatch):
    with contextlib.closing(Lab(tmp_path, "toy")) as lab:
        (first,) = lab.sweep(stamp, [{"number": 1}], timed=True)
        other, again = lab.sweep(stamp, [{"number": 2}, {"number": 1}], timed=True)
        monkeypatch.setattr(lab_module, "code_digest", lambda: "changed")
        (changed,) = lab.sweep(stamp, [{"number": 1}], timed=True)
    assert (again, other[0], changed[0]) == (first, 2, 1)
    assert changed != first


@pytest.mark.parametrize(
    ("samples", "verdict"),
    [
        ([1.2, 1.3], "held"),
        ([0.9, 1.6], "tied"),
        ([1.01, 1.03], "tied"),
        ([0.7, 0.8], "failed"),
        ([2, float("nan")], "no result"),
    ],
)
def test_verdicts(samples, verdict):
    assert gain("", "", samples, 1, 0.05).verdict == verdict


def test_a_limit_binds_from_above_and_on_every_sample():
    assert within("", "", [-0.5, 0.01], 0.01).verdict == "held"
    assert within("", "", [-0.5, 0.02], 0.01).verdict == "failed"


def test_the_page_stands_alone_and_keeps_text_as_text():
    finding = Finding(
        "<b>", "", [within("<i>", "", [float("nan")], 1)], {"table": [{"<u>": "<s>"}]}
    )
    finding.plot("a plot")
    html = page([finding], {"commit": "<q>"})
    assert not any(tag in html for tag in ("<b>", "<i>", "<u>", "<s>", "<q>", "://"))
    assert html.index('class="failed"') < html.index('src="data:image/png;base64,')


def reproduce(out, name, prelude=""):
    script = f"{prelude}\nfrom experiments import reproduce; reproduce.app.run(reproduce.main)"
    flags = "--size=toy", f"--only={name}", f"--out={out}"
    subprocess.run([sys.executable, "-c", script, *flags], cwd=ROOT, check=True)
    stored = json.loads((out / "results.json").read_text())
    assert stored["results"][name]
    assert stored["commit"] in (out / "report.html").read_text(encoding="utf-8")
    return stored


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fusion", "precision", "optimizer", "together", "cost", "scale"])
def test_each_ablation_runs_at_toy_size(name, tmp_path):
    assert bool(reproduce(tmp_path, name)["claims"]) == (name not in ("cost", "scale"))


@pytest.mark.slow
@pytest.mark.hub
def test_the_ablation_on_real_checkpoints_runs_at_toy_size(public_data, tmp_path):
    on_the_hub("google/flan-t5-small"), public_data("wikitext-2-raw/valid.txt")
    assert len(reproduce(tmp_path, "pretrained")["claims"]) == 3


@pytest.mark.slow
def test_the_documented_ablation_runs(tmp_path):
    (tmp_path / "warmup.py").write_text(example("docs/experiments.md", "Adding an ablation"))
    prelude = f"from experiments import ablations; ablations.__path__.append({str(tmp_path)!r})"
    stored = reproduce(tmp_path, "warmup", prelude)
    assert stored["results"]["warmup"][1]["result"][0]["config"]["optimizer"]["warmup_steps"] == 100
