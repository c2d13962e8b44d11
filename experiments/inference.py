"""Times decoding and classification on real weights, from text to result, beside Transformers.

python -m experiments.inference [--parts=decoding,sentences]
"""

import functools
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
from absl import app, flags

import sunformer
from experiments.findings import Finding, Rows, raw, table
from experiments.lab import run_parts
from sunformer.cli.main import set_up_process
from sunformer.data.corpora import corpus_files
from sunformer.data.readers import Notes
from sunformer.data.records import Record
from sunformer.infer.prediction import predictions
from sunformer.perf.allocator import restart_with_huge_pages
from sunformer.perf.timing import alternate
from sunformer.trees import Tree
from third_party import hub_reference, hub_timing

PARTS = flags.DEFINE_list("parts", "decoding,sentences", "which tables to make")
DECODER = flags.DEFINE_string("decoder", "openai-community/gpt2", "a model")
ENCODER = flags.DEFINE_string("encoder", "google-bert/bert-base-uncased", "a model")
NEW_TOKENS = flags.DEFINE_integer("new_tokens", 64, "after each prompt")
SENTENCES = flags.DEFINE_integer("sentences", 256, "to classify")
ROUNDS = flags.DEFINE_integer("rounds", 3, "turns per contender")
OUT = flags.DEFINE_string("out", "results/inference", "stem of the report's files")

PROMPT_TOKENS, BATCH = 16, 32


def race(calls: Mapping[str, Callable[[], object]], items: int, unit: str) -> tuple[Rows, object]:
    timings = alternate(calls, ROUNDS.value)
    rows = [
        {
            "contender": name,
            "ms": timing,
            f"{unit}/s": f"{items / timing.seconds:.1f}",
            "over Transformers": f"{timing.speedup_over(timings['Transformers']):.2f}×",
        }
        for name, timing in timings.items()
    ]
    return rows, raw(timings)


def decoding() -> Finding:
    name, count = DECODER.value, NEW_TOKENS.value
    ours = {x: sunformer.load_model(name, policy=x) for x in ("float32", "bfloat16")}
    theirs, tokenizer = hub_reference.load(name, "next_token"), ours["float32"].tokenizer
    lines = corpus_files("wikitext2-test")[0].read_text(encoding="utf-8").splitlines()
    prompts = [
        tokenizer.decode(tokenizer.encode(x)[:PROMPT_TOKENS].tolist())
        for x in lines[:99]
        if len(x) > 300
    ]

    results: dict[str, object] = {}
    finding = Finding(f"{name}: {count} greedy tokens after {PROMPT_TOKENS}", results=results)
    for batch in (1, 8):
        baseline = theirs, hub_reference.tokenizer(name), prompts[:batch], count
        calls = {"Transformers": functools.partial(hub_timing.generate, *baseline)}
        for policy, model in ours.items():
            run = functools.partial(
                sunformer.generate, model, prompts[:batch], max_new_tokens=count
            )
            calls[f"ours, {policy}"] = run
        texts = {name: call() for name, call in calls.items()}
        np.testing.assert_equal(texts["ours, float32"], texts["Transformers"])
        if min(len(tokenizer.encode(x)) for each in texts.values() for x in each) < count - 2:
            raise app.UsageError("a continuation ended early, so lower --new_tokens")
        title = f"At batch {batch}"
        finding.parts[title], results[title] = race(calls, batch * count, "tokens")
    return finding


def sentences() -> Finding:
    lines = corpus_files("tatoeba-eng")[0].read_text(encoding="utf-8").splitlines()
    texts = np.random.default_rng(0).choice(lines, SENTENCES.value, replace=False).tolist()
    with tempfile.TemporaryDirectory() as folder:
        hub_timing.save_classifier(ENCODER.value, Path(folder))
        model = sunformer.load_model(folder)
        theirs = hub_reference.load(folder, "classification"), hub_reference.tokenizer(folder)

    def ours() -> Tree:
        return [x for _, x in predictions(model, [Record("", x) for x in texts], "{text}", Notes())]

    calls = {"ours": ours}
    for name, sort in (("Transformers", False), ("Transformers, sorted by length", True)):
        calls[name] = functools.partial(hub_timing.classify, *theirs, texts, BATCH, sort)
    np.testing.assert_allclose(ours(), calls["Transformers, sorted by length"](), atol=1e-4)
    title = f"{ENCODER.value} on {len(texts)} Tatoeba sentences; theirs in batches of {BATCH}"
    return table(title, *race(calls, len(texts), "sentences"))


def main(_: list[str]) -> None:
    restart_with_huge_pages()
    set_up_process()
    run_parts(PARTS.value, OUT.value, decoding, sentences)


if __name__ == "__main__":
    app.run(main)
