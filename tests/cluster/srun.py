"""A stand-in for srun, whose hosts n0, n1, ... are all this machine."""

import argparse
import contextlib
import os
import signal
import subprocess
import sys

parser = argparse.ArgumentParser()
for name in ("ntasks", "nodes", "ntasks-per-node", "kill-on-bad-exit"):
    parser.add_argument(f"--{name}", type=int)
parser.add_argument("--export")
parser.add_argument("--nodelist")
parser.add_argument("--overlap", action="store_true")
parser.add_argument("--exclude", default="")
parser.add_argument("command", nargs=argparse.REMAINDER)
options = parser.parse_args()
hosts = [f"n{n}" for n in range(int(os.environ["SLURM_JOB_NUM_NODES"]))]
hosts = [host for host in hosts if host not in options.exclude.split(",")]
if options.nodes > len(hosts) or options.nodelist == os.environ.get("DOWN", ""):
    sys.exit("srun: error: more nodes than there are")

tasks = []
signal.signal(signal.SIGTERM, lambda *_: sys.exit(137))
try:
    for rank in range(options.ntasks):
        own = {"SLURM_PROCID": str(rank), "SLURM_NTASKS": str(options.ntasks)}
        own["SLURMD_NODENAME"] = hosts[rank // options.ntasks_per_node]
        tasks.append(subprocess.Popen(options.command, env=os.environ | own, process_group=0))
    sys.exit(max(task.wait() for task in tasks))
finally:
    for task in tasks:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(task.pid, signal.SIGKILL)
