"""Real Slurm and Ray clusters on one machine: a head and two nodes, each in a network namespace."""

import abc
import contextlib
import getpass
import importlib.metadata
import os
import secrets
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from experiments.cluster.networks import Switched
from sunformer.sweeps.ray import without_cloud_lookups

HEAD, NODES = 0, (1, 2)
_NAMES = ("head", "node1", "node2")
_SLURM_CONF = """\
ClusterName=sunformer
SlurmctldHost=head
SlurmUser={user}
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=30
NodeName=node[1-2] CPUs=2
PartitionName=low Nodes=ALL Default=YES PriorityTier=1
PartitionName=high Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


def wait_until(holds: Callable[[], object], what: str, seconds: float = 600) -> None:
    deadline = time.monotonic() + seconds
    while not holds():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds:.0f} s for {what}")
        time.sleep(0.2)


class Cluster(abc.ABC):
    """Has four cores as its scheduler counts them, so a quota of two is not its size."""

    name: str
    sweep_flags: Sequence[str]

    def __init__(self, hosts: Switched, folder: Path, stack: contextlib.ExitStack) -> None:
        self.hosts, self.folder, self._stack = hosts, folder, stack
        self.environment = dict(os.environ)
        folder.mkdir(parents=True)
        entries = [f"{hosts.address(slot)} {name}\n" for slot, name in enumerate(_NAMES)]
        (folder / "hosts").write_text("127.0.0.1 localhost\n" + "".join(entries))

    def on(self, slot: int, *command: object) -> list[str]:
        """Returns a command as that host runs it, with its own name and table of hosts."""
        table = shlex.quote(str(self.folder / "hosts"))
        enter = f'mount --bind {table} /etc/hosts && hostname {_NAMES[slot]} && exec "$@"'
        wrapper = ["unshare", "--mount", "--uts", "sh", "-c", enter, "sh"]
        return [*self.hosts.prefix(slot), *wrapper, *map(str, command)]

    def run(self, *command: object) -> str:
        """Runs a command on the head, and returns what it prints."""
        return subprocess.check_output(self.on(HEAD, *command), env=self.environment, text=True)

    def start(self, slot: int, log: str, *command: object) -> subprocess.Popen[bytes]:
        """Starts a command on a host. It is ended with the cluster."""
        with (self.folder / f"{log}.log").open("ab") as file:
            process = subprocess.Popen(
                self.on(slot, *command), env=self.environment, stdout=file, stderr=file
            )
        self._stack.callback(process.wait)
        self._stack.callback(process.terminate)
        return process

    @abc.abstractmethod
    def version(self) -> str: ...

    @abc.abstractmethod
    def start_job(self, config: Path, workdir: Path) -> None:
        """Submits one run with a process on each node."""

    @abc.abstractmethod
    def preempt(self) -> None:
        """Gives both nodes to another job, and returns when that has ended."""


class Slurm(Cluster):
    name = "Slurm"
    sweep_flags = ("--executor=slurm",)

    @staticmethod
    def is_installed() -> bool:
        return all(map(shutil.which, ("slurmctld", "slurmd", "sbatch")))

    def __init__(self, hosts: Switched, folder: Path, stack: contextlib.ExitStack) -> None:
        super().__init__(hosts, folder, stack)
        conf = folder / "slurm.conf"
        conf.write_text(_SLURM_CONF.format(folder=folder, user=getpass.getuser()))
        self.environment["SLURM_CONF"] = str(conf)
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # which is left unused
        (folder / "state").mkdir()
        self.start(HEAD, "slurmctld", "slurmctld", "-D")
        for slot in NODES:
            self.start(slot, _NAMES[slot], "slurmd", "-D", "-N", _NAMES[slot])
        idle = "sinfo", "--noheader", "--partition=low", "--states=idle", "--format=%D"
        wait_until(lambda: self.run(*idle).strip() == "2", "Slurm's nodes", 60)
        stack.callback(self._empty_queue)

    def _empty_queue(self) -> None:
        self.run("scancel", f"--user={os.getuid()}")
        wait_until(lambda: not self.run("squeue", "--noheader"), "Slurm's jobs to end")

    def version(self) -> str:
        return self.run("sinfo", "--version").split()[-1]

    def start_job(self, config: Path, workdir: Path) -> None:
        train = [sys.executable, "-m", "sunformer", "train", f"--config={config}"]
        command = shlex.join(["srun", *train, f"--workdir={workdir}"])
        output = f"--output={self.folder}/job.log", "--open-mode=append"
        self.run("sbatch", "--nodes=2", "--ntasks=2", "--requeue", *output, f"--wrap={command}")

    def preempt(self) -> None:
        self.run("srun", "--quiet", "--partition=high", "--nodes=2", "--exclusive", "sleep", "2")


class Ray(Cluster):
    """Ray has no priorities. What schedules its nodes, such as Kueue, ends them by SIGTERM."""

    name = "Ray"

    @staticmethod
    def is_installed() -> bool:
        return Path(sys.executable).with_name("ray").exists()

    def __init__(self, hosts: Switched, folder: Path, stack: contextlib.ExitStack) -> None:
        super().__init__(hosts, folder, stack)
        self._address = f"{hosts.address(HEAD)}:6379"
        self.sweep_flags = "--executor=ray", f"--address={self._address}"
        self.environment |= without_cloud_lookups(folder) | {"RAY_TMPDIR": str(folder)}
        self.environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        self._start_node(HEAD, "--head", "--num-cpus=0", "--include-dashboard=false")
        self._wait_for("Ray runtime started", 1, HEAD)
        self._starts = 0
        self._start_workers()

    def _start_node(self, slot: int, *flags: str) -> subprocess.Popen[bytes]:
        ray = Path(sys.executable).with_name("ray")
        own = f"--node-ip-address={self.hosts.address(slot)}", "--object-store-memory=100000000"
        return self.start(slot, _NAMES[slot], ray, "start", "--block", *own, *flags)

    def _start_workers(self) -> None:
        flags = f"--address={self._address}", "--num-cpus=2"
        self._workers = []
        self._starts += 1
        for slot in NODES:  # in turn, as they name their sockets in one folder
            self._workers.append(self._start_node(slot, *flags))
            self._wait_for("Ray runtime started", self._starts, slot)

    def _wait_for(self, text: str, count: int, slot: int) -> None:
        log = self.folder / f"{_NAMES[slot]}.log"
        wait_until(lambda: log.read_text().count(text) >= count, f"Ray on {_NAMES[slot]}")

    def version(self) -> str:
        return importlib.metadata.version("ray")

    def start_job(self, config: Path, workdir: Path) -> None:
        script = "-m", f"{__package__}.ray_job", self._address, config, workdir
        self.start(HEAD, "job", sys.executable, *script)

    def preempt(self) -> None:
        for process in self._workers:
            process.terminate()
        for process in self._workers:
            process.wait()
        self._start_workers()
