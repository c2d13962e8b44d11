"""Each scheduler's environment, replayed with network namespaces as hosts, must give one job.

python -m experiments.schedulers.replays [--parts=joining,refusals,sigterm] [--cases=NAME,...]

A job is one if both ranks exit with 0, the summary counts two processes, and every loss equals that
of `sunformer launch --processes=2` bit for bit. A pre-emption passes if both ranks exit with 143
within 30 s of SIGTERM to one. torchrun and Ray Train are the real programs, and Kubernetes's API
server is a mock. It needs root, PyTorch and the extra `schedulers`. No host has a route to anything
but the others.
"""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import jax
from absl import app, flags

from experiments.cluster.networks import NO_RIGHTS, Switched, built
from experiments.findings import Finding, Row, table
from experiments.lab import in_turn, run_parts
from experiments.schedulers.clusters import HEAD, NODES, Ray, wait_until
from sunformer.checkpoints.manager import Checkpoints
from sunformer.checkpoints.workdir import read_metrics, read_summary
from sunformer.cli.launch import PROGRAM
from sunformer.cluster.records import attempts
from sunformer.errors import UserError

PARTS = flags.DEFINE_list("parts", "joining,refusals,sigterm", "what to run")
CASES = flags.DEFINE_list("cases", None, "of `joining`; the default is all")
STAGES = flags.DEFINE_list("stages", "imports,compilation,steps,validation", "of `sigterm`")
OUT = flags.DEFINE_string("out", "results/replays", "the report, without its suffix")

Process = subprocess.Popen[bytes]
Variables = Mapping[str, object]
_NOTICE_SECONDS = 30
_LONGEST_RUN = 900
_API_PORT = 6443
_CONFIG: dict[str, dict[str, object]] = {
    "model": {"layers": 1, "width": 32, "heads": 2, "seq_len": 32, "dropout": 0.1},
    "train": {"steps": 10, "batch_size": 8, "log_every": 1, "eval_every": 0, "sample_tokens": 0},
    "checkpoint": {"every": 0},
}
# A pod has a name, the cluster's names in its table of hosts, and its service account's files.
_ENTER = """\
mount --bind {folder}/hosts /etc/hosts && hostname {name} && mount -t tmpfs none /var/run/ &&
mkdir -p /var/run/secrets/kubernetes.io &&
ln -s {folder} /var/run/secrets/kubernetes.io/serviceaccount && exec "$@"
"""
_OWN_INITIALIZE = """\
import sys, jax, sunformer
address, rank, config, workdir = sys.argv[1:]
jax.distributed.initialize(address, 2, int(rank), cluster_detection_method="deactivate")
sunformer.train(config, workdir)
"""


class Replay:
    """One run on two hosts, which have the names of a Job's pods. A third is the head."""

    def __init__(self, hosts: Switched, folder: Path, stack: contextlib.ExitStack) -> None:
        self.hosts, self.folder, self.stack = hosts, folder, stack
        self.workdir, self.config = folder / "run", folder / "settings.json"
        self.addresses = [hosts.address(slot) for slot in NODES]
        self.job_name = "train-node-0"
        self.coordinator = f"{self.job_name}-0.train"
        entries = [
            f"{address} {self.job_name}-{rank}.train {self.job_name}-{rank}\n"
            for rank, address in enumerate(self.addresses)
        ]
        (folder / "hosts").write_text("127.0.0.1 localhost\n" + "".join(entries))
        self.write_config(lines=2000)

    def write_config(self, lines: int, validation: float = 0.02, **train: int) -> None:
        text = self.folder / "text.txt"
        text.write_text("".join(f"{n} squared is {n * n}.\n" for n in range(lines)))
        data = {"path": str(text), "validation_fraction": validation}
        settings = _CONFIG | {"data": data, "train": _CONFIG["train"] | train}
        self.config.write_text(json.dumps(settings))

    @property
    def arguments(self) -> list[str]:
        return ["train", f"--config={self.config}", f"--workdir={self.workdir}"]

    def start(self, rank: int, variables: Variables, command: Sequence[object] = ()) -> Process:
        """Starts a command on that rank's host: by default, `sunformer train`."""
        name = f"{self.job_name}-{rank}"
        enter = _ENTER.format(folder=shlex.quote(str(self.folder)), name=name)
        wrapper = ["unshare", "--mount", "--uts", "sh", "-c", enter, "sh"]
        given = {"HOSTNAME": name} | {k: str(x) for k, x in variables.items()}
        words = map(str, command or [*PROGRAM, *self.arguments])
        return self._start([*self.hosts.prefix(NODES[rank]), *wrapper, *words], given, str(rank))

    def _start(self, command: Sequence[str], variables: dict[str, str], log: str) -> Process:
        inherited = {k: x for k, x in os.environ.items() if not k.lower().endswith("_proxy")}
        environment = inherited | {"TPU_SKIP_MDS_QUERY": "1", "TQDM_DISABLE": "1"} | variables
        with (self.folder / f"{log}.log").open("wb") as file:
            process = subprocess.Popen(command, env=environment, stdout=file, stderr=file)
        self.stack.callback(process.wait)
        self.stack.callback(process.kill)
        return process

    def serve_kubernetes(self, job_labels: dict[str, str], may_read: bool = True) -> Variables:
        """Starts the mock API server on the head. Returns the variables that lead a pod to it."""
        folder, address = self.folder, self.hosts.address(HEAD)
        (folder / "token").write_text("mock")
        (folder / "namespace").write_text("default")
        request = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out ca.crt -subj /CN=mock"
        command = [*request.split(), "-addext", f"subjectAltName=IP:{address}"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)

        owner = {"apiVersion": "batch/v1", "kind": "Job", "name": self.job_name, "uid": "1"}
        metadata = {"labels": {"job-name": self.job_name}}
        pod = {
            "metadata": metadata | {"ownerReferences": [owner | {"controller": True}]},
            "spec": {"subdomain": "train", "containers": []},
        }
        answers: dict[str, object] = {
            f"/api/v1/namespaces/default/pods?fieldSelector=status.podIP={x}": {"items": [pod]}
            for x in self.addresses
        }
        answers[f"/apis/batch/v1/namespaces/default/jobs/{self.job_name}"] = {
            "metadata": {"name": self.job_name, "labels": job_labels},
            "spec": {"parallelism": 2, "template": {}},
        }
        (folder / "answers.json").write_text(json.dumps(answers if may_read else {}))
        mock = Path(__file__).with_name("mock_kubernetes.py")
        server = sys.executable, "-P", mock, folder, address, _API_PORT
        self._start([*self.hosts.prefix(HEAD), *map(str, server)], {}, "server")
        wait_until((folder / "ready").exists, "the mock API server")
        return {"KUBERNETES_SERVICE_HOST": address, "KUBERNETES_SERVICE_PORT": _API_PORT}

    def statuses(self, processes: Sequence[Process], expected: int) -> list[int]:
        """Waits for the processes, and shows their logs if a status is not the expected one."""
        statuses = [process.wait(_LONGEST_RUN) for process in processes]
        if set(statuses) != {expected}:
            for log in sorted(self.folder.glob("**/[0-9a-z]*.log"))[:4]:
                print(log.name, log.read_text()[-3000:], sep="\n", file=sys.stderr)
        return statuses


@contextlib.contextmanager
def _replay() -> Iterator[Replay]:
    with contextlib.ExitStack() as stack:
        if not (hosts := stack.enter_context(built(Switched(3)))):
            raise UserError(f"this {NO_RIGHTS}")
        yield Replay(hosts, Path(stack.enter_context(tempfile.TemporaryDirectory())), stack)


def _on_each(run: Replay, variables: Variables, rank_name: str) -> list[Process]:
    return [run.start(rank, {**variables, rank_name: rank}) for rank in range(2)]


def kubeflow(run: Replay) -> list[Process]:
    shared = {"JAX_NUM_PROCESSES": 2, "JAX_COORDINATOR_ADDRESS": f"{run.coordinator}:29500"}
    return [
        run.start(rank, shared | {"JAX_PROCESS_ID": rank, "JOB_COMPLETION_INDEX": rank})
        for rank in range(2)
    ]


def indexed_job(run: Replay) -> list[Process]:
    return _on_each(run, run.serve_kubernetes({"job-name": run.job_name}), "JOB_COMPLETION_INDEX")


def jobset(run: Replay) -> list[Process]:
    labels = {"jobset.sigs.k8s.io/jobset-name": "train"}
    return _on_each(run, run.serve_kubernetes(labels), "JOB_COMPLETION_INDEX")


def skypilot(run: Replay) -> list[Process]:
    shared = {"SKYPILOT_NUM_NODES": 2, "SKYPILOT_NODE_IPS": "\n".join(run.addresses)}
    return _on_each(run, shared, "SKYPILOT_NODE_RANK")


def torch_variables(run: Replay) -> list[Process]:
    shared = {"WORLD_SIZE": 2, "MASTER_ADDR": run.coordinator, "MASTER_PORT": 23456}
    return _on_each(run, shared, "RANK")


def torchrun(run: Replay) -> list[Process]:
    launcher = sys.executable, "-m", "torch.distributed.run", "--nnodes=2"
    program = f"--master-addr={run.coordinator}", "-m", "sunformer", *run.arguments
    return [run.start(rank, {}, [*launcher, f"--node-rank={rank}", *program]) for rank in range(2)]


def own_initialize(run: Replay) -> list[Process]:
    program = sys.executable, "-c", _OWN_INITIALIZE, f"{run.coordinator}:1234"
    return [run.start(rank, {}, [*program, rank, run.config, run.workdir]) for rank in range(2)]


def ray_train(run: Replay) -> list[Process]:
    cluster = Ray(run.hosts, run.folder / "ray", run.stack)
    script = "-m", f"{__package__}.ray_job", f"{run.hosts.address(HEAD)}:6379"
    return [cluster.start(HEAD, "job", sys.executable, *script, run.config, run.workdir)]


_JOBS: dict[str, Callable[[Replay], list[Process]]] = {
    x.__name__: x
    for x in (
        *(kubeflow, indexed_job, jobset, skypilot),
        *(torch_variables, torchrun, own_initialize, ray_train),
    )
}


def _losses(workdir: Path) -> list[float]:
    return [record["loss"] for record in read_metrics(workdir)]


def joining() -> Finding:
    with _replay() as run:
        launch = run.start(0, {}, [*PROGRAM, "launch", "--processes=2", "--", *run.arguments])
        if any(run.statuses([launch], 0)):
            raise UserError("the run to compare with has failed")
        expected = _losses(run.workdir)
    rows: list[Row] = []
    for name in in_turn(CASES.value or list(_JOBS), _JOBS, "--cases"):
        with _replay() as run:
            statuses = run.statuses(_JOBS[name](run), 0)
            count = (read_summary(run.workdir) or {}).get("processes")
            equal = sum(a == b for a, b in zip(_losses(run.workdir), expected, strict=False))
        is_one = not any(statuses) and count == 2 and equal == len(expected)
        row: Row = {"environment": name, "exit statuses": _listed(statuses), "processes": count}
        rows.append(row | {"equal losses": f"{equal} of {len(expected)}", "one job": _yes(is_one)})
        print(rows[-1], file=sys.stderr)
    return table(f"Schedulers' environments on JAX {jax.__version__}", rows, rows)


def refusals() -> Finding:
    cases: dict[str, Callable[[Replay], Variables]] = {
        "JAX_NUM_PROCESSES with no address": lambda _: {
            "JAX_NUM_PROCESSES": 2,
            "JAX_PROCESS_ID": 0,
        },
        "a Job that may not read pods": lambda run: {
            "JOB_COMPLETION_INDEX": 0,
            **run.serve_kubernetes({}, may_read=False),
        },
    }
    rows: list[Row] = []
    for name, variables in cases.items():
        with _replay() as run:
            (status,) = run.statuses([run.start(0, variables(run))], 2)
            message = (run.folder / "0.log").read_text().strip()
            rows.append({"environment": name, "exit status": status, "output": message})
    return table("Environments that do not say where to meet", rows, rows)


def _is_in(run: Replay, rank: int, phase: str, step: int) -> bool:
    """Returns whether a rank's heartbeat says that it is in that phase, at that step or later."""
    status = next((x.statuses().get(rank) for x in attempts(run.workdir)), None)
    return bool(status and status.step >= step and phase in ("", status.phase))


def _blocks_sigterm(process: Process) -> bool:
    """Returns whether the command has begun its imports, during which it holds SIGTERM back."""
    mask = Path(f"/proc/{process.pid}/status").read_text().partition("SigBlk:")[2].split()[0]
    return int(mask, 16) == 1 << signal.SIGTERM - 1


def _preempted(stage: str, victim: int) -> Row:
    with _replay() as run:
        if stage == "validation":  # of about 10,000 batches
            run.write_config(lines=100_000, validation=0.9, steps=20)
        else:
            run.write_config(lines=2000, steps=10**6)
        ranks = kubeflow(run)
        has_begun = {
            "imports": lambda: _blocks_sigterm(ranks[victim]),
            "compilation": lambda: _is_in(run, victim, "compiling", 0),
            "steps": lambda: _is_in(run, victim, "", 20),
            "validation": lambda: _is_in(run, victim, "evaluating", 20),
        }

        def has_ended() -> bool:
            return any(rank.poll() is not None for rank in ranks)

        wait_until(lambda: has_ended() or has_begun[stage](), stage, _LONGEST_RUN)
        ranks[victim].terminate()
        start = time.monotonic()
        statuses = run.statuses(ranks, 143)
        seconds = time.monotonic() - start
        taken = max(
            (x.step for each in attempts(run.workdir) for x in each.statuses().values()), default=0
        )
        saved = max(Checkpoints(run.workdir).steps(), default=0)
    passes = set(statuses) == {143} and seconds < _NOTICE_SECONDS and saved == taken
    row: Row = {"SIGTERM during": stage, "to rank": victim, "exit statuses": _listed(statuses)}
    row |= {"seconds": f"{seconds:.1f}", "steps taken": taken, "saved": saved}
    return row | {"passes": _yes(passes)}


def sigterm() -> Finding:
    victims = {"imports": 1, "compilation": 0, "steps": 1, "validation": 1}
    rows = []
    for stage in in_turn(STAGES.value, victims, "--stages"):
        rows.append(_preempted(stage, victims[stage]))
        print(rows[-1], file=sys.stderr)
    return table("SIGTERM to one of two ranks, under Kubeflow's variables", rows, rows)


def _listed(statuses: Sequence[int]) -> str:
    return ", ".join(map(str, statuses))


def _yes(holds: bool) -> str:
    return "yes" if holds else "**no**"


def main(_: list[str]) -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so as to clean up
    run_parts(PARTS.value, OUT.value, joining, refusals, sigterm)


if __name__ == "__main__":
    app.run(main)
