import gzip
import io
import json
import re

import pytest

from sunformer.config.fields import DataConfig
from sunformer.data import readers
from sunformer.data.records import read_records
from sunformer.data.sources import open_source
from sunformer.errors import UserError

ROWS = [("Grüße, 世界", "good"), ('two\nlines; "quoted"', "bad"), ("plain", "good")]
CSV = 'text,label\n"Grüße, 世界",good\n"two\nlines; ""quoted""",bad\nplain,good\n'
JSONL = "".join(json.dumps({"text": text, "label": label}) + "\n" for text, label in ROWS)


def with_delimiter(delimiter):
    return re.sub(",(?=label|good|bad)", delimiter, CSV)


@pytest.fixture
def read(tmp_path):
    def run(name, content, **settings):
        (path := tmp_path / name).write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        return list(read_records(open_source(DataConfig(str(path), **settings)), readers.Notes()))

    return run


SAVED = {
    "clean.csv": CSV,
    "größe 1.CSV": CSV.encode("utf-8-sig"),
    "utf16.csv": CSV.replace("\n", "\r\n").encode("utf-16"),
    "zipped.csv.gz": gzip.compress(CSV.encode()),
    "blanks.csv": "\n" + CSV.replace("d\n", "d\n\n,\n"),
    "semicolons.csv": "sep=;\n" + with_delimiter(";"),
    "spaces.csv": with_delimiter(", "),
    "case.csv": CSV.replace("text,label", " Text ,LABEL"),
    "title.csv": 'Reviews, 2024\n"Text",\n\n' + CSV,
    "joined.csv": CSV.replace("plain", "\ufefftext,label\nplain"),
    "other_name.csv": CSV.replace("text", "review"),
    "tabs.tsv": with_delimiter("\t"),
    "tabs.csv": with_delimiter("\t"),
    "clean.jsonl": JSONL,
    "saved.jsonl": JSONL.replace("\n", "\r\n\r\n").replace('"text"', '"Text"').encode("utf-16"),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(read, name):
    assert [(x.text, x.label) for x in read(name, SAVED[name])] == ROWS


def test_parquet_with_nested_columns(read):
    pyarrow, parquet = map(pytest.importorskip, ("pyarrow", "pyarrow.parquet"))
    table = pyarrow.Table.from_pylist([{"pair": {"de": "ja", "en": "yes"}, "label": 1.0}])
    parquet.write_table(table, file := io.BytesIO())
    (record,) = read("a.parquet", file.getvalue(), text_column="pair.de", target_column="pair.en")
    assert record[1:4] == ("ja", "yes", "1")


def test_quotes_are_text_in_a_tsv_file_that_does_not_use_them(read):
    texts = ['"open', "middle", 'closed"', "end"]
    assert [x.text for x in read("a.tsv", "text\tlabel\n" + "\t1\n".join([*texts, ""]))] == texts
    assert read("b.tsv", 'text\tlabel\n"Hi" he said\t1\n')[0].text == '"Hi" he said'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CSV + "one, two,good\n", "line 6: 3 cells under a header of 2"),
        ("a.csv", CSV + "alone\n", "line 6: 1 cells"),
        ("a.csv", CSV + '"open,good\nnext,bad\n', "line 6: a quoted cell is not closed"),
        (
            "a.csv",
            "fine,good\nawful,bad\ntext,bad\n",
            "line 2: no column is known .*'fine', 'good'",
        ),
        ("a.csv", "text,text,label\na,b,c\n", "line 1: there are 2 columns 'text'"),
        ("a.csv", CSV.encode() + b"caf\xe9,good\n", "line 6: not valid UTF-8"),
        ("a.jsonl", JSONL + '{"text": "cut', "line 4: not a whole JSON object"),
        ("a.json", JSONL + '{"txt": "a", "label": 1}', "line 4: there is no column 'text'"),
        ("a.jsonl", JSONL + '{"text": "a", "target": "b"}', "line 4: it has a column 'target'"),
        ("a.csv", "review,source,label\na,b,c", "line 2: no column is known"),
        ("a.jsonl", JSONL + "[1]", "line 4: must be a JSON object"),
        ("a.jsonl", '{"text": "a", "text": "b"}', "line 1: 'text' appears twice"),
        ("a.jsonl", r'{"text": "\ud83d"}', "line 1: .*half of a surrogate pair"),
        ("a.jsonl", '{"messages": [1]}', "line 1: a chat must be a list of"),
        ("a.jsonl", '{"a":' * 70 + "1" + "}" * 70, "line 1: nested deeper than the limit"),
        ("a.jsonl", "[" * 200_000, "line 1: nested deeper than the limit"),
        ("a.jsonl", "\n" + "x" * (readers.MAX_CHARACTERS + 1), "line 2: longer than the limit"),
        ("a.parquet", "text", "(cannot be read as Parquet|needs pyarrow)"),
    ],
    ids=lambda value: repr(value[-20:]),
)
def test_faults_are_named_with_their_line(read, name, content, message):
    with pytest.raises(UserError, match=f"{name},? {message}"):
        read(name, content)


def test_one_column_keeps_an_empty_cell_and_words_that_look_like_a_header(read):
    found = read("a.csv", 'text\nsource; unknown\n""\n\nlast\n')
    assert [x.text for x in found] == ["source; unknown", "", "last"]


def test_a_named_column_must_exist(read):
    with pytest.raises(UserError, match="no column 'body'; the columns are 'text', 'label'"):
        read("a.csv", CSV, text_column="body")


def test_aligned_files_must_match(read, tmp_path):
    (target := tmp_path / "a.en").write_text("yes\n\nno\n\n")
    found = read("a.de", "ja\r\n\r\nnein", target_path=str(target))
    assert [x[1:3] for x in found] == [("ja", "yes"), ("nein", "no")]
    with pytest.raises(UserError, match=r"a\.en, line 2: blank or missing"):
        read("a.de", "ja\nnein\n", target_path=str(target))
