"""The findings as one HTML page that needs no other file."""

from typing import Any

from experiments.lab import Finding
from sunformer.analysis.page import render

_BODY = """\
{{ table(claims) }}
<p>Each result is a mean, and ± is half the range over seeds or rounds. A claim ties if its samples
fall on both sides, or if it gains under 5% in time or 0.005 in loss. The thesis's abstract is all
that is public, so these are our readings of its claims, on this machine and not on a Sunway.</p>
<p>{% for name, value in about.items() %}{{ name }}: {{ value }}<br>{% endfor %}</p>
{% for finding in findings %}
<h2>{{ finding.title }}</h2><p>{{ finding.text }}</p>
{% for caption, part in finding.parts.items() %}
<h3>{{ caption }}</h3>
{{ show(part, caption) }}
{% endfor %}{% endfor %}
"""


def claim_rows(findings: list[Finding]) -> list[dict[str, str]]:
    columns = ("claim", "measure", "result", "verdict")
    return [dict(zip(columns, claim, strict=True)) for x in findings for claim in x.claims]


def page(findings: list[Finding], about: dict[str, Any]) -> str:
    values = {"findings": findings, "claims": claim_rows(findings), "about": about}
    return render("The thesis's claims, measured", _BODY, **values)
