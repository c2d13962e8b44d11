"""Writes a release's runs, exports and adapters with that release's own code, and their figures.

    git archive COMMIT | tar -x -C CODE
    cd tests/training/stored && PYTHONPATH=CODE python write.py COMMIT

No other commit's kernels may be installed: without any, it runs on XLA.
It fills the folder COMMIT, which test_releases.py reads. Paths go through /proc/self/cwd, so that
the files name no folder of this machine.
"""

import contextlib
import io
import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from sunformer.cli import main

HERE = "/proc/self/cwd"
COMMON = {"train.steps": 20, "train.sample_tokens": 0, "optimizer.learning_rate": 0.02}
SHAPE = {"model.layers": 1, "model.width": 8, "model.feed_forward": 8}
TEXT = {"data.path": f"{HERE}/squares.txt", "data.validation_fraction": 0.1, "model.seq_len": 8}
TABLE = SHAPE | {"model.family": "bert", "model.seq_len": 8, "data.tokenizer": "char"}
TABLE |= {"data.validation_fraction": 0.2, "optimizer.learning_rate": 0.03}
RUNS = {
    # This warm-up was capped to 2 steps.
    "plain": TEXT | SHAPE | {"data.tokenizer": "char", "optimizer.warmup_steps": 60},
    "classifier": TABLE | {"data.path": f"{HERE}/classes.csv"},
    "regression": TABLE | {"data.path": f"{HERE}/scores.csv", "task": "regression"},
    "lora": TEXT | {"model.pretrained": f"{HERE}/plain_hf", "model.lora_rank": 2},
    "vit": SHAPE
    | {"model.family": "vit", "model.image_size": 4, "model.patch_size": 2, "model.channels": 1}
    | {"data.path": f"{HERE}/pictures", "data.validation_fraction": 0.2},
}
# These name a gated MLP's layers in every way that a run can store, and go in COMMIT_gated.
GATED_POLICY = {"format_version": 1, "rules": {"*/mlp/gate": {"weights": "bfloat16"}}}
GATED_RUNS = {
    "gated": RUNS["plain"]
    | {"model.family": "llama", "train.frozen": "*/mlp/hidden", "precision.policy": "policy.json"},
    "gated_lora": RUNS["lora"]
    | {"model.pretrained": f"{HERE}/gated_hf", "model.lora_targets": "gate"},
}
MUON_RUNS = {"muon": RUNS["plain"] | {"optimizer.name": "muon", "optimizer.warmup_steps": 2}}
EXPORTS = {"gated": "hf", "gated_lora": "peft"}
EXPORTS |= {"plain": "hf", "classifier": "hf", "regression": "hf", "lora": "peft"}
PREDICTS_ON = {"classifier": "few.csv", "regression": "few.csv", "vit": "pictures/dark"}


def command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main.main(list(arguments))
    return json.loads(output.getvalue())


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def write_data(runs):
    Path("squares.txt").write_text("".join(f"{n} {n * n}\n" for n in range(60)))
    records = [(word, n) for n in range(20) for word in ("up", "down")]
    classes = "".join(f"{word}{n},{word}wards\n" for word, n in records)
    Path("classes.csv").write_text("text,label\n" + classes)
    Path("few.csv").write_text("text\nup31\ndown7\n")
    if "gated" in runs:
        Path("policy.json").write_text(json.dumps(GATED_POLICY))
    if "regression" in runs:
        scores = "".join(f"{word}{n},{len(word) - 2.5 + n / 100:.2f}\n" for word, n in records)
        Path("scores.csv").write_text("text,label\n" + scores)
    if "vit" in runs:
        rng = np.random.default_rng(0)
        for name, lowest in (("dark", 0), ("light", 128)):
            Path("pictures", name).mkdir(parents=True)
            for number in range(5):
                pixels = rng.integers(lowest, lowest + 128, (4, 4), np.uint8)
                Image.fromarray(pixels).save(f"pictures/{name}/{number}.png")


def opened(model, run):
    """Returns the figures of a run or of its export: predicted rows, or the loss on a text."""
    if run not in PREDICTS_ON:
        return {"loss": command("eval", f"--model={model}", "--text=squares.txt")["loss"]}
    with tempfile.TemporaryDirectory() as scratch:
        out = f"{scratch}/rows.jsonl"
        command("predict", f"--model={model}", f"--data={PREDICTS_ON[run]}", f"--out={out}")
        return {"data": PREDICTS_ON[run], "rows": read_lines(out)}


def resumed(run):
    """Returns the losses of four more steps, which a copy of the run takes."""
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(run, f"{scratch}/run")
        more = "--config.train.steps=24", "--config.train.log_every=1"
        summary = command("train", f"--workdir={copy}", *more)
        losses = [record["loss"] for record in read_lines(f"{copy}/metrics.jsonl")[-4:]]
    return {"losses": losses, "val_loss": summary["val_loss"]}


def write(runs):
    write_data(runs)
    figures = {"opened": {}, "resumed": {}}
    for run in runs:
        settings = COMMON | (RUNS | GATED_RUNS | MUON_RUNS)[run]
        flags = [f"--config.{field}={x}" for field, x in settings.items()]
        command("train", "--config=tiny", f"--workdir={run}", *flags)
        for path in Path(run).iterdir():  # charts, events and a description of this machine
            if path.stem not in ("config", "metrics", "summary", "checkpoints", "policy"):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        for path in Path(run).rglob("commit_success.txt"):  # in which Orbax notes the full path
            path.write_text("")
        figures["opened"][run] = opened(run, run)
        figures["resumed"][run] = resumed(run)
        if run in EXPORTS:
            out = f"{run}_{EXPORTS[run]}"
            command("export", f"--model={run}", f"--format={EXPORTS[run]}", f"--out={out}")
            figures["opened"][out] = opened(out, run)
    Path("figures.json").write_text(json.dumps(figures, indent=1) + "\n")


if __name__ == "__main__":
    commit = sys.argv[1]
    Path(commit).mkdir()
    with contextlib.chdir(commit):
        # The releases before it had no regression, adapters or pictures.
        runs = {"038d10d": RUNS, "038d10d_gated": GATED_RUNS}
        runs |= {"038d10d_muon": MUON_RUNS, "88b9fda": MUON_RUNS}
        write(list(runs.get(commit, ["plain", "classifier"])))
