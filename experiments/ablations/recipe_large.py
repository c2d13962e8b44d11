"""The ablation `recipe` with a BPE: at 12M parameters, or in the full form at 30M. It is long."""

from experiments.ablations.recipe import compare
from experiments.findings import Finding
from experiments.lab import Lab
from experiments.pretraining.jobs import library_corpus
from experiments.pretraining.races import OURS, TEN_MILLION
from experiments.workloads import Settings


def run(lab: Lab) -> Finding:
    toy: Settings = {"model.layers": 2, "model.width": 12, "train.steps": 4}
    toy |= {"data.validation_tokens": 500}
    thirty: Settings = {"model.layers": 8, "model.width": 512, "model.heads": 8, "train.steps": 600}
    settings = library_corpus(lab.folder) | TEN_MILLION | OURS | lab.pick(toy, {}, thirty)
    title = f"The speedruns' recipe at {lab.pick('a few', '12M', '30M')} parameters"
    return compare(lab, title, "Python's standard library, on equal tokens.", settings)
