"""`make gpu`: builds the kernels, and runs each part in a process of its own, under a time limit.

python -m experiments.gpu.run [--parts=check,gpt2,...] [--toy] [--unlimited] [--out=DIR]

It imports no JAX, so it holds none of the card's memory and outlives any fault there.
"""

import argparse
import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

# Each part's seconds, with what has never run on a GPU first. What one leaves goes to the next.
SECONDS = {
    "build": 100,
    "check": 270,
    "candidates": 170,
    "epilogues": 90,
    "float8_layers": 100,
    "float8": 220,
    "finetuning": 130,
    "offload": 60,
    "packed_records": 70,
    "whole_rows": 70,
    "int8": 60,
    "breakdown": 40,
    "gpt2": 110,
}
NEEDS_TORCH = ("packed_records", "whole_rows", "gpt2")
_BUILD = Path("build/gpu")
_FLOAT8_TIMES = Path("sunformer/precision/float8_times.json")
Command = Sequence[str]


def _folder_of(package: str) -> Path | None:
    spec = importlib.util.find_spec(package)
    return Path(next(iter(spec.submodule_search_locations or ()))) if spec else None


def _build_commands() -> list[Command]:
    configure = ["cmake", "-S", ".", "-B", str(_BUILD), "-DCMAKE_BUILD_TYPE=Release"]
    configure.append(f"-DXLA_INCLUDE={_folder_of('jaxlib')}/include")
    if nvidia := _folder_of("nvidia"):  # which has cuBLAS, if the toolkit lacks it
        configure.append(f"-DCMAKE_PREFIX_PATH={nvidia}/cu13;{nvidia}/cublas")
    # With -k, a library that does not compile leaves the others.
    build = ["cmake", "--build", str(_BUILD), "--parallel", str(os.cpu_count()), "--", "-k"]
    return [[*configure, "-G", "Unix Makefiles"], build]


def commands(part: str, out: Path, toy: bool) -> list[Command]:
    """Returns the commands that make up a part."""
    if part == "build":
        return _build_commands()
    if part == "check":
        return [[sys.executable, "-m", "sunformer", "check", *["--only=ALiBi"] * toy]]
    flags = f"--parts={part}", f"--out={out}/report", *["--toy"] * toy
    return [[sys.executable, "-m", "experiments.gpu", *flags]]


def run(steps: Iterable[Command], log: Path, deadline: float | None) -> str:
    """Runs commands until one fails, with their output at the end of `log`. Returns the outcome."""
    for command in steps:
        with log.open("ab") as file:
            try:
                process = subprocess.Popen(command, stdout=file, stderr=file, process_group=0)
            except OSError as error:
                return f"FAILED: {error}"
        try:
            if status := process.wait(None if deadline is None else deadline - time.monotonic()):
                return f"FAILED with status {status}"
        except subprocess.TimeoutExpired:
            return "FAILED: out of time"
        finally:  # with its compilers and workers, which could keep the card's memory
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    return "done"


def run_in_turn(
    parts: Sequence[str], out: Path, toy: bool, is_limited: bool = True
) -> dict[str, str]:
    """Runs the parts, whichever fail, and returns each one's outcome."""
    out.mkdir(parents=True, exist_ok=True)
    (log := out / "log.txt").touch()
    outcomes, start = {}, time.monotonic()
    deadline = start if is_limited else None
    for part in parts:
        if toy and part in NEEDS_TORCH and not importlib.util.find_spec("torch"):
            outcomes[part] = "skipped: it needs PyTorch"
            continue
        print(f"== {part}, after {time.monotonic() - start:.0f} s", flush=True)
        deadline = None if deadline is None else deadline + SECONDS[part]
        before = log.stat().st_size
        outcomes[part] = run(commands(part, out, toy), log, deadline)
        if part != "build" or outcomes[part] != "done":
            print(log.read_bytes()[before:][-3000:].decode(errors="replace"), flush=True)
        if part == "build" and (kernels := _BUILD / "libsunformer_kernels.so").exists():
            os.environ["SUNFORMER_KERNELS"] = str(kernels.absolute())
        if part == "float8_layers" and not toy:
            shutil.copy(_FLOAT8_TIMES, out)
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", default="", help="some of the parts")
    parser.add_argument("--unlimited", action="store_true", help="stops no part for its time")
    parser.add_argument("--toy", action="store_true", help="rehearses at small sizes, anywhere")
    parser.add_argument("--out", type=Path, help="the folder of the report and the log")
    given = parser.parse_args()
    known = list(SECONDS)[1:]
    parts = list(dict.fromkeys(given.parts.split(","))) if given.parts else known
    if unknown := [x for x in parts if x not in known]:
        sys.exit(f"there is no part {unknown[0]!r}; use some of {', '.join(known)}")
    if not (given.toy or shutil.which("nvidia-smi")):
        sys.exit("There is no NVIDIA GPU here. To rehearse at small sizes, add TOY=1.")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # so that the part ends too
    os.environ["PYTHONUNBUFFERED"] = "1"
    build = [] if os.environ.get("SUNFORMER_KERNELS") else ["build"]
    out = given.out or Path("results/gpu_toy" if given.toy else "results/gpu")
    outcomes = run_in_turn([*build, *parts], out, given.toy, not (given.toy or given.unlimited))
    print(*(f"{part}: {outcome}" for part, outcome in outcomes.items()), sep="\n")
    print(f"The report and the log are in {out}")
    sys.exit(any(outcome.startswith("FAILED") for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
