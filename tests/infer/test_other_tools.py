"""An exported folder behaves in Transformers' pipelines as the model does here."""

import json
import resource

import numpy as np
import pytest

import sunformer
from sunformer.data.tokenizers import ByteTokenizer
from sunformer.errors import UserError
from sunformer.infer.stored import StoredModel
from sunformer.jobs.export import write_folder

pytest.importorskip("transformers", reason="needs the extra `peers`")
from third_party import hub_reference as theirs

GPT = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32, "vocab_size": 260}
GPT |= {"bos_token_id": 257, "eos_token_id": 258}
TEXTS = ["a", "a longer text", "in between"]
# Its turns end with <mask>, which is token 259.
TEMPLATE = "{% for m in messages %}{{ m.content }}<mask>\n{% endfor %}"


def save(folder, task, settings, **files):
    theirs.save_random(folder, task, "gpt2", **GPT)
    for name, text in ByteTokenizer(marked=True).files().items():
        (folder / name).write_text(text, encoding="utf-8")
    for name, changes in (files | {"tokenizer_config": settings}).items():
        path = folder / f"{name}.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return StoredModel.from_hub(str(folder))


def test_a_generator_gives_the_same_text_and_knows_where_a_turn_ends(tmp_path):
    sampling = {"do_sample": True, "repetition_penalty": 3.0}
    stored = save(
        tmp_path,
        "next_token",
        {"chat_template": TEMPLATE},
        generation_config=sampling,
        config={"prefix": "Once"},
    )
    write_folder(stored, "hf", tmp_path / "out")
    model, pipeline = (
        sunformer.load_model(tmp_path),
        theirs.pipeline("text-generation", tmp_path / "out"),
    )
    assert (
        model.stop_tokens
        == set(np.ravel(pipeline.model.generation_config.eos_token_id))
        == {258, 259}
    )
    found = pipeline(TEXTS, batch_size=3, max_new_tokens=8, return_full_text=False)
    assert [x[0]["generated_text"] for x in found] == sunformer.generate(
        model, TEXTS, max_new_tokens=8
    )


@pytest.mark.parametrize(
    ("settings", "config"), [({"padding_side": "left"}, {}), ({}, {"pad_token_id": 258})]
)
def test_a_classifier_gives_the_same_labels_in_a_padded_batch(settings, config, tmp_path):
    write_folder(save(tmp_path, "classification", settings, config=config), "hf", tmp_path / "out")
    pipeline = theirs.pipeline("text-classification", tmp_path / "out")
    reference, tokenizer = theirs.load(tmp_path, "classification"), ByteTokenizer(marked=True)
    for text, found in zip(TEXTS, pipeline(TEXTS, batch_size=3), strict=True):
        odds = np.exp(
            theirs.logits(reference, np.array([[257, *tokenizer.encode(text).tolist()]]))[0]
        )
        want = {
            "label": f"LABEL_{odds.argmax()}",
            "score": pytest.approx(odds.max() / odds.sum(), 1e-5),
        }
        assert found == want


def test_a_full_disk_is_one_line_and_leaves_nothing(tmp_path):
    stored, limits = (
        save(tmp_path / "model", "next_token", {}),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))  # less than the weights
    try:
        with pytest.raises(UserError, match=r"nothing was exported: .*too large"):
            write_folder(stored, "hf", tmp_path / "new" / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
