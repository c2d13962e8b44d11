import json
import subprocess
import sys

import pytest

from sunformer.checkpoints.workdir import claim, read_metrics, write_json
from sunformer.cli import main as cli
from sunformer.config.files import to_json
from sunformer.ops import native


def python(*arguments, cwd=None):
    return subprocess.run(
        [sys.executable, *arguments], cwd=cwd, capture_output=True, text=True, check=True
    )


@pytest.mark.processes
def test_training_from_another_folder_fills_the_workdir(tmp_path):
    command = ("-m", "sunformer", "train", "--workdir=run")
    flags = ("--config.train.steps", "30", "--config=tiny", "--config.model.remat")
    done = python(*command, *flags, "--config.data.tokenizer=char", "--profile", cwd=tmp_path)
    summary, workdir = json.loads(done.stdout), tmp_path / "run"
    assert summary == json.loads((workdir / "summary.json").read_text())
    assert summary["steps"] == 30
    assert summary["attention_backend"] == ("native" if native.library() else "xla")
    assert 0 < summary["mfu"] < summary["hfu"] < 1
    assert "mlp/hidden" in (workdir / "profile/process0/breakdown.txt").read_text()

    records = read_metrics(workdir)
    assert [record["step"] for record in records] == [0, 10, 20, 30]
    assert records[-1]["loss"] < records[1]["loss"]
    assert (workdir / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert len((workdir / "sample.txt").read_text(encoding="utf-8")) == 16 + 40
    assert any(path.stat().st_size > 100 for path in workdir.glob("events.out.tfevents.*"))

    longer = python(*command, "--config.train.steps=35", cwd=tmp_path)
    assert "Resuming from step 30" in longer.stderr
    assert json.loads((workdir / "config.json").read_text())["model"]["remat"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trian", "no command 'trian'"),
        ("train --config=tinny", "neither a file nor a preset"),
        ("train --config.model.layer=2", "did you mean model.layers"),
        ("train --config.model.layers=two", "config.model.layers=two"),
        ("train --config.model.layers=None", "must be of type int"),
        ("train --config.data.path=nowhere.txt", "'nowhere.txt' does not exist"),
        ("train --config.model.heads=5", "must divide model.width"),
        ("train --config.model.vocab_size=9", "below the tokenizer's 256"),
        ("train --config.kernels.attention_backend=cudnn", "backend='cudnn' cannot run"),
        ("train --config.boost=O4", "must be one of O0"),
        ("launch --processes=2 -- train --config.model.heads=5", "must divide model.width"),
        ("launch --processes=2 --strikes=0 -- train", "not a positive integer"),
        ("launch --processes=2 --slurm -- train", "needs an allocation"),
        ("report", "needs one workdir"),
        ("report nowhere", "holds no run"),
        ("tune --config.boost=O0", "untuned baseline"),
        ("train --workdri=x", "Did you mean: workdir"),
        ("train --config.precision.policy=fp16", "neither a file nor one of float32"),
        ("train --config.precision.rule=nowhere:Rule", "cannot be loaded"),
        ("train --config.optimizer.collective=tree", "must be auto, ring, xla"),
        ("train --config.mesh.data=4 --config.mesh.chips=3", "must divide mesh.data=4"),
        ("calibrate --model=. --data=y --out=z", ". has no checkpoints"),
        ("generate --model=./x --prompt=a", "'./x' is not a folder"),
        ("eval --model=.", "either --text=FILE or --data=PATH"),
        ("data", "needs one PATH"),
        (
            "train --config.data.tokenizer=./bpe",
            "must be byte, char, bpe:SIZE, a hub name or a folder",
        ),
        ("train --config.task=masked_token", "nanochat family cannot do task=masked_token"),
        ("train --config.model.family=t5 --config.model.bias", "has no option model.bias"),
        ("train --config.data.template=x", "must have {text} in it"),
        ("launch --processes=2", "needs a command"),
        ("train tiny", "unexpected argument 'tiny'"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(
    arguments, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli, "set_up_process", lambda: None)
    with pytest.raises(SystemExit) as stop:
        cli.main(arguments.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert stop.value.code == 2
    assert not list(tmp_path.iterdir())


@pytest.mark.processes
def test_a_run_that_died_before_its_first_checkpoint_keeps_its_settings(small_config, tmp_path):
    with claim(tmp_path / "run"):
        write_json(tmp_path / "run/config.json", to_json(small_config(precision__policy="float16")))
    summary = json.loads(python("-m", "sunformer", "train", "--workdir=run", cwd=tmp_path).stdout)
    assert (summary["steps"], summary["loss_scale"]) == (10, "layer")
    assert (tmp_path / "run/scales.png").read_bytes().startswith(b"\x89PNG")
