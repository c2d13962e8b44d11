"""`make gpu` goes on after a failure, and keeps to its time."""

import sys

from experiments.gpu import run


def test_the_parts_fit_in_25_minutes():
    assert sum(run.SECONDS.values()) < 25 * 60


def test_it_goes_on_after_a_part_that_fails_or_hangs(monkeypatch, tmp_path):
    programs = {"fails": "raise SystemExit(3)", "works": "print('a table')"}
    programs["hangs"] = "import time; time.sleep(600)"
    monkeypatch.setattr(run, "SECONDS", {"hangs": 0, "fails": 300, "works": 300})
    monkeypatch.setattr(run, "commands", lambda x, *_: [[sys.executable, "-Sc", programs[x]]])
    assert run.run_in_turn(list(run.SECONDS), tmp_path, toy=False) == {
        "hangs": "FAILED: out of time",
        "fails": "FAILED with status 3",
        "works": "done",
    }
    assert "a table" in (tmp_path / "log.txt").read_text()
