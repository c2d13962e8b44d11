"""Checks examples/kubernetes/ against a real API server, and against published schemas.

python -m experiments.schedulers.manifests [--parts=api_server,schemas]

`api_server` needs root, and etcd, kube-apiserver, kube-controller-manager and kubectl on the PATH,
such as conda-forge's. They run in a network namespace, with no node, so no container starts.
`schemas` needs the extra `schedulers`. Each check is repeated on a copy with a misspelt field,
which must fail.
"""

import contextlib
import importlib.metadata
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml
from absl import app, flags

from experiments.cluster.networks import NO_RIGHTS, Switched, built
from experiments.findings import Finding, Row, table
from experiments.lab import ROOT, run_parts
from experiments.schedulers.clusters import wait_until
from sunformer.errors import UserError

PARTS = flags.DEFINE_list("parts", "api_server,schemas", "what to run")
OUT = flags.DEFINE_string("out", "results/manifests", "the report, without its suffix")

Manifest = dict[str, Any]
_PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "kubectl", "openssl")
_MODELS = {  # in Kubeflow's package, which generates them from the two projects' OpenAPI schemas
    "JobSet": "JobsetV1alpha2JobSet",
    "TrainingRuntime": "TrainerV1alpha1TrainingRuntime",
    "TrainJob": "TrainerV1alpha1TrainJob",
}


def _manifests() -> Iterator[tuple[str, Manifest]]:
    for path in sorted((ROOT / "examples/kubernetes").glob("*.yaml"), reverse=True):
        for manifest in yaml.safe_load_all(path.read_text()):
            yield path.name, manifest


def _row(file: str, what: str, manifest: Manifest, accepts: Callable[[Manifest], bool]) -> Row:
    misspelt = manifest | {"metadata": manifest["metadata"] | {"lables": {"a": "b"}}}
    verdicts = ("passes" if accepts(x) else "refused" for x in (manifest, misspelt))
    return {"file": file, "object": what, "as it is": next(verdicts), "misspelt": next(verdicts)}


def schemas() -> Finding:
    from kubeflow_trainer_api import models

    def accepts(manifest: Manifest) -> bool:
        """The models drop an unknown field, so the manifest must come back whole."""
        try:
            parsed = getattr(models, _MODELS[manifest["kind"]]).from_dict(manifest)
        except ValueError as error:
            print(error, file=sys.stderr)
            return False
        return _is_within(manifest, parsed.to_dict())

    rows = [_row(file, x["kind"], x, accepts) for file, x in _manifests() if x["kind"] in _MODELS]
    version = importlib.metadata.version("kubeflow-trainer-api")
    return table(f"The manifests, by the schemas in kubeflow-trainer-api {version}", rows, rows)


def _is_within(given: object, parsed: object) -> bool:
    """Returns whether `parsed` has all that `given` has. It may have defaults besides."""
    if isinstance(given, dict) and isinstance(parsed, dict):
        return all(name in parsed and _is_within(x, parsed[name]) for name, x in given.items())
    if isinstance(given, list) and isinstance(parsed, list):
        return len(given) == len(parsed) and all(map(_is_within, given, parsed))
    return given == parsed


class _ControlPlane:
    """etcd, the API server and the Job controller, on the loopback of a network namespace."""

    def __init__(self, prefix: list[str], folder: Path, stack: contextlib.ExitStack) -> None:
        self._prefix, self._folder, self._stack = prefix, folder, stack
        self._config = folder / "kubeconfig"
        token, key = secrets.token_hex(), folder / "accounts.key"
        (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
        subprocess.run(["openssl", "genrsa", "-out", key], check=True, capture_output=True)
        server = {"server": "https://127.0.0.1:6443"}
        server["certificate-authority"] = f"{folder}/apiserver.crt"
        config = {
            "clusters": [{"name": "ours", "cluster": server}],
            "users": [{"name": "ours", "user": {"token": token}}],
            "contexts": [{"name": "ours", "context": {"cluster": "ours", "user": "ours"}}],
            "current-context": "ours",
        }
        self._config.write_text(json.dumps(config))

        self._start("etcd", f"--data-dir={folder}/etcd")
        self._start(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            "--bind-address=127.0.0.1",
            "--advertise-address=10.0.0.1",
            "--service-cluster-ip-range=10.96.0.0/16",
            "--authorization-mode=RBAC",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--cert-dir={folder}",
            f"--token-auth-file={folder}/tokens",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
        )
        wait_until(lambda: not self.kubectl("get", "--raw=/readyz").returncode, "the server")
        options = "--controllers=job", "--leader-elect=false", "--secure-port=0"
        self._start("kube-controller-manager", f"--kubeconfig={self._config}", *options)

    def _start(self, *command: str) -> None:
        with (self._folder / f"{command[0]}.log").open("wb") as log:
            process = subprocess.Popen([*self._prefix, *command], stdout=log, stderr=log)
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)

    def kubectl(self, *arguments: str, given: object = None) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [*self._prefix, "kubectl", f"--cache-dir={self._folder}/cache", *arguments],
            env={"PATH": os.environ["PATH"], "KUBECONFIG": str(self._config)},
            input=json.dumps(given),
            capture_output=True,
            text=True,
            check=False,
        )

    def accepts(self, manifest: Manifest, *options: str) -> bool:
        done = self.kubectl("apply", "--validate=strict", "-f", "-", *options, given=manifest)
        print(done.stderr, end="", file=sys.stderr)
        return not done.returncode

    def get(self, name: str) -> Manifest:
        return json.loads(self.kubectl("get", name, "--output=json").stdout)

    def waiting_pods(self) -> list[str]:
        pods = self.get("pods")["items"]
        return [x["metadata"]["name"] for x in pods if x["status"]["phase"] == "Pending"]

    def end_pod(self, name: str, status: int) -> None:
        """Reports that a pod's container has exited, as its node would."""
        container = {"name": "train", "state": {"terminated": {"exitCode": status}}}
        patch = json.dumps({"status": {"phase": "Failed", "containerStatuses": [container]}})
        self.kubectl("patch", f"pod/{name}", "--subresource=status", "-p", patch).check_returncode()


def _jobs_inside(manifest: Manifest) -> list[Manifest]:
    """Returns the Jobs that a JobSet's or a TrainingRuntime's controller would start from."""
    spec = manifest["spec"].get("template", manifest)["spec"]
    header = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "inner"}}
    return [header | {"spec": x["template"]["spec"]} for x in spec.get("replicatedJobs", [])]


def _behaviour(plane: _ControlPlane) -> list[Row]:
    """Asks what the account may read, and what the Job's controller does at each exit status."""
    seen = {}
    for request in ("list pods", "get jobs", "list secrets"):
        account = "--as=system:serviceaccount:default:sunformer"
        answer = plane.kubectl("auth", "can-i", *request.split(), account).stdout
        seen[f"The account may {request}"] = answer.strip()

    def has_failed() -> bool:
        conditions = plane.get("job/train")["status"].get("conditions", [])
        return any(x["reason"] == "PodFailurePolicy" for x in conditions)

    wait_until(lambda: len(plane.waiting_pods()) == 2, "the Job's pods")
    for status in (143, 1, 2):
        plane.end_pod(plane.waiting_pods()[0], status)
        wait_until(lambda: has_failed() or len(plane.waiting_pods()) == 2, "the Job's controller")
        used = plane.get("job/train")["status"].get("failed", 0)
        outcome = "the Job fails" if has_failed() else f"a new pod, with {used} of the retries used"
        seen[f"A pod of job.yaml exits with {status}"] = outcome
    return [{"case": case, "result": result} for case, result in seen.items()]


def api_server() -> Finding:
    if missing := [name for name in _PROGRAMS if not shutil.which(name)]:
        raise UserError(f"this needs {', '.join(missing)} on the PATH")
    with contextlib.ExitStack() as stack:
        if not (hosts := stack.enter_context(built(Switched(2)))):
            raise UserError(f"this {NO_RIGHTS}")
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        plane = _ControlPlane(hosts.prefix(0), folder, stack)
        rows = []
        for file, manifest in _manifests():
            kind = manifest["kind"]
            if kind not in _MODELS:
                rows.append(_row(file, kind, manifest, plane.accepts))
                continue
            for job in _jobs_inside(manifest):
                what = f"the Job in its {kind}"
                rows.append(_row(file, what, job, lambda x: plane.accepts(x, "--dry-run=server")))
        parts = {"Objects": rows, "Behaviour": _behaviour(plane)}
    version = subprocess.check_output(["kube-apiserver", "--version"], text=True).strip()
    return Finding(f"The manifests on {version}", parts=dict(parts), results=parts)


def main(_: list[str]) -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so as to clean up
    run_parts(PARTS.value, OUT.value, api_server, schemas)


if __name__ == "__main__":
    app.run(main)
