"""A loaded model as a function of token ids."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import sunformer
from sunformer.checkpoints.model_source import ModelSource, Usage
from sunformer.config.fields import ModelConfig
from sunformer.data.tokenizers import ByteTokenizer
from sunformer.inference.model import Model
from sunformer.models.families import from_scratch
from sunformer.models.hub.weights import weight_shapes

TOKENS = np.random.default_rng(0).integers(3, 90, size=(2, 8))
MASK = np.arange(8)[None] < np.array([[8], [5]])


def random_model(family="gpt2", policy="float32", **head):
    config = ModelConfig(layers=1, width=32, heads=2, seq_len=16, vocab_size=256, family=family)
    a = dataclasses.replace(from_scratch(config), **head)
    rng = np.random.default_rng(0)
    weights = {k: rng.normal("gain" in k, 0.3, x).astype("f") for k, x in weight_shapes(a).items()}
    source = ModelSource("random", a, lambda _: dict(weights), ByteTokenizer(), {}, Usage())
    return Model(source, sunformer.Policy(policy))


@pytest.mark.parametrize("policy", ["float32", "int8"])
def test_it_gives_the_same_under_jit_and_vmap_and_from_two_threads(policy):
    model = random_model(policy=policy)
    want = model(TOKENS)
    assert want.shape == (2, 8, 256)
    np.testing.assert_allclose(jax.jit(model)(TOKENS), want, atol=1e-4)
    np.testing.assert_allclose(jax.vmap(model)(TOKENS[:, None])[:, 0], want, atol=1e-4)
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda n: np.asarray(model(np.roll(TOKENS, n, 0))), range(200)))
    for n, logits in enumerate(found):
        np.testing.assert_array_equal(np.roll(logits, -n, 0), want)


def test_the_hidden_states_are_what_the_head_reads():
    model = random_model()
    hidden = jax.jit(model.hidden_states)(TOKENS)
    table = model.params["token_embedding"]["table"]
    np.testing.assert_allclose(hidden @ table.T, model(TOKENS), atol=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_padding_on_either_side_changes_no_class(family):
    model = random_model(family, labels=("a", "b", "c"))
    alone = model(TOKENS[1:, :5])
    assert alone.shape == (1, 3)
    for shift in (0, 3):
        padded = model(np.roll(TOKENS, shift, 1), np.roll(MASK, shift, 1))
        np.testing.assert_allclose(padded[1:], alone, atol=1e-4)


def test_a_model_without_a_head_has_hidden_states_and_no_logits():
    whole = random_model("bert")
    weights = {k: x for k, x in whole.source.weights().items() if not k.startswith("head/")}
    source = dataclasses.replace(whole.source, open_weights=lambda _: dict(weights))
    model = Model(source, sunformer.Policy())
    np.testing.assert_array_equal(model.hidden_states(TOKENS), whole.hidden_states(TOKENS))
    whole(TOKENS)  # so that its program is in the cache
    with pytest.raises(sunformer.UserError, match="has no head"):
        model(TOKENS)


def test_texts_get_their_special_tokens_and_padding():
    source = dataclasses.replace(random_model(vocab_size=260).source, tokenizer=ByteTokenizer(True))
    inputs = Model(source, sunformer.Policy()).tokenize(["ab", "c"])
    assert inputs["input_ids"].tolist() == [[257, 97, 98], [257, 99, 256]]
    assert inputs["attention_mask"].tolist() == [[1, 1, 1], [1, 1, 0]]


def test_an_encoder_decoder_takes_both_sequences():
    model = random_model("t5")
    padded = model(TOKENS, MASK, decoder_input_ids=TOKENS[:, :3])
    alone = model(TOKENS[1:, :5], decoder_input_ids=TOKENS[1:, :3])
    np.testing.assert_allclose(padded[1:], alone, atol=1e-3)
    with pytest.raises(sunformer.UserError, match="decoder_input_ids"):
        model(TOKENS)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([TOKENS[0]], r"\(B, T\)"),
        ([TOKENS / 2], "integers"),
        ([TOKENS + 200], "from 0 to 255"),
        ([np.tile(TOKENS, 3)], "context is 16"),
        ([TOKENS, MASK[:1]], "attention_mask has shape"),
    ],
)
def test_bad_tokens_are_refused(arguments, cause):
    with pytest.raises(sunformer.UserError, match=cause):
        random_model()(*arguments)
