import collections
import json

import jax
import numpy as np
import pytest
from flax import nnx

import sunformer
from sunformer.data.records import Record
from sunformer.data.sources import DataConfig, open_source
from sunformer.data.tokenizers import ByteTokenizer, HubTokenizer
from sunformer.errors import UserError
from sunformer.infer.decoding import Decoder, choose
from sunformer.infer.evaluation import evaluate
from sunformer.infer.generation import _Continuation
from sunformer.infer.model import Model
from sunformer.infer.prediction import predictions
from sunformer.infer.stored import StoredModel, Usage
from sunformer.models.architecture import ModelConfig
from sunformer.models.families import from_scratch
from sunformer.models.transformer import Transformer
from sunformer.trees import by_name


@pytest.fixture(scope="module")
def model():
    a = from_scratch(ModelConfig(layers=1, width=16, heads=2, seq_len=40, vocab_size=256))
    weights = {k: 9 * x for k, x in by_name(nnx.state(Transformer(a, rngs=nnx.Rngs(0)))).items()}
    stored = StoredModel("random", a, lambda _: dict(weights), ByteTokenizer(), {}, Usage())
    return Model(stored, sunformer.Policy())


def test_decoding_in_chunks_equals_one_full_pass_and_reuses_the_cache(model):
    tokens = np.arange(30)[None]
    want, decoder = np.asarray(model.logits(tokens)), Decoder(model, [tokens[0, :20]], 10)
    place = decoder._cache.layers[0].k.unsafe_buffer_pointer()
    for at in range(20, 30):
        np.testing.assert_allclose(decoder.logits[:, 0], want[:, at - 1], atol=1e-4)
        decoder.advance(tokens[:, at : at + 1], np.zeros((1, 1), int))
    assert decoder._cache.layers[0].k.unsafe_buffer_pointer() == place


def test_a_batch_equals_its_prompts_alone_and_new_lengths_compile_nothing(model):
    def generate(prompts):
        return sunformer.generate(model, prompts, max_new_tokens=6)

    assert generate(["a", "longer one"]) == [generate("a"), generate("longer one")]
    with jax.no_tracing():
        generate(["two", "x" * 33])


def test_the_context_is_never_passed(model, caplog):
    pieces = []
    text = sunformer.generate(model, "x" * 37, on_text=lambda _, piece: pieces.append(piece))
    assert "".join(pieces) == text == sunformer.generate(model, "x" * 37, max_new_tokens=4)
    assert caplog.text.count("context of 40 is full") == 1
    with pytest.raises(UserError, match="41 tokens, and the model's context is 40"):
        sunformer.generate(model, "x" * 41)


def test_sampling_follows_its_seed(model):
    a, b, c = (
        sunformer.generate(model, "a", temperature=5, seed=x, max_new_tokens=30) for x in (1, 1, 2)
    )
    assert a == b != c


@pytest.mark.parametrize(
    ("how", "weights"),
    [
        ((1,), [1, 4, 2, 3]),
        ((0.5,), [1, 16, 4, 9]),
        ((1, 3), [0, 4, 2, 3]),
        ((1, None, 0.5), [0, 4, 0, 3]),
    ],
)
def test_tokens_are_drawn_as_often_as_they_should_be(how, weights):
    rng, logits = np.random.default_rng(0), np.log([1.0, 4, 2, 3])
    counts = np.bincount([choose(logits, rng, *how) for _ in range(4000)], minlength=4)
    np.testing.assert_allclose(counts, 4000 * np.divide(weights, sum(weights)), rtol=0.2)


@pytest.mark.parametrize(("stop", "want"), [("END", ["é", "EN!"]), (ord("!"), ["é", "E", "N"])])
def test_streaming_holds_back_half_a_character_or_a_stop(stop, want):
    pieces = []
    text = _Continuation(ByteTokenizer(), np.array([97]), [stop], pieces.append)
    for token in "éEN!ENDx".encode():
        text.add(token, False)
    assert (pieces, text.done) == (want, True)


@pytest.mark.parametrize("prompt", ["", "你好吗", "a"])
@pytest.mark.parametrize("count", [6, 7])
def test_characters_spelt_as_byte_tokens_come_out_whole(prompt, count):
    vocab = {f"<0x{byte:02X}>": byte for byte in range(256)}
    spec = {"version": "1.0", "added_tokens": [], "decoder": {"type": "ByteFallback"}}
    spec["model"] = {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": True}
    tokenizer, pieces = HubTokenizer({"tokenizer.json": json.dumps(spec)}), []
    text = _Continuation(tokenizer, tokenizer.encode(prompt), [], pieces.append)
    for number, token in enumerate("世界啊".encode()[:count], start=1):
        text.add(token, number == count)
    assert pieces == ["世", "界", "\ufffd"][: count - 4]  # the last one was cut
    assert text.text == "".join(pieces)


def test_equal_prompts_are_each_sampled_on_their_own(model):
    records, how = [Record("", "a")] * 80, {"temperature": 50, "max_new_tokens": 12}
    texts = [x for _, x in predictions(model, records, "{text}", collections.Counter(), **how)]
    assert len(set(texts)) == 80


def test_a_search_that_cannot_fit_in_memory_is_refused(model):
    with pytest.raises(UserError, match=r"beams=1000000 .* needs about [\d,.]+ GiB.* lower beams"):
        sunformer.generate(model, "a", beams=1_000_000)


@pytest.mark.parametrize(("window", "stride"), [(16, 16), (16, 5), (40, 39)])
def test_perplexity_by_sliding_window(model, tmp_path, window, stride):
    (path := tmp_path / "a.txt").write_bytes(bytes(tokens := range(40, 111)))
    losses, done = [], 0
    for start in range(0, len(tokens), stride):
        part = np.array(tokens[start : start + window])
        logits = np.asarray(jax.nn.log_softmax(model.logits(np.resize(part, (1, 40)))[0]))
        losses += [-logits[n - 1, part[n]] for n in range(max(done - start, 1), len(part))]
        done = start + len(part)
    scores = evaluate(model, open_source(DataConfig(str(path))), window, stride)
    assert (scores["tokens"], scores["loss"]) == pytest.approx(
        (len(losses), np.mean(losses)), rel=1e-5
    )
