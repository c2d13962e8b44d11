"""Several hosts on one machine: a network namespace for each, and a wire between every two."""

import contextlib
import itertools
import os
import shutil
import subprocess
from collections.abc import Iterator

from sunformer.cluster.launcher import Local

NO_RIGHTS = "needs ip, tc and the right to make network namespaces"


class Network(Local):
    """Launches each slot in its own namespace. None of them has a route to anything else."""

    def address(self, slot: int) -> str:
        return f"10.0.0.{slot + 1}"

    def prefix(self, slot: int) -> list[str]:
        return ["ip", "netns", "exec", _name(slot)]

    @contextlib.contextmanager
    def limited(self, sender: int, receiver: int, megabits: float) -> Iterator[None]:
        """Limits one direction of one link."""
        wire = f"dev to{receiver} root"
        _run(f"tc -n {_name(sender)} qdisc add {wire} tbf rate {megabits}mbit burst 70k limit 8m")
        try:
            yield
        finally:
            _run(f"tc -n {_name(sender)} qdisc del {wire}")


@contextlib.contextmanager
def network(count: int) -> Iterator[Network | None]:
    """None without the rights. The namespaces are removed afterwards, and their wires with them."""
    with contextlib.ExitStack() as stack:
        yield _build(count, stack) if shutil.which("ip") and shutil.which("tc") else None


def _build(count: int, stack: contextlib.ExitStack) -> Network | None:
    hosts = Network(count)
    try:
        for slot in range(count):
            _run(f"ip netns add {_name(slot)}")
            stack.callback(_run, f"ip netns delete {_name(slot)}")
            _run(f"ip -n {_name(slot)} link set lo up")
            _run(f"ip -n {_name(slot)} address add {hosts.address(slot)}/32 dev lo")
        for a, b in itertools.combinations(range(count), 2):
            _run(f"ip -n {_name(a)} link add name to{b} type veth peer name to{a} netns {_name(b)}")
        for a, b in itertools.permutations(range(count), 2):
            _run(f"ip -n {_name(a)} link set to{b} up")
            _run(f"ip -n {_name(a)} route add {hosts.address(b)} dev to{b} src {hosts.address(a)}")
        with hosts.limited(0, 1, 1):  # the kernel may lack this discipline
            return hosts
    except subprocess.CalledProcessError:
        return None


def _name(slot: int) -> str:
    return f"sunformer-{os.getpid()}-{slot}"


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True, capture_output=True)
