import gzip
import hashlib

import pytest

from sunformer.config.fields import DataConfig
from sunformer.data import corpora
from sunformer.data.sources import open_source
from sunformer.errors import UserError

TEXT = "Grüße, 世界 🌍\nsecond line\n"


def read_text(path, field):
    return "".join(open_source(DataConfig(path), field).text())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(tmp_path, encoding, newline):
    path = tmp_path / "größe 1.txt"
    path.write_text(TEXT, encoding=encoding, newline=newline)
    assert read_text(str(path), "data.path") == TEXT
    path.with_suffix(".gz").write_bytes(gzip.compress(path.read_bytes()))
    assert read_text(str(tmp_path / "gr*"), "data.path") == 2 * TEXT


def test_a_folder_is_read_in_order_and_reports_what_it_leaves_out(tmp_path, caplog):
    (tmp_path / "b").mkdir()
    files = {"c.md": b"three", "b/x": b"two\n", "a.txt": b"one", ".hidden": b"no", "d.png": b"\0"}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    assert read_text(str(tmp_path), "data.path") == "one\ntwo\nthree"
    assert "d.png" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (b"ok\ncaf\xe9\n", "line 2: not valid UTF-8"),
        (TEXT.encode("utf-16-le"), "NUL bytes"),
        pytest.param(b"ok\n" * 500_000 + b"\xff", "line 500001: not valid", id="late"),
        pytest.param(gzip.compress(b"ok" * 99)[:-9], "damaged gzip", id="cut"),
    ],
)
def test_unusable_files_are_named(tmp_path, content, message):
    path = tmp_path / "bad.txt"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(UserError, match=f"bad.txt.*{message}"):
        read_text(str(path), "data.path")


def test_the_standard_library_is_a_corpus():
    assert "\ndef namedtuple(" not in (text := read_text("corpus:stdlib", "data.path"))
    assert "\nclass ArgumentParser(" in text
    with pytest.raises(UserError, match="corpus:tinyshakespeare"):
        read_text("corpus:other", "data.path")


@pytest.fixture
def origin(tmp_path, monkeypatch):
    """The file that corpus:mock downloads."""
    path = tmp_path / "origin.txt"
    path.write_bytes(b"to be")
    download = corpora.Download(
        "mock/input.txt", path.as_uri(), hashlib.sha256(b"to be").hexdigest()
    )
    monkeypatch.setitem(corpora.DOWNLOADS, "mock", download)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("SUNFORMER_DATA", str(tmp_path / "own"))
    return path


def test_a_corpus_is_downloaded_once(origin):
    assert read_text("corpus:mock", "data.path") == "to be"
    origin.unlink()
    assert read_text("corpus:mock", "data.path") == "to be"


def test_a_wrong_download_is_refused_and_not_kept(origin, tmp_path):
    origin.write_bytes(b"not to be")
    with pytest.raises(UserError, match="wrong sha256"):
        read_text("corpus:mock", "data.path")
    assert not list(tmp_path.glob("cache/**/*.txt"))


def test_with_no_network_the_data_folder_serves(origin, tmp_path):
    content = origin.read_bytes()
    origin.unlink()
    with pytest.raises(UserError, match=r"could not download.*SUNFORMER_DATA"):
        read_text("corpus:mock", "data.path")
    (tmp_path / "own/mock").mkdir(parents=True)
    (tmp_path / "own/mock/input.txt").write_bytes(content)
    assert read_text("corpus:mock", "data.path") == "to be"
