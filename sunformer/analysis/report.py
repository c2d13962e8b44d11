"""A run as one page: `sunformer report`."""

import datetime

from sunformer.analysis import metrics, plots
from sunformer.analysis.advice import advise
from sunformer.analysis.history import PARTS, History, Ranks
from sunformer.analysis.page import SECTIONS, Part, formatted, render
from sunformer.analysis.run_settings import origin
from sunformer.checkpoints.provenance import Start
from sunformer.cluster.detector import name_ranks
from sunformer.cluster.links import blame
from sunformer.cluster.records import Event

_OPENING = """\
{{ table(headline) }}
<h2>Advice</h2><ul>{% for line in advice %}<li>{{ line }}</li>{% endfor %}</ul>
"""
_NO_RECORDS = "This run has no records of its steps."


def page(history: History) -> str:
    """Returns a run's HTML report: metrics, time and memory by rank, links, faults and goodput."""
    values = {"headline": [_headline(history)], "advice": advise(history)}
    title = f"The run in {history.workdir}"
    return render(title, _OPENING + SECTIONS, sections=sections(history), **values)


def sections(history: History) -> dict[str, list[Part]]:
    """Returns the page's paragraphs, figures and tables, by heading."""
    ranks = history.ranks
    return {
        "Loss": [plots.loss_figure(history.metrics) if history.metrics else "None is logged yet."],
        "Other metrics": _other_metrics(history),
        "Loss scales by layer": _scales(history),
        "Time by rank": _time(ranks) if ranks else [_NO_RECORDS],
        "Links": _links(history),
        "Memory by rank": _memory(ranks) if ranks else [_NO_RECORDS],
        "Faults": [list(map(_event, history.events)) or "The launcher has logged none."],
        "Goodput": _goodput(history) if history.seconds else [_NO_RECORDS],
        "Starts": [_starts(history.starts)],
    }


def _headline(history: History) -> dict[str, str]:
    summary = history.summary
    figures = {
        "state": (history.state, ""),
        "steps": (history.steps, ","),
        "validation loss": (summary.get("val_loss"), ".4f"),
        "tokens a second": (summary.get("tokens_per_second"), ",.0f"),
        "MFU": (summary.get("mfu"), ".1%"),
        "processes": (history.ranks and len(history.ranks.statuses), ""),
        "communication": (history.communication_share, ".0%"),
        "goodput": (history.goodput, ".0%"),
        "faults": (len(history.faults), ""),
    }
    return formatted(figures)


def _starts(starts: list[Start]) -> Part:
    """Tabulates what changed in the code and the machine at each start."""
    rows, before = [], dict[str, str]()
    for start in starts:
        changes = [f"{k}: {x}" for k, x in origin(start).items() if before.get(k) != x]
        what = "\n".join(changes) or "the same"
        before = origin(start)
        rows.append({"time": start["time"], "from step": start["step"], "code and machine": what})
    return rows or "This run has no record of its code and machine."


def _other_metrics(history: History) -> list[Part]:
    return list[Part](metrics.figures(history.metrics)) or ["None is logged yet."]


def _scales(history: History) -> list[Part]:
    if history.metrics and "scale" in history.metrics[-1]:
        return [plots.scales_figure(history.metrics)]
    return ["This run does not scale its loss."]


def _time(ranks: Ranks) -> list[Part]:
    rows = [
        {"rank": rank, "host": status.host}
        | {f"{part} ms": f"{1e3 * x:,.1f}" for part, x in zip(PARTS, seconds, strict=True)}
        for (rank, status), seconds in zip(ranks.statuses.items(), ranks.seconds, strict=True)
    ]
    communication = (
        f"Communication takes {ranks.share('waiting', 'transfer'):.0%} of it: "
        f"{ranks.share('waiting'):.0%} in waiting for the slowest device, and "
        f"{ranks.share('transfer'):.0%} in transfers."
        if ranks.timed
        else "It was timed from the host, so any communication between devices is in its compute."
    )
    figure = plots.breakdown_figure(
        list(ranks.statuses), dict(zip(PARTS, ranks.seconds.T, strict=True))
    )
    return [f"The mean step of attempt {ranks.attempt}. {communication}", figure, rows]


def _links(history: History) -> list[Part]:
    if not (plan := history.plan):
        return ["No links were probed. That is done between processes, unless --noprobe is given."]
    order = ", ".join(map(str, plan.order))
    slow = " ".join(blame(plan.links).sentences()) or "No link is much slower than the rest."
    return [
        f"{slow} The ranks took their places in the order {order}. By these figures a step's "
        f"exchange then takes {1e3 * plan.seconds:,.1f} ms, and {1e3 * plan.default_seconds:,.1f} "
        "ms in the default order.",
        plots.links_figure(plan.links),
    ]


def _memory(ranks: Ranks) -> list[Part]:
    rows = [
        {"rank": rank, "host": status.host, "peak host MB": f"{status.host_bytes / 1e6:,.0f}"}
        | ({"peak device MB": f"{status.device_bytes / 1e6:,.0f}"} if status.device_bytes else {})
        for rank, status in ranks.statuses.items()
    ]
    return [rows]


def _event(event: Event) -> dict[str, object]:
    time = datetime.datetime.fromtimestamp(event["time"], datetime.UTC)
    row = {"UTC": f"{time:%Y-%m-%d %H:%M:%S}", "attempt": event["attempt"]}
    if event["event"] != "fault":
        details = (f"{k}: {x}" for k, x in event.items() if k not in ("time", "attempt", "event"))
        return row | {"event": event["event"], "evidence": ", ".join(details)}
    culprit = name_ranks(event["ranks"]) if event["ranks"] else "not known"
    culprit += f", on {event['place']}" if event["place"] else ""
    return row | {
        "event": event["kind"],
        "evidence": "\n".join([event["evidence"], *event["output"][-3:]]),
        "culprit": "rank {} to rank {}".format(*event["link"]) if event["link"] else culprit,
        "step": event["step"],
    }


def _goodput(history: History) -> list[Part]:
    rows = [
        {"time went on": use, "seconds": f"{seconds:,.1f}", "share": f"{history.share(use):.1%}"}
        for use, seconds in history.seconds.items()
    ]
    return ["Goodput is the share of the wall clock that went on steps that were kept.", rows]
