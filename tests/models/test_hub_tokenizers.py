"""Any key of a tokenizer's settings gives Transformers' tokens, or is refused by name."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest

from sunformer.checkpoints.tokenizers import read_tokenizer
from sunformer.data.chat import chat_prompt, chat_tokens
from sunformer.data.pairs import encode_pair
from sunformer.data.tokenizers import ByteTokenizer, tokenizer_from_json
from sunformer.errors import UserError
from sunformer.models.hub.repository import Repository

pytest.importorskip("transformers", reason="needs the extra `peers`")
from third_party import hub_reference as theirs

TEXTS = ["Ab é 你好 a ", " a  b\n\nab , a 's", "a<s>b </s> <x> a<new>b [MASK] <extra_id_1> <NEW>"]
TEXTS += ["a <mask> b <MASK> <S>a<PAD> [unk] [UNK]"]
MARKS = ["<pad>", "</s>", "<unk>", "<s>", "<mask>", "<|endoftext|>", "<x>"]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "<x>", *"abeé你好,'s", "Ab", "##b", "##好"]
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}


def added(content, number, special=True):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip"), False)
    return {"id": number, "content": content, "special": special, "normalized": not special} | flags


def spec(model, **parts):
    return {"version": "1.0", "added_tokens": [added("<s>", 3)], "model": model} | parts


def numbered(tokens):
    return {token: number for number, token in enumerate(tokens)}


BYTES = json.loads(ByteTokenizer().files()["tokenizer.json"])
BYTE_BPE = {"type": "BPE", "vocab": numbered([*MARKS, *BYTES["model"]["vocab"], "Ġa", "ab", "ĊĊ"])}
BYTE_BPE["merges"] = [["Ġ", "a"], ["a", "b"], ["Ċ", "Ċ"]]
BYTE_BPE = spec(BYTE_BPE, pre_tokenizer=BYTES["pre_tokenizer"], decoder=BYTES["decoder"])
PIECES = numbered([*MARKS, *(f"<0x{n:02X}>" for n in range(256)), "▁", "a", "b", "▁a"])
LLAMA = {"type": "BPE", "vocab": PIECES, "merges": [["▁", "a"]], "byte_fallback": True}
UNIGRAM = {"type": "Unigram", "unk_id": 2, "vocab": [[x, -1.0] for x in [*MARKS, *"▁ab,'s", "▁a"]]}
WORD_PIECE = {"unk_token": "[UNK]", "continuing_subword_prefix": "##"}
WORD_PIECE |= {"max_input_chars_per_word": 100}
KINDS = {  # the model's type, the tokenizer's class, and its tokenizer.json
    "vocab.txt": ("bert", None, None),
    "bert": (
        "distilbert",
        "DistilBertTokenizerFast",
        spec({"type": "WordPiece", "vocab": numbered(WORDS)} | WORD_PIECE, added_tokens=[]),
    ),
    "gpt2": ("gpt2", None, BYTE_BPE),
    "roberta": ("roberta", None, BYTE_BPE),
    "llama": ("llama", "LlamaTokenizer", spec(LLAMA, pre_tokenizer=METASPACE)),
    "llama 3": ("llama", "LlamaTokenizer", BYTE_BPE),
    "no class": ("llama", None, spec(LLAMA, pre_tokenizer=METASPACE)),
    "mistral": ("mistral", "LlamaTokenizer", spec(LLAMA, pre_tokenizer=METASPACE)),
    "qwen2": ("qwen2", "LlamaTokenizer", BYTE_BPE),
    "qwen3": ("qwen3", None, BYTE_BPE),
    "gemma": ("gemma3_text", None, spec(LLAMA)),
    "bloom": ("bloom", "BloomTokenizerFast", BYTE_BPE),
    "t5": ("t5", None, spec(UNIGRAM, pre_tokenizer=METASPACE)),
    "xlm-roberta": ("xlm-roberta", None, spec(UNIGRAM, pre_tokenizer=METASPACE)),
    "multilingual bert": ("bert", "XLMRobertaTokenizer", spec(UNIGRAM, pre_tokenizer=METASPACE)),
    "modernbert": ("modernbert", "BertTokenizer", BYTE_BPE),  # a class that is passed over
    "mpnet": (
        "mpnet",
        None,
        spec({"type": "WordPiece", "vocab": numbered([*MARKS[:5], *WORDS])} | WORD_PIECE),
    ),
}
BORROWED = {  # classes that checkpoints of our families name
    "vocab.txt": "Electra MobileBert SqueezeBert ConvBert",
    "roberta": "Bart Longformer",
    "gpt2": "CodeGen",
    "llama": "CodeLlama",
    "multilingual bert": "Camembert",
}
KINDS |= {
    name: (KINDS[kind][0], f"{name}Tokenizer", KINDS[kind][2])
    for kind, names in BORROWED.items()
    for name in names.split()
}
LISTED = {"added_tokens_decoder": {"900": {"content": "<new>", "lstrip": True, "special": False}}}
STALE = {"special_tokens_map.json": {"eos_token": "<x>", "pad_token": {"content": "<new>"}}}
CHANGES = [  # of tokenizer_config.json, and other files
    ({}, {}),
    ({"add_prefix_space": True, "legacy": True, "do_lower_case": False}, {}),
    ({"add_prefix_space": False, "strip_accents": False, "tokenize_chinese_chars": False}, {}),
    ({"do_lower_case": False, "strip_accents": True, "clean_up_tokenization_spaces": True}, {}),
    ({"add_bos_token": True, "add_eos_token": True, "extra_ids": 1}, {}),
    ({"additional_special_tokens": ["<new>"], "cls_token": "<x>", "unk_token": "<x>"}, {}),
    ({"extra_special_tokens": {"image_token": "<new>"}, "eos_token": "<x>"}, {}),
    ({}, {"added_tokens.json": {"<new>": 900}}),
    ({}, STALE),
    (LISTED, STALE),
]


def save(folder, kind, settings, others=None):
    model_type, name, stored = KINDS[kind]
    files = {"config.json": {"model_type": model_type}} | (others or {})
    files["tokenizer_config.json"] = ({"tokenizer_class": name} if name else {}) | settings
    folder.mkdir(exist_ok=True)
    if stored:
        files["tokenizer.json"] = stored
    else:
        (folder / "vocab.txt").write_text("\n".join(WORDS) + "\n", encoding="utf-8")
    for file, value in files.items():
        (folder / file).write_text(json.dumps(value))
    return folder


def read(folder):
    """Through its stored form, as a run has it."""
    return tokenizer_from_json(read_tokenizer(Repository(str(folder))).to_json())


@pytest.mark.parametrize("kind", KINDS)
def test_tokens_text_and_marks(kind, tmp_path):
    for number, change in enumerate(CHANGES):
        folder = save(tmp_path / str(number), kind, *change)
        ours, reference = read(folder), theirs.tokenizer(folder)
        for text in TEXTS:
            ids = reference(text).input_ids
            assert [*ours.prefix, *ours.encode(text).tolist(), *ours.suffix] == ids, change
            assert ours.decode(ids) == reference.decode(ids, skip_special_tokens=True), change
        for role in ("pad", "bos", "eos", "mask"):
            assert getattr(reference, f"{role}_token_id") in (None, ours.special_ids.get(role)), (
                change
            )


@pytest.mark.parametrize("kind", ["vocab.txt", "roberta", "xlm-roberta", "mpnet", "gpt2", "llama"])
def test_pairs_are_laid_out_and_cut_alike(kind, tmp_path):
    ours, reference = read(save(tmp_path, kind, {})), theirs.tokenizer(tmp_path)
    for first, second, length in itertools.product((1, 3, 9), (1, 3, 9), (8, 9, 30)):
        texts = " ".join("a" * first), " ".join("a" * (second - 1) + "b")
        want = reference(*texts, truncation=True, max_length=length, return_token_type_ids=True)
        tokens, is_first, _ = encode_pair(ours, *map(ours.encode, texts), length)
        assert tokens.tolist() == want.input_ids
        if kind == "vocab.txt":  # the others' models take no types
            assert (~is_first).tolist() == want.token_type_ids


@pytest.mark.parametrize(
    "settings",
    [
        {"split_special_tokens": True},
        {"tokenizer_class": "BertJapaneseTokenizer"},
        {"tokenizer_class": "T5Tokenizer"},
    ],
)
def test_what_is_not_supported_is_refused_by_name(settings, tmp_path):
    with pytest.raises(UserError, match=f"{next(iter(settings))}=.* is not supported"):
        read(save(tmp_path, "bert", settings))


def test_a_file_that_the_library_refuses_names_its_release(tmp_path):
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec(LLAMA, decoder={"type": "Newer"})))
    with pytest.raises(UserError, match=r"tokenizers \d.* cannot read tokenizer\.json"):
        read(tmp_path)


TEMPLATE = (
    "{% if tools is not none %}tools{% endif %}{% if documents is defined %}D{% endif %}"
    "{{ unk_token }}{{ image_token }}{% if pad_token is defined %}P{% endif %}"
    "{% for m in messages %}{{ m.role | tojson }}:\n\n{{ m.content }} {{ eos_token }}{% endfor %}"
    '{% if add_generation_prompt %}"assistant":\n\n{% endif %}'
)
CHAT = [{"role": role, "content": f"a 你{role}"} for role in ("user", "assistant") * 2]


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_chat_is_rendered_alike_and_scored_on_the_assistants_characters(kind, tmp_path):
    save(tmp_path, kind, {"chat_template": TEMPLATE, "image_token": "<x>"})
    ours, reference = read(tmp_path), theirs.tokenizer(tmp_path)

    def render(turns, prompt):
        return reference.apply_chat_template(
            CHAT[:turns], add_generation_prompt=prompt, tokenize=False
        )

    assert chat_prompt(ours, CHAT[:1]).tolist() == reference(render(1, True)).input_ids
    want = reference(render(4, False), return_offsets_mapping=True)
    ends = np.array(want.offset_mapping)[:, 1]
    ((tokens, scored, _),) = chat_tokens(ours, CHAT)
    turns = [(len(render(n, True)) < ends) & (ends <= len(render(n + 1, False))) for n in (1, 3)]
    assert (tokens.tolist(), scored.tolist()) == (want.input_ids, np.any(turns, 0).tolist())


def test_a_stored_run_keeps_the_chat_tokens_that_it_was_trained_on():
    """The file is what the release that stored version 1 made of such a tokenizer."""
    stored = json.loads(Path(__file__).with_name("stored_tokenizer.json").read_text())
    ours = tokenizer_from_json(stored["tokenizer"])
    assert [x.tolist() for x in chat_tokens(ours, stored["chat"])[0][:2]] == stored["tokens"]
    assert (ours.to_json(), ours.special_ids) == (stored["tokenizer"], stored["marks"])
