"""What llama.cpp makes of an export."""

import dataclasses
import json
import re
import shutil
import subprocess

import gguf
import numpy as np
import pytest
import tokenizers

import sunformer
from sunformer.checkpoints.opening import open_model
from sunformer.data.tokenizers import ByteTokenizer
from sunformer.exporting.gguf_model import write_gguf
from sunformer.inference.decoding import KVCacheDecoder
from sunformer.inference.generation import encode_prompt
from sunformer.inference.scheduler import Request, Sampling, sample_requests
from tests.models.random_models import LLAMA3, save

TEXT = "It's 2026:  naïve \"cafés\" cost $1,234.50\n\n\tin 東京 🙂, they'll say"
SIX_LAYERS = {"num_hidden_layers": 6, "sliding_window_pattern": 6}
SCALED = {"rope_type": "linear", "factor": 4.0, "rope_theta": 123456.0}
IN_FLOAT32 = "--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"


def llama(tool, folder, *flags, ending=b"\n"):
    """On a busy machine it may exit before its log's thread has printed all, and is run again."""
    if not (program := shutil.which(f"llama-{tool}")):
        pytest.skip("needs llama.cpp on the PATH, beside the extra `peers`")
    command = [program, "--model", folder / "model.gguf", *map(str, flags)]
    for _ in range(30):
        done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=200)
        assert not done.returncode, done.stderr.decode(errors="replace")[-2000:]
        if done.stdout.endswith(ending):
            break
    return done.stdout


def their_tokens(folder, text):
    return json.loads(llama("tokenize", folder, "--prompt", text, "--ids", "--no-escape"))


def continued(folder, prompt, count):
    how = "--temp", 0, "-no-cnv", "--no-display-prompt", "--threads", 1, "--ctx-size", 256
    flags = "--prompt", prompt, "--predict", count, *how, *IN_FLOAT32
    return llama("completion", folder, *flags, ending=b"\n\n")


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("gpt2", {}),
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {}),
        ("qwen3", {"use_sliding_window": False, "attention_bias": False}),
        ("qwen2", {"rope_theta": 123456.0}),
        ("qwen2", {"rope_parameters": SCALED}),
        ("gemma3_text", SIX_LAYERS),
        ("gemma3_text", {"sliding_window_pattern": 1}),
        ("bloom", {}),
        ("t5", {"relative_attention_max_distance": 128}),
        ("t5 gated", {"relative_attention_max_distance": 128}),
    ],
)
@pytest.mark.slow
def test_each_family_continues_alike(case, changes, tmp_path):
    save(case, tmp_path, **changes)
    model, text = sunformer.load_model(tmp_path), "Once upon a tîme"
    assert sunformer.export(model, out := tmp_path / "out", format="gguf")["files"] == [
        "model.gguf"
    ]
    prompt = encode_prompt(model, text)
    assert their_tokens(out, text) == prompt.tolist()
    request, decoder = (
        Request(prompt, np.random.default_rng(0)),
        KVCacheDecoder(model, [prompt], 20, 1),
    )
    ((_, tokens),) = sample_requests(decoder, [request], 20, Sampling(), model.stop_tokens)
    assert len(want := bytes(x for x in tokens if 0 < x < 256)) > 5  # it prints no NUL
    assert continued(out, text, 20).startswith(want)


def test_a_run_on_bytes_ends_at_no_byte_of_a_text(small_config, tmp_path):
    sunformer.train(small_config(train__steps=60), tmp_path / "run")
    sunformer.export(tmp_path / "run", out := tmp_path / "out", format="gguf")
    assert (
        gguf.GGUFReader(out / "model.gguf").fields["tokenizer.ggml.eos_token_id"].contents() == 255
    )
    want = sunformer.generate(sunformer.load_model(tmp_path / "run"), "7 tim", max_new_tokens=9)
    assert continued(out, "7 tim", 9).decode().startswith(want)


@pytest.mark.hub
@pytest.mark.parametrize(
    "name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small"]
)
def test_a_real_model_has_the_same_tokens_and_continuation(name, tmp_path, text_file):
    if "gpt2" in name:
        settings = {"model.pretrained": name, "data.path": str(text_file), "model.lora_rank": 4}
        settings |= {"train.steps": 4, "train.batch_size": 2, "model.seq_len": 32}
        sunformer.train(
            "finetune", name := tmp_path / "run", overrides=settings | {"train.sample_tokens": 0}
        )
    model, prompt = sunformer.load_model(name), "Translate to German: the river is wide, and"
    sunformer.export(model, out := tmp_path / "out", format="gguf")
    suffix = model.tokenizer.suffix * (model.task.name == "seq2seq")  # which that tool leaves out
    assert their_tokens(out, TEXT) + suffix == encode_prompt(model, TEXT).tolist()
    want = sunformer.generate(model, prompt, max_new_tokens=24).strip()
    assert continued(out, prompt, 24).decode().strip().removesuffix(" [end of text]") == want


@pytest.mark.hub
def test_a_real_bert_has_the_same_tokens_and_score_for_one_text(tmp_path):
    model, out = sunformer.load_model("cross-encoder/ms-marco-MiniLM-L6-v2"), tmp_path
    with pytest.raises(sunformer.UserError, match="no token types"):
        sunformer.export(model, tmp_path / "out", format="gguf")
    of_one_text = dataclasses.replace(model.source.architecture, problem_type="regression")
    write_gguf(dataclasses.replace(model.source, architecture=of_one_text), out / "model.gguf")
    tokens = [*model.tokenizer.prefix, *model.tokenizer.encode(TEXT), *model.tokenizer.suffix]
    assert their_tokens(out, TEXT) == tokens
    how = "--embd-normalize", -1, "--embd-output-format", "array", "--embd-separator", "<>"
    how += "--cls-separator", "<>"
    ((score, *_),) = json.loads(llama("embedding", out, "--prompt", TEXT, *how, *IN_FLOAT32))
    assert score == pytest.approx(float(model.logits(np.array([tokens]))[0, 0, 0]), abs=0.02)


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("gptj", {}, "the gptj family has no export as gguf"),
        ("modernbert", {}, "the modernbert family has no export as gguf"),
        ("mpnet", {}, "the mpnet family has no export as gguf"),
        ("gpt2", {"activation_function": "relu"}, "gpt2 has no activation relu"),
        ("gpt2 classifier", {}, "has no classification head"),
        ("gemma3_text", {}, "no such order of windows"),
        ("t5", {}, "no relative_attention_max_distance=12;"),
        ("qwen2", {"rope_parameters": LLAMA3}, "no rope_scaling but linear"),
        ("qwen2", {"head_dim": 12}, "no head_dim=12"),
        (
            "t5",
            {"relative_attention_max_distance": 128, "num_decoder_layers": 3},
            "num_decoder_layers=3",
        ),
        ("mistral", {}, "no sliding_window, and 5 is less than the length 48"),
        (
            "gemma3_text",
            SIX_LAYERS
            | {"rope_scaling": None}
            | {"rope_parameters": {"full_attention": SCALED, "sliding_attention": SCALED}},
            "no scaling in the rope_parameters of sliding_attention",
        ),
        ("bert classifier", {"id2label": {0: "score"}}, "no token types"),
    ],
)
def test_what_it_would_run_wrongly_is_refused(case, changes, message, tmp_path):
    save(case, tmp_path, **changes)
    with pytest.raises(sunformer.UserError, match=message):
        sunformer.export(tmp_path, tmp_path / "out", format="gguf")
    assert not (tmp_path / "out").exists()


def setting(folder, key):
    return gguf.GGUFReader(folder / "model.gguf").fields[key].contents()


def test_a_window_that_covers_the_trainings_length_becomes_the_context(tmp_path):
    save("mistral", tmp_path, sliding_window=2048, max_position_embeddings=4096)
    sunformer.export(tmp_path, tmp_path / "out", format="gguf")
    assert setting(tmp_path / "out", "llama.context_length") == 2048


def test_a_field_that_is_not_known_to_be_computed_is_refused(tmp_path):
    save("llama", tmp_path)
    model = open_model(str(tmp_path))
    changed = dataclasses.replace(model.architecture, scaled_embedding=True)
    with pytest.raises(sunformer.UserError, match="no scaled_embedding=True"):
        write_gguf(dataclasses.replace(model, architecture=changed), tmp_path / "model.gguf")


def test_a_model_that_was_trained_on_pairs_is_refused_if_it_has_token_types(tmp_path):
    save("bert classifier", tmp_path)
    model = open_model(str(tmp_path))
    usage = dataclasses.replace(model.usage, pair_column="second")
    with pytest.raises(sunformer.UserError, match="no token types"):
        write_gguf(dataclasses.replace(model, usage=usage), tmp_path / "model.gguf")


# Tokenizers. Each function gives a tokenizer.json, which the tests then change.

LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
ESCAPE = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
TURNS = "{% for x in messages %}<s>[INST] {{ x.content }}</s>{% endfor %}"


def added(number, content, **flags):
    usual = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    return {"id": number, "content": content} | usual | flags


def byte_pairs(regex=LLAMA3_WORDS, behavior="Isolated", **settings):
    """No merge makes the token "say"."""
    spec = json.loads(ByteTokenizer(marked=True).files()["tokenizer.json"])
    spec["model"]["vocab"] |= {x["content"]: x["id"] for x in spec["added_tokens"]}
    spec["model"]["vocab"] |= {"sa": 260, "Ġsay": 261}
    spec["model"] |= {"merges": [["s", "a"]]} | settings
    split = {"type": "Split", "pattern": {"Regex": regex}, "behavior": behavior, "invert": False}
    spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [split, spec["pre_tokenizer"]]}
    return spec


def sentence_pieces(scheme="first", *more, **settings):
    own = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True, unk_token="<unk>"))
    own.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=["<unk>", "<s>", "</s>"], vocab_size=70)
    own.train_from_iterator(TEXT[:35].split() * 2 + ["they", "say", "  "], trainer)
    spec = json.loads(own.to_str())
    vocab = spec["model"]["vocab"]
    for token in [*(f"<0x{byte:02X}>" for byte in range(256)), *more]:
        vocab[token] = len(vocab)
    spec["model"] |= settings
    return spec


def as_gemmas():
    """It has runs of spaces as added tokens, and a last token past the embedding."""
    spec = sentence_pieces("never") | {"normalizer": ESCAPE, "pre_tokenizer": None}
    vocab = spec["model"]["vocab"]
    while len(vocab) < 400:
        vocab[f"<unused{len(vocab)}>"] = len(vocab)
    spec["added_tokens"] += [added(vocab["▁▁"], "▁▁"), added(400, "<image>", special=True)]
    return spec


def with_tokenizer(folder, spec, template=None):
    save("llama", folder, vocab_size=400)
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def with_word_pieces(folder, **settings):
    save("bert", folder)
    (folder / "tokenizer.json").unlink()
    words = "[PAD] [UNK] [CLS] [SEP] [MASK] it s naive naïve cafe café ##s 東 京 ##京 ' $ cost"
    (folder / "vocab.txt").write_text("\n".join(words.split()), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def assert_same_tokens(folder, text=TEXT):
    sunformer.export(folder, folder / "out", format="gguf")
    tokenizer = open_model(str(folder)).tokenizer
    want = [*tokenizer.prefix, *tokenizer.encode(text), *tokenizer.suffix]
    assert their_tokens(folder / "out", text) == want


def assert_refused(folder, cause):
    with pytest.raises(sunformer.UserError, match=re.escape(cause)):
        sunformer.export(folder, folder / "out", format="gguf")


@pytest.mark.parametrize(
    "spec",
    [
        pytest.param(byte_pairs(ignore_merges=True), id="ignore_merges"),
        pytest.param(byte_pairs(ignore_merges=False), id="not ignore_merges"),
        pytest.param(byte_pairs(byte_fallback=True), id="a fallback that is never needed"),
        pytest.param(sentence_pieces("first"), id="first"),
        pytest.param(sentence_pieces("never"), id="never"),
    ],
)
def test_a_known_tokenizer_gives_the_same_tokens(spec, tmp_path):
    assert_same_tokens(with_tokenizer(tmp_path, spec))


def test_runs_of_spaces_and_a_token_past_the_embedding(tmp_path):
    assert_same_tokens(with_tokenizer(tmp_path, as_gemmas()), "they  say   it's     2026")


def test_word_pieces_are_split_alike(tmp_path):
    assert_same_tokens(with_word_pieces(tmp_path))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"strip_accents": False}, "strip_accents=false"),
        ({"tokenize_chinese_chars": False}, "tokenize_chinese_chars=false"),
        ({"do_lower_case": False}, "do_lower_case=false"),
    ],
)
def test_other_word_pieces_are_refused(settings, cause, tmp_path):
    assert_refused(with_word_pieces(tmp_path, **settings), cause)


def with_added(spec, **flags):
    token = added(len(spec["model"]["vocab"]), "<new>", **flags)
    return spec | {"added_tokens": [*spec["added_tokens"], token]}


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        (byte_pairs(behavior="Removed"), 'behavior="Removed"'),
        (byte_pairs(LLAMA3_WORDS.replace("{1,3}", ""), ignore_merges=True), "ignore_merges=true"),
        (byte_pairs(end_of_word_suffix="</w>"), "end_of_word_suffix"),
        (byte_pairs(dropout=0.1), "dropout=0.1"),
        (byte_pairs(merges=[]) | {"normalizer": {"type": "Lowercase"}}, "Lowercase"),
        (byte_pairs() | {"decoder": {"type": "Fuse"}}, "the decoder Fuse"),
        (with_added(byte_pairs(), rstrip=True), "rstrip=true on the added token '<new>'"),
        (with_added(byte_pairs(), single_word=True), "single_word=true"),
        (sentence_pieces() | {"normalizer": {"type": "NFKC"}}, "NFKC"),
        (sentence_pieces(ignore_merges=True), "ignore_merges=true"),
        (sentence_pieces("first", "yy"), "a token that no merge makes, such as 'yy'"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_any_other_step_or_setting_is_refused_by_name(spec, cause, tmp_path):
    assert_refused(with_tokenizer(tmp_path, spec), cause)


@pytest.mark.parametrize("scheme", ["always", "never"])
def test_a_chat_has_the_same_tokens(scheme, tmp_path):
    with_tokenizer(tmp_path, sentence_pieces(scheme), TURNS)
    assert_same_tokens(tmp_path, "<s>[INST] It's 2026</s><s>[INST] they say</s>")
    assert setting(tmp_path / "out", "tokenizer.chat_template") == TURNS


@pytest.mark.parametrize(
    ("spec", "template", "cause"),
    [
        (sentence_pieces("first"), TURNS, "a space before each turn"),
        (sentence_pieces("always"), TURNS.replace("[INST]", ""), "a space before each turn"),
        (byte_pairs(), TURNS.replace("<s>", ""), "start each chat with the bos_token"),
    ],
    ids=["first", "a space of its own", "no bos"],
)
def test_a_chat_that_would_have_other_tokens_is_refused(spec, template, cause, tmp_path):
    assert_refused(with_tokenizer(tmp_path, spec, template), cause)


def test_a_pair_has_robertas_two_separators(tmp_path):
    save("roberta classifier", tmp_path, id2label={0: "score"}, type_vocab_size=1, vocab_size=400)
    marks = {"cls": ["<s>", 257], "sep": ["</s>", 258]}
    marks |= {"type": "RobertaProcessing", "trim_offsets": True, "add_prefix_space": False}
    (tmp_path / "tokenizer.json").write_text(json.dumps(byte_pairs() | {"post_processor": marks}))
    sunformer.export(model := sunformer.load_model(tmp_path), tmp_path / "out", format="gguf")
    how = "--embd-normalize", -1, "--embd-output-format", "array", "--cls-separator", "|"
    printed = llama("embedding", tmp_path / "out", "--prompt", "ab|c", *how, *IN_FLOAT32)
    tokens = np.array([[257, *b"ab", 258, 258, *b"c", 258]])
    assert json.loads(printed)[0][0] == pytest.approx(
        float(model.logits(tokens)[0, 0, 0]), abs=2e-3
    )
