"""Any key of config.json gives Transformers' logits, or is refused by name."""

import functools
import json

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

from sunformer.batch import Packing
from sunformer.checkpoints.model_source import ModelSource, Usage
from sunformer.config.fields import KernelConfig, ModelConfig
from sunformer.errors import UserError
from sunformer.jobs.export import write_folder
from sunformer.models.families import FAMILIES, MODEL_TYPES, from_scratch
from sunformer.models.hub import config as hub_config
from sunformer.models.hub.weights import weight_shapes
from sunformer.models.transformer import abstract_model
from sunformer.trees import map_named

pytest.importorskip("transformers", reason="needs the extra `peers`")
from third_party import hub_reference as theirs

GPT = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 16, "n_inner": 64}
USUAL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
USUAL |= {"intermediate_size": 64, "max_position_embeddings": 16}
DISTIL = {"dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 64, "max_position_embeddings": 16}
T5 = {"d_model": 16, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 2}
T5 |= {"relative_attention_num_buckets": 8, "decoder_start_token_id": 0}
GROUPED = USUAL | {"num_key_value_heads": 1}
WINDOW = {"use_sliding_window": True, "sliding_window": 2, "max_window_layers": 0}
SMALL = {
    "gpt2": ("next_token", GPT),
    "llama": ("next_token", USUAL),
    "mistral": ("next_token", GROUPED | {"sliding_window": 2}),
    "qwen2": ("next_token", GROUPED | WINDOW),
    "qwen3": ("next_token", GROUPED | WINDOW | {"head_dim": 8}),
    "gemma3_text": ("next_token", GROUPED | {"head_dim": 8, "sliding_window": 2}),
    "nanochat": ("next_token", GROUPED),
    "gptj": ("next_token", GPT | {"rotary_dim": 4}),
    "bloom": ("next_token", {"hidden_size": 16, "n_layer": 1, "n_head": 2, "pretraining_tp": 2}),
    "bert": ("masked_token", USUAL),
    "roberta": ("masked_token", USUAL),
    "distilbert": ("masked_token", DISTIL),
    "xlm-roberta": ("masked_token", USUAL),
    "mpnet": ("masked_token", USUAL),
    "modernbert": ("masked_token", USUAL | {"num_hidden_layers": 2, "local_attention": 2}),
    "t5": ("seq2seq", T5),
    "vit": ("pictures", USUAL | {"image_size": 4, "patch_size": 2}),
}
LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
# Another value for each key whose own value does not suggest one.
OTHER = dict.fromkeys(("activation", "activation_function", "hidden_act", "dense_act_fn"), "silu")
OTHER |= dict.fromkeys(("layer_norm_eps", "layer_norm_epsilon", "rms_norm_eps"), 0.5)
OTHER |= {"feed_forward_proj": "gelu", "relative_attention_max_distance": 6, "rope_theta": 3.0}
OTHER |= {"rope_parameters": LLAMA3, "rope_scaling": {"type": "linear", "factor": 3.0}}
OTHER |= {"id2label": {"0": "a", "1": "b"}, "label2id": {"a": 0}, "pad_token_id": 2}
OTHER |= {"problem_type": "regression", "summary_type": "mean", "summary_activation": "tanh"}
OTHER |= {"chunk_size_feed_forward": 1, "transformers_version": "4.0.0", "num_labels": 3}
OTHER |= {"attn_implementation": "eager", "dtype": "float32", "torch_dtype": "float32"}
OTHER |= {"return_dict": True, "output_attentions": False, "tokenizer_class": "BertTokenizer"}
OTHER |= {"num_return_sequences": 1, "bad_words_ids": [[3]], "hidden_act": "relu"}
OTHER |= {"layer_types": ["full_attention"], "hidden_activation": "relu"}
OTHER |= {"rope_local_base_freq": 3.0, "cache_implementation": "static", "num_channels": 1}
OTHER |= {"pooler_act": "relu", "final_logit_softcapping": 2.0}
OTHER |= {"classifier_activation": "relu", "classifier_pooling": "mean", "norm_eps": 0.5}
OTHER |= {"global_rope_theta": 3.0, "local_rope_theta": 3.0}
# Gemma 3's source has its model for pictures too, which reads these of another config.
OF_PICTURES = {"vision_config", "text_config", "mm_tokens_per_image", "image_token_id"}
# ModernBERT's keys in Transformers 4, which wrote the published files.
AS_PUBLISHED = {"layer_types": None, "rope_parameters": None, "global_attn_every_n_layers": 2}
AS_PUBLISHED |= {"global_rope_theta": 3.0, "local_rope_theta": 50.0}
AS_PUBLISHED |= {"rope_scaling": {"rope_type": "linear", "factor": 3.0}}
TOKENS = np.array([[5, 1, 7, 2, 9, 3, 1, 1]])  # 1 is the pad token
PICTURE = np.random.default_rng(0).standard_normal((1, 3, 4, 4), "f")


@pytest.fixture(autouse=True)
def quietly(monkeypatch):
    monkeypatch.setattr(theirs.transformers.logging.get_logger(), "level", 40)


def save(folder, family, task=None, **settings):
    marks = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2, "vocab_size": 12}
    theirs.save_random(
        folder, task or SMALL[family][0], family, **marks | SMALL[family][1] | settings
    )
    return json.loads((folder / "config.json").read_text())


def write(folder, config):
    (folder / "config.json").write_text(json.dumps(config))


def change_weights(folder, change):
    tensors = {k: x for path in folder.glob("*.safetensors") for k, x in load_file(path).items()}
    save_file(tensors | change(tensors), folder / "model.safetensors")


def our_logits(folder, tokens=TOKENS, **packing):
    """Uncompiled, so that all of these models share their operations."""
    stored = ModelSource.from_hub(str(folder))
    if stored.architecture.reads_images:
        patches = PICTURE.reshape(3, 2, 2, 2, 2).transpose(1, 3, 0, 2, 4).reshape(1, 4, -1)
        tokens, patches = np.zeros((1, 5), int), np.pad(patches, [(0, 0), (1, 0), (0, 0)])
        packing = {"gather_positions": tokens[:, :1], "patches": patches}
    return logits_of(stored.architecture, stored.weights(), tokens, **packing)


def logits_of(a, weights, tokens, **packing):
    tokens = jax.numpy.array(tokens)
    model, shapes = abstract_model(a, kernels=KernelConfig("xla", attention_fusion="none"))
    model = nnx.merge(
        nnx.graphdef(model), map_named(lambda k, _: jax.numpy.array(weights[k]), shapes)
    )
    return model(tokens, None, Packing(source=tokens if a.encoder_layers else None, **packing))


def their_logits(folder, task, tokens=TOKENS):
    tokens = PICTURE if task == "pictures" else tokens
    return theirs.logits(theirs.load(folder, task), tokens, tokens if task == "seq2seq" else None)


def flipped(key, value):
    if key in OTHER:
        return OTHER[key]
    if isinstance(value, bool):
        return not value
    return (
        2 * value + 2 * (not value)
        if isinstance(value, int)
        else 0.25
        if "drop" in key or value
        else 1
    )


@pytest.mark.parametrize("family", MODEL_TYPES)
@pytest.mark.slow
def test_every_key_of_transformers_is_honoured_refused_or_cannot_matter(family, tmp_path):
    config, task, known = save(tmp_path, family), SMALL[family][0], FAMILIES[MODEL_TYPES[family]]
    honoured, fixed = hub_config.honoured_keys(known), hub_config.fixed_keys(known)
    inert, defaults = hub_config.inert_keys(known), theirs.config_keys(family)
    assert defaults.keys() - OF_PICTURES <= {*honoured, *fixed, *inert}
    for key, default in known.keys.values():
        assert default in (None, defaults[key]) or key == "decoder_start_token_id"

    for key, value in fixed.items():
        with pytest.raises(UserError, match=f"{key}=.* is not supported"):
            hub_config.read_architecture(config | {key: OTHER.get(key, not value)})

    loaded, first = theirs.load(tmp_path, task).config, hub_config.read_architecture(config)
    other = functools.cache(lambda key: flipped(key, getattr(loaded, key, None)))
    want = their_logits(tmp_path, task)
    np.testing.assert_allclose(our_logits(tmp_path), want, atol=1e-4)
    without_effect = {key: other(key) for key in inert}
    for key in sorted(honoured - {"model_type", "architectures"}):
        write(tmp_path, changed := config | {key: other(key)})
        try:
            if hub_config.read_architecture(changed) == first:
                without_effect[key] = other(key)
                continue
            got = our_logits(tmp_path)
        except UserError as error:  # a size then fails to fit the weights
            assert key in str(error) or "the weight" in str(error) or "heads do not" in str(error)  # noqa: PT017
        else:
            np.testing.assert_allclose(got, their_logits(tmp_path, task), atol=1e-4, err_msg=key)
    write(tmp_path, config | without_effect)
    np.testing.assert_allclose(their_logits(tmp_path, task), want, atol=1e-5)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"rope_parameters": LLAMA3, "original_max_position_embeddings": 200}),
        ("gpt2", {"num_attention_heads": 4}),
        ("roberta", {}),
        ("t5", {"dense_act_fn": "silu"}),
        ("mpnet", {"pad_token_id": 2}),
        ("modernbert", AS_PUBLISHED),
    ],
)
def test_settings_that_override_others_and_their_export(family, changes, tmp_path):
    write(tmp_path, save(tmp_path, family) | changes)
    want = their_logits(tmp_path, task := SMALL[family][0])
    np.testing.assert_allclose(our_logits(tmp_path), want, atol=1e-4)
    write_folder(ModelSource.from_hub(str(tmp_path)), "hf", tmp_path / "out")
    np.testing.assert_array_equal(their_logits(tmp_path / "out", task), want)


SPEEDRUN = {"activation": "relu2", "rms_norm": True, "norm_gain": False, "qk_norm": True}
SPEEDRUN |= {"embedding_norm": True, "rope_base": 50.0, "tied_head": False, "softcap": 3.0}


@pytest.mark.parametrize(
    ("family", "options", "model_type"),
    [
        ("mistral", {}, "mistral"),
        ("qwen2", {}, "qwen2"),
        ("qwen3", {"window": 3, "rope_base": 50.0}, "qwen3"),
        ("gemma3", {}, "gemma3_text"),
        ("gemma3", {"window": 3, "rope_base": 50.0}, "gemma3_text"),
        ("nanochat", {"softcap": 0.0, "tied_head": True}, "nanochat"),
        ("gpt2", SPEEDRUN, "nanochat"),
        ("llama", {"qk_norm": True, "activation": "relu2"}, "qwen3"),
        ("llama", {"window": 3}, "mistral"),
        ("mpnet", {}, "mpnet"),
        ("modernbert", {}, "modernbert"),
        ("modernbert", {"window": 3, "rope_base": 50.0}, "modernbert"),
    ],
)
def test_a_model_from_scratch_is_exported_as_a_family_that_has_its_block(
    family, options, model_type, tmp_path
):
    kv_heads = 1 if "kv_heads" in FAMILIES[family].options else None
    a = from_scratch(ModelConfig(2, 16, 2, kv_heads, 16, 12, family=family, **options))
    rng = np.random.default_rng(0)
    weights = {k: rng.normal(0, 0.3, x).astype("f") for k, x in weight_shapes(a).items()}
    write_folder(
        ModelSource("", a, lambda _: dict(weights), None, {}, Usage()), "hf", tmp_path / "out"
    )
    want = their_logits(tmp_path / "out", SMALL[model_type][0])
    np.testing.assert_allclose(logits_of(a, weights, TOKENS), want, atol=1e-4)
    assert json.loads((tmp_path / "out/config.json").read_text())["model_type"] == model_type


@pytest.mark.parametrize(
    ("family", "option", "value"),
    [
        ("gpt2", "softcap", 3.0),
        ("gptj", "rope_base", 50.0),
        ("nanochat", "window", 3),
        ("nanochat", "bias", True),
        ("bert", "qk_norm", True),
        ("bert", "activation", "relu"),  # Transformers' head would have it too
        ("modernbert", "gated", False),
        ("bloom", "activation", "relu"),
        ("llama", "positions", "alibi"),
    ],
)
def test_an_option_that_no_family_has_is_refused_by_name(family, option, value, tmp_path):
    a = from_scratch(ModelConfig(1, 16, 2, None, 16, 12, family=family, **{option: value}))
    with pytest.raises(UserError, match=rf"{family} has nothing like this model\.{option};"):
        write_folder(ModelSource("", a, lambda _: {}, None, {}, Usage()), "hf", tmp_path / "out")


def test_a_block_that_no_family_has_is_exported_as_stablehlo(tmp_path):
    a = from_scratch(ModelConfig(1, 16, 2, 1, 16, 12, family="nanochat", window=3))
    rng = np.random.default_rng(0)
    weights = {k: rng.normal(0, 0.3, x).astype("f") for k, x in weight_shapes(a).items()}
    source = ModelSource("", a, lambda _: dict(weights), None, {}, Usage())
    write_folder(source, "stablehlo", tmp_path / "out")
    program = jax.export.deserialize(bytearray((tmp_path / "out/model.jaxexport").read_bytes()))
    got = program.call(weights, np.int32(TOKENS), np.ones_like(TOKENS, np.int32))
    np.testing.assert_allclose(got, logits_of(a, weights, TOKENS), atol=1e-4)


@pytest.mark.parametrize(("family", "tied"), [("bert", False), ("bert", True), ("roberta", False)])
def test_a_decoders_own_bias(family, tied, tmp_path):
    save(tmp_path, family, tie_word_embeddings=tied)
    head = "cls.predictions" if family == "bert" else "lm_head"
    change_weights(tmp_path, lambda x: {f"{head}.decoder.bias": x[f"{head}.bias"][::-1].copy()})
    want = their_logits(tmp_path, "masked_token")
    np.testing.assert_allclose(our_logits(tmp_path), want, atol=1e-4)
    write_folder(ModelSource.from_hub(str(tmp_path)), "hf", tmp_path / "out")
    np.testing.assert_array_equal(their_logits(tmp_path / "out", "masked_token"), want)


def test_a_second_token_embedding_is_refused(tmp_path):
    save(tmp_path, "t5")
    change_weights(tmp_path, lambda x: {"decoder.embed_tokens.weight": x["shared.weight"] + 1})
    with pytest.raises(UserError, match=r"decoder\.embed_tokens\.weight differs"):
        ModelSource.from_hub(str(tmp_path))


@pytest.mark.parametrize(
    ("family", "places", "settings"),
    [
        ("gpt2", [3, 7], {}),
        ("roberta", [0, 4], {}),
        ("mpnet", [0, 4], {}),
        ("modernbert", [0, 4], {"classifier_pooling": "cls"}),
        ("modernbert", [0, 4], {"classifier_pooling": "mean"}),
    ],
)
def test_packed_texts_with_pad_tokens_are_classified_as_alone(family, places, settings, tmp_path):
    save(tmp_path, family, "classification", **settings)
    tokens, segments = np.array([[5, 1, 7, 1, 9, 1, 3, 4]]), np.repeat([[1, 2]], 4, axis=1)
    packing = {"segments": jax.numpy.array(segments), "gather_positions": np.array([places])}
    got = our_logits(tmp_path, tokens, **packing)
    want = their_logits(tmp_path, "classification", tokens.reshape(2, 4))
    np.testing.assert_allclose(got[0], want, atol=1e-4)


def test_labels_may_be_only_counted_and_unknown_keys_are_named(tmp_path, caplog):
    config = save(tmp_path, "bert", "classification", num_labels=3)
    del config["id2label"], config["label2id"]
    write(tmp_path, config | {"num_labels": 3, "logit_cap": 30})
    stored = ModelSource.from_hub(str(tmp_path))
    want = theirs.load(tmp_path, "classification").config.id2label
    assert dict(enumerate(stored.architecture.labels)) == want
    assert len(stored.weights()["head/projection/table"]) == 3
    assert "ignored: logit_cap" in caplog.text
