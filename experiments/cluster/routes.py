"""The step with one slow link, in the default order and in the planned one."""

import contextlib
import statistics

from experiments.cluster.jobs import MEGABITS, RANKS, Watched, scratch, training, watched
from experiments.cluster.networks import NO_RIGHTS, Network, built
from experiments.findings import Finding, Row, table
from sunformer.cluster.links import blame
from sunformer.cluster.planning import Plan
from sunformer.perf.timing import Timing

_LINK = 0, 1
_TURN = 10  # steps


def planned(rounds: int) -> Finding:
    """The limit goes on and off in each job, so its healthy steps have the same noise."""
    with built(Network(RANKS)) as hosts:
        if not hosts:
            return Finding("Planning", f"It {NO_RIGHTS}.", results={"skipped": NO_RIGHTS})
        rows, results = [], {}
        for shape, chips in (("one ring", 1), ("2 groups of 2", 2)):
            for order, probes in (("default", False), ("planned", True)):
                slow, healthy, about = _job(hosts, chips, probes, rounds)
                results[f"{shape}, {order}"] = {"slow": slow.rounds, "healthy": healthy.rounds}
                row = {"mesh": shape, "order": order, "step ms": slow, "healthy ms": healthy}
                rows.append(row | {"over healthy": f"{healthy.speedup_over(slow):.2f}×"} | about)
    title = "The link from rank {} to rank {}".format(*_LINK) + f" limited to {MEGABITS} Mbit/s"
    return table(title, rows, results)


def _job(hosts: Network, chips: int, probes: bool, rounds: int) -> tuple[Timing, Timing, Row]:
    slow, healthy = Timing([]), Timing([])
    with scratch() as workdir, contextlib.ExitStack() as stack:
        command = [*training(workdir, {"mesh.chips": chips}), f"--probe={probes}"]
        with hosts.limited(*_LINK, MEGABITS):
            job = stack.enter_context(watched(hosts, command, workdir))
            job.for_steps(2)
        for _ in range(rounds):
            healthy.rounds.append(_turn(job))
            with hosts.limited(*_LINK, MEGABITS):
                slow.rounds.append(_turn(job))
        if not (plan := Plan.load(job.attempt.links)):
            return slow, healthy, {}
    about = {
        "ranks": plan.order,
        "probed Mbit/s": round(8e-6 * plan.links.bandwidth[_LINK]),
        "blamed": " ".join(blame(plan.links).sentences()),
    }
    return slow, healthy, about


def _turn(job: Watched) -> float:
    job.for_steps(_TURN + 8)  # the records lag, and the first steps straddle the change
    return statistics.median(job.step_seconds(_TURN))
