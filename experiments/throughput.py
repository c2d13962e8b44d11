"""Times whole training steps and runs, beside plain JAX and PyTorch.

python -m experiments.throughput [--parts=steps,gpt2,levels,recipe,depth]
"""

import json
import os
import subprocess
import sys
import tempfile
import time

from absl import app, flags
from matplotlib.figure import Figure

from experiments import throughput_contenders as contenders
from experiments.findings import Finding, Rows, raw, table
from experiments.lab import HAS_TORCH, run_parts
from experiments.processes import status_bytes, workers
from experiments.workloads import SIX_LAYERS, Settings, flops_of, timing_config
from sunformer.config import boost
from sunformer.config.fields import Config
from sunformer.data.corpora import corpus_files
from sunformer.ops import native
from sunformer.perf.allocator import restart_with_huge_pages
from sunformer.store.workdir import Record

PARTS = flags.DEFINE_list("parts", "steps,gpt2,levels,recipe,depth", "which tables to make")
ROUNDS = flags.DEFINE_integer("rounds", 3, "turns per contender")
TOY = flags.DEFINE_bool("toy", False, "shrinks everything, to check that it runs")
OUT = flags.DEFINE_string("out", "results/throughput", "stem of the report's files")

GPT2 = {"model.layers": 12, "model.width": 768, "model.heads": 12, "model.vocab_size": 50257}
GPT2 |= {"model.bias": True, "model.seq_len": 1024, "train.batch_size": 4}
_TOY = {"model.layers": 1, "model.width": 24, "model.seq_len": 32, "model.vocab_size": 99}
_LONGEST_STEP_SECONDS = 120


def sized(*changes: Settings) -> Config:
    return timing_config(*changes, _TOY if TOY.value else {})


def tokens(config: Config) -> int:
    return config.train.batch_size * config.model.seq_len


def with_torch(config: Config, notes: list[str]) -> dict[str, contenders.Contender]:
    if not HAS_TORCH:
        return {}
    dtype = config.precision.policy
    with workers() as pool:
        rate = pool.submit(contenders.torch_product_rate, dtype).result()
    if flops_of(config) / rate > _LONGEST_STEP_SECONDS:
        notes.append(
            f"PyTorch was skipped in {dtype}: its product runs at {rate / 1e9:.1f} GFLOP/s."
        )
        return {}
    entries: dict[str, contenders.Contender] = {"PyTorch eager": (contenders.torch_eager, config)}
    if not TOY.value:
        entries["PyTorch compiled"] = contenders.torch_compiled, config
    return entries


def report(
    title: str, config: Config, race: contenders.Race, first: str = "ours"
) -> dict[str, Rows | Figure]:
    flops = flops_of(config)
    rows = [
        {
            "contender": name,
            "ms": timing,
            "tokens/s": f"{tokens(config) / timing.seconds:,.0f}",
            f"{first} over it": f"{race.timings[first].speedup_over(timing):.2f}×",
            "MFU": f"{flops / timing.seconds / race.peak_flops:.0%}",
            "peak MB": f"{race.details[name]['peak_bytes'] / 1e6:,.0f}",
            "first step, s": f"{race.details[name]['first_step_seconds']:.0f}",
        }
        for name, timing in race.timings.items()
    ]
    return {f"{title}; a peak of {race.peak_flops / 1e9:.0f} GFLOP/s": rows}


def stored(race: contenders.Race) -> Record:
    return race._asdict() | {"timings": raw(race.timings)}


def steps() -> Finding:
    notes: list[str] = []
    tables: dict[str, Rows | Figure] = {}
    results = {}
    for dtype in ("float32", "bfloat16"):
        for length in (256, 2048):
            shape = {"model.seq_len": length, "train.batch_size": 4096 // length}
            config = sized(SIX_LAYERS, shape, {"precision.policy": dtype})
            entries = {"ours": (contenders.ours, config), "plain JAX": (contenders.plain, config)}
            race = contenders.race(entries | with_torch(config, notes), ROUNDS.value, dtype)
            tables |= report(title := f"6 layers, T={length}, {dtype}", config, race)
            results[title] = stored(race)
    return Finding("Training steps", " ".join(notes), parts=tables, results=results)


def gpt2() -> Finding:
    notes: list[str] = []
    config = sized(GPT2, {"precision.policy": "float32"})
    entries = {"ours": (contenders.ours, config)} | with_torch(config, notes)
    race = contenders.race(entries, ROUNDS.value, "float32")
    tables = report("4 × 1,024 tokens, float32", config, race)
    return Finding("GPT-2 124M", " ".join(notes), parts=tables, results=stored(race))


def levels() -> Finding:
    entries = {
        x: (contenders.ours, sized(SIX_LAYERS, {"boost": x})) for x in ("O0", "O1", "O2", "O3")
    }
    race = contenders.race(entries, 2 * ROUNDS.value, policy := boost.fastest_policy())
    title = f"On 6 layers, T=256. O2 is {policy} here, as is the peak"
    tables = report(title, entries["O1"][1], race, first="O1")
    return Finding("Boost levels", parts=tables, results=stored(race))


def whole_run(folder: str, *arguments: str) -> Record:
    """Runs Python with `folder` as its cache. Returns its summary, its time and its memory."""
    start, resident = time.perf_counter(), []
    with subprocess.Popen(
        [sys.executable, "-m", *arguments],
        env=os.environ | {"XDG_CACHE_HOME": folder},
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    ) as process:
        while process.poll() is None:
            try:
                process.wait(1)
            except subprocess.TimeoutExpired:
                resident.append(status_bytes("VmRSS", process.pid))
        seconds, output = time.perf_counter() - start, process.communicate()[0]
    if process.returncode:
        sys.exit(f"python -m {' '.join(arguments)} failed; run it to see why")
    return json.loads(output) | {"seconds": seconds, "resident_bytes": resident or [0]}


def recipe() -> Finding:
    """From the start of the process to its exit, with nothing compiled beforehand."""
    (text,), count, runs = corpus_files("tinyshakespeare"), 10 if TOY.value else 2000, {}
    train = ["sunformer", "train", "--config=shakespeare_char", f"--config.data.path={text}"]
    train.append(f"--config.train.steps={count}")
    mixed = ["O2"] if boost.fastest_policy() != "float32" else []  # or else O2 is O1
    for name in ("O1", *(["PyTorch"] if HAS_TORCH else []), "O0", *mixed):
        with tempfile.TemporaryDirectory() as folder:
            ours = (*train, f"--config.boost={name}", f"--workdir={folder}/run")
            theirs = ("third_party.torch_worker", "recipe", str(text), str(count))
            runs[name] = whole_run(folder, *(theirs if name == "PyTorch" else ours))
    rows = []
    for name, run in runs.items():
        resident = run["resident_bytes"]
        quarters = (f"{resident[len(resident) * i // 4] / 1e6:.0f}" for i in (1, 2, 3))
        row = {
            "run": name,
            "seconds": f"{run['seconds']:.0f}",
            "validation loss": f"{run['val_loss']:.3f}",
        }
        rows.append(row | {"resident MB after 1/4, 1/2 and 3/4": ", ".join(quarters)})
    return table("The whole shakespeare_char run", rows, runs)


def depth() -> Finding:
    rows = []
    for layers in (1,) if TOY.value else (4, 48):
        with tempfile.TemporaryDirectory() as folder:
            train = ("sunformer", "train", "--config=tiny", f"--config.model.layers={layers}")
            short = ("--config.train.steps=1", "--config.train.sample_tokens=0")
            runs = {
                x: whole_run(folder, *train, *short, f"--workdir={folder}/{x}")
                for x in ("cold", "cached")
            }
        rows.append(
            {"layers": layers} | {k: round(x["compile_seconds"], 1) for k, x in runs.items()}
        )
    return table("Seconds to trace and compile the step", rows, rows)


def main(_: list[str]) -> None:
    restart_with_huge_pages()  # every contender's process inherits it
    if not native.library():
        sys.exit(native.NOT_BUILT)
    run_parts(PARTS.value, OUT.value, steps, gpt2, levels, recipe, depth)


if __name__ == "__main__":
    app.run(main)
