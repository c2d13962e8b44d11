"""usage: sunformer eval --model=M --text=FILE [--window=N --stride=N]
       sunformer eval --model=M --data=PATH

--text gives a decoder's loss and perplexity, in windows that start --stride tokens apart. --data
gives the metrics of the model's task: for a classifier accuracy, macro-F1 and confusions, and for
records with targets BLEU and chrF.
"""

from collections.abc import Sequence

from sunformer.cli.shared import DATA_HELP, MODEL_HELP, POLICY_HELP, SEARCH_HELP, Flags
from sunformer.errors import UserError
from sunformer.infer.evaluation import evaluate
from sunformer.store.workdir import to_json_text


def describe() -> str:
    return f"{__doc__}\n{MODEL_HELP}{POLICY_HELP}{DATA_HELP}{SEARCH_HELP}"


def run(arguments: Sequence[str]) -> None:
    flags = Flags("model").text("text", "data").integer("window").integer("stride")
    given = flags.with_data().with_search(128).parse(arguments)
    if (given.text is None) == (given.data is None):
        raise UserError("eval needs either --text=FILE or --data=PATH")
    model = flags.model()
    source = flags.source("data" if given.text is None else "text", model)
    print(to_json_text(evaluate(model, source, given.window, given.stride, **flags.search())))
