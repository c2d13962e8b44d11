"""The delay and bandwidth between every two processes, and who is to blame for the slow ones."""

import dataclasses
import functools
import time
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from sunformer.parallel.mesh import from_host

PROBE_BYTES = 1 << 20
_REPEATS = 10
_RETRIES = 4  # of a pair that seems slow
_SLOW = 4  # times a usual link's time for that many bytes
Pairs = list[tuple[int, int]]


@dataclasses.dataclass(frozen=True)
class Links:
    """Rows send and columns receive. The diagonal is 0."""

    delay: np.ndarray  # seconds: half of a round trip, with the cost of a call
    bandwidth: np.ndarray  # bytes a second

    def seconds(self, size: float, messages: int = 1) -> np.ndarray:
        """To send `size` bytes in all. A process sends to itself for nothing."""
        own = np.eye(len(self.delay), dtype=bool)
        return np.where(own, 0, messages * self.delay + size / np.where(own, 1, self.bandwidth))

    def among(self, hosts: Sequence[int]) -> "Links":
        """Those of processes on these hosts. Two on one host have the best link that there is."""
        cells, same = np.ix_(hosts, hosts), np.equal.outer(hosts, hosts)
        return Links(self.delay[cells], np.where(same, self.bandwidth.max(), self.bandwidth[cells]))


@dataclasses.dataclass(frozen=True)
class Blame:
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
    seconds, own = links.seconds(PROBE_BYTES), np.eye(len(links.delay), dtype=bool)
    return seconds > _SLOW * np.quantile(seconds[~own], 0.5, method="lower")


def blame(links: Links) -> Blame:
    """A slow row is a bad sender, a slow column a bad receiver, and a slow cell a bad link.

    Two processes have one cell to a row, so there it is always the link.
    """
    slow, own = _slow(links), np.eye(len(links.delay), dtype=bool)
    senders, receivers = ((slow | own).all(axis) & (len(own) > 2) for axis in (1, 0))
    rest = slow & ~senders[:, None] & ~receivers[None]
    return Blame(
        np.flatnonzero(senders).tolist(),
        np.flatnonzero(receivers).tolist(),
        [(a, b) for a, b in np.argwhere(rest).tolist()],
    )


def groups(links: Links) -> list[list[int]]:
    """Ranks whose links to each other are all far faster than any to the rest, as on one host.

    All are one group, unless every rank is in such a group and most have company.
    """
    seconds = links.seconds(PROBE_BYTES)
    seconds, everyone = np.maximum(seconds, seconds.T), [list(range(len(seconds)))]
    if len(times := np.sort(seconds[np.triu_indices(len(seconds), 1)])) < 2:
        return everyone
    gaps = times[1:] / times[:-1]
    found = sorted({tuple(np.flatnonzero(x).tolist()) for x in seconds <= times[gaps.argmax()]})
    is_partition = sum(map(len, found)) == len(seconds) >= 2 * len(found)
    return list(map(list, found)) if is_partition and gaps.max() > _SLOW else everyone


def pairings(count: int) -> list[Pairs]:
    """Rounds that cover every ordered pair. Nobody is in two pairs of a round, since a message
    would then wait for the other one too."""
    seats = count + count % 2 - 1  # round a table; the last of an even number stands
    rounds = []
    for turn in range(seats):
        pairs = [((turn + n) % seats, (turn - n) % seats) for n in range(1, seats // 2 + 1)]
        pairs += [(turn, seats)] * (seats < count)
        rounds += [pairs, [(b, a) for a, b in pairs]]
    return rounds


def probe() -> Links:
    """Times a message and its answer, at the sender. Every process must call this."""
    count, me = jax.process_count(), jax.process_index()
    mesh = Mesh([jax.local_devices(process)[0] for process in range(count)], "rank")
    rounds = pairings(count)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P(), out_specs=P("rank"), check_vma=False)
    def send(number: jax.Array, message: jax.Array) -> jax.Array:
        trips = [functools.partial(_there_and_back, pairs) for pairs in rounds]
        return jax.lax.switch(number, trips, message)

    place = functools.partial(from_host, sharding=NamedSharding(mesh, P()))
    messages = [place(np.ones(size, np.float32)) for size in (1, PROBE_BYTES // 4)]

    def measure(numbers: list[int]) -> np.ndarray:
        row = np.full((2, count), np.inf, np.float32)
        for number in numbers:
            which = place(np.array(number, np.int32))
            seconds = [_best_time(functools.partial(send, which, x)) for x in messages]
            if (receiver := dict(rounds[number]).get(me)) is not None:
                row[:, receiver] = seconds
        return np.asarray(multihost_utils.process_allgather(row), float).swapaxes(0, 1)

    return confirmed(measure, rounds)


def confirmed(measure: Callable[[list[int]], np.ndarray], rounds: list[Pairs]) -> Links:
    """A busy host holds up a message now and then, but a slow link holds up every one.

    So the rounds with a slow pair are timed again, and each pair keeps its best. `measure` takes
    their numbers, and gives the seconds of an empty and a full message by sender and receiver, with
    inf for the pairs that it leaves out.
    """
    best = measure(list(range(len(rounds))))
    for _ in range(_RETRIES):
        slow = _slow(_from_times(best))
        if not (again := [n for n, pairs in enumerate(rounds) if any(slow[x] for x in pairs)]):
            break
        best = np.minimum(best, measure(again))
    return _from_times(best)


def _from_times(seconds: np.ndarray) -> Links:
    empty, full = np.where(np.isfinite(seconds), seconds, 0)
    sending = np.maximum(full - empty, full / 4)  # noise can put the two times close together
    return Links(empty / 2, PROBE_BYTES / np.where(sending > 0, sending, np.inf))


def _there_and_back(pairs: Pairs, message: jax.Array) -> jax.Array:
    arrived = jax.lax.ppermute(message, "rank", pairs)
    return jax.lax.ppermute(arrived[-1:], "rank", [(b, a) for a, b in pairs])


def _best_time(call: Callable[[], jax.Array]) -> float:
    """The first call also waits for the partner to finish its last round."""
    times = []
    for _ in range(_REPEATS):
        start = time.perf_counter()
        call().block_until_ready()
        times.append(time.perf_counter() - start)
    return min(times)
