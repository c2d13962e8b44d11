"""Tables and line-aligned files, as `sunformer data` reports them."""

import gzip
import hashlib
import json
import tracemalloc

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

from sunformer import files
from sunformer.config.fields import DataConfig
from sunformer.data.readers import Notes
from sunformer.data.records import read_records
from sunformer.data.sources import open_source
from sunformer.errors import UserError
from sunformer.jobs.prepare import prepare

ROWS = [("fine, really", "good"), ("text", "bad"), ("2", "good")]


@pytest.fixture
def save(tmp_path):
    def write(name, content):
        (path := tmp_path / name).write_bytes(content.encode())
        return str(path)

    return write


def records(path, **settings):
    return list(read_records(open_source(DataConfig(str(path), **settings)), Notes()))


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def digest(*texts):
    """Of records in the byte tokenizer's tokens, each between its start and its end."""
    tokens = (token for text in texts for token in (257, *text.encode(), 258))
    return hashlib.sha256(b"".join(x.to_bytes(2, "little") for x in tokens)).hexdigest()


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r\r\n"])
def test_a_stray_cr_does_not_shift_pairs(save, end):
    source = save("a.de", end.join(["ei\rns", "zwei", "drei", ""]))
    target = save("a.en", end.join(["one", "two", "th\rree", ""]))
    pairs = [x[1:3] for x in records(source, target_path=target)]
    assert pairs == [("ei\rns", "one"), ("zwei", "two"), ("drei", "th\rree")]


@pytest.mark.parametrize("last", ["", "\r", "\n"])
def test_lines_may_all_end_with_cr(save, last):
    found = records(save("a.de", "ja\rnein" + last), target_path=save("a.en", "yes\nno\n"))
    assert [x[1:3] for x in found] == [("ja", "yes"), ("nein", "no")]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize("indent", [None, 2])
def test_json_may_be_one_array(save, name, indent):
    content = json.dumps([{"text": a, "label": b} for a, b in ROWS], indent=indent)
    assert [(x.text, x.label) for x in records(save(name, "\ufeff\n" + content))] == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[{"text": "a"},\n{"text": "b"},\n]', "line [23]: not one whole JSON array"),
        ('[{"text": "a"}, 1]', "item 2: must be a JSON object"),
        ('[{"text": "a"}, {"txt": "b"}]', "item 2: there is no column 'text'"),
    ],
)
def test_faults_in_an_array_are_placed(save, content, message):
    with pytest.raises(UserError, match=message):
        records(save("a.json", content))


def test_an_array_is_read_an_item_at_a_time(save, monkeypatch):
    monkeypatch.setattr(files, "_BLOCK", 37)
    texts = [f'{n} ] }} , "' * (n % 9) for n in range(200)]
    content = json.dumps([{"text": x} for x in texts], indent=1)
    assert [x.text for x in records(save("a.json", content))] == texts
    with pytest.raises(UserError, match=r"line 602: .*more follows its end"):
        records(save("b.json", content + "[]"))


def test_an_array_with_an_endless_item_is_refused_in_little_memory(tmp_path):
    with gzip.open(path := tmp_path / "a.json.gz", "wt", compresslevel=1) as file:
        file.writelines(['[{"text": "', *["a" * 2**20] * 160])
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match="not one whole JSON array"):
            records(path)
        assert tracemalloc.get_traced_memory()[1] < 80 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'good,"fine, really"\nbad,text\ngood,2\n'),
        ("a.csv", "\ufeff\ngood;fine, really\r\nbad;text\r\n;\r\ngood;2"),
        ("a.csv", "sep=;\ngood;fine, really\nbad;text\ngood;2"),
        ("a.csv", 'good,"fine, really"\nbad, text\ngood, 2\n'),
        ("a.tsv", "good\tfine, really\nbad\ttext\ngood\t2\n"),
    ],
)
def test_columns_with_no_header_are_numbered(save, name, content):
    found = records(save(name, content), text_column="2", label_column="1")
    assert [(x.text, x.label) for x in found] == ROWS


def test_numbers_in_a_first_row_are_data_unless_they_count_the_columns(save):
    found = records(save("a.csv", "1,fine\n2,poor\n"), text_column="2", label_column="1")
    assert [(x.text, x.label) for x in found] == [("fine", "1"), ("poor", "2")]
    found = records(save("b.csv", ",0,1\n0,fine,good\n"), text_column="0", label_column="1")
    assert [(x.text, x.label) for x in found] == [("fine", "good")]
    found = records(save("c.csv", "id,1,2\n0,hello,bye\n"), text_column="1", target_column="2")
    assert [(x.text, x.target) for x in found] == [("hello", "bye")]


def test_a_model_trained_with_no_header_reads_tables_with_and_without_one(save):
    for content in ("good,fine\n", "text,label\nfine,good\n"):
        source = open_source(DataConfig(save("a.csv", content))).preferring("2", None, "1")
        assert [(x.text, x.label) for x in read_records(source, Notes())] == [("fine", "good")]


def test_parquet_columns_that_are_not_used_are_not_read(tmp_path):
    times = pyarrow.array([1_700_000_000_123_456_789], pyarrow.timestamp("ns"))
    never = pyarrow.array([2**31 - 1], pyarrow.date32())
    pair = pyarrow.StructArray.from_arrays([pyarrow.array(["yes"]), times], ["en", "at"])
    table = pyarrow.table({"text": ["ja"], "at": times, "until": never, "pair": pair})
    parquet.write_table(table, path := tmp_path / "a.parquet")
    assert [x[1:3] for x in records(path, target_column="pair.en")] == [("ja", "yes")]
    assert records(path, label_column="at")[0].label == "2023-11-14 22:13:20.123456789"


ALPACA = [
    {"instruction": "Add {input}", "input": "1 1", "output": "2"},
    {"instruction": "Greet", "input": None, "output": "Hi"},
]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--template={instruction}\n{input}\n"], ["Add {input}\n1 1\n2", "Greet\n\nHi"]),
        (
            ["--template={text}|{Input}|", "--text_column=instruction", "--target_column=output"],
            ["Add {input}|1 1|2", "Greet||Hi"],
        ),
        (
            ['--template={{text}} {"a": 1} {x} {} {', "--text_column=output"],
            ['{2} {"a": 1} {x} {} {', '{Hi} {"a": 1} {x} {} {'],
        ),
    ],
)
def test_a_template_names_columns(command, save, flags, expected):
    found = command("data", save("a.jsonl", as_lines(ALPACA)), *flags)
    assert found["sha256"] == digest(*expected)


def test_a_template_never_gives_away_the_answer(command, save):
    path = save("a.csv", "text,label\nfine,good\n")
    assert command("data", path, "--template={text} {label}")["tokens"] == 1 + len("fine {label}")
    path = save("b.csv", "text,target\nja,yes\n")
    assert command("data", path, "--template={text}{target}")["sha256"] == digest("ja{target}yes")


def test_a_templates_column_must_exist(small_config, save):
    template = {"data__template": "{instrution} {input}"}
    with pytest.raises(UserError, match="line 1: there is no column 'instrution'"):
        prepare(small_config(data__path=save("a.jsonl", as_lines(ALPACA)), **template))
    with pytest.raises(UserError, match="is plain text, and has no columns"):
        prepare(small_config(**template))


def test_a_templates_columns_add_to_the_alphabet(small_config, save):
    path = save("a.csv", "text,lang\na,é\nb,é\n")
    config = small_config(data__path=path, data__template="{lang}{text}", data__tokenizer="char")
    data = prepare(config).dataset
    assert data.tokenizer.decode(data.train.opening(2)) == "é"


@pytest.fixture
def classifier(small_config, save):
    def make(labels, held_out=None, **changes):
        def table(name, labels):
            return save(name, "text,label\n" + "".join(f"t{n},{x}\n" for n, x in enumerate(labels)))

        paths = {"data__path": table("a.csv", 2 * labels)}
        paths |= {"data__validation_path": table("b.csv", held_out)} if held_out else {}
        return prepare(small_config(model__family="bert", **paths, **changes))

    return make


@pytest.mark.parametrize(
    "spellings",
    [["Good", "good", "good."], ["café", "cafe\u0301"], ["ok", "ｏｋ"], ["not spam", "not_spam"]],
)
def test_spellings_of_a_label_are_one_class(classifier, spellings):
    job = classifier([spellings[0], *spellings, "bad"], [spellings[-1], "bad"])
    labels = job.architecture.labels
    assert sorted(labels) == sorted([spellings[0], "bad"])
    assert np.sum(job.dataset.train.labels == labels.index("bad")) == 2
    assert sorted(job.dataset.validation.labels) == [0, 1]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["good", "bad", "N/A"], "2 records have the label 'N/A'"),
        (["eng", "nan"], "the label 'nan'"),
        (["good", "bad", "?"], r"the label '\?'"),
        (["0", "1", "2", "-1"], "the label '-1'"),
        (["a", "A", "b"], "'A', 'a' may be one class or several"),
    ],
)
def test_a_doubtful_label_is_a_class_only_if_the_user_says_so(classifier, labels, message):
    with pytest.raises(UserError, match=f"{message}.*data.exact_labels"):
        classifier(labels)
    assert sorted(classifier(labels, data__exact_labels=True).architecture.labels) == sorted(labels)


@pytest.mark.parametrize(
    "labels", [["1", "-1", "C", "C++", "A+", "A-", "?", "!"], ["-1", "0", "1"]]
)
def test_signs_tell_labels_apart(classifier, labels):
    assert sorted(classifier(labels).architecture.labels) == sorted(labels)


@pytest.mark.parametrize("missing", ["NaN", "<NA>", "#N/A"])
def test_nan_is_a_missing_label(classifier, missing):
    with pytest.raises(UserError, match="line 4: there is no label"):
        classifier(["good", "bad", missing])


def test_a_label_only_in_validation_is_named(classifier, caplog):
    classifier(["good", "bad"], ["good", "odd"])
    assert "only in the validation data, so they cannot be learned: 'odd'" in caplog.text
