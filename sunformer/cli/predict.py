"""usage: sunformer predict --model=M --data=PATH --out=FILE [--keep=COLUMN ...] [--mistakes]

Writes labels and probabilities, a score, entities or an output text, for each row and in their
order. FILE is JSON Lines, unless it ends in .csv or .tsv. Each has the number of its row in PATH,
and the columns named by --keep. --mistakes writes only the rows whose label in PATH is not the
predicted one, with that label as `expected`.

<model>
<policy>
<data>
<search>
"""

from collections.abc import Sequence

from sunformer.cli.shared import Flags
from sunformer.jobs.inputs import NEW_TOKENS
from sunformer.jobs.outputs import print_summary
from sunformer.jobs.predict import predict


def run(arguments: Sequence[str]) -> None:
    flags = Flags("model", "data", "out").with_data().with_search(NEW_TOKENS).texts("keep")
    given = flags.switch("mistakes").parse(arguments)
    print_summary(predict(**given.flag_values_dict()), given.out)
