"""`sunformer.score`, and `generate`'s penalty, min-p, log-probabilities and chat arguments."""

import dataclasses
import json
import re
from pathlib import Path

import numpy as np
import pytest
from scipy.special import log_softmax

import sunformer
from sunformer import UserError
from sunformer.inference import generation
from sunformer.inference.log_probs import score_tokens
from sunformer.inference.model import Model
from sunformer.inference.prefix_tree import PrefixTree
from sunformer.ops import sampling
from tests.models.random_models import save, theirs

ROOT = Path(__file__).parents[2]
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% if thinks is false %}-{% endif %}{% endif %}"
)
CHAT = [{"role": "user", "content": "Hi"}]
OTHERS = [pytest.param(x, marks=pytest.mark.full) for x in ("gpt2", "gemma3_text", "bloom")]
TOOLS = [{"name": "é<"}]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Gives our model of a family, and Transformers'."""
    made = {}

    def make(case):
        if case not in made:
            folder = tmp_path_factory.mktemp("model")
            task = save(case, folder)
            (folder / "chat_template.jinja").write_text(TEMPLATE)
            made[case] = sunformer.load_model(folder), theirs.load(folder, task)
        return made[case]

    return make


@pytest.fixture
def model(models):
    return models("llama")[0]


def their_logprobs(reference, context, continuation):
    """Returns the log-probabilities (len(continuation), V) that predict each token."""
    if reference.config.is_encoder_decoder:
        logits = theirs.logits(reference, np.array([[256, *continuation]]), np.array([context]))
    else:
        logits = theirs.logits(reference, np.array([[*context, *continuation]]))
    return log_softmax(logits[0, -len(continuation) - 1 : -1].astype(float), axis=1)


@pytest.mark.parametrize("case", ["llama", "t5 gated", *OTHERS])
def test_scores_equal_those_of_transformers(models, case):
    """From three tokens, so that pairs repeat, nest and share every length of prefix."""
    model, reference = models(case)
    rng = np.random.default_rng(0)
    count, longest = (12, 8) if case == "t5 gated" else (80, 24)
    lengths = rng.integers(1, longest, (count, 2)) // rng.choice([1, 8], (count, 1)) + 1
    pairs = [tuple(rng.integers(5, 8, n).tolist() for n in pair) for pair in lengths]
    pairs.append((pairs[0][0], theirs.continued(reference, pairs[0][0], 3)))
    for pair, found in zip(pairs, sunformer.score(model, pairs, per_token=True), strict=True):
        want = their_logprobs(reference, *pair)
        np.testing.assert_allclose(found.logprobs, want[range(len(want)), pair[1]], atol=1e-4)
        np.testing.assert_array_equal(found.is_greedy, want.argmax(1) == pair[1])
    assert found.is_greedy.all()


def test_a_shared_prefix_is_run_once():
    sequences = [np.array(x) for x in ([1, 2, 3, 4], [9], [1, 2, 5], [1, 2], [1, 2, 3, 4])]
    tree = PrefixTree.of(sequences, [3, 1, 1, 2, 1])
    tokens = np.concatenate([x.tokens for x in tree.branches])
    assert sorted(tokens) == [1, 2, 3, 4, 5, 9]
    assert [tokens[x].tolist() for x in tree.ends] == [[2, 3, 4], [9], [5], [1, 2], [4]]


def test_every_token_after_one_context_sums_to_one(model):
    scores = sunformer.score(model, [([5, 6], [token]) for token in range(260)])
    assert np.exp(scores).sum() == pytest.approx(1, abs=1e-5)


def test_a_model_without_a_kv_cache_scores_and_penalizes_alike(model, monkeypatch):
    pairs = [("The river", " is wide"), ("a", "b")]
    how = {"max_new_tokens": 9, "repetition_penalty": 3}
    scores, texts = sunformer.score(model, pairs), sunformer.generate(model, ["a", "bc"], **how)
    monkeypatch.setattr(Model, "supports_kv_cache", False)
    np.testing.assert_allclose(sunformer.score(model, pairs), scores, atol=1e-4)
    assert sunformer.generate(model, ["a", "bc"], **how) == texts


def test_texts_chats_and_templates(model):
    def of_tokens(context, continuation):
        pair = [
            np.array(list(x.encode()) if isinstance(x, str) else x) for x in (context, continuation)
        ]
        return score_tokens(model, [pair])[0].logprobs.sum()

    start = model.tokenizer.prefix
    pairs = [("ab", " c"), ("ab ", "c"), ("", "c"), ("ab", ""), (CHAT, "Yo")]
    want = [of_tokens([*start, *b"ab"], " c")] * 2 + [of_tokens([257], "c"), 0]
    want.append(of_tokens([*b"u:Hi", 258, *b"a:"], "Yo"))
    np.testing.assert_allclose(sunformer.score(model, iter(pairs)), want, atol=1e-4)
    usage = dataclasses.replace(model.source.usage, template="Q: {text} A: ")
    trained = Model(dataclasses.replace(model.source, usage=usage), sunformer.Policy())
    found = sunformer.score(trained, [("x", "y")])
    assert found == pytest.approx(of_tokens([*start, *b"Q: x A: "], "y"), abs=1e-4)
    assert sunformer.score(model, []).shape == (0,)


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        (("ab", "cd"), r"pairs\[0\]: must be a \(context, continuation\), got 'ab'"),
        ([("a", "b"), ("a", None)], r"pairs\[1\]: must be a text or a chat with a text, or two"),
        ([([], [1])], "the context has no tokens"),
        ([([1], [260])], "token ids must be from 0 to 259"),
        ([("a", "\ud800")], "not valid Unicode"),
        ([([1] * 40, [1] * 10)], "40 and 10 tokens, and the model's context is 48"),
    ],
)
def test_bad_pairs_are_refused(model, pairs, message):
    with pytest.raises(UserError, match=message):
        sunformer.score(model, pairs)


@pytest.mark.parametrize(("case", "beams"), [("llama", 1), ("llama", 3), ("t5 gated", 1)])
def test_the_penalty_and_logprobs_equal_those_of_transformers(models, case, beams):
    model, reference = models(case)
    prompts = [np.arange(2, 120, 4), np.array([7, 7])]
    how = {"max_new_tokens": 18, "beams": beams, "logprobs": True}
    plain = sunformer.generate(model, prompts, **how)
    found = sunformer.generate(model, prompts, repetition_penalty=1.8, **how)
    assert [x.tokens for x in found] != [x.tokens for x in plain]
    for prompt, (text, tokens, logprobs) in zip(prompts, found, strict=True):
        context = prompt.tolist()
        assert tokens == theirs.continued(reference, context, 18, beams, repetition_penalty=1.8)
        want = their_logprobs(reference, context, tokens)[range(len(tokens)), tokens]
        np.testing.assert_allclose(logprobs, want, atol=1e-4)
        assert text == model.tokenizer.decode(tokens)
    streamed = {"on_text": lambda *_: None, "repetition_penalty": 1.8}  # a step for each call
    assert sunformer.generate(model, prompts, **streamed, **how) == found


@pytest.mark.parametrize("backend", ["xla", "auto"])
@pytest.mark.parametrize(
    ("how", "min_p"),
    [
        ((1.0, None, None), 0.2),
        ((2.5, None, None), 0.2),
        ((1.0, 3, None), 0.01),
        ((1.0, 30, 0.5), 0.01),
        ((1.0, None, 0.8), 0.15),  # where top-p of what min-p keeps would be fewer
        ((0.7, None, 0.99), 1.0),
    ],
)
def test_min_p_draws_as_transformers_does(backend, how, min_p):
    logits = 1.5 * np.random.default_rng(1).standard_normal(50, "f") - 20
    draws = (np.arange(2000, dtype="f") + 0.5) / 2000
    rows, settings = np.tile(logits, (2000, 1)), sampling.settings(*how)
    tokens = sampling.choose(rows, draws, settings, 50, backend, np.float32(min_p))
    want = theirs.sampling_probabilities(logits, *how, min_p)
    np.testing.assert_allclose(np.bincount(tokens, minlength=50) / 2000, want, atol=1e-3)


def test_min_p_of_1_is_greedy(model):
    greedy = sunformer.generate(model, "a", max_new_tokens=9)
    assert sunformer.generate(model, "a", max_new_tokens=9, temperature=9, min_p=1) == greedy


def test_an_int8_head_keeps_the_logits_sizes_for_a_softcap_or_a_penalty(models):
    source = models("nanochat")[0].source
    weights = source.weights()
    weights["head/projection/table"] = weights["head/projection/table"] + 0.5
    source = dataclasses.replace(source, open_weights=lambda _: dict(weights), files=())
    tokens = np.arange(20)[None]
    want, got = (Model(source, sunformer.Policy(x))(tokens) for x in ("float32", "int8"))
    assert np.linalg.norm(got - want) < 0.08 * np.linalg.norm(want)


def test_tools_and_variables_reach_the_template(model, command, tmp_path, monkeypatch):
    prompts, encode = [], generation.encode_prompt
    monkeypatch.setattr(
        generation, "encode_prompt", lambda *xs: prompts.append(encode(*xs)) or prompts[-1]
    )
    how = {"tools": TOOLS, "chat_template_kwargs": {"thinks": False}}
    found = sunformer.generate(model, CHAT, max_new_tokens=3, logprobs=True, **how)
    tokenizer = theirs.tokenizer(model.source.name)
    text = tokenizer.apply_chat_template(
        CHAT, TOOLS, add_generation_prompt=True, tokenize=False, thinks=False
    )
    assert text == '[{"name": "é<"}]u:Hi</s>a:-'
    assert prompts[0].tolist() == tokenizer(text, add_special_tokens=False).input_ids
    assert sunformer.score(model, [(CHAT, "x")], **how) == sunformer.score(
        model, [(prompts[0], list(b"x"))]
    )
    (tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    flags = f"--tools={tmp_path}/tools.json", '--chat_template_kwargs={"thinks": false}', "--chat"
    flags += f"--model={model.source.name}", "--prompt=Hi", "--max_new_tokens=3", "--logprobs"
    assert json.loads(command("generate", *flags)) == found._asdict()


@pytest.mark.parametrize(
    ("prompt", "arguments", "message"),
    [
        ("a", {"min_p": 0.1}, "min_p needs a temperature"),
        ("a", {"min_p": 2, "temperature": 1}, "min_p must be from 0 to 1"),
        ("a", {"repetition_penalty": 0}, "repetition_penalty must be above 0"),
        ("a", {"tools": TOOLS}, "tools is for a chat"),
        (CHAT, {"tools": [print]}, "must be a list of JSON schemas"),
        (CHAT, {"chat_template_kwargs": {"think": False}}, "has no variable 'think'"),
        (CHAT, {"chat_template_kwargs": {"messages": []}}, "messages cannot be set"),
    ],
)
def test_bad_arguments_of_generate_are_refused(model, prompt, arguments, message):
    with pytest.raises(UserError, match=message):
        sunformer.generate(model, prompt, **arguments)


def test_tools_that_the_template_would_drop_are_refused(model):
    files = model.tokenizer.files() | {"chat_template.jinja": "{{ messages[0].content }}"}
    source = dataclasses.replace(model.source, tokenizer=type(model.tokenizer)(files))
    with pytest.raises(UserError, match="the chat template leaves out tools"):
        sunformer.generate(Model(source, sunformer.Policy()), CHAT, tools=TOOLS)


@pytest.mark.hub
def test_the_example_in_the_docs(on_the_hub):
    on_the_hub("distilbert/distilgpt2")
    section = (ROOT / "docs/scoring.md").read_text("utf-8").split("# Scoring text\n")[1]
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], names := {})
    assert names["best"] == " Paris"
    assert names["each"].logprobs.sum() == pytest.approx(names["scores"][0], abs=1e-3)
    assert len(names["drawn"].tokens) == len(names["drawn"].logprobs) > 0
