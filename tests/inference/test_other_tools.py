"""An exported folder behaves in Transformers' pipelines as the model does here."""

import dataclasses
import json
import resource
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import sunformer
from sunformer.checkpoints.model_source import ModelSource, Usage
from sunformer.config.fields import ModelConfig
from sunformer.data.tokenizers import ByteTokenizer, CharTokenizer
from sunformer.errors import UserError
from sunformer.jobs.export import write_folder
from sunformer.models.families import from_scratch
from sunformer.models.hub.weights import weight_shapes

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
    return ModelSource.from_hub(str(folder))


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


@pytest.mark.parametrize("change", ["rewritten", "removed"])
def test_a_loaded_model_whose_folder_has_changed_is_refused(change, tmp_path):
    save(tmp_path / "model", "next_token", {})
    model = sunformer.load_model(tmp_path / "model")
    for path in (tmp_path / "model").glob("*.safetensors"):
        save_file({name: x + 1 for name, x in load_file(path).items()}, path)
    if change == "removed":
        shutil.rmtree(tmp_path / "model")
    with pytest.raises(UserError, match="was changed or removed after the model was opened"):
        sunformer.export(model, tmp_path / "out")
    assert not (tmp_path / "out").exists()


CUTS_LEFT = {"direction": "Left", "max_length": 9, "strategy": "LongestFirst", "stride": 0}


@pytest.mark.parametrize(
    ("settings", "spec"), [({"truncation_side": "left"}, {}), ({}, {"truncation": CUTS_LEFT})]
)
def test_a_classifier_keeps_the_side_on_which_its_tokenizer_cuts(settings, spec, tmp_path):
    stored = save(tmp_path, "classification", settings, tokenizer=spec)
    assert theirs.tokenizer(tmp_path).truncation_side == "left"
    assert stored.tokenizer.settings["truncation_side"] == "left"
    write_folder(stored, "hf", tmp_path / "out")
    assert theirs.tokenizer(tmp_path / "out").truncation_side == "left"


def test_a_qwen2_keeps_a_tokenizer_that_is_not_its_familys(tmp_path):
    tokenizer = CharTokenizer(" abé")
    a = from_scratch(ModelConfig(1, 16, 2, 1, 16, tokenizer.size, family="qwen2"))
    rng = np.random.default_rng(0)
    weights = {k: rng.normal(0, 0.3, x).astype("f") for k, x in weight_shapes(a).items()}
    stored = ModelSource("run", a, lambda _: dict(weights), tokenizer, {}, Usage())
    write_folder(stored, "hf", tmp_path / "out")
    tokens = tokenizer.encode("a bé a")
    assert theirs.tokenizer(tmp_path / "out")("a bé a").input_ids == tokens.tolist()

    write_folder(dataclasses.replace(stored, tokenizer=None), "hf", tmp_path / "qwen2")
    got, want = (theirs.load(tmp_path / x, "next_token") for x in ("out", "qwen2"))
    assert want.config.model_type == "qwen2"
    np.testing.assert_allclose(*(theirs.logits(x, tokens[None]) for x in (got, want)), atol=1e-6)

    windowed = dataclasses.replace(stored, architecture=dataclasses.replace(a, window=2))
    with pytest.raises(UserError, match="gives every qwen2 a Qwen2Tokenizer"):
        write_folder(windowed, "hf", tmp_path / "windowed")


def test_a_qwen2_with_its_familys_tokenizer_stays_one(tmp_path):
    settings = {"hidden_size": 16, "num_hidden_layers": 1, "intermediate_size": 16}
    settings |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 264}
    theirs.save_random(tmp_path, "next_token", "qwen2", **settings)
    for name, text in ByteTokenizer(marked=True).files().items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    sunformer.export(tmp_path, tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text())["model_type"] == "qwen2"
