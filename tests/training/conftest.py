import shutil
from pathlib import Path

import pytest


@pytest.fixture
def version2(tmp_path, monkeypatch):
    """A finished run of two processes, with its text in the working folder.

    Its data.path leads there only on Linux, so pass --config.data.path=squares.csv.
    """
    stored = Path(__file__).with_name("stored")
    shutil.copy(stored / "squares.csv", tmp_path)
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(stored / "version2", tmp_path / "version2")
