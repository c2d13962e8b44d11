"""Encodes texts with MiniLM in int8, from strings to vectors, beside OpenVINO and ONNX Runtime."""

import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np

import sunformer
from experiments.contender import Contender, in_turns
from experiments.embeddings.texts import MINILM, passages, tatoeba
from experiments.findings import Finding, Row, spread
from experiments.inference.peers import converted
from sunformer.data.tokenizer_files import SPEC
from sunformer.ops import native
from third_party import sentence_engines as engines
from third_party.engines import CORES

OURS = "sunformer"
CHECKED = 256  # texts, whose vectors are compared with float32's
_PASSAGE_WORDS = 120  # so that none is cut, which the engines would have to do too
Load = Callable[[], engines.Embed]


def _ours(texts: list[str]) -> engines.Embed:
    model = sunformer.load_model(MINILM, policy="int8")
    return lambda: sunformer.embed(model, texts)


def _contender(load: Load, exact: np.ndarray) -> Contender:
    """Its `loss` is the mean cosine of its last vectors to those in float32."""
    embed, last = load(), list[np.ndarray]()

    def turn() -> float:
        last[:] = [embed()]
        return len(last[0])

    return Contender(turn, lambda: float((last[0][: len(exact)] * exact).sum(1).mean()))


def _peers(folder: Path, spec: str, texts: list[str], batch: int) -> dict[str, Load]:
    """Returns each engine with each of its settings: streams × texts in a batch."""
    has_bfloat16 = native.is_paired(native.instruction_set(), "bfloat16")
    peers: dict[str, Load] = {}
    for streams, size in (1, 2 * batch), (CORES, batch // 2), (CORES, 2 * batch):
        given = folder, spec, texts, streams, size
        peers[f"ONNX Runtime: {streams} × {size}"] = functools.partial(engines.onnx_runtime, *given)
        for precision in ("f32", "bf16")[: 1 + has_bfloat16]:
            name = f"OpenVINO: {streams} × {size}, the rest in {precision}"
            peers[name] = functools.partial(engines.open_vino, *given, precision)
    return peers


def race(data: Path, models: Path, count: int, rounds: int) -> Finding:
    """Times `count` sentences, and a tenth as many passages. Each engine shows its best setting."""
    model = sunformer.load_model(MINILM)
    spec = model.tokenizer.files()[SPEC]
    sentences = [english for _, english in tatoeba(data)]
    paragraphs = [" ".join(x.split()[:_PASSAGE_WORDS]) for x in passages(data)]
    cases = {"sentences": (sentences, count, 16), "passages": (paragraphs, count // 10, 2)}
    rows, results = list[Row](), {}
    for case, (pool, size, batch) in cases.items():
        texts = pool[:size]
        convert = functools.partial(engines.convert, MINILM, spec, pool[::-1])
        folder = converted(models / case, convert)
        exact = sunformer.embed(model, texts[:CHECKED])
        loads = {OURS: functools.partial(_ours, texts)} | _peers(folder, spec, texts, batch)
        makers = {name: functools.partial(_contender, x, exact) for name, x in loads.items()}
        results[case] = found = in_turns(makers, rounds)
        by_speed = sorted(found, key=lambda name: np.median(found[name].rates))
        best = {name.partition(":")[0]: name for name in by_speed}
        for name in map(best.__getitem__, (OURS, "OpenVINO", "ONNX Runtime")):
            ratio = np.median(np.divide(found[OURS].rates, found[name].rates))
            row: Row = {"texts": f"{size:,} {case}", "engine": name}
            row["texts/s"] = spread(found[name].rates, ".0f")
            row["our speed"] = "" if name == OURS else f"{ratio:.2f}×"
            rows.append(row | {"cosine to float32": f"{found[name].loss:.4f}"})
    title = f"all-MiniLM-L6-v2 in int8, on {native.instruction_set()}"
    return Finding(title, parts={"": rows}, results=results)
