"""Several hosts on one machine: a network namespace for each, joined by wires or by switches."""

import contextlib
import functools
import itertools
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from sunformer.cluster.launcher import Local

NO_RIGHTS = "needs ip, tc and the right to make network namespaces"
NO_DELAY = "needs VDE's vde_switch and wirefilter"
INTERFACE = "eth0"  # a switched host's


class Hosts(Local):
    """Launches each slot in its own namespace. None of them has a route to anything else."""

    def __init__(self, count: int, owner: int | None = None) -> None:
        super().__init__(count)
        self.owner = owner or os.getpid()  # the process that made the namespaces

    def address(self, slot: int) -> str:
        return f"10.0.0.{slot + 1}"

    def prefix(self, slot: int | str) -> list[str]:
        return ["ip", "netns", "exec", self.name(slot)]

    def name(self, place: int | str) -> str:
        return f"sunformer-{self.owner}-{place}"

    def _add(self, place: int | str, stack: contextlib.ExitStack) -> None:
        _run(f"ip netns add {self.name(place)}")
        stack.callback(_run, f"ip netns delete {self.name(place)}")
        self._ip(place, "link set lo up")

    def _ip(self, place: int | str, command: str) -> None:
        _run(f"ip -n {self.name(place)} {command}")

    def _shape(self, place: int | str, device: str, megabits: float) -> None:
        """Limits what leaves by that device. A rate of 0 takes the limits off."""
        qdisc = f"tc -n {self.name(place)} qdisc"
        _run(f"{qdisc} replace dev {device} root pfifo")
        if not megabits:
            return _run(f"{qdisc} del dev {device} root")
        burst = max(70, round(megabits / 8))  # kB: a millisecond's worth, or one large segment
        limit = f"tbf rate {megabits}mbit burst {burst}k limit 8m"
        _run(f"{qdisc} replace dev {device} root handle 1: {limit}")
        return None


class Network(Hosts):
    """Hosts with a wire between every two."""

    @contextlib.contextmanager
    def limited(self, sender: int, receiver: int, megabits: float) -> Iterator[None]:
        """Limits one direction of one link."""
        self._shape(sender, f"to{receiver}", megabits)
        try:
            yield
        finally:
            self._shape(sender, f"to{receiver}", 0)

    def build(self, stack: contextlib.ExitStack) -> None:
        for slot in range(self.count):
            self._add(slot, stack)
            self._ip(slot, f"address add {self.address(slot)}/32 dev lo")
        for a, b in itertools.combinations(range(self.count), 2):
            self._ip(a, f"link add name to{b} type veth peer name to{a} netns {self.name(b)}")
        for a, b in itertools.permutations(range(self.count), 2):
            self._ip(a, f"link set to{b} up")
            self._ip(a, f"route add {self.address(b)} dev to{b} src {self.address(a)}")
        with self.limited(0, 1, 1):  # the kernel may lack this discipline
            pass


class Limits(NamedTuple):
    """The rate and delay of links, in each direction. 0 is no limit."""

    megabits: float = 0  # of what a host sends
    delay_ms: float = 0  # of the last host's link: the one that `add_delay_line` was given
    uplink: float = 0  # megabits between the switches


class Switched(Hosts):
    """The first half of the hosts on one switch, the rest on another, and an uplink between."""

    def limit(self, limits: Limits) -> None:
        for slot in range(self.count):
            self._shape(slot, INTERFACE, limits.megabits)
        for side in range(2):
            self._shape("switches", f"up{side}", limits.uplink)
        last = self.count - 1
        bridge = "delayed" if limits.delay_ms else f"switch{2 * last // self.count}"
        self._ip("switches", f"link set to{last} master {bridge}")
        for side in range(2):  # which may have learned the other way to that host
            self._ip("switches", f"link set switch{side} type bridge fdb_flush")

    def add_delay_line(self, delay_ms: float, stack: contextlib.ExitStack) -> bool:
        """Adds a way round to the last host, through VDE's wirefilter. Returns whether it could."""
        if not (shutil.which("vde_switch") and shutil.which("wirefilter")):
            return False
        switches = functools.partial(self._ip, "switches")
        switches("link add name delayed up type bridge")
        for tap, bridge in (("near", "delayed"), ("far", "switch1")):
            switches(f"tuntap add dev {tap} mode tap")
            switches(f"link set {tap} master {bridge} txqueuelen 10000 up")
        hub = Path(stack.enter_context(tempfile.TemporaryDirectory()), "hub")
        for command in (
            f"vde_switch --hub --tap near --sock {hub}",
            f"wirefilter -v {hub}:tap://far -d {delay_ms}",
        ):
            # Each ends when its input does.
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL}
            child = subprocess.Popen([*self.prefix("switches"), *command.split()], **pipes)  # type: ignore[call-overload]
            stack.enter_context(child)
            stack.callback(child.terminate)
            while not (hub / "ctl").exists() and child.poll() is None:
                time.sleep(0.01)
        return True

    def sent_bytes(self) -> list[int]:
        """Returns what each host's interface has sent."""
        counter = f"/sys/class/net/{INTERFACE}/statistics/tx_bytes"
        commands = ([*self.prefix(slot), "cat", counter] for slot in range(self.count))
        return [int(subprocess.check_output(x)) for x in commands]

    def build(self, stack: contextlib.ExitStack) -> None:
        self._add("switches", stack)
        switches = functools.partial(self._ip, "switches")
        switches("link add name up0 type veth peer name up1")
        for side in range(2):
            switches(f"link add name switch{side} up type bridge")
            switches(f"link set up{side} master switch{side} up")
        for slot in range(self.count):
            self._add(slot, stack)
            switches(
                f"link add name to{slot} type veth peer name {INTERFACE} netns {self.name(slot)}"
            )
            switches(f"link set to{slot} master switch{2 * slot // self.count} up")
            self._ip(slot, f"address add {self.address(slot)}/24 dev {INTERFACE}")
            self._ip(slot, f"link set {INTERFACE} up")
        self.limit(Limits(1000))  # the kernel may lack this discipline
        self.limit(Limits())


_Kind = TypeVar("_Kind", Network, Switched)


@contextlib.contextmanager
def built(hosts: _Kind) -> Iterator[_Kind | None]:
    """Makes the hosts' namespaces and wires, and removes them after. Yields None without rights."""
    with contextlib.ExitStack() as stack:
        try:
            hosts.build(stack)
        except (subprocess.CalledProcessError, FileNotFoundError):
            yield None
        else:
            yield hosts


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True, capture_output=True)
