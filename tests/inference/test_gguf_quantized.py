"""GGUF in Q8_0, and the docs' line that serves it."""

import json
import re
import shlex
import shutil
import socket
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path

import gguf
import pytest

import sunformer
from tests.models.random_models import save

PAGE = Path(__file__).parents[2] / "docs/gguf.md"
WIDE = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
WIDE |= {"num_attention_heads": 2}
Q8_0 = gguf.GGMLQuantizationType.Q8_0


def require(program):
    if not shutil.which(program):
        pytest.skip("needs llama.cpp on the PATH, beside the extra `peers`")


def tensors(path):
    return {x.name: (x.tensor_type, x.data.tobytes()) for x in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("llama", WIDE | {"head_dim": 16}),
        ("gpt2", {"n_embd": 32, "n_head": 2}),
        ("xlm-roberta", WIDE),
        ("t5", {"d_model": 32, "d_kv": 32, "d_ff": 32, "relative_attention_max_distance": 128}),
    ],
)
def test_the_tensors_are_those_of_llama_quantize(case, changes, tmp_path):
    require("llama-quantize")
    save(case, tmp_path, **changes)
    sunformer.export(tmp_path, tmp_path / "wide", format="gguf")
    sunformer.export(tmp_path, tmp_path / "ours", format="gguf", quantize="Q8_0")
    command = "llama-quantize", tmp_path / "wide/model.gguf", tmp_path / "theirs.gguf", "Q8_0", "1"
    subprocess.run(command, check=True, capture_output=True)
    ours = tensors(tmp_path / "ours/model.gguf")
    assert ours["token_embd.weight"][0] == Q8_0
    assert ours == tensors(tmp_path / "theirs.gguf")
    file_type = gguf.GGUFReader(tmp_path / "ours/model.gguf").fields["general.file_type"]
    assert file_type.contents() == gguf.LlamaFileType.MOSTLY_Q8_0


def test_a_matrix_with_uneven_rows_stays_in_float32(tmp_path, caplog):
    save("llama", tmp_path, **WIDE | {"head_dim": 16, "intermediate_size": 40})
    sunformer.export(tmp_path, tmp_path / "out", format="gguf", quantize="Q8_0")
    written = tensors(tmp_path / "out/model.gguf")
    assert written["blk.0.ffn_up.weight"][0] == Q8_0
    assert written["blk.0.ffn_down.weight"][0] == gguf.GGMLQuantizationType.F32
    assert "stay in float32, such as blk.0.ffn_down.weight" in caplog.text


@pytest.mark.parametrize(
    ("format", "quantize", "message"),
    [
        ("gguf", "Q8_0", "needs a width that is a multiple of 32"),
        ("gguf", "Q4_K_M", "must be Q8_0; got 'Q4_K_M'.*llama-quantize"),
        ("hf", "Q8_0", "quantize needs format=gguf"),
    ],
)
def test_what_cannot_be_quantized_is_refused(format, quantize, message, tmp_path):
    save("llama", tmp_path)
    with pytest.raises(sunformer.UserError, match=message):
        sunformer.export(tmp_path, tmp_path / "out", format=format, quantize=quantize)
    assert not (tmp_path / "out").exists()


def answer(server, port, request):
    """Posts a chat as an OpenAI client does, once the server has loaded its model."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    url = f"http://127.0.0.1:{port}/v1/chat/completions"
    while server.poll() is None:
        try:
            with direct.open(url, json.dumps(request).encode(), timeout=600) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            error.close()
            if error.code != 503:
                raise
        except urllib.error.URLError:  # it does not listen yet
            pass
        time.sleep(0.2)
    pytest.fail(f"llama-server ended with {server.returncode}")


@pytest.mark.hub
@pytest.mark.processes
def test_the_docs_line_serves_a_chat(tmp_path, monkeypatch, on_the_hub):
    require("llama-server")
    model = sunformer.load_model(on_the_hub("HuggingFaceTB/SmolLM2-135M-Instruct"))
    sunformer.export(model, tmp_path / "exported", format="gguf", quantize="Q8_0")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    for name, value in {"PORT": port, "THREADS": 1, "CTX_SIZE": 256}.items():
        monkeypatch.setenv(f"LLAMA_ARG_{name}", str(value))
    line = re.search(r"^llama-server .*", PAGE.read_text(encoding="utf-8"), re.M)[0]
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    with subprocess.Popen(shlex.split(line), cwd=tmp_path, stdin=subprocess.DEVNULL) as server:
        try:
            reply = answer(server, port, {"messages": chat, "temperature": 0, "max_tokens": 7})
        finally:
            server.kill()
    want = sunformer.generate(model, chat, max_new_tokens=7)
    assert "Paris" in want
    assert reply["choices"][0]["message"]["content"] == want
