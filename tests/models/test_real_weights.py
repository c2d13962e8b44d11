"""Published checkpoints. Without the hub these are skipped, unless SUNFORMER_NEEDS_HUB is set."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import sunformer
from sunformer.batch import Packing
from sunformer.checkpoints.model_source import ModelSource
from sunformer.checkpoints.tokenizers import read_tokenizer
from sunformer.data.pairs import encode_pair
from sunformer.data.readers import Notes
from sunformer.data.streams import stream_tokens
from sunformer.jobs.export import write_folder
from sunformer.models.families import FAMILIES
from sunformer.models.hub.repository import Repository
from sunformer.models.hub.weights import write_weights
from sunformer.trees import by_name

pytestmark = pytest.mark.hub
TEXT = "Translate to German: The old house by the river is wonderful, and costs 1,250 euros."
LONG = [
    f"In {1900 + 7 * n} the river rose by {n} feet, and the mill stood still." for n in range(10)
]
AWKWARD = [
    " Héllo  wörld,\n\n你好 😀   12 <mask> [MASK] </s> , it 's ",
    "ﬁne ① ㎏ Ｆｕｌｌ e\u0301 a\u00a0b\u200bc\td … \x00",  # what normalizers change
    "नमस्ते दुनिया, 안녕하세요, مرحبا, Привет",
    "a<mask>b <MASK> <S> <pad> <unk> [UNK] [SEP] |||EMAIL_ADDRESS|||        x",
    "",
]
FULL = pytest.mark.full
CHAT = [{"role": "user", "content": "Name three rivers."}]


@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilgpt2",
        "google-bert/bert-base-uncased",
        "google/flan-t5-small",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ],
)
def test_logits_greedy_text_and_export(name, tmp_path, on_the_hub):
    pytest.importorskip("transformers", reason="needs the extra `peers`")
    from third_party import hub_reference as theirs

    model = sunformer.load_model(on_the_hub(name))
    write_folder(model.source, "hf", tmp_path / "out")
    np.testing.assert_equal(
        ModelSource.from_hub(str(tmp_path / "out")).weights(), model.source.weights()
    )

    reference, tokenizer, ours = (
        theirs.load(name, model.task.name),
        theirs.tokenizer(name),
        model.tokenizer,
    )
    ids = tokenizer(TEXT).input_ids
    assert (
        [*ours.prefix, *ours.encode(TEXT), *ours.suffix]
        == ids
        == theirs.tokenizer(tmp_path / "out")(TEXT).input_ids
    )
    tokens, source = (
        np.array([ids]),
        np.array([ids[::-1]]) if model.task.name == "seq2seq" else None,
    )
    want = theirs.logits(reference, tokens, source)
    got = model.logits(tokens, Packing(source=source))
    np.testing.assert_allclose(got, want, atol=2e-5 * abs(want).max())
    np.testing.assert_array_equal(
        theirs.logits(theirs.load(tmp_path / "out", model.task.name), tokens, source), want
    )

    prompts = {} if model.task.name == "masked_token" else {TEXT: TEXT}
    if tokenizer.chat_template:
        prompts[tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False)] = (
            CHAT
        )
    for text, prompt in prompts.items():
        continued = theirs.continued(reference, tokenizer(text).input_ids, 24)
        want = tokenizer.decode(continued, skip_special_tokens=True)
        assert sunformer.generate(model, prompt, max_new_tokens=24) == want


@pytest.mark.parametrize(
    ("name", "task", "tolerance"),
    [
        ("FacebookAI/xlm-roberta-base", "masked_token", 1e-3),
        ("sentence-transformers/all-mpnet-base-v2", "classification", 1e-3),
        # It magnifies rounding: Transformers' own gradients are 4e-4 from those in float64.
        ("answerdotai/ModernBERT-base", "masked_token", 1e-2),
        ("answerdotai/ModernBERT-base", "classification", 1e-2),
    ],
)
@pytest.mark.full
def test_an_encoders_logits_and_gradients(name, task, tolerance, tmp_path, on_the_hub):
    """The text is longer than ModernBERT's window, and than MPNet's last bucket of distances."""
    pytest.importorskip("transformers", reason="needs the extra `peers`")
    from third_party import hub_reference as theirs

    stored = on_the_hub(name)
    if task == "classification":
        theirs.save_with_new_head(stored := tmp_path, name, task)
    tokens = np.array([theirs.tokenizer(name)(" ".join(LONG)).input_ids])
    assert tokens.shape[1] > 140
    targets = np.ones((1, 1), int) if task == "classification" else np.roll(tokens, 1)
    reference = theirs.load(stored, task)
    want = theirs.logits(reference, tokens)
    wanted = theirs.gradients(reference, tokens, None, targets)
    del reference  # XLM-R's weights take 1.1 GB

    model = sunformer.load_model(stored)
    a = model.architecture
    packing = Packing(gather_positions=np.zeros((1, 1), int) if a.pools else None)

    def loss(params, tokens, targets, packing):
        run = nnx.merge(nnx.graphdef(model.abstract), params)
        return run.cross_entropy(tokens, targets, jnp.ones(targets.shape), None, packing)[0]

    got = np.reshape(model.logits(tokens, packing), want.shape)
    np.testing.assert_allclose(got, want, atol=tolerance / 20 * abs(want).max())

    grads = jax.jit(jax.grad(loss))(model.params, tokens, targets, packing)
    grads = by_name(jax.device_get(grads))
    # A key's bias has a gradient of 0, of which only rounding is left.
    floor = 1e-3 * max(np.linalg.norm(x) for x in wanted.values())
    for weight, x in write_weights(a, grads, FAMILIES[a.family].prefix).items():
        error = np.linalg.norm(x - wanted[weight])
        assert error <= tolerance * (np.linalg.norm(wanted[weight]) + floor), weight


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("FacebookAI/xlm-roberta-base", marks=FULL),
        pytest.param("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", marks=FULL),
        "sentence-transformers/all-mpnet-base-v2",
        "answerdotai/ModernBERT-base",
    ],
)
def test_an_encoders_tokens_of_texts_and_pairs(name, on_the_hub):
    pytest.importorskip("transformers", reason="needs the extra `peers`")
    from third_party import hub_reference as theirs

    ours, reference = read_tokenizer(Repository(on_the_hub(name))), theirs.tokenizer(name)
    for text in AWKWARD:
        ids = reference(text).input_ids
        assert [*ours.prefix, *ours.encode(text), *ours.suffix] == ids, text
        assert ours.decode(ids) == reference.decode(ids, skip_special_tokens=True), text
        pair = encode_pair(ours, ours.encode(TEXT), ours.encode(text + "."), 24)[0]
        assert list(pair) == reference(TEXT, text + ".", truncation=True, max_length=24).input_ids
    for role in ("pad", "mask"):
        assert ours.special_ids[role] == getattr(reference, f"{role}_token_id")


@pytest.mark.parametrize(
    "name",
    [
        "FacebookAI/roberta-base",
        "google/flan-t5-small",
        "dslim/bert-base-NER",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ],
)
def test_published_tokenizers(name, on_the_hub):
    pytest.importorskip("transformers", reason="needs the extra `peers`")
    from third_party import hub_reference as theirs

    ours, reference = read_tokenizer(Repository(on_the_hub(name))), theirs.tokenizer(name)
    text = " Héllo  wörld,\n\n你好 😀   12 <mask> [MASK] </s> , it 's "
    ids = reference(text).input_ids
    assert [*ours.prefix, *ours.encode(text), *ours.suffix] == ids
    assert ours.decode(ids) == reference.decode(ids, skip_special_tokens=True)
    assert ours.special_ids["eos"] == (reference.eos_token_id or reference.sep_token_id)


def test_wikitext_has_its_published_number_of_tokens(public_data, on_the_hub):
    text = public_data("wikitext-2-raw/test.txt").read_text(encoding="utf-8")
    tokenizer = read_tokenizer(Repository(on_the_hub("distilbert/distilgpt2")))
    tokens = np.concatenate(list(stream_tokens([text], tokenizer, Notes())))
    assert len(tokens) == 286_221
    np.testing.assert_array_equal(tokens, tokenizer.encode(text))


@pytest.mark.slow
def test_gpt2s_perplexity_on_wikitext_is_reproduced(
    public_data, command, is_full, tmp_path, on_the_hub
):
    """In short, on the first 16 windows, where Transformers' loss is 3.39565."""
    text, name = public_data("wikitext-2-raw/test.txt"), on_the_hub("openai-community/gpt2")
    if not is_full:
        tokenizer = read_tokenizer(Repository(name))
        start = tokenizer.decode(tokenizer.encode(text.read_text("utf-8"))[: 16 * 1024])
        (text := tmp_path / "start.txt").write_text(start, "utf-8")
    scores = command("eval", f"--model={name}", f"--text={text}")
    assert scores["perplexity"] == pytest.approx(29.009 if is_full else np.exp(3.39565), rel=1e-3)


def predicted(name, rows, folder, **options):
    (path := folder / "rows.jsonl").write_text("".join(json.dumps(x) + "\n" for x in rows))
    sunformer.predict(name, path, out := folder / "out.jsonl", **options)
    return list(map(json.loads, out.read_text(encoding="utf-8").splitlines()))


def test_a_cross_encoder_gives_the_same_scores(tmp_path, on_the_hub):
    pytest.importorskip("transformers", reason="needs the extra `peers`")
    from third_party import hub_reference as theirs

    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "How many people live in Berlin?"
    passages = ["Berlin has 3.5 million people.", "Paris is in France.", "A long street. " * 200]
    found = predicted(
        on_the_hub(name),
        [{"q": query, "p": x} for x in passages],
        tmp_path,
        text_column="q",
        pair_column="p",
    )
    pairs = [{"text": query, "text_pair": x} for x in passages]
    pipeline = theirs.pipeline("text-classification", name)
    want = [x["score"] for x in pipeline(pairs, function_to_apply="none", truncation=True)]
    np.testing.assert_allclose([x["score"] for x in found], want, atol=1e-4)


def test_a_tagger_finds_the_same_entities(public_data, tmp_path, on_the_hub):
    pytest.importorskip("transformers", reason="needs the extra `peers`")
    from third_party import hub_reference as theirs

    name, path = "dslim/bert-base-NER", public_data("wikitext-2-raw/valid.txt")
    texts = [x[:300] for x in path.read_text(encoding="utf-8").splitlines() if len(x) > 300][::90]
    texts += ["Wolfgang Müller-Lüdenscheidt (U.S. envoy) paid €5 in São Paulo's 東京 bar."]
    found = predicted(on_the_hub(name), [{"text": x} for x in texts], tmp_path)
    wanted = theirs.pipeline("token-classification", name)(texts, aggregation_strategy="first")
    assert sum(map(len, wanted)) > 30
    for ours, want in zip(found, wanted, strict=True):
        spans = [(x["entity_group"], x["start"], x["end"]) for x in want]
        assert [(x["label"], x["start"], x["end"]) for x in ours["entities"]] == spans
        got = [x["probability"] for x in ours["entities"]]
        np.testing.assert_allclose(got, [x["score"] for x in want], atol=1e-4)
