"""Adapters against PEFT, in both directions, on small random models."""

import json

import jax
import numpy as np
import pytest
from flax import nnx

import sunformer
from sunformer.batch import Packing
from sunformer.checkpoints.model_source import ModelSource
from sunformer.config.fields import KernelConfig
from sunformer.errors import UserError
from sunformer.models.transformer import abstract_model
from sunformer.trees import by_name, map_named

pytest.importorskip("peft", reason="needs the extra `peers`")
from third_party import hub_reference as theirs

USUAL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 20}
WIDE = USUAL | {"intermediate_size": 24, "pad_token_id": 1}
T5 = USUAL | {"d_kv": 4, "d_ff": 24, "decoder_start_token_id": 0}
DISTIL = USUAL | {"hidden_dim": 24}
CASES = {  # the base model's task and settings, and the adapter's
    "llama": ("next_token", WIDE | {"num_key_value_heads": 1}, "next_token", {}),
    "qwen2": (
        "next_token",
        WIDE | {"num_key_value_heads": 2},
        "classification",
        {"target_modules": "all-linear"},
    ),
    "gpt2": ("next_token", USUAL, "next_token", {"use_rslora": True, "fan_in_fan_out": True}),
    "bloom": ("next_token", USUAL, "next_token", {}),
    "t5": ("seq2seq", T5, "seq2seq", {"target_modules": ["k", "v", "wo"]}),
    "distilbert": ("masked_token", DISTIL, "classification", {"target_modules": ["k_lin"]}),
    "roberta": ("masked_token", WIDE, "token_classification", {}),
    "bert": ("classification", WIDE, "classification", {"target_modules": ["query", "dense"]}),
}
TOKENS = np.random.default_rng(0).integers(2, 20, size=(2, 7))


def save(family, folder):
    task, settings, own_task, adapter = CASES[family]
    theirs.save_random(folder / "base", task, family, **settings)
    theirs.save_random_adapter(folder / "adapter", folder / "base", own_task, **adapter)
    return own_task, TOKENS if task == "seq2seq" else None


def our_logits(stored, source):
    a, weights = stored.architecture, stored.weights()
    model, shapes = abstract_model(a, kernels=KernelConfig("xla", attention_fusion="none"))
    places = np.full((2, 1), 6 * a.causal) if a.pools else None

    def logits(params):
        return nnx.merge(nnx.graphdef(model), params)(
            jax.numpy.asarray(TOKENS), None, Packing(gather_positions=places, source=source)
        )

    return logits, map_named(lambda name, _: weights[name], shapes)


@pytest.mark.parametrize("family", CASES)
@pytest.mark.slow
def test_an_adapter_gives_pefts_logits_and_goes_back_to_it(family, tmp_path):
    task, source = save(family, tmp_path)
    want = theirs.logits(theirs.load_adapter(tmp_path / "adapter", task), TOKENS, source)
    stored = ModelSource.from_hub(str(tmp_path / "adapter"))
    for model in (stored, stored.merged()):
        logits, params = our_logits(model, source)
        np.testing.assert_allclose(jax.jit(logits)(params).reshape(want.shape), want, atol=1e-4)

    for format, load in (("peft", theirs.load_adapter), ("hf", theirs.load)):
        sunformer.export(tmp_path / "adapter", tmp_path / format, format=format)
        got = theirs.logits(load(tmp_path / format, task), TOKENS, source)
        np.testing.assert_allclose(got, want, atol=1e-4)


def test_an_adapters_gradients_are_pefts(tmp_path):
    task, _ = save("llama", tmp_path)
    want = theirs.gradients(theirs.load_adapter(tmp_path / "adapter", task), TOKENS, None, TOKENS)
    logits, params = our_logits(ModelSource.from_hub(str(tmp_path / "adapter")), None)

    def loss(params):
        return -jax.numpy.take_along_axis(
            jax.nn.log_softmax(logits(params)), TOKENS[..., None], 2
        ).sum()

    got, layer = (
        by_name(jax.jit(jax.grad(loss))(params)),
        "base_model.model.model.layers.0.self_attn",
    )
    for side in "ab":
        parts = [want[f"{layer}.{x}_proj.lora_{side.upper()}.default.weight"] for x in "qv"]
        ours = got[f"blocks/0/attention/qkv/lora_{side}"].T
        np.testing.assert_allclose(ours, np.concatenate(parts), atol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_dora": True}, "use_dora=True is not supported"),
        ({"rank_pattern": {"q_proj": 2}}, "rank_pattern=.* is not supported"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa' is not supported"),
        ({"peft_type": "IA3"}, "peft_type='IA3' is not supported"),
        (
            {"r": 5},
            r"need a weight layers\.0\.self_attn\.q_proj\.lora_A\.weight of shape \(5, 16\)",
        ),
        ({"base_model_name_or_path": "/nowhere"}, "the base model in .* is not a folder"),
    ],
)
def test_what_is_not_plain_lora_is_refused_by_name(change, message, tmp_path):
    save("llama", tmp_path)
    path = tmp_path / "adapter/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UserError, match=message):
        ModelSource.from_hub(str(tmp_path / "adapter")).weights()
