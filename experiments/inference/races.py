"""Speed beside the engines. Of an engine's settings, the fastest counts."""

import functools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np

import sunformer
from experiments.contender import Contender, in_turns
from experiments.findings import Finding, Row, spread
from experiments.inference.peers import Makers, Peers
from sunformer.data.corpora import corpus_files
from sunformer.data.readers import Notes
from sunformer.data.records import Record
from sunformer.data.tokenizer_files import SPEC
from sunformer.inference.decoding import KVCacheDecoder
from sunformer.inference.model import Model
from sunformer.inference.prediction import predictions
from sunformer.inference.scheduler import Request, Sampling, sample_requests
from sunformer.ops import native
from sunformer.perf.machine import core_count
from sunformer.perf.timing import best_seconds

Rates = dict[str, np.ndarray]  # by contender, for each round
OURS = "ours, int8"
_SHORT, _LONG, _TRANSLATED = 16, 512, 64  # tokens


class Turns(NamedTuple):
    """How many turns each contender takes, and whether ours in float32 is one of them."""

    rounds: int
    with_float32: bool


def _decoding(name: str, prompts: np.ndarray, count: int, policy: str) -> Contender:
    """As `generate` does, with a new cache each time, but no token ends a row."""
    model, rng = sunformer.load_model(name, policy=policy), np.random.default_rng(0)

    def turn() -> float:
        decoder = KVCacheDecoder(model, list(prompts), count, len(prompts))
        found = sample_requests(decoder, [Request(x, rng) for x in prompts], count, Sampling())
        return sum(len(tokens) for _, tokens in found)

    return Contender(turn)


def _predicting(name: str, texts: list[str], policy: str) -> Contender:
    model, records = sunformer.load_model(name, policy=policy), [Record("", x) for x in texts]
    how = {"max_new_tokens": _TRANSLATED}
    return Contender(lambda: len(list(predictions(model, records, "{text}", Notes(), **how))))  # type: ignore[arg-type]


def _race(theirs: Makers, ours: Callable[[str], Contender], turns: Turns) -> Rates:
    policies = ("int8", "float32") if turns.with_float32 else ("int8",)
    own = {f"ours, {policy}": functools.partial(ours, policy) for policy in policies}
    found = {k: np.array(x.rates) for k, x in in_turns(theirs | own, turns.rounds).items()}
    fastest = {x.partition(":")[0]: x for x in sorted(found, key=lambda x: np.median(found[x]))}
    return {name: rates for name, rates in found.items() if name in fastest.values()}


def _rows(columns: Mapping[str, Rates]) -> list[Row]:
    """A row for each engine, and one for our ratio to the fastest other within each round."""
    rows: dict[str, Row] = {}
    for column, rates in columns.items():
        for name, own in rates.items():
            engine, _, settings = name.partition(": ")
            rows.setdefault(engine, {})[column] = spread(own, ",.0f") + f" ({settings})" * bool(
                settings
            )
        if peers := [x for name, x in rates.items() if not name.startswith("ours")]:
            ratio = np.median(rates[OURS] / max(peers, key=np.median))
            rows.setdefault("int8 over the fastest peer", {})[column] = f"{ratio:.2f}×"
    return [{"contender": name} | row for name, row in rows.items()]


def _raw(columns: Mapping[str, Rates]) -> object:
    return jax.tree.map(np.ndarray.tolist, dict(columns))


def bandwidth() -> float:
    """Measures bytes a second, with every core reading its part of 1 GiB: the best of 8 passes."""
    parts = np.array_split(np.ones(1 << 27, np.int64), core_count())
    with ThreadPoolExecutor(len(parts)) as pool:
        return (1 << 30) / best_seconds(lambda: list(pool.map(np.max, parts)), 8)


def weight_bytes(model: Model) -> int:
    return sum(x.nbytes for x in jax.tree.leaves(model.weights))


def decoding(names: Sequence[str], peers: Peers, count: int, turns: Turns) -> Finding:
    text = corpus_files("wikitext2-test")[0].read_text(encoding="utf-8")[:50_000]
    about = f"Tokens a second: {count} greedy ones after {_SHORT}, or a prompt's up to its first."
    results: dict[str, object] = {"bandwidth": (most := bandwidth())}
    finding = Finding(f"Decoding, on {native.instruction_set()}", about, results=results)
    for name in names:
        model, columns = sunformer.load_model(name, policy="int8"), {}
        passages = model.tokenizer.encode(text)[: 8 * _LONG].reshape(8, -1).astype(int)
        shares: Row = {"contender": f"int8's share of {most / 1e9:.1f} GB/s"}
        for batch, length, new in (1, _SHORT, count), (8, _SHORT, count), (1, _LONG, 1):
            prompts, is_long = passages[:batch, :length], length == _LONG
            ours = functools.partial(_decoding, name, prompts, new)
            rates = _race(peers.decoding(name, prompts, new), ours, turns)
            case = f"prompt of {length}" if is_long else f"batch {batch}"
            columns[case] = {k: x * (length if is_long else 1) for k, x in rates.items()}
            share = np.median(rates[OURS]) / batch * weight_bytes(model) / most
            shares[case] = "" if is_long else f"{share:.0%}"
        finding.parts[name] = [*_rows(columns), shares]
        results[name] = _raw(columns)
    return finding


def _tatoeba(count: int) -> list[str]:
    lines = corpus_files("tatoeba-eng")[0].read_text(encoding="utf-8").splitlines()
    return np.random.default_rng(0).choice(lines, count, replace=False).tolist()


def _on_sentences(title: str, name: str, theirs: Makers, texts: list[str], turns: Turns) -> Finding:
    columns = {"sentences/s": _race(theirs, functools.partial(_predicting, name, texts), turns)}
    title = f"{name} {title} {len(texts)} Tatoeba sentences, on {native.instruction_set()}"
    return Finding(title, parts={"": _rows(columns)}, results=_raw(columns))


def _spec(name: str) -> str:
    return sunformer.load_model(name, policy="int8").tokenizer.files()[SPEC]


def sentences(name: str, peers: Peers, count: int, turns: Turns) -> Finding:
    theirs = peers.sentences(name, _spec(name), texts := _tatoeba(count))
    return _on_sentences("classifies", name, theirs, texts, turns)


def translation(name: str, peers: Peers, count: int, turns: Turns) -> Finding:
    texts = [f"translate English to German: {x}" for x in _tatoeba(count)]
    theirs = peers.translation(name, _spec(name), texts, _TRANSLATED)
    return _on_sentences("translates", name, theirs, texts, turns)
