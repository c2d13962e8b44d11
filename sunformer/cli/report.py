"""usage: sunformer report DIR [--out=FILE]

Draws the run in DIR, finished or not, as one HTML page that needs no other file: loss, scales,
time and memory by rank, links, faults, goodput and advice. FILE defaults to DIR/report.html.
"""

from collections.abc import Sequence
from pathlib import Path

from absl import flags

from sunformer.analysis.history import read_history
from sunformer.analysis.report import page
from sunformer.errors import UserError
from sunformer.files import write_atomically
from sunformer.store.workdir import refuse_overwriting, to_json_text


def run(arguments: Sequence[str]) -> None:
    values = flags.FlagValues()
    name = flags.DEFINE_string("out", None, "the page", flag_values=values)
    _, *folders = values(["sunformer", *arguments])
    if len(folders) != 1:
        raise UserError("report needs one workdir: sunformer report DIR")
    history = read_history(Path(folders[0]).expanduser())
    out = Path(name.value).expanduser() if name.value else history.workdir / "report.html"
    refuse_overwriting(out)
    try:
        write_atomically(out, page(history))
    except OSError as error:
        raise UserError(f"cannot write {out}: {error.strerror}; give another --out") from None
    results = {
        "report": str(out),
        "goodput": history.goodput,
        "communication_share": history.communication_share,
        "faults": len(history.faults),
    }
    print(to_json_text(results))
