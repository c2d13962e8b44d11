"""usage: sunformer eval --model=M --text=FILE [--window=N --stride=N]
       sunformer eval --model=M --data=PATH

--text gives a decoder's loss and perplexity, in windows that start --stride tokens apart. --data
gives the metrics of the model's task: accuracy, F1, correlations or entity F1 for a head with
labels, and BLEU and chrF for records with targets. A terminal gets a short table, and a pipe or a
file all of the result as JSON.

<model>
<policy>
<data>
<search>
"""

from collections.abc import Sequence

from sunformer.cli.results import print_result
from sunformer.cli.shared import Flags
from sunformer.jobs.evaluate import evaluate
from sunformer.jobs.inputs import NEW_TOKENS


def run(arguments: Sequence[str]) -> None:
    flags = Flags("model").text("text", "data").integer("window").integer("stride")
    given = flags.with_data().with_search(NEW_TOKENS).parse(arguments)
    print_result(evaluate(**given.flag_values_dict()))
