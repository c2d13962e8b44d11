"""A stand-in for a training process that starts at once, since it does not import JAX.

Its argument maps a place to what the process there does in each attempt. By default it waits for
the others, and succeeds if none of them has anything to do.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

folder = Path(os.environ["SUNFORMER_ATTEMPT"])
if "SLURM_PROCID" in os.environ:
    rank, count = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
    place = os.environ["SLURMD_NODENAME"]
else:
    rank, count, slot, *_ = json.loads(os.environ["SUNFORMER_LAUNCH"])
    place = f"slot {slot}"
acts = json.loads(sys.argv[1]).get(place, [])
act = [*acts[int(folder.name) - 1 :], ""][0]
if act == "refuses":
    sys.exit(2)
if act == "cannot start":
    time.sleep(rank == 0)
    raise ImportError
signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))


def write(name, value):
    (partial := folder / f".{name}").write_text(json.dumps(value))
    partial.replace(folder / name)


write(f"act{rank}", [act, os.getpid()])
while len(list(folder.glob("act*"))) < count:
    time.sleep(0.01)
everyones = [json.loads(path.read_text())[0] for path in folder.glob("act*")]
for step in range(1, 3000):
    spent = {"input": 0, "compute": 0.3 if act == "lags" else 0.1, "transfer": 0}
    with (folder / f"rank{rank}.jsonl").open("a") as file:
        print(json.dumps({"step": step, "waiting": 0.3 - spent["compute"]} | spent), file=file)
    status = {"pid": os.getpid(), "time": time.time(), "idle": 100 * ("hangs" in everyones)}
    write(f"rank{rank}.json", status | {"phase": "compute" if act == "hangs" else "waiting"})
    if act == "dies":
        os.kill(os.getpid(), signal.SIGKILL)
    if act == "raises":
        raise MemoryError("\x1b[2J")
    if not any(everyones):
        break
    if (folder / "stop").exists():
        sys.exit(143)
    time.sleep(0.02)
