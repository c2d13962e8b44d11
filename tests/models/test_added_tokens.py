"""A tokenizer with a special token past the embedding, as Gemma 3 270M and 1B are published."""

import json

import numpy as np
import pytest

import sunformer
from sunformer.data.tokenizer_files import added_token, spec_of, wrapping
from sunformer.errors import UserError
from tests.models.random_models import CASES, theirs

IMAGE = "<image_soft_token>"
MARKS = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<end_of_turn>", "<start_of_image>"]
PIECES = [*MARKS, *(f"<0x{n:02X}>" for n in range(256)), "▁", "a", "b", "▁a"]
ROWS = len(PIECES)
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.content }}<end_of_turn>{% endfor %}"


def save_tokenizer(folder, **changes):
    ids = {piece: number for number, piece in enumerate(PIECES)}
    added = {n: added_token(x, True) for n, x in (*enumerate(MARKS), (ROWS, IMAGE))}
    spec = spec_of(
        {"type": "BPE", "vocab": ids, "merges": [["▁", "a"]], "byte_fallback": True},
        added_tokens=[{"id": number} | token for number, token in added.items()],
        post_processor=wrapping(["<bos>"], [], ids),
    )
    extra = {"boi_token": "<start_of_image>", "image_token": IMAGE}
    settings = {f"{role}_token": f"<{role}>" for role in ("pad", "eos", "bos", "unk")} | extra
    settings |= {"tokenizer_class": "GemmaTokenizer", "chat_template": TEMPLATE}
    settings |= {"added_tokens_decoder": added, "extra_special_tokens": extra}
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | changes))
    (folder / "added_tokens.json").write_text(json.dumps({IMAGE: ROWS}))


@pytest.fixture
def gemma(tmp_path):
    settings = CASES["gemma3_text"][1] | {"vocab_size": ROWS}
    theirs.save_random(tmp_path / "gemma", "next_token", "gemma3_text", **settings)
    save_tokenizer(tmp_path / "gemma")
    return tmp_path / "gemma"


@pytest.mark.slow
def test_it_loads_trains_and_exports_and_no_text_gives_that_token(gemma, tmp_path):
    reference = theirs.tokenizer(gemma)
    assert reference(IMAGE).input_ids[-1] == ROWS
    ours = sunformer.load_model(gemma).tokenizer
    usual = "a b<start_of_image> a<end_of_turn>"
    assert [*ours.prefix, *ours.encode(usual)] == reference(usual).input_ids
    text = f"a {IMAGE} b"
    assert ours.size == ROWS
    assert ours.decode(ours.encode(text)) == text

    (tmp_path / "text.txt").write_text(text * 50)
    settings = {"model.pretrained": str(gemma), "data.path": str(tmp_path / "text.txt")}
    settings |= {"model.seq_len": 16, "train.batch_size": 2, "train.steps": 1}
    settings |= {"train.sample_tokens": 0}
    summary = sunformer.train("finetune", tmp_path / "run", overrides=settings)
    assert np.isfinite(summary["val_loss"])
    sunformer.export(tmp_path / "run", tmp_path / "out")
    exported = theirs.tokenizer(tmp_path / "out")
    assert len(exported) == ROWS
    assert exported(text).input_ids == [*ours.prefix, *ours.encode(text)]


@pytest.mark.parametrize("change", [{"eos_token": IMAGE}, {"chat_template": TEMPLATE + IMAGE}])
def test_a_token_that_frames_texts_must_have_a_row(gemma, change):
    save_tokenizer(gemma, **change)
    with pytest.raises(UserError, match=f"embeddings for only {ROWS}"):
        sunformer.load_model(gemma)


def test_an_adapters_resized_table_has_a_row_for_it(gemma, tmp_path):
    pytest.importorskip("peft", reason="needs the extra `peers`")
    with pytest.warns(UserWarning, match="has been resized"):
        theirs.save_random_adapter(tmp_path / "adapter", gemma, "next_token", rows=ROWS + 1)
    assert sunformer.load_model(tmp_path / "adapter").tokenizer.encode(IMAGE).tolist() == [ROWS]
