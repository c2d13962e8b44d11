"""Data gives the job that was meant, or a refusal that names the setting which decides."""

import dataclasses
import json
import logging
import os

import numpy as np
import pyarrow
import pytest
from PIL import Image
from pyarrow import parquet

import sunformer
from sunformer.checkpoints.manager import Checkpoint, Checkpoints
from sunformer.config.files import load_config, to_json
from sunformer.errors import UserError
from sunformer.jobs.prepare import prepare

MOODS = ["sad", "happy"]


def rows(**columns):
    """Each column is a function of the row's number."""
    return [{name: make(n) for name, make in columns.items()} for n in range(40)]


def text(n):
    return f"text {n}"


def mood(n):
    return MOODS[n % 2]


def save(path, table):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in table))
    return str(path)


@pytest.fixture
def job(small_config, tmp_path):
    def make(family, table, **changes):
        path = table if isinstance(table, str) else save(tmp_path / "rows.jsonl", table)
        return prepare(small_config(model__family=family, data__path=path, **changes))

    return make


def test_banking77_gives_a_classifier(job, public_data):
    found = job("bert", str(public_data("banking77/train.csv")))
    assert (found.config.task, found.config.data.label_column) == ("classification", "category")
    assert len(found.architecture.labels) == 77
    whole = job("bert", str(public_data("banking77")))  # with test.csv beside it
    assert whole.dataset.fingerprint == found.dataset.fingerprint


@pytest.mark.parametrize(
    ("table", "task"),
    [
        (rows(text=text, category=lambda n: MOODS[n > 30]), "classification"),
        (rows(PhraseId=int, text=text, url=text, mood=mood), "classification"),
        (rows(text=text, keyword=text, target=lambda n: n % 2), "classification"),
        (rows(text=text, notes=text, category=mood), "classification"),
        (rows(text=text, intents=lambda n: MOODS[: n % 3]), "multi_label"),
        (rows(text=text, label=lambda n: str(MOODS[: n % 3])), "multi_label"),
        (rows(text=text, label=lambda n: ["5.0", "1.6", "3.25"][n % 3]), "regression"),
        (rows(text=text, score=lambda n: n / 7), "regression"),
        (rows(text=text, label=lambda n: n % 5 + 1), "classification"),
        (rows(id=int, text=text, note=lambda _: None), "masked_token"),
        (
            rows(text=lambda n: text(n) + " a" * (n % 2), label=lambda n: "O B-x" + " O" * (n % 2)),
            "token_classification",
        ),
    ],
)
def test_an_encoder_learns_the_only_column_that_could_be_its_target(job, table, task):
    assert job("bert", table).config.task == task


PREFERENCES = rows(prompt=text, chosen=lambda _: "yes", rejected=lambda _: "no")
ANSWERS = {"prompt": text, "completion": mood}


@pytest.mark.parametrize(
    ("family", "table", "message", "remedy"),
    [
        (
            "bert",
            rows(text=text, a=mood, b=mood),
            "'a', 'b'.*label_column",
            {"data__label_column": "b"},
        ),
        ("bert", rows(text=text, title=text), "task=masked_token", {"task": "masked_token"}),
        (
            "bert",
            rows(text=text, label=lambda n: 1000 * n + 7),
            "task=regression",
            {"task": "regression"},
        ),
        ("bert", rows(text=text, label=lambda n: f"{n},5"), "1234.5", {"task": "classification"}),
        (
            "bert",
            rows(text=text, label=lambda n: ["a", "b", "a,b"][n % 3]),
            "multi_label",
            {"task": "multi_label"},
        ),
        (
            "bert",
            rows(text=text, text_pair=text, label=mood),
            "pair_column",
            {"data__pair_column": "text_pair"},
        ),
        (
            "bert",
            rows(text=text, label=mood, split=lambda n: n > 30),
            "'split'",
            {"data__ignore_columns": "split"},
        ),
        (
            "gpt2",
            rows(text=text, label=mood),
            "label_column.*task=next_token",
            {"task": "next_token"},
        ),
        (
            "gpt2",
            rows(prompt=text, answer=mood),
            "target_column",
            {"data__target_column": "answer"},
        ),
        ("gpt2", PREFERENCES, "'chosen'.*target_column", {"data__target_column": "chosen"}),
        (
            "gpt2",
            rows(**ANSWERS, label=lambda n: n > 9),
            "answer is bad",
            {"data__ignore_columns": "label"},
        ),
        (
            "gpt2",
            rows(**ANSWERS, weight=lambda n: int(n < 39)),
            "'weight'",
            {"data__ignore_columns": "*"},
        ),
        ("bert", rows(text=text, genre_id=lambda n: n % 3), "'genre_id'", {"task": "masked_token"}),
        (
            "bert",
            rows(text=text, topic=mood, is_spam=lambda n: n > 9),
            "'topic', 'is_spam'",
            {"data__label_column": "is_spam"},
        ),
        (
            "bert",
            rows(idx=int, question=text, sentence=text, label=mood),
            "'question'.*pair_column",
            {"data__pair_column": "question"},
        ),
        (
            "bert",
            rows(text=text, label=mood, subset=lambda n: ["train", "test"][n > 30]),
            "splits would be mixed",
            {"data__ignore_columns": "subset"},
        ),
        (
            "t5",
            rows(text=text, summary=text, label=mood),
            "'summary'",
            {"data__label_column": "label"},
        ),
        ("t5", rows(text=text, summary=text), "target_column", {"data__target_column": "summary"}),
    ],
)
def test_data_that_could_mean_two_jobs_needs_a_setting(job, family, table, message, remedy):
    with pytest.raises(UserError, match=message) as refusal:
        job(family, table)
    assert "\n" not in str(refusal.value)
    job(family, table, **remedy)


@pytest.mark.parametrize(
    ("family", "table", "changes", "message"),
    [
        ("gpt2", PREFERENCES, {"task": "next_token"}, "preferences"),
        (
            "gpt2",
            rows(text=text, y=mood),
            {"task": "next_token", "data__label_column": "y"},
            "not use",
        ),
        ("bert", rows(text=text, y=text), {"data__target_column": "y"}, "no decoder"),
        (
            "gpt2",
            rows(instruction=text, input=text, output=mood),
            {"data__template": "{instruction} "},
            "'input', which the model would not see",
        ),
        ("bert", rows(id=int, label=mood), {}, "no column is known to hold the text"),
        ("bert", [{"text": "a"}, *rows(text=text, label=mood)], {}, "line 1: there is no label"),
    ],
)
def test_a_target_is_never_dropped(job, family, table, changes, message):
    with pytest.raises(UserError, match=message):
        job(family, table, **changes)


@pytest.mark.parametrize(
    "table",
    [
        rows(id=int, url=text, title=text, text=text, meta=lambda n: {"set": mood(n)}),
        rows(text=text, dump=mood, score=lambda n: n / 7, int_score=int),
        rows(text=text, added=text, version=mood, source=mood),
        rows(text=text, red_pajama_subset=mood),
        rows(text=text, shard=lambda _: "a"),
        rows(**ANSWERS, category=mood, split=lambda _: "train", weight=lambda _: 1.0),
    ],
)
def test_a_decoder_passes_over_what_describes_its_documents(job, table):
    assert job("gpt2", table).config.task == "next_token"


@pytest.mark.parametrize(
    ("files", "family", "message"),
    [
        ({"a.txt": "fine\tgood\n" * 9}, "bert", "looks like a table; set data.format to tsv"),
        ({"train.txt": "EU B-ORG\nsays O\n\n" * 9}, "bert", "data.format to conll"),
        ({"a.txt": '{"text": "a"}\n' * 9}, "gpt2", "data.format to jsonl"),
        ({"a.json": '{\n"data": [{"text": "a"}]}'}, "gpt2", "neither an array.*data.format=text"),
        ({"a.csv": "text\na\n", "b.txt": "b"}, "gpt2", "both tables.*data.format=text"),
        ({"pos/a.txt": "a", "neg/a.txt": "b"}, "bert", "'neg', 'pos', could be classes"),
        ({"valid.txt": "a", "test.txt": "b"}, "gpt2", "none for training"),
        ({"train.txt": "a", "test.txt": "b", "vocab.txt": "c"}, "gpt2", "vocab.txt, which is not"),
        ({"train/a/1.txt": "a", "train/b/1.txt": "b", "test/a/1.txt": "c"}, "bert", "be classes"),
        ({"a.conll": "doc 0 0 EU NNP B-ORG\ndoc 0 1 says VBZ O\n"}, "bert", "set text_column"),
    ],
)
def test_files_that_may_not_be_running_text_are_refused(job, tmp_path, files, family, message):
    for name, content in files.items():
        (path := tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
    with pytest.raises(UserError, match=message):
        job(family, str(tmp_path / "data"))


@pytest.mark.parametrize(
    "name", ["{}.jsonl", "{}/part-0.jsonl", "data-{}-0001.jsonl", "{}set.jsonl", "{}Rows.jsonl"]
)
def test_files_of_splits_keep_their_roles(job, tmp_path, name):
    table = rows(text=text, label=mood)
    for split, count in {"train": 30, "dev": 6, "test": 40}.items():
        save(tmp_path / "data" / name.format(split), table[:count])
    data = job("bert", str(tmp_path / "data")).dataset
    assert (len(data.train.members), len(data.validation.members)) == (30, 6)


def test_books_whose_titles_have_a_splits_word_are_all_read(job, tmp_path):
    for name, letter in {"how_to_train_your_dragon": "a", "the_turing_test": "b"}.items():
        (tmp_path / f"{name}.txt").write_text(letter * 500)
    assert (
        "b"
        in job("gpt2", str(tmp_path), data__tokenizer="char").dataset.tokenizer.to_json()[
            "alphabet"
        ]
    )


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ("a_train/a_train/cat a_train/a_train/dog a_val/a_val/cat", "none of the training's"),
        ("train/cat/images train/dog/images val/images", "none of the training's"),
        ("cat dog test", "'test' would be a class"),
    ],
)
def test_folders_that_are_no_classes_are_refused(tmp_path, folders, message):
    for folder in folders.split():
        (tmp_path / folder).mkdir(parents=True)
        Image.new("L", (8, 8)).save(tmp_path / folder / "0.png")
    with pytest.raises(UserError, match=message):
        prepare(load_config("pictures", {"data.path": str(tmp_path)}))


@pytest.mark.parametrize(
    ("lines", "labels"),
    [
        ("EU NNP B-NP B_ORG\nsays VBZ B-VP O\n", ("B_ORG", "O")),
        ("EU B-ORG NOUN\nsays O VERB\n", ("NOUN", "VERB")),
        ("B-ORG\tEU\nO\tsays\n", ("B-ORG", "O")),
    ],
)
def test_conll_tags_are_last_unless_they_come_before_the_word(job, tmp_path, lines, labels):
    (tmp_path / "a.conll").write_text(
        "".join(lines.replace("EU", f"E{n}") + "\n" for n in range(20))
    )
    assert job("bert", str(tmp_path / "a.conll")).architecture.labels == labels


def as_stored(job, version, **changes):
    """What a checkpoint of that data version holds about a job."""
    info = {
        "config": to_json(job.config),
        "architecture": dataclasses.asdict(job.architecture),
        "tokenizer": job.dataset.tokenizer.to_json(),
        "data_rules": job.dataset.rules() | {"version": version},
        "data_sha256": job.dataset.fingerprint,
    }
    return Checkpoint(1, {}, info | changes)


def test_an_earlier_run_resumes_on_its_own_files_and_on_no_newer_ones(job, tmp_path):
    (data := tmp_path / "data").mkdir()
    for name in "ab":
        (data / f"{name}.txt").write_text(name * 500)
    first = job("gpt2", str(data))
    for old, new in {"a.txt": "valid.txt", "b.txt": "test.txt"}.items():
        (data / old).rename(data / new)
    checkpoints = Checkpoints(tmp_path / "run")
    stored = as_stored(first, 3, data_sha256="as it was read then")
    checkpoints.save(stored._replace(arrays={"x": np.ones(1)}), keep=1)
    checkpoints.finish(keep=1)
    saved = checkpoints.load(1)
    assert prepare(first.config, saved).rereads_data

    os.utime(data / "test.txt", (saved.written_at + 1,) * 2)
    with pytest.raises(UserError, match=r"test\.txt is newer than its checkpoint"):
        prepare(first.config, saved)


@pytest.mark.parametrize("names", [["1", "2", "3"], ["2", "0", "1"]])
def test_class_names_that_are_digits_keep_their_meaning_on_resuming(job, tmp_path, names):
    about = {"huggingface": json.dumps({"info": {"features": {"label": {"names": names}}}})}
    table = pyarrow.Table.from_pylist(rows(text=text, label=lambda n: n % 3))
    parquet.write_table(table.replace_schema_metadata(about), path := tmp_path / "a.parquet")
    named = job("bert", str(path))
    resumed = prepare(named.config, as_stored(named, 4))
    assert resumed.dataset.fingerprint == named.dataset.fingerprint

    numbered = job("bert", str(path), data__label_names="0,1,2")  # as 038d10d read it
    earlier = as_stored(numbered, 3, config=to_json(named.config))
    assert prepare(named.config, earlier).dataset.fingerprint == numbered.dataset.fingerprint


def test_class_names_that_are_digits_keep_their_meaning_in_evaluation(small_config, tmp_path):
    about = {"huggingface": json.dumps({"info": {"features": {"label": {"names": ["1", "0"]}}}})}
    table = pyarrow.Table.from_pylist(rows(text=mood, label=lambda n: n % 2))
    parquet.write_table(table.replace_schema_metadata(about), path := tmp_path / "a.parquet")
    learning = {"train__steps": 30, "optimizer__learning_rate": 0.01, "model__family": "bert"}
    files = {"data__path": str(path), "data__validation_path": str(path)}
    sunformer.train(small_config(**files, **learning), tmp_path / "run")
    assert sunformer.evaluate(tmp_path / "run", path)["accuracy"] == 1


def test_a_validation_file_inside_the_training_folder_is_not_trained_on(job, tmp_path):
    save(tmp_path / "data/a.jsonl", rows(text=text, label=mood))
    held_out = save(tmp_path / "data/b.jsonl", rows(text=text, label=mood)[:4])
    data = job("bert", str(tmp_path / "data"), data__validation_path=held_out).dataset
    assert (len(data.train.members), len(data.validation.members)) == (40, 4)


def test_numbered_classes_get_the_files_own_names_or_the_users(small_config, tmp_path):
    tags = ["O", "B-x"]  # and the model has them in the other order
    numbered = rows(tokens=lambda n: ["a", "b"][n % 2 :], ner_tags=lambda n: [0, 1][n % 2 :])
    feature = {"feature": {"names": tags, "_type": "ClassLabel"}, "_type": "Sequence"}
    about = {"huggingface": json.dumps({"info": {"features": {"ner_tags": feature}}})}
    table = pyarrow.Table.from_pylist(numbered).replace_schema_metadata(about)
    parquet.write_table(table, path := tmp_path / "a.parquet")
    learning = {"train__steps": 30, "optimizer__learning_rate": 0.01, "model__family": "bert"}
    files = {"data__path": str(path), "data__validation_path": str(path)}
    sunformer.train(small_config(**files, **learning), tmp_path / "run")

    model = sunformer.load_model(tmp_path / "run")
    assert model.architecture.labels == ("B-x", "O")
    assert sunformer.evaluate(model, path)["entity_f1"] == 1
    bare = save(tmp_path / "a.jsonl", numbered)
    with pytest.raises(UserError, match=r"the labels are numbers.*label_names"):
        sunformer.evaluate(model, bare)
    assert sunformer.evaluate(model, bare, label_names="O,B-x")["entity_f1"] == 1


def test_a_decoder_is_not_evaluated_on_labels(small_config, tmp_path):
    path = save(tmp_path / "a.jsonl", rows(text=text, mood=mood))
    sunformer.train(
        small_config(data__path=path, task="next_token", train__steps=1), tmp_path / "run"
    )
    with pytest.raises(UserError, match="would not use label_column='mood'"):
        sunformer.evaluate(tmp_path / "run", path, label_column="mood")
    assert np.isfinite(sunformer.evaluate(tmp_path / "run", path)["loss"])


def test_train_tells_from_python_what_the_command_does(small_config, tmp_path, capsys, monkeypatch):
    log = logging.getLogger("sunformer")
    monkeypatch.setattr(log, "propagate", False)  # so it has no handlers, as in a new program
    path = save(tmp_path / "a.jsonl", rows(id=int, text=text, label=mood))
    sunformer.train(small_config(model__family="bert", data__path=path), tmp_path / "run")
    told = capsys.readouterr().err
    assert "'text' as the text, 'label' as the label, and without 'id'" in told
    assert "parameters for classification" in told
    assert (log.level, log.handlers) == (logging.NOTSET, [])
