"""`sunformer.evaluate`, `predict` and `export`, on a run that an earlier release stored."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import sunformer
from sunformer.inference import generation

ROOT = Path(__file__).parents[2]
RUN = ROOT / "tests/training/stored/version2"


@pytest.fixture(scope="module")
def model():
    return sunformer.load_model(RUN)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("held_out.txt").write_text("2,4\n3,9\n4,16\n")
    Path("prompts.csv").write_text("id,text\na,12\nb,34\n")


def test_the_example_in_the_docs_returns_what_the_commands_print(command):
    shutil.copytree(RUN, "runs/mine")
    section = (ROOT / "docs/inference.md").read_text("utf-8").split("# From Python\n")[1]
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], names := {})

    flags = "--model=runs/mine", "--policy=bfloat16"
    scores = command("eval", *flags, "--text=held_out.txt", "--stride=4")
    assert scores == sunformer.evaluate(names["model"], Path("held_out.txt"), stride=4)
    assert scores["perplexity"] == names["perplexity"]

    reading = "--data=prompts.csv", "--format=csv", "--keep=id", "--max_new_tokens=4"
    assert command("predict", *flags, *reading, "--out=o.jsonl") == {"rows": 2, "out": "o.jsonl"}
    assert Path("o.jsonl").read_text() == Path("outputs.jsonl").read_text()

    assert command("export", flags[0], "--out=again")["files"] == names["files"]
    np.testing.assert_equal(*(load_file(f"{x}/model.safetensors") for x in ("exported", "again")))


def test_the_generate_command_applies_an_exports_template(command, monkeypatch):
    sunformer.export(RUN, "model")
    usage = Path("model/sunformer.json")
    usage.write_text(json.dumps(json.loads(usage.read_text()) | {"template": "{text},"}))
    prompts = []
    encode = generation.encode_prompt
    monkeypatch.setattr(
        generation, "encode_prompt", lambda m, x, *_: prompts.append(x) or encode(m, x)
    )
    flags = "generate", "--model=model", "--max_new_tokens=1", "--prompt=3"
    command(*flags)
    command(*flags, "--template={text}")
    assert prompts == ["3,", "3"]


def test_one_column_to_keep_needs_no_list(model):
    sunformer.predict(model, "prompts.csv", Path("o"), keep="id", format="csv", max_new_tokens=1)
    assert [json.loads(line)["id"] for line in Path("o").read_text().splitlines()] == ["a", "b"]


@pytest.mark.parametrize(
    ("job", "arguments", "message"),
    [
        ("evaluate", {}, "either text=FILE or data=PATH"),
        ("evaluate", {"data": "a", "text": "b"}, "either text=FILE or data=PATH"),
        ("evaluate", {"text": Path("none")}, "^text='none' does not exist"),
        ("evaluate", {"text": "held_out.txt", "window": 0}, "window must be a positive integer"),
        ("evaluate", {"text": "held_out.txt", "stride": 9}, "and stride=9 at most the window"),
        ("evaluate", {"data": "prompts.csv", "format": "xls"}, "format must be one of auto, "),
        ("evaluate", {"data": "prompts.csv", "template": ""}, "^template='' must have"),
        ("evaluate", {"data": "prompts.csv", "policy": "float16"}, "give it to load_model"),
        ("predict", {"data": "prompts.csv", "out": "prompts.csv"}, "^out=.* overwrite data;"),
        ("export", {"out": "."}, "^out=. exists"),
        (
            "export",
            {"out": "new", "format": "onnx"},
            "one of hf, peft, gguf, stablehlo; got 'onnx'",
        ),
    ],
)
def test_an_error_names_the_argument(model, job, arguments, message):
    with pytest.raises(sunformer.UserError, match=message):
        getattr(sunformer, job)(model, **arguments)


def test_an_error_of_a_command_names_the_flag(command, capsys):
    with pytest.raises(SystemExit):
        command("export", "--model=m", "--out=.")
    assert "sunformer: --out=. exists" in capsys.readouterr().err
    with pytest.raises(sunformer.UserError, match=r"^out="):
        sunformer.export("m", ".")


def test_arguments_of_the_wrong_kind(model):
    with pytest.raises(TypeError, match=r"'beam'; the options are .* beams"):
        sunformer.evaluate(model, "prompts.csv", beam=2)
    with pytest.raises(TypeError, match=r"data must be a path, a list, .* got 12"):
        sunformer.predict(model, 12, "o")
    with pytest.raises(TypeError, match="model must be"):
        sunformer.evaluate(None, "prompts.csv")
