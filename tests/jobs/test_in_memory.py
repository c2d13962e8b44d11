"""Records from a list, a DataFrame or an Arrow table give what the same ones in a file give."""

import enum
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import sunformer
from sunformer import UserError
from sunformer.config.fields import DataConfig
from sunformer.config.files import load_config
from sunformer.data import images
from sunformer.data.in_memory import as_table
from sunformer.data.readers import Notes
from sunformer.data.records import read_records
from sunformer.data.sources import open_images, open_source
from sunformer.jobs import sweep_runs
from sunformer.jobs.data_arguments import split_data_arguments
from sunformer.jobs.prepare import prepare
from sunformer.training.parts import CustomParts

pd = pytest.importorskip("pandas")
pa = pytest.importorskip("pyarrow")

ROOT = Path(__file__).parents[2]
ROWS = [{"text": f"line {n}\nof é", "label": "ab"[n % 3 == 0]} for n in range(30)]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]
FORMS = {
    "list": list,
    "generator": iter,
    "pandas": pd.DataFrame,
    "nullable": lambda rows: pd.DataFrame(rows).convert_dtypes(),
    "backed by arrow": lambda rows: pa.Table.from_pylist(rows).to_pandas(
        types_mapper=pd.ArrowDtype
    ),
    "from arrow": lambda rows: pa.Table.from_pylist(rows).to_pandas(),
    "shuffled index": lambda rows: pd.DataFrame(rows, index=[7] + [2] * (len(rows) - 1)),
    "arrow": pa.Table.from_pylist,
    "arrow reader": lambda rows: pa.Table.from_pylist(rows).to_reader(1),
}


def read(data, keep=(), **settings):
    source = open_source(DataConfig(**settings), "data", as_table(data, "data"))
    return [x._replace(where="") for x in read_records(source, Notes(), keep)]


def saved(rows, path):
    path.write_text("".join(json.dumps(x) + "\n" for x in rows))
    return str(path)


def prepared(data, validation_data=None, **settings):
    overrides, tables, _ = split_data_arguments(data, validation_data, settings)
    return prepare(load_config("tiny", overrides), parts=CustomParts(tables=tables))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        ([{"text": "a", "label": 1}, {"text": None, "label": None}, {"text": "", "label": 0}], {}),
        ([{"text": "a", "label": 0.25}, {"text": "b", "label": 2.0}], {}),
        ([{"text": "a", "label": True}, {"text": "b", "label": None}], {}),
        ([{"text": "a", "labels": ["x", "y"]}, {"text": "b", "labels": []}], {}),
        ([{"tokens": ["a", "b"], "tags": [0, 1]}, {"tokens": ["c"], "tags": [2]}], {}),
        ([{"messages": CHAT}, {"messages": [CHAT[0], CHAT[1] | {"weight": 0}]}], {}),
        ([{"t": {"de": "a", "en": "b"}}] * 2, {"text_column": "t.de", "target_column": "t.en"}),
    ],
)
def test_each_form_gives_the_records_of_a_file(form, rows, settings, tmp_path):
    file = open_source(DataConfig(saved(rows, tmp_path / "a.jsonl"), **settings))
    expected = [x._replace(where="") for x in read_records(file, Notes())]
    assert read(FORMS[form](rows), **settings) == expected


def test_values_of_numpy_pandas_and_python():
    mood = enum.Enum("Mood", {"GOOD": "good"}).GOOD
    labels = [np.int64(3), np.float32(2), np.str_("a"), np.bool_(True), mood, pd.Interval(0, 1)]
    expected = ["3", "2", "a", "True", "good", "(0, 1]"]
    missing = [None, np.nan, np.float32("nan"), pd.NA, pd.NaT, np.datetime64("NaT", "ns")]
    records = read([{"text": "t", "label": x} for x in labels + missing])
    assert [x.label for x in records] == expected + [""] * len(missing)
    assert {x.text for x in read(missing)} == {""}
    lists = [np.array(["a", "b"]), ("a", "b"), {"b", "a"}]
    assert {x.labels for x in read([{"text": "t", "label": x} for x in lists])} == {("a", "b")}


@pytest.mark.parametrize("form", [list, tuple, np.array, pd.Series, pd.Index, pa.array])
def test_strings_and_chats(form):
    assert [x.text for x in read(form(["a\nb", "", "c"]))] == ["a\nb", "", "c"]
    assert read([CHAT])[0].text == CHAT


def test_categories_and_an_index():
    labels = pd.Categorical([30, None, 10], categories=[30, 20, 10])
    frame = pd.DataFrame({"id": list("xyz"), "text": list("abc"), "label": labels}).set_index("id")
    for data in (frame, pa.Table.from_pandas(frame), frame.set_index("text", append=True)):
        found = [(x.columns["id"], x.text, x.label) for x in read(data, keep=["id"])]
        assert found == [("x", "a", "30"), ("y", "b", ""), ("z", "c", "10")]
    assert read(pd.DataFrame([["a", "b"]]), text_column="1")[0].text == "b"


def test_the_class_names_in_an_arrow_schema():
    features = {"info": {"features": {"label": {"names": ["no", "yes"]}}}}
    table = pa.table({"text": list("abc"), "label": [1, 0, -1]})
    table = table.replace_schema_metadata({"huggingface": json.dumps(features)})
    assert [x.label for x in read(table)] == ["yes", "no", ""]


def test_images_are_found_from_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (4, 4)).save("a.png")
    preprocessor = type("Reader", (), {"read": staticmethod(lambda name: Path(name).resolve())})
    for data in (["a.png"], [tmp_path / "a.png"], pd.DataFrame({"path": ["a.png"]})):
        source = open_images(DataConfig(), "data", as_table(data, "data"))
        (record,) = read_records(source, Notes())
        assert images.read_image(preprocessor, record) == (tmp_path / "a.png").resolve()


def cycle():
    row = {"text": "a"}
    row["again"] = row
    return row


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        ([], {}, "^data is empty"),
        (pd.DataFrame(ROWS)[:0], {}, "^data is empty"),
        (["a", ("b", "c")], {}, r"^data, row 2 \(from 1\): must be a string, a chat or a dict"),
        (["a", {"text": object()}], {}, "row 2 .* must hold text, and has a object"),
        (["a", "\ud800"], {}, "row 2 .* half of a surrogate pair"),
        ([cycle()], {}, "nested deeper than"),
        ([__file__, Path(__file__)], {}, "is a list of files' names"),
        (pd.DataFrame([["a", "b"]], columns=["text"] * 2), {}, "has 2 columns 'text'"),
        ([*ROWS, {"text": "a", "label": np.nan}], {"task": "classification"}, "row 31 .* no label"),
        (ROWS, {}, "^data has 'label' beside its text"),
        ([{"text": str(n), "weight": n} for n in range(9)], {}, "records have no weights"),
        (ROWS, {"data.format": "csv"}, "data.format is for files"),
        (ROWS, {"data.path": "a.csv"}, "give only one"),
    ],
)
def test_bad_records_are_refused(data, settings, message):
    with pytest.raises(UserError, match=message):
        prepared(data, **settings)


def test_training_data_is_that_of_a_file(tmp_path):
    task = {"task": "classification"}
    files = saved(ROWS[:20], tmp_path / "a.jsonl"), Path(saved(ROWS[20:], tmp_path / "b.jsonl"))
    frame = pd.DataFrame(ROWS)
    jobs = [
        prepared(*files, **task),
        prepared(frame[:20], frame[20:], **task),
        prepared(files[0], ROWS[20:], **task),
        prepared(None, files[1], **task, **{"data.path": pa.Table.from_pylist(ROWS[:20])}),
    ]
    assert len({x.dataset.fingerprint for x in jobs}) == 1
    frame.loc[0, "text"] = "edited in place"  # which the token cache must notice
    assert (
        prepared(frame[:20], frame[20:], **task).dataset.fingerprint != jobs[0].dataset.fingerprint
    )


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """Runs the docs' example, and returns its variables with the `workdir`."""
    folder = tmp_path_factory.mktemp("example")
    section = (ROOT / "docs/data.md").read_text("utf-8").split("# Records in memory\n")[1]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], names := {})
    return names | {"workdir": folder / "runs/reviews"}


def test_results_are_those_of_a_file(example, tmp_path):
    assert example["accuracy"] == 1
    assert list(example["results"]["label"]) == ["positive", "negative"]
    model, rows = example["model"], example["reviews"].to_dict("records")
    rows[3]["label"] = "positive"
    file = saved(rows, tmp_path / "a.jsonl")
    assert sunformer.evaluate(model, rows) == sunformer.evaluate(model, file)
    sunformer.predict(model, file, tmp_path / "out", keep="label")
    written = list(map(json.loads, (tmp_path / "out").read_text().splitlines()))
    assert sunformer.predict(model, pd.DataFrame(rows), keep="label") == written
    assert [x["row"] for x in sunformer.predict(model, rows, mistakes=True)] == [4]
    assert [x["row"] for x in sunformer.predict(model, ["a", "", None, " "])] == [1, 2, 3, 4]
    with pytest.raises(UserError, match="is a dict; give a list"):
        sunformer.predict(model, {"text": ["a"]})


@pytest.mark.slow
def test_calibration_is_that_of_a_file(example, tmp_path):
    file = saved(example["reviews"].to_dict("records"), tmp_path / "a.jsonl")
    found = [
        sunformer.calibrate_policy(example["workdir"], data, batches=1).policy.to_json()
        for data in (example["reviews"], file)
    ]
    assert found[0] == found[1]


def test_a_sweep_checks_records_as_training_does(tmp_path):
    run = sweep_runs.RunSpec(load_config("tiny"), tmp_path / "run", {"data": ROWS}, {})
    with pytest.raises(UserError, match=r"^data has 'label' beside its text"):
        sweep_runs.check_run(run, True)


def test_the_same_records_resume_and_others_are_refused(example, tmp_path):
    workdir, frame = shutil.copytree(example["workdir"], tmp_path / "run"), example["reviews"]
    swapped = frame.assign(label=frame["label"].to_numpy()[::-1])
    for other in (frame[1:], frame.assign(text=frame["text"].str.upper()), swapped):
        with pytest.raises(UserError, match=r"different data set \(the records that were passed"):
            sunformer.train(None, workdir, data=other)
    with pytest.raises(UserError, match=r"data was given in Python; pass it to sunformer\.train"):
        sunformer.train(None, workdir)
    longer = {"train.steps": 42}
    summary = sunformer.train(None, workdir, overrides=longer, data=frame.to_dict("records"))
    assert summary["steps"] == 42
