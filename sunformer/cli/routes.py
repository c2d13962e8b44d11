"""usage: sunformer routes LINKS --job=HOST,HOST,... --job=HOST,HOST,...

Plans the rings of jobs that run at once, so that they share the fewest slow links. LINKS is the
cluster/N/links.json of a run that had one process on each host. A job lists the host of each of its
ranks, by that run's numbers. Give each job its order, as `sunformer train --order=0,2,1`.
"""

from collections.abc import Sequence
from pathlib import Path

from absl import flags

from sunformer.checkpoints.workdir import to_json_text
from sunformer.cli.train_flags import whole_numbers
from sunformer.cluster.planning import Plan, plan_together
from sunformer.errors import UserError


def run(arguments: Sequence[str]) -> None:
    values = flags.FlagValues()
    listed = flags.DEFINE_multi_string("job", [], "its ranks' hosts", flag_values=values)
    paths = values(["sunformer", *arguments])[1:]
    if len(paths) != 1 or not listed.value:
        raise UserError("routes needs one links.json, and a --job for each job")
    path = Path(paths[0]).expanduser()
    if not (measured := path.is_file() and Plan.load(path)):
        raise UserError(f"{path} is not the links.json of a run with several processes")
    jobs, count = [whole_numbers("job", x) for x in listed.value], len(measured.order)
    if unknown := [host for job in jobs for host in job if host >= count]:
        raise UserError(f"--job names host {unknown[0]}, but {path} has hosts 0 to {count - 1}")
    orders = plan_together(measured.links, jobs)
    print(to_json_text({"orders": [",".join(map(str, x)) for x in orders]}))
