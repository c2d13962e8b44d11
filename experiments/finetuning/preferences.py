"""DPO with LoRA beside TRL, on preferences that are constructed from Banking77's questions."""

import csv
import json
import tempfile
from pathlib import Path

import jax
import numpy as np
from huggingface_hub import snapshot_download

from experiments.commands import TUNED_MALLOC, Timed, run_timed, train_flags
from experiments.findings import Finding, Row, within
from experiments.finetuning.whole import SMOL
from experiments.workloads import Settings
from sunformer.batch import row_keys
from sunformer.checkpoints.opening import open_model
from sunformer.config.files import load_config
from sunformer.jobs.prepare import prepare
from sunformer.models.adapters import LORA_NAMES
from sunformer.ops import native
from sunformer.tasks.base import LossContext
from sunformer.trees import Params, by_name, map_named
from third_party import trl_dpo

BATCH, RATE, HELD_OUT = 8, 2e-4, 16
HEAT_STEPS = 3
TOLERANCE = 1e-3
_FILES = "data.path", "data.validation_path"
_HELPFUL = (
    "That is a question about {}. I can look into it now, and will tell you what I find.",
    "Thanks for asking. This comes under {}, and I will take you through it step by step.",
    "Certainly, I can help with {}. Please open the app, and I will guide you from there.",
)
_UNHELPFUL = (
    "No idea. It might be {}, or it might not, so try searching the website yourself.",
    "We do not deal with that here. Ask somebody else about {} and see what they say.",
    "Probably {}, but who knows? Come back another day if it still bothers you.",
)


def write_pairs(data: Path, folder: Path, counts: list[int]) -> list[str]:
    """Writes a file of chats for each count. A helpful answer on the right topic is chosen."""
    with (data / "banking77/train.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    rng = np.random.default_rng(0)
    order = iter(rng.permutation(len(rows)))

    def answer(forms: tuple[str, ...], row: dict[str, str]) -> list[dict[str, str]]:
        text = forms[rng.integers(len(forms))].format(row["category"].replace("_", " ").lower())
        return [{"role": "assistant", "content": text}]

    def pair() -> str:
        own, other = rows[next(order)], rows[next(order)]
        answers = {"chosen": answer(_HELPFUL, own), "rejected": answer(_UNHELPFUL, other)}
        return json.dumps({"prompt": [{"role": "user", "content": own["text"]}]} | answers) + "\n"

    paths = [folder / f"pairs{number}.jsonl" for number in range(len(counts))]
    for path, count in zip(paths, counts, strict=True):
        path.write_text("".join(pair() for _ in range(count)), encoding="utf-8")
    return list(map(str, paths))


def differences(name: str, pairs: str, folder: Path) -> dict[str, float]:
    """Returns both losses of one batch, and the largest relative error of an adapter's gradient."""
    their_loss = trl_dpo.one_batch(name, pairs, folder)
    adapter = str(folder / "adapter")
    settings = {"model.pretrained": name, "model.lora_rank": trl_dpo.RANK}
    job = prepare(load_config("finetune", settings | dict.fromkeys(_FILES, pairs)))
    trainer, split = job.trainer(), job.dataset.validation
    (batch,) = jax.device_put(list(split.eval_batches(round(split.rows * split.steps_per_epoch))))
    weights = open_model(adapter).weights()
    nested = map_named(lambda key, _: weights[key], trainer.model_def.shapes)

    def loss(params: Params, frozen: Params) -> jax.Array:
        model = trainer.model_def.model(params, frozen)
        found = trainer.task.loss(model, batch, LossContext(True, row_keys(batch), {}))
        return jax.numpy.asarray(found.total) / found.weight

    our_loss, ours = jax.jit(jax.value_and_grad(loss))(*trainer.model_def.split(nested))
    theirs = open_model(str(folder / "gradients")).weights()
    errors = [
        np.linalg.norm(x - theirs[key]) / np.linalg.norm(theirs[key])
        for key, x in by_name(ours).items()
        if key.endswith(LORA_NAMES)
    ]
    return {"ours": float(our_loss), "theirs": their_loss, "gradients": float(max(errors))}


def parity(data: Path) -> Finding:
    with tempfile.TemporaryDirectory() as folder:
        (pairs,) = write_pairs(data, Path(folder), [4])
        found = differences(SMOL, pairs, Path(folder))
    gaps = [found["ours"] / found["theirs"] - 1, found["gradients"]]
    claim = within(
        "DPO equals TRL's", "relative error", [max(map(abs, gaps))], TOLERANCE, exact=True
    )
    row: Row = {
        "our loss": f"{found['ours']:.6f}",
        "TRL's": f"{found['theirs']:.6f}",
        "largest relative error of a gradient": f"{found['gradients']:.1e}",
    }
    return Finding("DPO on one batch, in float32", claims=[claim], parts={"": [row]}, results=found)


def race(data: Path, work: Path, pairs: int, setups: list[str]) -> Finding:
    """Times an epoch on each side. TRL runs in whichever of the setups is fastest in a heat.

    Each timing is kept in `work`, so that a command that was stopped goes on.
    """
    snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    work.mkdir(parents=True, exist_ok=True)
    files = write_pairs(data, work, [pairs, HELD_OUT])

    def timed(label: str, arguments: list[object], environment: dict[str, str]) -> Timed:
        kept = work / f"{label}.{pairs}.json"
        if not kept.exists():
            with tempfile.TemporaryDirectory() as out:
                command = [str(x).replace("{out}", out) for x in arguments]
                kept.write_text(json.dumps(run_timed(command, environment)))
        return Timed(*json.loads(kept.read_text()))

    def theirs(setup: str, steps: int) -> Timed:
        arguments = ["third_party.trl_dpo", SMOL, *files, "{out}", steps, BATCH, RATE, setup]
        return timed(f"{setup}.{steps}", arguments, TUNED_MALLOC)

    settings: Settings = {"model.pretrained": SMOL, "model.lora_rank": trl_dpo.RANK}
    settings |= {"train.epochs": 1, "train.batch_size": BATCH, "optimizer.learning_rate": RATE}
    flags = train_flags(settings | dict(zip(_FILES, files, strict=True)))
    ours = timed("ours", ["sunformer", "train", *flags, "--workdir={out}/run"], {})
    heats = theirs(",".join(setups), HEAT_STEPS).printed if setups[1:] else {}
    best = min(heats, key=lambda x: heats[x]["step_seconds"], default=setups[0])
    peer = theirs(best, -1)
    outcomes = {"ours": ours, f"TRL, {best}": peer._replace(printed=peer.printed[best])}
    rows: list[Row] = [
        {
            "contender": name,
            "seconds": f"{x.seconds:.0f}",
            "speed": f"{peer.seconds / x.seconds:.2f}×",
            "peak, GB": f"{x.peak / 1e9:.2f}",
            "validation loss": f"{x.printed['val_loss']:.3f}",
        }
        for name, x in outcomes.items()
    ]
    title = f"DPO with LoRA on {pairs} constructed pairs, on {native.instruction_set()}"
    return Finding(title, parts={"": rows}, results={"heats": heats, **outcomes})
