"""`--out` replaces nothing that is read, is written through, and leaves nothing half done."""

import json
import os
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest

import sunformer

RUN = Path(__file__).parents[1] / "training/stored/version2"


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    return Path(sunformer.export(RUN, tmp_path_factory.mktemp("exported") / "model")["out"])


@pytest.fixture(autouse=True)
def files(exported, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(exported, "model")
    Path("data.txt").write_text("12\n34\n")


def predict(out, **options):
    return sunformer.predict("model", "data.txt", out, max_new_tokens=1, **options)


def names_in(folder):
    return {path.name for path in folder.iterdir()}


def rows(text):
    return [json.loads(line)["row"] for line in text.splitlines()]


@pytest.mark.parametrize(
    "name", ["model/model.safetensors", "model/config.json", "model/tokenizer.json", "policy.json"]
)
@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_nothing_that_predict_reads_is_overwritten(name, link):
    sunformer.Policy().save("policy.json")
    before = Path(name).read_bytes()
    if link:
        link(name, "link")
    with pytest.raises(sunformer.UserError, match=r"would overwrite (model|policy);"):
        predict("link" if link else name, policy="policy.json")
    assert Path(name).read_bytes() == before


@pytest.mark.parametrize(
    "arguments", [("calibrate", "--model=model", "--data=data.txt"), ("report", RUN)]
)
def test_no_command_overwrites_a_model(command, capsys, arguments):
    with pytest.raises(SystemExit):
        command(*arguments, "--out=model/model.safetensors")
    assert "choose another file" in capsys.readouterr().err


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_link_is_written_through_and_its_file_keeps_its_mode(link):
    file = Path("model/predictions.json")
    file.touch(0o600)
    link(file, "link")
    predict("link")
    assert rows(file.read_text()) == [1, 2]
    assert stat.S_IMODE(file.stat().st_mode) == 0o600


def test_a_pipe_is_written_through():
    os.mkfifo("pipe")
    with os.fdopen(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        predict("pipe")
        assert rows(reader.read()) == [1, 2]


def test_standard_output_gets_the_rows_alone_after_what_it_had(capfd):
    from sunformer.cli import predict

    Path("stdout").symlink_to("/dev/stdout")  # so that a fault would replace only this
    os.write(1, b'{"row": 0}\n')
    predict.run(["--model=model", "--data=data.txt", "--out=stdout", "--max_new_tokens=1"])
    output = capfd.readouterr()
    assert rows(output.out) == [0, 1, 2]
    assert '"rows": 2' in output.err


def test_an_export_fills_the_folder_that_is_there(exported, monkeypatch):
    Path("volume/lost+found").mkdir(parents=True)
    Path("private").mkdir(0o700)
    for name in ("private", "../volume"):
        monkeypatch.chdir(name)
        before = Path().stat()
        names = sunformer.export(exported, ".")["files"]
        assert names_in(Path()) - {"lost+found"} == set(names) == names_in(exported)
        assert Path().stat()[:2] == before[:2]  # the mode and the inode


KILLED = """
import signal, sys
from sunformer.jobs import export, predict

def write_half(model, folder):
    (folder / "half").touch()
    signal.raise_signal(signal.SIGTERM)

export.FORMATS["hf"] = write_half
predict.predictions = lambda *_, **search: signal.raise_signal(signal.SIGTERM)
eval(sys.argv[1])
"""


@pytest.mark.parametrize(
    "call", ["predict.predict('model', 'data.txt', 'out')", "export.export('model', 'new/out')"]
)
def test_sigterm_leaves_nothing_behind(call):
    done = subprocess.run([sys.executable, "-c", KILLED, call], check=False)
    assert done.returncode == -signal.SIGTERM
    assert names_in(Path()) == {"data.txt", "model"}
