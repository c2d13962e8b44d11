"""Lists of labels, CoNLL and words, as users save them."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from sunformer.config.fields import DataConfig
from sunformer.data.encoding import Encoder
from sunformer.data.readers import Notes
from sunformer.data.records import Record, read_records
from sunformer.data.sources import open_source
from sunformer.data.tokenizers import ByteTokenizer
from sunformer.data.words import entities, words_of
from sunformer.errors import UserError
from sunformer.tasks.multi_label import MultiLabel
from sunformer.tasks.tagging import Tagging, tags_of

SENTENCES = [(("EU", "#", "x y"), ("B-ORG", "O", "O")), (("Hi",), ("O",))]


@pytest.fixture
def records(tmp_path):
    def read(name, content, **settings):
        (tmp_path / name).write_bytes(content.encode())
        return list(
            read_records(open_source(DataConfig(str(tmp_path / name), **settings)), Notes())
        )

    return read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.conll", "#a comment\nEU\tB-ORG\n#\tO\nx y\tO\n\t\nHi\tO\n"),
        ("a.conll", "\ufeff# sent_id = 1\r\nEU\tB-ORG \r\n#\tO\t\r\nx y\tO\r\n\r\n\r\nHi\tO"),
        ("a.iob", "-DOCSTART- -X- O\n\nEU NNP B-ORG\n# # O\nx y\tNN\tO\n\nHi  UH O\n\n"),
        (
            "a.jsonl",
            "\n".join(json.dumps({"id": 1, "tokens": x, "ner_tags": y}) for x, y in SENTENCES),
        ),
    ],
)
def test_words_and_their_tags(records, name, content):
    assert [(x.words, tags_of(x)) for x in records(name, content)] == SENTENCES


def test_tags_go_with_the_words_and_not_with_a_text_beside_them(records):
    rows = [{"text": "a b!", "tokens": ["a", "b"], "ner_tags": [0, 1]}]
    content = json.dumps([*rows, {"text": "", "tokens": [], "ner_tags": []}])
    found = records("a.json", content, label_column="ner_tags")
    assert [(x.words, x.labels) for x in found] == [(("a", "b"), ("0", "1")), ((), ())]


def test_numbered_conll_as_universal_ner_writes_it(records):
    content = "# newdoc id = a\n# sent_id = 1\n1\tEU\tB-ORG\t-\tann\n2-3\tdu\tO\t-\t-\n"
    content += "2\t#\tO\t-\t-\n3\tx y\tO\t-\t-\n\n# text = Hi\n1\tHi\tO\t-\tbob\n"
    assert [(x.words, tags_of(x)) for x in records("a.iob2", content)] == SENTENCES


def test_a_key_may_differ_in_case_between_records(records):
    rows = [{"text": "a", "labels": ["x"]}, {"Text": "b", "Labels ": ["y"]}]
    assert [x.labels for x in records("a.json", json.dumps(rows))] == [("x",), ("y",)]


def test_conll_columns_by_number_and_a_line_that_lacks_one(records):
    (found,) = records("a.txt", "1 EU NNP B\n", format="conll", text_column="2", label_column="3")
    assert (found.words, found.labels) == (("EU",), ("NNP",))
    with pytest.raises(UserError, match=r"a\.conll, line 4: 1 columns, where the first word has 2"):
        records("a.conll", "a O\n\nb O\nc\n")


@pytest.mark.parametrize(
    "cell", ["a b,c", "a b | c", "a b;c;", '["a b", "c"]', "['a b', 'c']", "['a b' 'c']"]
)
def test_several_labels_in_one_cell(cell):
    assert json.loads(MultiLabel().label(Record("", "text", label=cell))) == ["a b", "c"]


def test_json_may_leave_out_an_empty_list_but_not_the_whole_column(records):
    content = json.dumps([{"text": "a"}, {"text": "b", "intents": ["x"]}, {"text": "c"}])
    assert [x.labels for x in records("a.json", content, label_column="intents")] == [
        (),
        ("x",),
        (),
    ]
    with pytest.raises(UserError, match="item 1: there is no column 'intent'"):
        records("a.json", content, label_column="intent")


def test_lists_of_flags_and_of_numbers():
    def targets(*lists):
        return (
            MultiLabel()
            .targets([json.dumps(list(x)) for x in lists], SimpleNamespace(labels="012"))
            .tolist()
        )

    assert targets("101", "000") == targets("20", "") == [[True, False, True], [False] * 3]
    two = [json.dumps(x) for x in (["0", "1"], ["True", "False"])]
    assert MultiLabel().targets(two, SimpleNamespace(labels="ab")).tolist() == [
        [False, True],
        [True, False],
    ]
    with pytest.raises(UserError, match="have 3 flags, but one has 2: '0', '1'"):
        targets("101", "000", "01")


def test_a_long_sentence_is_split_between_words_and_keeps_every_tag(tmp_path):
    words, tags = ["ab", "cde", "f", "ghijklmnop"], list("wxyz")
    (path := tmp_path / "a.jsonl").write_text(json.dumps({"words": words, "tags": tags}))
    encoder = Encoder(tokenizer := ByteTokenizer(marked=True), 8)
    data = Tagging().tokenize(open_source(DataConfig(str(path))), encoder)
    assert tokenizer.spelled(data.tokens.tolist()) == "<s>ab cde<s> f<s> ghijkl"
    assert np.flatnonzero(data.scored).tolist() == [1, 3, 8, 11]
    assert list(map(json.loads, data.labels)) == [["w", "x"], ["y"], ["z"]]


def test_plain_text_is_split_at_spaces_and_signs():
    words = words_of(Record("", " Dr. Mu\u0308ller's  €5 你好"))
    assert words.each() == ["Dr", ".", "Mu\u0308ller", "'", "s", "€5", "你", "好"]
    assert "".join(words.with_spaces()) == words.text
    assert entities(["I-a", None, "I-a", "B-a", "O", "I-b"]) == [
        ("a", 0, 3),
        ("a", 3, 4),
        ("b", 5, 6),
    ]


def test_data_marks_what_carries_the_loss(command, tmp_path, caplog):
    caplog.set_level("INFO", "sunformer")
    (tmp_path / "a.conll").write_text("ab\tB-x\nc\tO\n")
    assert command("data", tmp_path / "a.conll")["labels"] == {"B-x": 1, "O": 1}
    (tmp_path / "a.csv").write_text("prompt,completion\né?,ü\n", encoding="utf-8")
    command("data", tmp_path / "a.csv")
    assert "<s>⟦a|B-x⟧b⟦ |O⟧c" in caplog.text
    assert "<s>é?⟦ü</s>⟧" in caplog.text
