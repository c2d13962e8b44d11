"""Tokenizers: bytes, characters, and Hugging Face's tokenizer.json."""

import abc
import itertools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import tokenizers

from sunformer.data.tokenizer_files import (
    AS_WRITTEN,
    OLD_SETTINGS,
    SETTINGS,
    SPEC,
    Files,
    added_token,
    byte_level,
    named_tokens,
    spec_of,
    wrapping,
)
from sunformer.errors import UserError
from sunformer.files import JsonObject

# A stored hub tokenizer's version. In 1, a chat template sees only pad, bos, eos and mask.
HUB_VERSION = 2

SPECIAL_TOKENS = {"pad": "<pad>", "bos": "<s>", "eos": "</s>", "mask": "<mask>"}
_COMMON_SPECIAL_TOKENS = {
    "pad": ("[PAD]", "<pad>"),
    "bos": ("<s>", "<|endoftext|>"),
    "eos": ("<|endoftext|>", "</s>", "[SEP]"),
    "mask": ("[MASK]", "<mask>"),
}
# What Transformers' clean_up_tokenization_spaces takes the spaces out of, in its order.
_SPACE_CLEANUPS = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


def _byte_spellings() -> list[str]:
    """Spells each byte as GPT-2 does: as itself if it is visible, and the others from U+0100 on."""
    others = map(chr, itertools.count(256))
    return [x if x.isprintable() and x != " " else next(others) for x in map(chr, range(256))]


BYTE_SPELLINGS = _byte_spellings()


class Tokenizer(abc.ABC):
    """Converts between text and token ids."""

    size: int
    special_ids: dict[str, int]  # the ids of any of pad, bos, eos and mask
    prefix: list[int]  # these two go around a whole example
    suffix: list[int]
    rewritten: tuple[str, ...] = ()  # texts that `decode` changes once they are complete

    @property
    def dtype(self) -> np.dtype:
        return np.min_scalar_type(self.size - 1)

    @abc.abstractmethod
    def encode(self, text: str) -> np.ndarray:
        """Tokenizes a text, without the special tokens of `prefix` and `suffix`."""

    def encode_all(self, texts: Sequence[str]) -> list[np.ndarray]:
        return list(map(self.encode, texts))

    @abc.abstractmethod
    def decode(self, tokens: Sequence[int]) -> str:
        """Converts token ids to text, and skips special tokens."""

    def spelled(self, tokens: Sequence[int]) -> str:
        """Converts token ids to text with the special tokens, for display."""
        names = {number: SPECIAL_TOKENS[role] for role, number in self.special_ids.items()}
        runs = itertools.groupby(tokens, names.__contains__)
        return "".join(
            "".join(map(names.__getitem__, run)) if special else self.decode(list(run))
            for special, run in runs
        )

    @abc.abstractmethod
    def to_json(self) -> JsonObject: ...

    @abc.abstractmethod
    def files(self) -> Files: ...

    def mark(self, role: str) -> int:
        """Returns the id of the pad, bos, eos or mask token, and raises if there is none."""
        if role not in self.special_ids:
            raise UserError(f"this task needs the tokenizer's {role} token, and it has none")
        return self.special_ids[role]


class _BuiltinTokenizer(Tokenizer):
    """A built-in tokenizer of `count` ids, followed if `marked` by special tokens for records."""

    def __init__(self, count: int, marked: bool) -> None:
        self._count = count
        self.special_ids = (
            {role: count + n for n, role in enumerate(SPECIAL_TOKENS)} if marked else {}
        )
        self.size = count + len(self.special_ids)
        self.prefix = [self.special_ids["bos"]] if marked else []
        self.suffix = []

    def _stored(self, **fields: object) -> JsonObject:
        return fields | ({"marked": True} if self.special_ids else {})

    def _files(
        self, units: Sequence[str], pre_tokenizer: JsonObject | None, decoder: JsonObject
    ) -> Files:
        """Exports the tokenizer in Hugging Face's format, as a BPE without merges."""
        special = SPECIAL_TOKENS if self.special_ids else {}
        return bpe_files(units, [], special, pre_tokenizer, decoder)


def bpe_files(
    tokens: Sequence[str],
    merges: list[list[str]],
    special: dict[str, str],
    pre_tokenizer: JsonObject | None,
    decoder: JsonObject,
) -> Files:
    """Writes a BPE in Hugging Face's format. The `special` tokens, by role, follow the others."""
    model = {"type": "BPE", "vocab": {x: n for n, x in enumerate(tokens)}, "merges": merges}
    ids = {name: number for number, name in enumerate(special.values(), start=len(tokens))}
    wrapper = wrapping([special["bos"]], [], ids, [special["eos"]]) if "bos" in special else None
    spec = spec_of(
        model,
        pre_tokenizer=pre_tokenizer,
        decoder=decoder,
        added_tokens=[{"id": n} | added_token(x, special=True) for x, n in ids.items()],
        post_processor=wrapper,
    )
    settings = {f"{role}_token": name for role, name in special.items()}
    settings["tokenizer_class"] = AS_WRITTEN
    return {SPEC: json.dumps(spec), SETTINGS: json.dumps(settings)}


class ByteTokenizer(_BuiltinTokenizer):
    """A byte-level tokenizer, whose ids are the bytes of the text in UTF-8."""

    def __init__(self, marked: bool = False) -> None:
        super().__init__(256, marked)

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8)

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(int(x) for x in tokens if x < 256).decode(errors="replace")

    def to_json(self) -> JsonObject:
        return self._stored(kind="byte")

    def files(self) -> Files:
        return self._files(BYTE_SPELLINGS, byte_level(regex=False), byte_level())


class CharTokenizer(_BuiltinTokenizer):
    """A character-level tokenizer, whose ids are indices into a sorted alphabet."""

    def __init__(self, alphabet: str, marked: bool = False) -> None:
        super().__init__(len(alphabet), marked)
        self.alphabet = alphabet
        known = _code_points(alphabet)
        self._table = np.full(known.max(initial=0) + 2, -1, np.int32)
        self._table[known] = np.arange(len(known))

    def encode(self, text: str) -> np.ndarray:
        tokens = self._table.take(_code_points(text), mode="clip")
        if (tokens < 0).any():
            shown = "".join(sorted(set(text).difference(self.alphabet)))[:20]
            raise UserError(f"the text has characters that the model never saw: {shown!r}")
        return tokens.astype(self.dtype)

    def decode(self, tokens: Sequence[int]) -> str:
        return "".join(self.alphabet[token] for token in tokens if token < self._count)

    def to_json(self) -> JsonObject:
        return self._stored(kind="char", alphabet=self.alphabet)

    def files(self) -> Files:
        return self._files(self.alphabet, None, {"type": "Fuse"})


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


class _Backend:
    """An adapter for `tokenizers` 0.x and 1.x, which needs a compile step and gives no offsets."""

    def __init__(self, spec: str) -> None:
        try:
            loaded: Any = tokenizers.Tokenizer.from_str(spec)
            if hasattr(loaded, "compile"):
                loaded.truncation = loaded.padding = None
                self.fast = loaded.compile()
                self.encode_batch, self.added = self.fast.encode_batch, self.fast.added_tokens
            else:
                loaded.no_truncation()
                loaded.no_padding()
                self.fast, self.encode_batch = loaded, loaded.encode_batch_fast
                self.added = loaded.get_added_tokens_decoder()
        except Exception as error:
            if type(error) not in (Exception, ValueError):  # what 0.x and 1.x say of a file
                raise
            raise UserError(
                f"tokenizers {tokenizers.__version__} cannot read {SPEC}, which is damaged or "
                f"needs another release of it: {error}"
            ) from None


class HubTokenizer(Tokenizer):
    """A Hugging Face tokenizer, which takes its files as they are.

    `read_tokenizer` first makes them say what Transformers does.
    """

    def __init__(self, files: Files, version: int = HUB_VERSION) -> None:
        self._stored = files
        self._backend = _Backend(files[SPEC])
        self.version = version
        self.fast = self._backend.fast
        self.added = {number: x.content for number, x in self._backend.added.items()}
        self.size = max(self.fast.get_vocab().values()) + 1
        self.settings = {
            key: x
            for name in (SETTINGS, OLD_SETTINGS)
            for key, x in json.loads(files.get(name, "{}")).items()
        }

        text = f"a {self.fast.id_to_token(0)}"  # the second, if it has no "a"
        plain, wrapped = self.encode(text).tolist(), self.fast.encode(text).ids
        start = next(n for n in range(len(wrapped) + 1) if wrapped[n : n + len(plain)] == plain)
        self.prefix, self.suffix = wrapped[:start], wrapped[start + len(plain) :]
        self.special_ids = {}
        named = named_tokens(self.settings)
        for role, usual in _COMMON_SPECIAL_TOKENS.items():
            name = named.get(f"{role}_token")
            ids = map(self.fast.token_to_id, [name] if name else usual)
            if (found := next((x for x in ids if x is not None), None)) is not None:
                self.special_ids[role] = found

        self._byte_tokens = [self.fast.token_to_id(f"<0x{byte:02X}>") for byte in range(256)]
        self._bytes = {token: byte for byte, token in enumerate(self._byte_tokens)}
        if self.settings.get("clean_up_tokenization_spaces") and (
            "merges" not in json.loads(files[SPEC])["model"]
            or self.settings.get(
                "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
            )
        ):
            self.rewritten = _SPACE_CLEANUPS

    def encode(self, text: str) -> np.ndarray:
        return self.encode_all([text])[0]

    def encode_all(self, texts: Sequence[str]) -> list[np.ndarray]:
        encodings = self._backend.encode_batch(list(texts), add_special_tokens=False)
        dtype = self.dtype
        return [np.array(encoding.ids, dtype) for encoding in encodings]

    def decode(self, tokens: Sequence[int]) -> str:
        text = self.fast.decode(self._repair_utf8([int(token) for token in tokens]))
        for loose in self.rewritten:
            text = text.replace(loose, loose.strip())
        return text

    def spelled(self, tokens: Sequence[int]) -> str:
        return self.fast.decode([int(token) for token in tokens], skip_special_tokens=False)

    def _repair_utf8(self, tokens: list[int]) -> list[int]:
        """Replaces invalid UTF-8 in runs of byte-fallback tokens with U+FFFD.

        The library loses a whole run if one character in it is cut or invalid.
        """
        if None in self._bytes:
            return tokens
        repaired: list[int] = []
        for are_bytes, run in itertools.groupby(tokens, self._bytes.__contains__):
            if are_bytes:
                valid = bytes(self._bytes[x] for x in run).decode(errors="replace").encode()
                repaired += [self._byte_tokens[byte] for byte in valid]
            else:
                repaired += run
        return repaired

    def count_within(self, tokens: np.ndarray, start: str) -> int:
        """Counts the tokens of a text that end within its prefix `start`."""
        plain = self.encode(start)
        if np.array_equal(tokens[: len(plain)], plain):
            return len(plain)
        # What follows has changed the last tokens, so the two are compared as text.
        text = self.spelled(plain.tolist())
        slack = 16
        counts = range(min(len(plain) + slack, len(tokens)), -1, -1)
        return next(n for n in counts if text.startswith(self.spelled(tokens[:n].tolist())))

    def to_json(self) -> JsonObject:
        version = {"version": self.version} if self.version > 1 else {}
        return {"kind": "hub", "files": self._stored} | version

    def files(self) -> Files:
        return self._stored


def numbers_tokenizer(size: int) -> HubTokenizer:
    """Returns a tokenizer that spells each id as its number, for shards that have no other."""
    vocabulary = {str(number): number for number in range(size)}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "0"}
    spec = spec_of(model, pre_tokenizer={"type": "WhitespaceSplit"})
    settings = {"tokenizer_class": AS_WRITTEN}
    return HubTokenizer({SPEC: json.dumps(spec), SETTINGS: json.dumps(settings)})


def tokenizer_from_json(stored: JsonObject) -> Tokenizer:
    """Rebuilds a tokenizer or an image processor from what `to_json` stored."""
    if stored["kind"] == "hub":
        if (version := stored.get("version", 1)) > HUB_VERSION:
            raise UserError(f"the stored tokenizer's version {version} needs a newer sunformer")
        return HubTokenizer(stored["files"], version)
    if stored["kind"] == "pictures":
        from sunformer.data.preprocessors import VERSION, Preprocessor  # a subclass of ours

        if stored["version"] > VERSION:
            raise UserError(
                f"the preprocessor's version {stored['version']} needs a newer sunformer"
            )
        return Preprocessor(stored["settings"], *stored["sizes"])
    marked = stored.get("marked", False)
    if stored["kind"] == "byte":
        return ByteTokenizer(marked)
    return CharTokenizer(stored["alphabet"], marked)
