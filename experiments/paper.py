"""A finding as a paper needs it: figures, tables of plain numbers, and its runs' settings."""

from collections.abc import Iterator, Mapping

from matplotlib.figure import Figure

from experiments.findings import Finding, Row, Rows, Spread
from sunformer.analysis.run_settings import differing, in_effect, settings_table
from sunformer.config.files import flatten, stored_settings
from sunformer.files import JsonObject

# The field that each of these `CustomParts` takes the place of.
_REPLACED_FIELDS = {
    "model": "model.module",
    "block": "model.block",
    "objective": "train.objective",
    "optimizer": "optimizer.name",
    "policy": "precision.policy",
    "rule": "precision.rule",
}


def parts(finding: Finding, about: Mapping[str, object]) -> dict[str, Figure | Rows]:
    """Returns a finding's figures and tables by caption, with its claims, settings and runs."""
    runs = list(_runs(finding.results))
    varying = differing([own for own, _ in runs])
    ours: dict[str, Figure | Rows] = {
        "claims": _as_numbers(finding.claim_rows()),
        "settings": [*settings_table([about]), *settings(finding)],
        "runs": [{k: own[k] for k in varying if k in own} | result for own, result in runs],
    }
    for caption, part in finding.parts.items():
        name = f"{caption}, of {finding.title}" if caption in ours else caption
        if not isinstance(part, str):
            ours[name] = part if isinstance(part, Figure) else _as_numbers(part)
    return ours


def settings(finding: Finding) -> Rows:
    """Tabulates the arguments of the cases that were swept, and the configs that they trained."""
    return settings_table([own for own, _ in _runs(finding.results)])


def _runs(results: object) -> Iterator[tuple[JsonObject, JsonObject]]:
    """Yields the settings and the single numbers of each seed, or else case, of `Lab.measured`."""
    for entry in _measurements(results):
        case = {"function": entry["function"]} | flatten(entry["case"], "case.")
        for run in _by_seed(entry["result"]):
            config = _config(run) if "config" in run else {}
            # A config holds the same values as the case's `settings`, and the rest of them.
            own = {k: x for k, x in case.items() if k.removeprefix("case.settings.") not in config}
            yield own | config, {k: x for k, x in run.items() if isinstance(x, int | float | str)}


def _measurements(results: object) -> list[JsonObject]:
    """Returns each swept case once, though a baseline may serve several tables."""
    found: list[JsonObject] = []
    for entry in results if isinstance(results, list) else ():
        is_case = isinstance(entry, dict) and {"function", "case", "result"} <= entry.keys()
        if is_case and entry not in found:
            found.append(entry)
    return found


def _by_seed(result: object) -> list[JsonObject]:
    if isinstance(result, list) and result and all(isinstance(x, dict) for x in result):
        return result
    return [result if isinstance(result, dict) else {"result": result}]


def _config(run: JsonObject) -> JsonObject:
    if not isinstance(run["config"], dict) or "chosen" not in run["config"]:  # it is not ours
        return {}
    in_code = [field for part, field in _REPLACED_FIELDS.items() if part in run.get("parts", ())]
    return in_effect(stored_settings(run["config"])) | dict.fromkeys(in_code, "the case's, in code")


def _as_numbers(rows: Rows) -> Rows:
    """Puts the mean, the interval and the count in the place of each cell that is a `Spread`."""
    table = []
    for row in rows:
        numbers: Row = {}
        for column, cell in row.items():
            if isinstance(cell, Spread):
                numbers |= cell.estimate.columns(f"{column}, ")
            else:
                numbers[column] = cell
        table.append(numbers)
    return table
