"""A tokenizer.json in format 2.0, which only `tokenizers` 1.x reads and writes."""

import json

import numpy as np
import pytest

from sunformer.checkpoints.model_source import ModelSource, Usage
from sunformer.data.tokenizer_files import byte_level, spec_of
from sunformer.data.tokenizers import ByteTokenizer, HubTokenizer
from sunformer.exporting.gguf_model import write_gguf
from sunformer.models.architecture import Architecture
from sunformer.models.hub.weights import weight_shapes

tokenizers = pytest.importorskip("tokenizers", minversion="1")

BYTES = json.loads(ByteTokenizer().files()["tokenizer.json"])["model"]["vocab"]
PIECES = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁": 256, "a": 257, "▁a": 258}
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "never", "split": False}


def exported(spec, path):
    def read(a):
        return {name: np.zeros(shape, np.float32) for name, shape in weight_shapes(a).items()}

    sizes = {"layers": 1, "width": 8, "heads": 1, "kv_heads": 1, "head_size": 8, "feed_forward": 8}
    a = Architecture("gpt2", vocab_size=260, context=8, **sizes)
    tokenizer = HubTokenizer({"tokenizer.json": spec})
    write_gguf(ModelSource("model", a, read, tokenizer, {}, Usage()), path)
    return path.read_bytes()


@pytest.mark.parametrize(
    ("model", "splitter"),
    [
        ({"vocab": BYTES | {"ab": 256}, "merges": [["a", "b"]]}, byte_level()),
        ({"vocab": PIECES, "merges": [["▁", "a"]], "byte_fallback": True}, METASPACE),
        (
            {"vocab": PIECES, "merges": [["▁", "a"]], "byte_fallback": True},
            METASPACE | {"prepend_scheme": "first"},
        ),
    ],
)
def test_both_formats_give_the_same_file(model, splitter, tmp_path):
    old = json.dumps(spec_of({"type": "BPE"} | model, pre_tokenizer=splitter))
    new = tokenizers.Tokenizer.from_str(old).to_str()
    assert json.loads(new)["version"] == "2.0"
    assert exported(new, tmp_path / "new.gguf") == exported(old, tmp_path / "old.gguf")
