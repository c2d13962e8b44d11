"""How far published models' embeddings are from those of sentence-transformers."""

from pathlib import Path

import sunformer
from experiments.embeddings.texts import MINILM, passages, tatoeba
from experiments.findings import Finding, table
from experiments.processes import workers

MODELS = (
    MINILM,
    "sentence-transformers/all-mpnet-base-v2",
    "intfloat/e5-small-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
)
LIMIT = 1e-4
_ODD = [
    "",
    " ",
    "  Spaces around \n",
    "Привет, мир",
    "東京は日本の首都です。",
    "A 🙂 [SEP] </s> <pad> b",
]


def _difference(name: str, texts: list[str]) -> float:
    from sentence_transformers import SentenceTransformer

    theirs = SentenceTransformer(name).encode(texts, batch_size=2)
    return float(abs(sunformer.embed(name, texts) - theirs).max())


def compare(data: Path) -> Finding:
    """Embeds sentences in two languages, odd texts, and one that is past every model's length."""
    texts = [x for pair in tatoeba(data)[:16] for x in pair] + _ODD
    texts += [passages(data)[0], " ".join(passages(data)[:8])]
    found = {}
    for name in MODELS:
        with workers() as pool:
            found[name] = pool.submit(_difference, name, texts).result()
    rows = [
        {"model": name, "largest difference": f"{x:.1e}", f"within {LIMIT:.0e}": x <= LIMIT}
        for name, x in found.items()
    ]
    return table(f"The embeddings of {len(texts)} texts, in float32", rows, found)
