import contextlib
import csv
import json
import os
import subprocess
import sys
import time

import pytest

from experiments import claims, publish
from experiments import lab as lab_module
from experiments.findings import Finding, dots, gain, spread, within
from experiments.lab import Lab, run_parts
from experiments.trials import by_tokens, config_of, values
from sunformer import UserError
from sunformer.config.files import to_json
from tests.docs.test_examples import ROOT, example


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
        ([1.2, 1.25, 1.3], "held"),
        ([1.2], "untested"),
        ([0.7], "untested"),
        ([1.01], "untested"),
        ([1.1, 1.2, 1.6], "unclear"),
        ([0.4, 0.8, 0.9], "unclear"),
        ([1.01, 1.03], "tied"),
        ([0.7, 0.75, 0.8], "failed"),
        ([2, float("nan")], "no result"),
    ],
)
def test_verdicts(samples, verdict):
    assert gain("", "", samples, 1, 0.05).verdict == verdict


def test_one_seed_gives_no_verdict_but_a_count_does():
    assert claims.DECAY.judge([0.02], other="none").verdict == "untested"
    assert claims.DECAY.judge([0.02, 0.001], other="none").verdict == "unclear"
    assert claims.ACCURACY.judge([0.001]).verdict == "untested"
    assert claims.ACCURACY.judge([0.1]).verdict == "failed"  # whatever more seeds would give
    assert claims.STATE.judge(2.0).verdict == "held"
    assert claims.EXACT.judge(1e-7).verdict == "held"


def test_a_lower_loss_is_a_gain_past_the_margin():
    verdicts = [claims.SCALING.judge([x, x]).verdict for x in (0.01, 0.004, -0.01)]
    assert verdicts == ["held", "tied", "failed"]


def test_a_limit_binds_on_both_sides_and_on_every_sample():
    cases = [-0.01, 0.01], [0, 0.02], [-0.02, 0]
    assert [within("", "", x, 0.01).verdict for x in cases] == ["held", "failed", "failed"]


def test_the_page_stands_alone_and_keeps_text_as_text(tmp_path):
    finding = Finding(
        "<b>", "<q>", [within("<i>", "", [float("nan")], 1)], {"table": [{"<u>": "<s>"}]}
    )
    finding.plot("a plot")
    html = Lab(tmp_path).publish("mine", finding).read_text(encoding="utf-8")
    assert not any(tag in html for tag in ("<b>", "<i>", "<u>", "<s>", "<q>", "://"))
    assert html.index('class="failed"') < html.index('src="data:image/png;base64,')


def claiming(text):
    return Finding(text, claims=[gain(f"{text} wins", "", [2], exact=True)], results=text)


def test_a_report_grows_and_lists_a_users_claims_apart(tmp_path):
    mine = claiming("Mine")
    mine.plot("a plot")
    assert "thesis" not in Lab(tmp_path, "toy").publish("mine", mine).read_text(encoding="utf-8")
    for name, text in (("cost", "Stale"), ("fusion", "Fusion"), ("cost", "Cost")):
        page = Lab(tmp_path, "full").publish(name, claiming(text), thesis=True)

    stored = json.loads((tmp_path / "results.json").read_text())
    assert stored["results"] == {"mine": "Mine", "fusion": "Fusion", "cost": "Cost"}
    assert [x["claim"] for x in stored["claims"]] == ["Fusion wins", "Cost wins"]
    assert [x["about"]["size"] for x in stored["sections"].values()] == ["full", "full", "toy"]
    html = page.read_text(encoding="utf-8")
    assert html.index("Cost wins") < html.index("Other claims") < html.index("Mine wins")
    assert ("Stale" in html, "data:image/png" in html) == (False, True)


def test_a_section_has_intervals_settings_and_files_for_a_paper(tmp_path):
    config = to_json(config_of({"model.width": 48}))
    runs = [
        {"seed": n, "loss": 1 + n, "curve": [[64, 5], [128, 1 + n]], "config": config}
        | {"parts": ["policy"]}
        for n in range(3)
    ]
    case = {"settings": {"model.width": 48}, "kind": "=L2"}
    finding = Finding("Mine", results=[{"function": "train", "case": case, "result": runs}] * 2)
    finding.claims.append(gain("It wins", "speed", [1, 2, 3]))
    finding.parts["Means"] = [{"name": "=$\\x$", "loss": spread(values(runs), ".2f")}]
    finding.parts["By tokens"] = by_tokens({"$\\x$": runs})
    (axes,) = finding.plot("Seeds")
    dots(axes, "$\\x$", {"$\\x$": values(runs), "one": [1]})
    assert axes.lines[1].get_xdata() == pytest.approx([-0.484, 4.484], abs=1e-3)
    assert finding.parts["By tokens"].axes[0].lines[0].get_xydata().tolist() == [[64, 5], [128, 2]]

    Lab(tmp_path, "toy").publish("../mine", finding)
    page = Lab(tmp_path, "toy").publish("other", claiming("Other")).read_text(encoding="utf-8")
    assert (page.count("2.00 ±1.00\n[-0.48 to 4.48]"), "optimizer.beta2" in page) == (2, True)
    folder = tmp_path / "report_paper/mine"
    assert {x.name for x in folder.glob("seeds.*")} == {"seeds.svg", "seeds.pdf"}
    header, row = csv.reader((folder / "means.csv").read_text().splitlines())
    assert (header[1], row[:2], row[-1]) == ("loss, mean", ["'=$\\x$", "2.0"], "3")
    settings = dict(csv.reader((folder / "settings.csv").read_text().splitlines()))
    stated = {"size": "toy", "case.kind": "'=L2", "model.width": "48"}
    assert settings.items() >= (stated | {"precision.policy": "the case's, in code"}).items()
    assert (folder / "runs.csv").read_text().split() == ["seed,loss", "0,1", "1,2", "2,3"]

    Lab(tmp_path, "toy").publish("../mine", claiming("Mine"))
    assert {x.name for x in folder.glob("[a-z]*")} == {"claims.csv", "settings.csv"}


def test_parts_add_to_a_benchmarks_report(tmp_path):
    parts = {"a": lambda: claiming("A"), "b": lambda: claiming("B")}
    for name in parts:
        run_parts([name], f"{tmp_path}/out", **parts)
    assert json.loads((tmp_path / "out.json").read_text())["results"] == {"a": "A", "b": "B"}
    assert "## A" in (tmp_path / "out.md").read_text(encoding="utf-8")
    with pytest.raises(SystemExit, match="no 'c'; use --parts with some of a, b"):
        run_parts(["a", "c"], f"{tmp_path}/out", **parts)


def test_a_file_that_cannot_be_added_to_is_never_overwritten(tmp_path):
    for text in ("{", "[]", '{"format_version": 9, "results": {}}'):
        (tmp_path / "results.json").write_text(text)
        with pytest.raises(UserError, match=r"results\.json: .*move it"):
            Lab(tmp_path)
    (tmp_path / "results.json").write_text(first_format := '{"results": {"fusion": []}}')
    Lab(tmp_path).publish("mine", claiming("Mine"))
    assert (tmp_path / "results.old.json").read_text() == first_format


@pytest.mark.parametrize("page", publish.PAGES, ids=lambda x: x.name)
def test_the_docs_show_the_stored_results(page):
    text = page.read_text(encoding="utf-8")
    assert publish.filled(text, publish.stored_sections()) == text


def test_only_the_full_form_is_published(tmp_path):
    finding = claiming("Fusion")
    finding.parts["Times"] = [{"ms": 3}]
    finding.plot("a plot")
    Lab(tmp_path / "reproduce", "quick").publish("fusion", finding, thesis=True)
    with pytest.raises(UserError, match="fusion is not from the full form"):
        publish.store(tmp_path / "reproduce/results.json", tmp_path)
    Lab(tmp_path / "reproduce", "full").publish("fusion", finding, thesis=True)
    publish.store(tmp_path / "reproduce/results.json", tmp_path)

    def block(name):
        page = f"<!-- results: {name} -->\nstale\n<!-- end -->\n"
        return publish.filled(page, publish.stored_sections(tmp_path)).splitlines()[1:-1]

    assert block("verdicts")[2:] == ["| Fusion wins |  | 2.00 | held |"]
    assert block("reproduce.fusion: Times") == ["| ms |", "| --- |", "| 3 |"]
    with pytest.raises(UserError, match="Speeds, which is not stored"):
        block("reproduce.fusion: Speeds")


SCRIPT = """
import time
from experiments.lab import Lab

print("started")
lab, factor = Lab(folder, "toy"), 2

def scaled(x):
    return factor * x * lab.seeds

def measure(x):
    import jax
    return scaled(x), jax.device_count(), time.time_ns()

print(*lab.sweep(measure, [{"x": 5}], devices=3)[0])
factor = 3
print(*lab.sweep(measure, [{"x": 5}], devices=3)[0])
"""


@pytest.mark.processes
def test_a_script_needs_no_main_guard_and_no_file(tmp_path):
    pytest.importorskip("cloudpickle")
    text = f"folder = {str(tmp_path)!r}{SCRIPT}"
    (tmp_path / "script.py").write_text(text)

    def run(*arguments):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
        return subprocess.check_output([sys.executable, *arguments], env=environment, text=True)

    lines = run(tmp_path / "script.py").splitlines()
    assert [x.split()[:2] for x in lines] == [["started"], ["10", "3"], ["15", "3"]]
    assert run("-c", f"\n\n{text}").splitlines() == lines  # the same times, so they were kept


def reproduce(out, name, prelude=""):
    script = f"{prelude}\nfrom experiments import reproduce; reproduce.app.run(reproduce.main)"
    flags = "--size=toy", f"--only={name}", f"--out={out}"
    subprocess.run([sys.executable, "-c", script, *flags], cwd=ROOT, check=True)
    stored = json.loads((out / "results.json").read_text())
    assert stored["results"][name]
    assert stored["commit"] in (out / "report.html").read_text(encoding="utf-8")
    return stored


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "fusion",
        "precision",
        "cost",
        *(pytest.param(x, marks=pytest.mark.full) for x in ("optimizer", "together", "scale")),
        *(pytest.param(x, marks=pytest.mark.full) for x in ("recipe", "recipe_large")),
    ],
)
def test_each_ablation_runs_at_toy_size(name, tmp_path):
    assert bool(reproduce(tmp_path, name)["claims"]) == (name not in ("cost", "scale"))


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.full
def test_the_ablation_on_real_checkpoints_runs_at_toy_size(public_data, on_the_hub, tmp_path):
    on_the_hub("google/flan-t5-small"), public_data("wikitext-2-raw/valid.txt")
    assert len(reproduce(tmp_path, "pretrained")["claims"]) == 3


@pytest.mark.slow
def test_the_documented_ablation_runs(tmp_path):
    (tmp_path / "warmup.py").write_text(example("docs/experiments.md", "Adding an ablation"))
    prelude = f"from experiments import ablations; ablations.__path__.append({str(tmp_path)!r})"
    stored = reproduce(tmp_path, "warmup", prelude)
    assert stored["results"]["warmup"][0]["result"][0]["config"]["optimizer"]["warmup_steps"] == 0
    assert (stored["claims"], len(stored["sections"]["warmup"]["claims"])) == ([], 1)


@pytest.mark.slow
def test_the_documented_notebook_runs(tmp_path):
    pytest.importorskip("cloudpickle")
    code = example("docs/experiments.md", "From a notebook or a script").replace("quick", "toy")
    code = code.replace('"results/rates"', repr(str(tmp_path)))
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
    slow, fast = json.loads((tmp_path / "results.json").read_text())["results"]["rates"]
    assert fast["result"] < slow["result"]
