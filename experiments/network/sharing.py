"""Two jobs on the same three hosts, with their rings planned apart and together."""

import contextlib
import itertools
import statistics

from experiments.cluster.jobs import Watched, scratch, training, watched
from experiments.cluster.networks import Network
from sunformer.checkpoints.workdir import Record
from sunformer.cluster.planning import Plan, plan_together

HOSTS = 3
MEGABITS = 50  # of each wire
_SMALL_BATCH = {"train.batch_size": 6}
_TURN = 10  # steps


def step_seconds(hosts: Network, rounds: int) -> Record:
    """Times the slower of two jobs, with their rings planned apart and together.

    The first probes the idle links, and goes on while the second changes.
    Apart, the second has the order that is best on idle links, as when both start at once.
    """
    with scratch() as folder, contextlib.ExitStack() as stack:
        for link in itertools.permutations(range(HOSTS), 2):
            stack.enter_context(hosts.limited(*link, MEGABITS))
        command = training(folder / "first", _SMALL_BATCH)
        first = stack.enter_context(watched(hosts, command, folder / "first"))
        first.for_steps(2)
        alone = Plan.load(first.attempt.links)
        assert alone
        own, together = plan_together(alone.links, [range(HOSTS)] * 2)
        assert own == alone.order, "the first job is running in another order than its plan's"
        found = {}
        for name, order in (("apart", alone.order), ("together", together)):
            flags = "--noprobe", f"--order={','.join(map(str, order))}"
            command = [*training(folder / name, _SMALL_BATCH), *flags]
            with watched(hosts, command, folder / name) as second:
                second.for_steps(4)
                turns = [_turn(first, second) for _ in range(rounds)]
            found[name] = {"orders": [own, order], "seconds": turns}
        return found


def _turn(first: Watched, second: Watched) -> float:
    second.for_steps(_TURN + 2)
    first.for_steps(2)
    return max(statistics.mean(x.step_seconds(_TURN)) for x in (first, second))
