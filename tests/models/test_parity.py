"""Against Transformers in float32, on small random models."""

import json

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

import sunformer
from sunformer.data.tokenizers import ByteTokenizer
from sunformer.errors import UserError
from sunformer.infer.decoding import Decoder, beam_search, sampled
from sunformer.infer.export import export
from sunformer.infer.stored import StoredModel
from sunformer.models.families import FAMILIES
from sunformer.models.hub.weights import write_weights
from sunformer.models.transformer import Packing
from sunformer.trees import by_name

pytest.importorskip("transformers", reason="needs the extra `peers`")
from third_party import hub_reference as theirs

GPT = {"n_embd": 24, "n_layer": 2, "n_head": 3, "n_positions": 48}
USUAL = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3}
USUAL |= {"intermediate_size": 40, "max_position_embeddings": 48}
DISTIL = {"dim": 24, "n_layers": 1, "n_heads": 3, "hidden_dim": 40, "max_position_embeddings": 48}
T5 = {
    "d_model": 24,
    "d_kv": 4,
    "d_ff": 40,
    "num_layers": 2,
    "num_decoder_layers": 1,
    "num_heads": 3,
}
T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12}
T5 |= {"decoder_start_token_id": 256}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 4.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
GROUPED = USUAL | {"num_key_value_heads": 1}
LATE_WINDOW = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
GEMMA = {"head_dim": 12, "query_pre_attn_scalar": 20, "sliding_window": 5}
GEMMA |= {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
LABELS = {"id2label": dict(enumerate("abc"))}
CASES = {
    "gpt2": ("next_token", GPT),
    "llama": (
        "next_token",
        USUAL | {"num_key_value_heads": 1, "head_dim": 12, "rope_parameters": LLAMA3},
    ),
    "mistral": ("next_token", GROUPED | {"sliding_window": 5}),
    "qwen2": ("next_token", GROUPED),
    "qwen3": ("next_token", GROUPED | LATE_WINDOW | {"head_dim": 12, "attention_bias": True}),
    "gemma3_text": ("next_token", GROUPED | GEMMA),
    "gptj": ("next_token", GPT | {"rotary_dim": 4}),
    "bloom": ("next_token", {"hidden_size": 24, "n_layer": 2, "n_head": 3}),
    "bert": ("masked_token", USUAL),
    "roberta": ("masked_token", USUAL),
    "distilbert": ("masked_token", DISTIL),
    "t5": ("seq2seq", T5),
    "t5 gated": ("seq2seq", T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "gpt2 classifier": ("classification", GPT | LABELS | {"n_layer": 1}),
    "bert classifier": ("classification", USUAL | LABELS | {"num_hidden_layers": 1}),
    "roberta classifier": ("classification", USUAL | LABELS | {"num_hidden_layers": 1}),
    "distilbert classifier": ("classification", DISTIL | LABELS),
    "gemma3_text classifier": ("classification", GROUPED | GEMMA | LABELS),
    "bert tagger": ("token_classification", USUAL | LABELS | {"num_hidden_layers": 1}),
    "gpt2 tagger": ("token_classification", GPT | LABELS | {"n_layer": 1}),
    "qwen2 tagger": ("token_classification", GROUPED | LABELS | {"num_hidden_layers": 1}),
}
TOKENS, SOURCE, TARGETS = np.random.default_rng(0).integers(2, 256, size=(3, 2, 19))


def save(case, folder):
    task, settings = CASES[case]
    marks = {"pad_token_id": 1, "bos_token_id": 257, "eos_token_id": 258, "vocab_size": 260}
    theirs.save_random(folder, task, case.split()[0], **marks, **settings)
    for name, text in ByteTokenizer(marked=True).files().items():
        (folder / name).write_text(text, encoding="utf-8")
    return task


@pytest.mark.parametrize("case", CASES)
def test_logits_gradients_and_export(case, tmp_path):
    task = save(case, tmp_path)
    model, reference = sunformer.load_model(tmp_path), theirs.load(tmp_path, task)
    a, source, targets, places = model.architecture, None, TARGETS, None
    if task == "seq2seq":
        source = SOURCE[:, :17]
    if task == "classification":
        targets, places = TARGETS[:, :1] % 3, np.full((2, 1), 18 * a.causal)
    if task == "token_classification":
        targets = TARGETS % 3

    def loss(params, *arrays):
        run = nnx.merge(nnx.graphdef(model.outline), params)
        return run.loss(*arrays[:3], None, arrays[3]), run(arrays[0], None, arrays[3])

    inputs = TOKENS, targets, np.ones(targets.shape), Packing(places=places, source=source)
    grads, logits = jax.jit(jax.grad(loss, has_aux=True))(model.params, *inputs)
    want = theirs.logits(reference, TOKENS, source)
    np.testing.assert_allclose(np.reshape(logits, want.shape), want, atol=1e-4)
    wanted = theirs.gradients(reference, TOKENS, source, targets)
    got = write_weights(a, by_name(jax.device_get(grads)), FAMILIES[a.family].prefix)
    for name, x in got.items():
        np.testing.assert_allclose(x, wanted[name], atol=2e-5 + 1e-4 * abs(x).max(), err_msg=name)

    export(model.stored, "hf", tmp_path / "out")
    again = StoredModel.from_hub(str(tmp_path / "out"))
    assert again.architecture == a
    np.testing.assert_equal(again.weights(), model.stored.weights())
    np.testing.assert_array_equal(
        theirs.logits(theirs.load(tmp_path / "out", task), TOKENS, source), want
    )


@pytest.mark.parametrize("case", ["gpt2", "llama", "gemma3_text", "gptj", "bloom", "t5 gated"])
def test_decoding_unequal_prompts_together(case, tmp_path):
    reference = theirs.load(tmp_path, save(case, tmp_path))
    model, prompts = sunformer.load_model(tmp_path), [TOKENS[0], TOKENS[1, :3]]
    got = np.transpose(list(sampled(Decoder(model, prompts, 12), [None] * 2, 0)))
    assert got.tolist() == [theirs.continued(reference, x.tolist(), 12) for x in prompts]
    if case in ("llama", "gemma3_text", "t5 gated"):
        reference.generation_config.eos_token_id = stop = int(got[0, 5])
        found = beam_search(Decoder(model, prompts, 12, beams=3), {stop})
        assert found == [theirs.continued(reference, x.tolist(), 12, beams=3) for x in prompts]


@pytest.mark.parametrize(
    ("config", "weights", "message"),
    [
        (
            {"model_type": "mamba"},
            {},
            "model_type='mamba' is not supported; the choices are 'gpt2'",
        ),
        ({"architectures": ["LlamaForQuestionAnswering"]}, {}, "choices are 'LlamaForCausalLM'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, {}, "rope_type='yarn' is not supported"),
        ({"hidden_act": "mish"}, {}, "hidden_act='mish' is not supported"),
        ({"auto_map": {"AutoModel": "own.Code"}}, {}, "auto_map=.* is not supported"),
        ({"hidden_size": "24"}, {}, "hidden_size='24' must be a valid int"),
        ({"intermediate_size": 41}, {}, r"up_proj.weight is float32 \(40, 24\)"),
        ({"num_hidden_layers": 1}, {}, "layers.1.input_layernorm.weight has no place"),
        ({}, {"model.norm.weight": None}, "the weight norm.weight is missing"),
        ({}, {"lm_head.weight": None}, "the weight lm_head.weight is missing"),
        ({}, None, "Pickled weights are never loaded"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(config, weights, message, tmp_path):
    save("llama", tmp_path)
    tensors = {k: x for path in tmp_path.glob("*.safetensors") for k, x in load_file(path).items()}
    (tmp_path / "model.safetensors.index.json").rename(tmp_path / "pytorch_model.bin")
    if weights is not None:
        save_file(
            {k: x for k, x in tensors.items() if k not in weights}, tmp_path / "model.safetensors"
        )
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    with pytest.raises(UserError, match=message):
        sunformer.load_model(tmp_path)
