"""Probes the latency and bandwidth between every two processes, and finds the slow links."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from sunformer.cluster.ring_cost import Traffic
from sunformer.parallel.mesh import from_host
from sunformer.perf.timing import best_seconds

PROBE_BYTES = 1 << 20
_REPEATS = 8  # back to back, of which the first half may fit in a link's burst
_RETRIES = 4  # of a pair that seems slow
_SLOW = 4  # times a usual link's time for that many bytes
Pairs = list[tuple[int, int]]


@dataclasses.dataclass(frozen=True)
class Links:
    """The latency and bandwidth matrices of a run. Rows send, and the diagonal is 0."""

    delay: np.ndarray  # seconds: half of a round trip, with the cost of a call
    bandwidth: np.ndarray  # bytes a second

    def seconds(self, size: float, messages: int = 1) -> np.ndarray:
        """Returns each link's time for `size` bytes in all. Sending to oneself is free."""
        diagonal = np.eye(len(self.delay), dtype=bool)
        seconds = Traffic(size, messages).seconds(self.delay, np.where(diagonal, 1, self.bandwidth))
        return np.where(diagonal, 0, seconds)

    def among(self, hosts: Sequence[int]) -> "Links":
        """Returns the links of processes on these hosts. Two on one host get the best bandwidth."""
        cells, same = np.ix_(hosts, hosts), np.equal.outer(hosts, hosts)
        return Links(self.delay[cells], np.where(same, self.bandwidth.max(), self.bandwidth[cells]))


@dataclasses.dataclass(frozen=True)
class Blame:
    """The ranks that are slow to send or to receive, and the other slow links."""

    senders: list[int]
    receivers: list[int]
    links: Pairs  # the slow ones that those do not explain

    def sentences(self) -> list[str]:
        return [
            *(f"Rank {rank} is slow to send, to every other rank." for rank in self.senders),
            *(f"Rank {rank} is slow to receive, from every other rank." for rank in self.receivers),
            *(f"The link from rank {a} to rank {b} is slow." for a, b in self.links),
        ]


def _slow(links: Links) -> np.ndarray:
    seconds = links.seconds(PROBE_BYTES)
    diagonal = np.eye(len(links.delay), dtype=bool)
    return seconds > _SLOW * np.quantile(seconds[~diagonal], 0.5, method="lower")


def blame(links: Links) -> Blame:
    """Blames a slow row on its sender, a slow column on its receiver, and a cell on its link.

    Two processes have one cell to a row, so there it is always the link.
    """
    slow = _slow(links)
    diagonal = np.eye(len(links.delay), dtype=bool)
    senders, receivers = ((slow | diagonal).all(axis) & (len(diagonal) > 2) for axis in (1, 0))
    rest = slow & ~senders[:, None] & ~receivers[None]
    return Blame(
        np.flatnonzero(senders).tolist(),
        np.flatnonzero(receivers).tolist(),
        [(a, b) for a, b in np.argwhere(rest).tolist()],
    )


def groups(links: Links) -> list[list[int]]:
    """Groups the ranks whose links to each other are far faster than to the rest, as on a host.

    All are one group, unless every rank is in such a group and most have company.
    """
    seconds = links.seconds(PROBE_BYTES)
    seconds = np.maximum(seconds, seconds.T)
    everyone = [list(range(len(seconds)))]
    times = np.sort(seconds[np.triu_indices(len(seconds), 1)])
    if len(times) < 2:
        return everyone
    gaps = times[1:] / times[:-1]
    cliques = sorted({tuple(np.flatnonzero(x).tolist()) for x in seconds <= times[gaps.argmax()]})
    is_partition = sum(map(len, cliques)) == len(seconds) >= 2 * len(cliques)
    return list(map(list, cliques)) if is_partition and gaps.max() > _SLOW else everyone


def pairings(count: int) -> list[Pairs]:
    """Returns a round-robin schedule that covers every ordered pair of ranks.

    Nobody is in two pairs of a round, since a message would then wait for the other one too.
    """
    seats = count + count % 2 - 1  # round a table; the last of an even number stands
    rounds = []
    for turn in range(seats):
        pairs = [((turn + n) % seats, (turn - n) % seats) for n in range(1, seats // 2 + 1)]
        if seats < count:
            pairs.append((turn, seats))
        rounds += [pairs, [(b, a) for a, b in pairs]]
    return rounds


def probe() -> Links:
    """Measures each link's delay and sustained rate by ping-pong. Every process must call this."""
    count, me = jax.process_count(), jax.process_index()
    mesh = Mesh([jax.local_devices(process)[0] for process in range(count)], "rank")
    rounds = pairings(count)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P(), out_specs=P("rank"), check_vma=False)
    def send(number: jax.Array, message: jax.Array) -> jax.Array:
        trips = [functools.partial(_ping_pong, pairs) for pairs in rounds]
        return jax.lax.switch(number, trips, message)

    def round_trip(number: jax.Array, message: jax.Array) -> None:
        send(number, message).block_until_ready()

    replicate = functools.partial(from_host, sharding=NamedSharding(mesh, P()))
    messages = [replicate(np.ones(size, np.float32)) for size in (1, PROBE_BYTES // 4)]

    def measure(numbers: list[int]) -> np.ndarray:
        row = np.full((2, count), np.inf, np.float32)
        for number in numbers:
            which = replicate(np.array(number, np.int32))
            # The first of the repeats also waits for the partner to finish its last round.
            empty, full = (functools.partial(round_trip, which, x) for x in messages)
            seconds = [best_seconds(empty, _REPEATS), sustained_seconds(full)]
            if (receiver := dict(rounds[number]).get(me)) is not None:
                row[:, receiver] = seconds
        return np.asarray(multihost_utils.process_allgather(row), float).swapaxes(0, 1)

    return confirmed(measure, rounds)


def sustained_seconds(send: Callable[[], object]) -> float:
    """Times a message on a link that earlier ones have left with no burst to spend.

    It is a median, since the fastest would be the one after a pause, in which the burst came back.
    """
    seconds = [best_seconds(send, 1) for _ in range(_REPEATS)]
    return float(np.median(seconds[_REPEATS // 2 :]))


def confirmed(measure: Callable[[list[int]], np.ndarray], rounds: list[Pairs]) -> Links:
    """Measures all rounds, repeats those with a slow pair, and keeps each pair's best time.

    A busy host holds up a message now and then, but a slow link holds up every one. `measure` takes
    the rounds' numbers, and gives the seconds of an empty and a full message by sender and
    receiver, with inf for the pairs that it leaves out.
    """
    best = measure(list(range(len(rounds))))
    for _ in range(_RETRIES):
        slow = _slow(_from_times(best))
        again = [n for n, pairs in enumerate(rounds) if any(slow[x] for x in pairs)]
        if not again:
            break
        best = np.minimum(best, measure(again))
    return _from_times(best)


def _from_times(seconds: np.ndarray) -> Links:
    empty, full = np.where(np.isfinite(seconds), seconds, 0)
    sending = np.maximum(full - empty, full / 4)  # noise can put the two times close together
    return Links(empty / 2, PROBE_BYTES / np.where(sending > 0, sending, np.inf))


def _ping_pong(pairs: Pairs, message: jax.Array) -> jax.Array:
    arrived = jax.lax.ppermute(message, "rank", pairs)
    return jax.lax.ppermute(arrived[-1:], "rank", [(b, a) for a, b in pairs])
