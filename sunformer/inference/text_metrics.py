"""BLEU, chrF and exact match of generated texts, by sacrebleu."""

import collections
import unicodedata

from sunformer.files import JsonObject

_UNSPACED = ("HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")


def translation_scores(outputs: list[str], references: list[str]) -> JsonObject:
    import sacrebleu

    bleu = sacrebleu.BLEU(tokenize=_bleu_tokenizer(references))
    chrf = sacrebleu.CHRF()
    return {
        "examples": len(outputs),
        "bleu": bleu.corpus_score(outputs, [references]).score,
        "bleu_signature": str(bleu.get_signature()),
        "chrf": chrf.corpus_score(outputs, [references]).score,
        "chrf_signature": str(chrf.get_signature()),
        "exact_match": sum(map(str.__eq__, outputs, references)) / len(outputs),
    }


def _bleu_tokenizer(references: list[str]) -> str:
    """Picks sacrebleu's tokenizer by script: the usual one needs spaces between words.

    Japanese goes by the character, since MeCab would make the score depend on what is installed.
    """
    scripts = collections.Counter[str]()
    for letter, count in collections.Counter(filter(str.isalpha, "".join(references))).items():
        scripts[unicodedata.name(letter, "").removeprefix("HALFWIDTH ").partition(" ")[0]] += count
    han, others = scripts["CJK"], sum(scripts[name] for name in _UNSPACED)
    if han + others <= scripts.total() / 10:
        return "13a"
    return "char" if others > han / 20 else "zh"
