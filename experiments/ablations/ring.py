"""The ring and its two levels between real processes, on slow links."""

from experiments import claims
from experiments.cluster.networks import NO_RIGHTS, Limits, Switched, built
from experiments.findings import Claim, Finding
from experiments.lab import Lab
from experiments.network import races
from experiments.network.contenders import OURS, model
from experiments.network.worker import Race
from experiments.workloads import Settings
from sunformer.checkpoints.workdir import Record

_HOSTS = 4
_EVEN, _UPLINK = Limits(1000), Limits(uplink=250)
_COMPARED = {
    claims.RING: (_EVEN, "replicated", "ring"),
    claims.OVERLAP: (_EVEN, "replicated", "ring, overlapped"),
    claims.TWO_LEVELS: (_UPLINK, "ring", "two levels"),
}


def race(settings: Settings, rounds: int) -> list[Record]:
    """On the even links, and behind the uplink. Empty without the rights."""
    with built(Switched(_HOSTS)) as hosts:
        if not hosts:
            return []
        ours = {name: x for name, x in OURS.items() if "int8" not in name}
        plan = Race(hosts.owner, settings, ours, [], [_EVEN, _UPLINK], rounds)
        return list(races.run(hosts, plan).values())


def run(lab: Lab) -> Finding:
    case = {"settings": model(_HOSTS, toy=lab.size == "toy"), "rounds": lab.pick(2, 3, 5)}
    if not (found := lab.sweep(race, [case], timed=True)[0]):
        untried = [Claim(x.text, x.measure, f"it {NO_RIGHTS}", "no result") for x in _COMPARED]
        return Finding("The ring on a network", f"It {NO_RIGHTS}.", untried)
    results = dict(zip((_EVEN, _UPLINK), found, strict=True))
    finding = Finding(
        "The ring on a network",
        "Whole steps in 4 processes that share the cores, each in its own network namespace.",
        parts={"ms a step": races.step_times(results), "What auto chose": races.ratios(results)},
    )
    for claim, (limits, *names) in _COMPARED.items():
        before, after = (results[limits][name]["seconds"] for name in names)
        finding.claims.append(claim.judge([x / y for x, y in zip(before, after, strict=True)]))
    return finding
