"""What llama.cpp makes of an export."""

import json
import shutil
import subprocess

import gguf
import numpy as np
import pytest
import tokenizers

import sunformer
from sunformer.infer.decoding import Decoder
from sunformer.infer.generation import encode_prompt
from sunformer.infer.scheduling import Request, Sampling, sampled
from tests.models.random_models import save

TEXT = "It's 2026:  naïve \"cafés\" cost $1,234.50\n\n\tin 東京 🙂, they'll say"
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
        ("gemma3_text", {"num_hidden_layers": 6, "sliding_window_pattern": 6}),
        ("bloom", {}),
        ("t5", {"relative_attention_max_distance": 128}),
        ("t5 gated", {"relative_attention_max_distance": 128}),
    ],
)
def test_each_family_continues_alike(case, changes, tmp_path):
    save(case, tmp_path, **changes)
    model, text = sunformer.load_model(tmp_path), "Once upon a tîme"
    assert sunformer.export(model, out := tmp_path / "out", format="gguf")["files"] == [
        "model.gguf"
    ]
    prompt = encode_prompt(model, text)
    assert their_tokens(out, text) == prompt.tolist()
    request, decoder = Request(prompt, np.random.default_rng(0)), Decoder(model, [prompt], 20, 1)
    ((_, tokens),) = sampled(decoder, [request], 20, Sampling(), model.stop_tokens)
    assert len(want := bytes(x for x in tokens if x < 256)) > 5
    assert continued(out, text, 20).startswith(want)


def test_a_run_on_bytes_ends_at_no_byte_of_a_text(small_config, tmp_path):
    sunformer.train(small_config(train__steps=60), tmp_path / "run")
    sunformer.export(tmp_path / "run", out := tmp_path / "out", format="gguf")
    assert (
        gguf.GGUFReader(out / "model.gguf").fields["tokenizer.ggml.eos_token_id"].contents() == 255
    )
    want = sunformer.generate(sunformer.load_model(tmp_path / "run"), "7 tim", max_new_tokens=9)
    assert continued(out, "7 tim", 9).decode().startswith(want)


def test_pieces_with_bytes_to_fall_back_on_are_merged_alike(tmp_path):
    own = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True, unk_token="<unk>"))
    own.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=["<unk>", "<s>", "</s>"], vocab_size=70)
    own.train_from_iterator(TEXT[:35].split() * 2 + ["they", "say"], trainer)
    spec = json.loads(own.to_str())
    vocab = spec["model"]["vocab"]
    vocab |= {f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)}
    save("llama", tmp_path, vocab_size=400)
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    model = sunformer.load_model(tmp_path)
    sunformer.export(model, tmp_path / "out", format="gguf")
    assert their_tokens(tmp_path / "out", TEXT) == encode_prompt(model, TEXT).tolist()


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
    suffix = model.tokenizer.suffix * (model.task == "seq2seq")  # which that tool leaves out
    assert their_tokens(out, TEXT) + suffix == encode_prompt(model, TEXT).tolist()
    want = sunformer.generate(model, prompt, max_new_tokens=24).strip()
    assert continued(out, prompt, 24).decode().strip().removesuffix(" [end of text]") == want


@pytest.mark.hub
def test_a_reranker_has_the_same_tokens_and_score(tmp_path):
    model = sunformer.load_model("cross-encoder/ms-marco-MiniLM-L6-v2")
    sunformer.export(model, out := tmp_path / "out", format="gguf")
    tokens = [*model.tokenizer.prefix, *model.tokenizer.encode(TEXT), *model.tokenizer.suffix]
    assert their_tokens(out, TEXT) == tokens
    how = "--embd-normalize", -1, "--embd-output-format", "array", "--embd-separator", "<>"
    how += "--cls-separator", "<>"
    ((score, *_),) = json.loads(llama("embedding", out, "--prompt", TEXT, *how, *IN_FLOAT32))
    assert score == pytest.approx(float(model.logits(np.array([tokens]))[0, 0, 0]), abs=0.02)


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("gptj", {}, "llama.cpp does not run gptj"),
        ("gpt2", {"activation_function": "relu"}, "gpt2 has no activation relu"),
        ("gpt2 classifier", {}, "has no head for classification"),
        ("gemma3_text", {}, "no such order of windows"),
    ],
)
def test_what_it_would_run_wrongly_is_refused(case, changes, message, tmp_path):
    save(case, tmp_path, **changes)
    with pytest.raises(sunformer.UserError, match=message):
        sunformer.export(tmp_path, tmp_path / "out", format="gguf")
    assert not (tmp_path / "out").exists()
