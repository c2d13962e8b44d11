"""Times whole training steps and runs, beside plain JAX and PyTorch.

python -m experiments.throughput [--parts=linear,steps,gpt2,levels,recipe,depth] [--isa=avx2]
"""

import json
import os
import subprocess
import sys
import tempfile
import time

from absl import app, flags
from matplotlib.figure import Figure

from experiments import linear_layer
from experiments import throughput_contenders as contenders
from experiments.findings import Finding, Row, Rows, raw, spread, table
from experiments.lab import require_kernels, run_parts
from experiments.processes import HELD_TO, hold_to, status_bytes
from experiments.workloads import SIX_LAYERS, Settings, flops_of, timing_config
from sunformer.checkpoints.workdir import Record
from sunformer.config.fields import Config
from sunformer.data.corpora import corpus_files
from sunformer.ops import native
from sunformer.perf.allocator import restart_with_huge_pages

PARTS = flags.DEFINE_list("parts", "linear,steps,gpt2,levels,recipe,depth", "which tables to make")
ROUNDS = flags.DEFINE_integer("rounds", 3, "turns per contender")
ISA = flags.DEFINE_enum("isa", None, list(HELD_TO), "holds every contender to this instruction set")
PLAIN = flags.DEFINE_bool("plain", True, "races plain JAX too")
SEEDS = flags.DEFINE_integer("seeds", 3, "of the recipe, in int8 and in float32")
TOY = flags.DEFINE_bool("toy", False, "shrinks everything, to check that it runs")
OUT = flags.DEFINE_string("out", "results/throughput", "stem of the report's files")

GPT2 = {"model.layers": 12, "model.width": 768, "model.heads": 12, "model.vocab_size": 50257}
GPT2 |= {"model.bias": True, "model.seq_len": 1024, "train.batch_size": 4}
_TOY = {"model.layers": 1, "model.width": 24, "model.seq_len": 32, "model.vocab_size": 99}


def sized(*changes: Settings) -> Config:
    return timing_config(*changes, _TOY if TOY.value else {})


def tokens(config: Config) -> int:
    return config.train.batch_size * config.model.seq_len


def our_policies() -> list[str]:
    paired = native.is_paired(native.instruction_set(), "bfloat16")
    return ["float32", *["bfloat16"] * paired, "int8"]


def report(title: str, config: Config, race: contenders.Race, *compared: str) -> dict[str, Rows]:
    def row(name: str, details: Record) -> Row:
        found: Row = {"contender": name}
        if timing := race.timings.get(name):
            found |= {"ms": timing, "tokens/s": f"{tokens(config) / timing.seconds:,.0f}"}
            for ours in compared:
                found[f"{ours} over it"] = f"{race.timings[ours].speedup_over(timing):.2f}×"
            found["of the peak"] = f"{flops_of(config) / timing.seconds / race.peak_flops:.0%}"
        else:
            found["ms"] = "lost a heat, {1:,.0f} to {0:,.0f}".format(
                *sorted(1e3 * x for x in details["heat"].values())
            )
        found["peak MB"] = f"{details['peak_bytes'] / 1e6:,.0f}"
        return found | {"first step, s": f"{details['first_step_seconds']:.0f}"}

    peak = f"{native.instruction_set()}, with a float32 peak of {race.peak_flops / 1e9:.0f} GFLOP/s"
    return {f"{title}; on {peak}": [row(name, x) for name, x in race.details.items()]}


def stored(race: contenders.Race) -> Record:
    return race._asdict() | {"timings": raw(race.timings)}


def against_torch(title: str, configs: dict[str, Config], *, large: bool = False) -> Finding:
    tables: dict[str, Rows | Figure] = {}
    results = {}
    for name, config in configs.items():
        entries = {
            policy: (contenders.ours, contenders.in_policy(config, policy))
            for policy in our_policies()
        }
        if PLAIN.value and not large:
            entries["plain JAX, float32"] = contenders.plain, entries["float32"][1]
        entries |= contenders.torch_entries(config, compiled=not TOY.value)
        race = contenders.race(entries, ROUNDS.value, heats=large)
        tables |= report(name, config, race, *our_policies())
        results[name] = stored(race)
    return Finding(title, contenders.torch_dtypes()[1], parts=tables, results=results)


def linear() -> Finding:
    return linear_layer.compare(3 * ROUNDS.value, TOY.value)


def steps() -> Finding:
    configs = {
        f"6 layers, T={T}": sized(SIX_LAYERS, {"model.seq_len": T, "train.batch_size": 4096 // T})
        for T in (256, 2048)
    }
    return against_torch("Training steps", configs)


def gpt2() -> Finding:
    return against_torch("GPT-2 124M", {"4 × 1,024 tokens": sized(GPT2)}, large=True)


def levels() -> Finding:
    # `train` calibrates from O2 up, which leaves a new model of this size in int8.
    policies = {"O0": "auto", "O1": "auto", "O2": "int8", "O3": "int8"}
    entries = {
        level: (contenders.ours, sized(SIX_LAYERS, {"boost": level, "precision.policy": policy}))
        for level, policy in policies.items()
    }
    race = contenders.race(entries, 2 * ROUNDS.value)
    tables = report("6 layers, T=256", entries["O1"][1], race, "O1")
    return Finding("Boost levels", parts=dict(tables), results=stored(race))


def whole_run(folder: str, *arguments: str) -> Record:
    """Runs Python with `folder` as its cache. Returns its summary, its time and its memory."""
    start, resident = time.perf_counter(), []
    with subprocess.Popen(
        [sys.executable, "-m", *arguments],
        env=os.environ | {"XDG_CACHE_HOME": folder, "TORCHINDUCTOR_CACHE_DIR": folder},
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
    """From the start of the process to its exit, with nothing compiled beforehand.

    Each seed runs in int8 and in float32, and PyTorch's ways take turns between the seeds.
    """
    (text,), count = corpus_files("tinyshakespeare"), 10 if TOY.value else 2000
    train = ["sunformer", "train", "--config=shakespeare_char", f"--config.data.path={text}"]
    train.append(f"--config.train.steps={count}")
    floats = [x for x in contenders.torch_dtypes()[0] if x != "int8"]
    theirs = [(dtype, mode) for mode in ("eager", "compiled")[: 2 - TOY.value] for dtype in floats]
    runs: dict[str, list[Record]] = {}
    for seed in range(SEEDS.value):
        commands = {
            x: [*train, f"--config.precision.policy={x}", f"--config.train.seed={seed}"]
            for x in ("int8", "float32")
        }
        for dtype, mode in theirs[seed :: SEEDS.value]:
            worker = ["third_party.torch_worker", "recipe", str(text), str(count)]
            commands[f"PyTorch {mode}, {dtype}"] = [*worker, dtype, mode]
        for name, command in commands.items():
            print(f"seed {seed}: {name}", file=sys.stderr)
            with tempfile.TemporaryDirectory() as folder:
                where = [] if "PyTorch" in name else [f"--workdir={folder}/run"]
                runs.setdefault(name, []).append(whole_run(folder, *command, *where))

    def row(name: str, each: list[Record]) -> Row:
        resident = each[0]["resident_bytes"]
        quarters = (f"{resident[len(resident) * i // 4] / 1e6:.0f}" for i in (1, 2, 3))
        return {
            "run": name,
            "seconds": spread([x["seconds"] for x in each], ".0f"),
            "validation loss": spread([x["val_loss"] for x in each], ".4f"),
            "resident MB after 1/4, 1/2 and 3/4": ", ".join(quarters),
        }

    title = f"The whole shakespeare_char run, on {native.instruction_set()}"
    return table(title, [row(*x) for x in runs.items()], runs)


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
    require_kernels()
    if ISA.value:
        hold_to(ISA.value)
    run_parts(PARTS.value, OUT.value, linear, steps, gpt2, levels, recipe, depth)


if __name__ == "__main__":
    app.run(main)
