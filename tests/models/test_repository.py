from unittest import mock

import huggingface_hub
import pytest
from huggingface_hub.errors import GatedRepoError, RemoteEntryNotFoundError, RepositoryNotFoundError

from sunformer.errors import UserError
from sunformer.models.hub.repository import WEIGHTS, Repository


class Hub:
    """One repository, each of whose files holds the name of its commit."""

    def __init__(self, cache):
        self.cache, self.main, self.files = cache, "first", ["config.json", "vocab.txt", WEIGHTS]
        self.is_online = True

    def list_repo_files(self, name, *, revision):
        if not self.is_online:
            raise ConnectionError("no network")
        return self.files

    def try_to_load_from_cache(self, name, file, revision=None):
        path = self.cache / (revision or "first") / file
        return str(path) if path.exists() else None

    def hf_hub_download(self, name, file):
        if file not in self.files:
            raise RemoteEntryNotFoundError("404", response=mock.Mock())
        return self.snapshot_download(name, allow_patterns=[file]) / file

    def snapshot_download(self, name, *, allow_patterns, revision=None, **_):
        folder = self.cache / (revision or self.main)
        folder.mkdir(exist_ok=True)
        for path in (folder / file for file in self.files):
            if self.is_online and any(map(path.match, allow_patterns)):
                path.write_text(folder.name)
        return folder


@pytest.fixture
def hub(monkeypatch, tmp_path):
    hub = Hub(tmp_path)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hub.hf_hub_download)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub.snapshot_download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", hub.list_repo_files)
    return hub


def test_all_files_come_from_one_commit_when_the_branch_moves(hub):
    repository = Repository("someone/model")
    hub.main = "second"
    assert {repository.find(file).read_text() for file in reversed(hub.files)} == {"first"}
    assert Repository("someone/model").find(WEIGHTS).read_text() == "second"


def test_a_model_that_is_here_needs_no_call(hub, monkeypatch):
    folder = Repository("someone/model").find(WEIGHTS).parent
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", hub.try_to_load_from_cache)
    hub.main = "second"  # which any call would fetch
    assert Repository("someone/model").find(WEIGHTS).read_text() == "first"
    assert not (hub.cache / "second").exists()
    (folder / "vocab.txt").unlink()
    assert Repository("someone/model").find("vocab.txt").read_text() == "second"


def test_a_part_that_was_opened_offline_is_completed_online(hub, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", hub.try_to_load_from_cache)
    hub.files.append("chat_template.jinja")
    hub.hf_hub_download("someone/model", "config.json")
    hub.is_online = False
    assert Repository("someone/model").find("chat_template.jinja") is None
    hub.is_online = True
    assert Repository("someone/model").find("chat_template.jinja")


def test_a_mistyped_workdir_is_not_blamed_on_the_hub(monkeypatch, tmp_path):
    def refuse(*_, **__):
        raise RepositoryNotFoundError("401 Client Error", response=mock.Mock())

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs/mine").mkdir(parents=True)
    for name in ("runs/mnie", str(tmp_path / "runs/mnie")):
        with pytest.raises(
            UserError, match=r"not a folder \(did you mean \S*runs/mine\?\)"
        ) as found:
            Repository(name)
        assert "HF_TOKEN" not in str(found.value)


def test_a_tokenizer_may_be_published_alone(hub):
    hub.files = ["vocab.txt"]
    repository = Repository("someone/tokenizer")
    assert repository.find("vocab.txt").read_text() == "first"
    assert repository.read_json("config.json") == {}


def test_a_gated_model_says_what_to_do(monkeypatch):
    def refuse(*_, **__):
        raise GatedRepoError("401 Client Error.\n\nCannot access gated repo", response=mock.Mock())

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(UserError, match=r"gated model: ask for access .* `hf auth login`"):
        Repository("someone/model")
