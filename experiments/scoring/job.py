"""Runs lm-evaluation-harness on a local task. As a command, it prints the log-likelihoods.

python -m experiments.scoring.job ENGINE MODEL SETTING BATCH FOLDER TASK
"""

import contextlib
import functools
import json
import sys
import time
from pathlib import Path
from typing import Any

_CHOICE = {
    "output_type": "multiple_choice",
    "doc_to_text": "German: {{german}}\nEnglish:",
    "doc_to_choice": "choices",
    "doc_to_target": "answer",
    "fewshot_split": "train",
    "metric_list": [{"metric": "acc"}],
}
TASKS: dict[str, dict[str, Any]] = {
    "choice": _CHOICE | {"num_fewshot": 0},
    "five_shot": _CHOICE | {"num_fewshot": 5},
    "perplexity": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
}


@functools.cache
def load(engine: str, name: str, setting: str) -> Any:
    """Returns the harness's model. `setting` is our policy, or the dtype of `hf`."""
    if engine == "hf":
        from lm_eval.models.huggingface import HFLM

        dtype, _, softmax = setting.partition(", softmax in ")
        return HFLM(name, dtype=dtype, softmax_dtype=softmax or None, device="cpu")
    from sunformer.cli.main import set_up_process
    from sunformer.harness import SunformerLM

    set_up_process()
    return SunformerLM(name, policy=setting)


def run(
    engine: str, name: str, setting: str, batch: int, folder: Path, task: str
) -> tuple[float, list[float]]:
    """Returns the seconds that evaluating took, and the log-likelihood of each request."""
    import datasets
    import lm_eval
    from lm_eval.tasks import TaskManager

    model = load(engine, name, setting)
    model.batch_size_per_gpu = batch
    splits = json.loads((folder / f"{task}.json").read_bytes())
    data = datasets.DatasetDict({k: datasets.Dataset.from_list(x) for k, x in splits.items()})
    config = TASKS[task] | {"task": task, "test_split": "test", "custom_dataset": lambda **_: data}
    tasks = TaskManager(include_defaults=False).load([config])
    tasks["tasks"][task].set_fewshot_seed(0)
    start = time.perf_counter()
    found = lm_eval.evaluate(model, tasks, bootstrap_iters=0, log_samples=True)
    seconds = time.perf_counter() - start
    answers = (x for sample in found["samples"][task] for x in sample["filtered_resps"])
    return seconds, [x if isinstance(x, float) else x[0] for x in answers]


if __name__ == "__main__":
    engine, name, setting, batch, folder, task = sys.argv[1:]
    with contextlib.redirect_stdout(sys.stderr):
        _, likelihoods = run(engine, name, setting, int(batch), Path(folder), task)
    print(json.dumps({"likelihoods": likelihoods}))
