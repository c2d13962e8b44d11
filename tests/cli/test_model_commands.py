"""Whole jobs through the commands, on models that are trained here."""

import csv
import datetime
import json
import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

import sunformer
from sunformer.batch import Packing
from sunformer.checkpoints.model_source import ModelSource, Usage
from sunformer.config.fields import ModelConfig
from sunformer.models.families import from_scratch
from sunformer.tasks.causal_lm import CausalLM

SMALL = [f"--config.model.{x}" for x in ("layers=1", "width=32", "heads=2", "seq_len=32")]
WORDS = {"=happy": "aaa", "sad, really": "zzz", "so-so": "mmm"}


def reference():
    pytest.importorskip("transformers", reason="needs the extra `peers`")
    from third_party import hub_reference

    return hub_reference


@pytest.mark.slow
def test_from_a_csv_to_an_exported_classifier(command, text_file, tmp_path, caplog, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [(f"{n} {word}", label) for n in range(40) for label, word in WORDS.items()]
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows(
            [("Id", "Review", "Mood"), *((0, *x) for x in rows)]
        )
    pretraining = (
        "--config=masked_token",
        f"--config.data.path={text_file}",
        "--config.train.steps=5",
    )
    assert command("train", *pretraining, *SMALL, "--workdir=base")["task"] == "masked_token"
    command("export", "--model=base", "--out=bert")

    settings = ["model.pretrained=bert", "data.path=rows.csv", "data.text_column=review"]
    settings += ["data.label_column=mood", "optimizer.learning_rate=3e-3", "train.epochs=12"]
    with caplog.at_level("INFO", "sunformer"):
        summary = command("train", *(f"--config.{x}" for x in settings), "--workdir=run")
    assert "The head starts fresh" in caplog.text
    (tmp_path / "bert").rename(tmp_path / "moved")
    assert command("train", "--workdir=run") == summary
    command("export", "--model=run", "--format=hf", "--out=classifier")
    scores = command("eval", "--model=classifier", "--data=rows.csv", "--policy=bfloat16")
    assert (scores["accuracy"], scores["majority_baseline"]) == (1, 1 / 3)

    (tmp_path / "new.csv").write_text('review\n7 zzz\n"8\naaa"\n')
    for out in ("out.jsonl", "out.csv"):
        assert command("predict", "--model=run", "--data=new.csv", f"--out={out}")["rows"] == 2
    found = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [row["label"] for row in found] == ["sad, really", "=happy"]
    assert '\n1,"sad, really",' in (tmp_path / "out.csv").read_text()
    assert command("calibrate", "--model=run", f"--data={text_file}", "--out=p.json", "--batches=1")

    theirs = reference()
    model, tokens = (
        theirs.load("classifier", "classification"),
        theirs.tokenizer("classifier")("7 zzz"),
    )
    want = jax.nn.softmax(theirs.logits(model, np.array([tokens.input_ids]))[0]).tolist()
    assert found[0]["probabilities"] == pytest.approx(
        dict(zip(model.config.id2label.values(), want, strict=True)), abs=1e-5
    )


@pytest.mark.slow
def test_translation_in_float16_on_two_devices(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "de").write_text("eins\nzwei\ndrei\n" * 4)
    (tmp_path / "en").write_text("it is one now\nit is two now\nit is three now\n" * 4)
    settings = ["data.path=de", "data.target_path=en", "data.validation_path=de", "mesh.data=2"]
    settings += ["data.validation_target_path=en", "data.template=to English: {text}"]
    settings += ["precision.policy=float16", "train.steps=250", "train.batch_size=6"]
    settings += ["optimizer.learning_rate=4e-3"]  # at 1e-2, rounding decides if it leaves a plateau
    flags = (f"--config.{x}" for x in settings)
    assert (
        command("train", "--config=seq2seq", *SMALL, *flags, "--workdir=run")["loss_scale"]
        == "layer"
    )
    scores = command("eval", "--model=run", "--data=de", "--target_path=en", "--beams=2")
    assert (scores["bleu"], scores["chrf"]) == pytest.approx((100, 100))

    command("export", "--model=run", "--format=stablehlo", "--out=program")
    script = """
import sys, jax, numpy, safetensors.numpy
sys.modules["sunformer"] = None
program = jax.export.deserialize(bytearray(open("program/model.jaxexport", "rb").read()))
weights = safetensors.numpy.load_file("program/weights.safetensors")
tokens = numpy.int32([[5, 6, 7]])
numpy.save("logits", program.call(weights, tokens, numpy.int32([[1, 1, 0]]), tokens))
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    tokens = np.array([[5, 6, 7]])
    want = sunformer.load_model("run").logits(tokens, Packing(source=tokens[:, :2]))
    np.testing.assert_allclose(np.load("logits.npy"), want, atol=1e-4)


@pytest.fixture
def predict(command, tmp_path, monkeypatch):
    """`sunformer predict` on a file, by a model that repeats each text. Returns what it writes."""
    a = from_scratch(ModelConfig(layers=1, width=16, heads=2, seq_len=8, vocab_size=256))
    model = SimpleNamespace(
        source=ModelSource("m", a, dict, None, {}, Usage()), architecture=a, task=CausalLM()
    )
    monkeypatch.setattr("sunformer.jobs.inputs.load_model", lambda *_, **__: model)
    monkeypatch.setattr(
        "sunformer.jobs.predict.predictions",
        lambda _, rows, *__, **___: ((x, {"output": x.text}) for x in rows),
    )

    def run(data, out, *flags):
        command(
            "predict", "--model=m", f"--data={tmp_path / data}", f"--out={tmp_path / out}", *flags
        )
        with (tmp_path / out).open(newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file) if out.endswith("csv") else map(json.loads, file))

    return run


def test_predictions_can_be_joined_to_their_rows(predict, tmp_path):
    (tmp_path / "a.csv").write_text('Id,text\n007,"one\nmore"\n,\nId,text\n9,two\n')
    assert [x["row"] for x in predict("a.csv", "out.csv")] == ["1", "4"]
    found = predict("a.csv", "out.csv", "--keep=id", "--keep=text")
    assert found[1] == {"row": "4", "Id": "9", "input_text": "two", "output": "two"}

    (tmp_path / "a.jsonl").write_text('\n{"id": 5, "text": "three"}\n')
    found = predict("a.*", "out.json", "--keep=id")
    assert (found[0]["Id"], found[2]["id"]) == ("007", 5)
    assert (found[2]["row"], found[2]["file"]) == (2, str(tmp_path / "a.jsonl"))
    with pytest.raises(SystemExit):
        predict("a.csv", "out.csv", "--keep=name")


def test_a_kept_column_of_parquet_is_read(predict, tmp_path):
    table = pyarrow.table({"day": [datetime.date(2020, 1, 2)], "text": ["one"]})
    parquet.write_table(table, tmp_path / "a.parquet")
    assert predict("a.parquet", "out.jsonl", "--keep=day")[0]["day"] == "2020-01-02"


def test_no_output_is_a_formula_in_a_spreadsheet(predict, tmp_path):
    formulas, others = ["=1+1", "@A1", "-1+A1", " +x", "\t=1"], ["-1", "a=b", "a\r=1"]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": x}) for x in formulas + others))
    assert [x["output"] for x in predict("a.jsonl", "out.csv")] == [
        f"'{x}" for x in formulas
    ] + others


def test_data_gives_one_hash_however_a_file_was_saved(command, tmp_path):
    (tmp_path / "a.csv").write_text("text,label\nhé,x\nyo,y\nho,x\n", encoding="utf-8")
    (tmp_path / "b.csv").write_text(
        "Title\nTEXT;Label\nhé;x\n\nyo;y\nho;x", "utf-16", newline="\r\n"
    )
    first, second = (command("data", tmp_path / name) for name in ("a.csv", "b.csv"))
    assert first == second
    assert (first["documents"], first["tokens"], first["labels"]) == (3, 10, {"x": 2, "y": 1})
