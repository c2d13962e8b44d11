import collections
import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from flax import nnx

import sunformer
from sunformer.checkpoints.model_source import ModelSource, Usage
from sunformer.config.fields import DataConfig, ModelConfig
from sunformer.data.records import Record
from sunformer.data.sources import open_source
from sunformer.data.tokenizers import ByteTokenizer, HubTokenizer
from sunformer.errors import UserError
from sunformer.inference.chat import Chat
from sunformer.inference.continuation import Continuation
from sunformer.inference.decoding import KVCacheDecoder
from sunformer.inference.evaluation import evaluate
from sunformer.inference.model import Model
from sunformer.inference.prediction import predictions
from sunformer.models.families import from_scratch
from sunformer.models.transformer import Transformer
from sunformer.trees import by_name


@pytest.fixture(scope="module")
def model():
    a = from_scratch(ModelConfig(layers=1, width=16, heads=2, seq_len=40, vocab_size=256))
    weights = {k: 9 * x for k, x in by_name(nnx.state(Transformer(a, rngs=nnx.Rngs(0)))).items()}
    stored = ModelSource("random", a, lambda _: dict(weights), ByteTokenizer(), {}, Usage())
    return Model(stored, sunformer.Policy())


def with_tokenizer(model, tokenizer):
    return Model(dataclasses.replace(model.source, tokenizer=tokenizer), sunformer.Policy())


@pytest.fixture
def prefill_lengths(monkeypatch):
    """Records how many tokens of each prompt are prefilled, after prefix caching."""
    counts = []
    allocate = KVCacheDecoder._allocate

    def counting(self, *arguments):
        row, position, tokens = allocate(self, *arguments)
        counts.append(len(tokens))
        return row, position, tokens

    monkeypatch.setattr(KVCacheDecoder, "_allocate", counting)
    return counts


def test_decoding_in_chunks_equals_one_full_pass_and_reuses_the_cache(model):
    tokens = np.arange(30)
    want = np.asarray(model.logits(tokens[None]))[0]
    decoder = KVCacheDecoder(model, [tokens[:20]], 10, 1)
    place = decoder.caches[0].k.unsafe_buffer_pointer()
    decoder.start({0: tokens[:20]}, 10)
    for at in range(20, 30):
        np.testing.assert_allclose(decoder.logits(np.ones(1, bool))[0], want[at - 1], atol=1e-4)
        decoder.extend([at], [0])
    assert decoder.caches[0].k.unsafe_buffer_pointer() == place


def test_rows_pass_to_later_prompts_and_a_shared_prefix_is_prefilled_once(model, prefill_lengths):
    prompts = [f"The same start {n * n}" for n in range(40)]
    how = {"max_new_tokens": 20, "temperature": 9, "stop": range(0, 256, 9)}
    texts = sunformer.generate(model, prompts, **how)
    assert (prefill_lengths[0], max(prefill_lengths[1:])) == (15, 2)
    assert len(set(map(len, texts))) > 8
    assert texts == [
        sunformer.generate(model, x, first_row=n, **how) for n, x in enumerate(prompts)
    ]


def test_the_device_decodes_without_the_host_unless_text_is_streamed(model, monkeypatch):
    calls, sample = [], model.decode_loop
    monkeypatch.setattr(model, "decode_loop", lambda *xs: calls.append(1) or sample(*xs))
    text = sunformer.generate(model, "a", max_new_tokens=30)
    assert len(calls) == 1
    assert sunformer.generate(model, "a", max_new_tokens=30, on_text=lambda *_: None) == text
    assert len(calls) == 31


def test_a_chat_keeps_its_cache_and_forgets_when_the_context_is_full(
    model, prefill_lengths, caplog
):
    template = "{% for x in messages %}{{ x.role[0] }}{{ x.content }}|{% endfor %}a"
    spec = json.loads((files := ByteTokenizer().files())["tokenizer.json"])
    spec["model"]["vocab"] = {k: x for k, x in spec["model"]["vocab"].items() if x < 128}
    files |= {"tokenizer.json": json.dumps(spec), "chat_template.jinja": template}
    model, messages = with_tokenizer(model, HubTokenizer(files)), []
    how = {"max_new_tokens": 4, "temperature": 0, "top_k": None, "top_p": None, "seed": 0}
    chat = Chat(model, beams=1, stop=[], **how)
    for said, read in [("one", 5), ("two", 7), ("six", 7)]:
        chat.reply(said, (pieces := []).append)
        assert prefill_lengths[-1] == read
        messages.append({"role": "user", "content": said})
        assert "".join(pieces) == sunformer.generate(model, messages, **how)
        messages.append({"role": "assistant", "content": "".join(pieces)})
    with pytest.raises(UserError, match="the model's context is 40"):
        chat.reply("x" * 40, print)
    assert "forgotten" not in caplog.text
    chat.reply("ten", (pieces := []).append)
    later = [*messages[4:], {"role": "user", "content": "ten"}]
    assert "".join(pieces) == sunformer.generate(model, later, **how)
    assert "oldest turns are forgotten" in caplog.text


def test_a_batch_equals_its_prompts_alone_and_new_lengths_compile_nothing(model):
    def generate(prompts):
        return sunformer.generate(model, prompts, max_new_tokens=6)

    assert generate(["a", "longer one"]) == [generate("a"), generate("longer one")]
    with jax.no_tracing():
        generate(["two", "x" * 33])


def test_one_program_serves_8_prompts_or_7_or_5(model):
    prompts = list("abcdefgh")
    texts = sunformer.generate(model, prompts, max_new_tokens=6)
    with jax.no_tracing():
        for count in (7, 5):
            assert sunformer.generate(model, prompts[:count], max_new_tokens=6) == texts[:count]


def test_two_threads_generate_at_once_and_change_no_setting(model, monkeypatch, tmp_path):
    prompts = ["a", "longer one"] * 4
    want = [sunformer.generate(model, x, max_new_tokens=20) for x in prompts]
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # so that they compile
    monkeypatch.setattr(jax.config, "update", lambda *setting: pytest.fail(f"set {setting}"))
    fresh = with_tokenizer(model, model.tokenizer)
    with ThreadPoolExecutor(2) as pool:
        found = pool.map(lambda x: sunformer.generate(fresh, x, max_new_tokens=20), prompts)
        assert list(found) == want


def trained_with(model, template):
    usage = Usage(template=template, text_column="body")
    return Model(dataclasses.replace(model.source, usage=usage), sunformer.Policy())


@pytest.mark.parametrize("field", ["{text}", "{body}", "{question}", "{price ($)}"])
def test_the_trainings_template_is_applied_unless_another_is_given(model, prefill_lengths, field):
    trained = trained_with(model, f"Q: {field} A:")
    found = sunformer.generate(trained, "{x}", max_new_tokens=4)
    assert found == sunformer.generate(model, "Q: {x} A:", max_new_tokens=4)
    sunformer.generate(trained, "{x}", template="{text}", max_new_tokens=4)
    sunformer.generate(trained, "{x}", template="{text}!", max_new_tokens=4)
    assert prefill_lengths == [8, 8, 2, 3]


def test_predict_applies_the_template_once(model, prefill_lengths):
    trained = trained_with(model, template := "Q: {text} A:")
    found = predictions(trained, [Record("", "x")], template, collections.Counter())
    assert [x["output"] for _, x in found] == [sunformer.generate(trained, "x")]
    assert prefill_lengths == [6, 6]


def test_a_template_that_a_prompt_cannot_fill_is_refused(model):
    with pytest.raises(UserError, match=r"columns text, title, .* pass template='\{text\}'"):
        sunformer.generate(trained_with(model, "{title}: {text}"), "x")
    with pytest.raises(UserError, match="template is for texts, and not for a chat"):
        sunformer.generate(model, [{"role": "user", "content": "x"}], template="Q: {text}")


def test_the_context_is_never_passed(model, caplog):
    pieces = []
    text = sunformer.generate(model, "x" * 37, on_text=lambda _, piece: pieces.append(piece))
    assert "".join(pieces) == text == sunformer.generate(model, "x" * 37, max_new_tokens=4)
    assert caplog.text.count("context of 40 is full") == 1
    with pytest.raises(UserError, match="41 tokens, and the model's context is 40"):
        sunformer.generate(model, "x" * 41)


def test_numpy_integers_serve(model):
    for how in ({"max_new_tokens": 3}, {"max_new_tokens": 3, "beams": 2}):
        texts = sunformer.generate(model, "a", **{k: np.int64(x) for k, x in how.items()})
        assert texts == sunformer.generate(model, "a", **how)


def test_sampling_follows_its_seed(model):
    a, b, c = (
        sunformer.generate(model, "a", temperature=5, seed=x, max_new_tokens=30) for x in (1, 1, 2)
    )
    assert a == b != c


@pytest.mark.parametrize(("stop", "want"), [("END", ["é", "EN!"]), (ord("!"), ["é", "E", "N"])])
def test_streaming_holds_back_half_a_character_or_a_stop(model, stop, want):
    pieces = []
    text = Continuation(model, np.array([97]), 30, [stop], pieces.append)
    text.add("éEN!ENDx".encode())
    assert (pieces, text.done) == (want, True)


@pytest.mark.parametrize("prompt", ["", "你好吗", "a"])
@pytest.mark.parametrize("count", [6, 7])
def test_characters_spelt_as_byte_tokens_come_out_whole(model, prompt, count):
    vocab = {f"<0x{byte:02X}>": byte for byte in range(256)}
    spec = {"version": "1.0", "added_tokens": [], "decoder": {"type": "ByteFallback"}}
    spec["model"] = {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": True}
    tokenizer, pieces = HubTokenizer({"tokenizer.json": json.dumps(spec)}), []
    model = with_tokenizer(model, tokenizer)
    text = Continuation(model, tokenizer.encode(prompt), count, [], pieces.append)
    text.add("世界啊".encode())
    assert pieces == ["世", "界", "\ufffd"][: count - 4]  # the last one was cut
    assert text.text == "".join(pieces)


def test_equal_prompts_are_each_sampled_on_their_own(model):
    records, how = [Record("", "a")] * 300, {"temperature": 50, "max_new_tokens": 12}
    texts = [
        x["output"] for _, x in predictions(model, records, "{text}", collections.Counter(), **how)
    ]
    assert len(set(texts)) == 300


def test_a_search_that_cannot_fit_in_memory_is_refused(model):
    with pytest.raises(
        UserError, match=r"beams=1000000000 .* needs about [\d,.]+ GiB.* lower beams"
    ):
        sunformer.generate(model, "a", beams=10**9)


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
