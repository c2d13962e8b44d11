"""Both formats of tokenizer.json spell the same steps. `tokenizers` 1.0.1 wrote the second ones."""

import pytest

from sunformer.data.tokenizer_files import byte_level, spec_of
from sunformer.exporting.gguf_pipeline import GPT2_WORDS, pipeline_of

WORDS = {"type": "Split", "pattern": {"Regex": {"pattern": GPT2_WORDS, "syntax": "fancy_regex"}}}
AT_SPACES = {"type": "Split", "pattern": {"String": "▁"}, "behavior": "MergedWithNext"}


def old_metaspace(scheme, split):
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split}


def new_metaspace(scheme, match):
    return {"type": "Metaspace", "replacement": "▁", "prepend": scheme, "whitespace_match": match}


T5 = [{"type": "WhitespaceSplit"}, old_metaspace("always", True)]
CASES = [
    (byte_level(), {"pre_tokenizer": WORDS}, True),
    (byte_level(regex=False), {}, True),
    (byte_level(True), {"piece_normalizer": {"type": "PrefixSpace"}, "pre_tokenizer": WORDS}, True),
    (
        old_metaspace("first", False),
        {"piece_normalizer": new_metaspace("first", "only_space")},
        False,
    ),
    (
        {"type": "Sequence", "pretokenizers": T5},
        {"piece_normalizer": new_metaspace("always", "any_unicode"), "pre_tokenizer": AT_SPACES},
        False,
    ),
]


@pytest.mark.parametrize(("old", "new", "is_byte_level"), CASES)
def test_both_formats_give_one_pipeline(old, new, is_byte_level):
    want = pipeline_of(spec_of({}, pre_tokenizer=old))
    assert pipeline_of(spec_of({"byte_level": is_byte_level}, version="2.0", **new)) == want


def test_different_steps_give_different_pipelines():
    assert len({pipeline_of(spec_of({}, pre_tokenizer=old)) for old, *_ in CASES}) == len(CASES)
