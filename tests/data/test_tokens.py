"""The tokens that records and running text become, and the order in which a run takes them."""

import json
import math
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from sunformer.checkpoints.manager import Checkpoint, Checkpoints
from sunformer.config.fields import DataConfig
from sunformer.config.files import load_config, to_json
from sunformer.data.cache import tokenize_text
from sunformer.data.encoding import Encoder
from sunformer.data.readers import Notes
from sunformer.data.records import Record
from sunformer.data.sources import open_source
from sunformer.data.tokenizers import ByteTokenizer, HubTokenizer
from sunformer.errors import UserError
from sunformer.inference.evaluation import translation_scores
from sunformer.inference.generation import encode_prompt
from sunformer.jobs.prepare import prepare
from sunformer.tasks.causal_lm import CausalLM
from sunformer.tasks.registry import task_named

STORED = Path(__file__).with_name("stored")
# As Llama's does, it marks the start of a word, and puts that mark and <s> before a text.
LLAMA = HubTokenizer({"tokenizer.json": (STORED / "tokenizer/tokenizer.json").read_text("utf-8")})
CHAT_TEMPLATE = (
    "<s>{% for m in messages %}[{{ m.role[0] }}]{{ m.content }};{% endfor %}"
    "{% if add_generation_prompt %}[a]{% endif %}"
)
CHAT = HubTokenizer(ByteTokenizer(True).files() | {"chat_template.jinja": CHAT_TEMPLATE})


@pytest.fixture
def examples(tmp_path):
    """Each example's tokens, and those of them that are predicted."""

    def make(row, tokenizer, seq_len=99, task="next_token", **options):
        (path := tmp_path / "a.jsonl").write_text(json.dumps(row))
        encoder = Encoder(tokenizer, seq_len, **options)
        data = task_named(task).tokenize(open_source(DataConfig(str(path))), encoder)
        parts = (np.split(x, data.entries["length"].cumsum()[:-1]) for x in data[:2])
        return [(a.tolist(), a[1:][b[1:]].tolist()) for a, b in zip(*parts, strict=True)]

    return make


def chat(*contents):
    roles = ("user", "assistant")
    return [{"role": roles[n % 2], "content": x} for n, x in enumerate(contents)]


@pytest.mark.parametrize("completion", ["c", chat("", "c")[1:]])
def test_a_completion_after_messages_is_the_assistants_turn(examples, completion):
    (found,) = examples({"prompt": chat("q", "shown", "r"), "completion": completion}, CHAT)
    assert list(map(CHAT.decode, found)) == ["[u]q;[a]shown;[u]r;[a]c;", "c;"]


@pytest.mark.parametrize("length", [13, 15, 16, 32, 50])
def test_a_completion_stays_with_the_end_of_a_long_prompt(examples, caplog, length):
    row = {"prompt": "x" * (length - 4) + "why?", "completion": "yes"}
    ((tokens, scored),) = examples(row, ByteTokenizer(True), 16)
    assert (tokens, scored) == ([257, *b"xxxxxxxxwhy?yes", 258], [*b"yes", 258])
    assert "1 prompts lost their start" in caplog.text


def test_each_answer_of_a_long_chat_keeps_its_question(examples):
    found = examples({"messages": chat("x" * 40 + "one?", "1", "x" * 40 + "two?", "2")}, CHAT, 12)
    assert [list(map(CHAT.decode, x)) for x in found] == [
        ["xxone?;[a]1;", "1;"],
        ["xxtwo?;[a]2;", "2;"],
    ]


@settings(max_examples=60)
@given(st.lists(st.integers(0, 20), min_size=2, max_size=6), st.integers(2, 24), st.booleans())
def test_a_split_record_predicts_what_the_whole_one_does(lengths, seq_len, completion_only):
    record = Record("", chat(*("abcdefghijklmnopqrst"[:n] for n in lengths)))

    def predicted(limit):
        encoder = Encoder(CHAT, limit, completion_only=completion_only)
        parts = [example for example, *_ in CausalLM().examples([record], encoder, Notes())]
        assert max(len(x.tokens) for x in parts) <= limit + 1
        return [token for x in parts for token in x.tokens[1:][x.scored[1:]]]

    assert predicted(seq_len) == predicted(999)


@pytest.mark.parametrize(
    ("prompt", "completion"), [("1+1=", "2"), ("so:", " yes"), ("so: ", "yes"), ("so\n", "yes")]
)
def test_a_completion_gains_no_space(examples, prompt, completion):
    ((tokens, scored),) = examples({"prompt": prompt, "completion": completion}, LLAMA)
    assert LLAMA.decode(tokens) == prompt + completion
    assert tokens[: -len(scored)] == LLAMA.fast.encode(prompt).ids  # as `generate` will see it


@pytest.mark.skipif(
    not hasattr(tokenizers, "BertWordPieceTokenizer"), reason="its fixture needs tokenizers 0.x"
)
def test_a_word_that_spans_prompt_and_completion_stays_one_word(examples):
    fast = tokenizers.BertWordPieceTokenizer(
        {"[UNK]": 0, "[CLS]": 1, "[SEP]": 2, "un": 3, "do": 4, "undo": 5}
    )
    tokenizer = HubTokenizer({"tokenizer.json": fast.to_str()})
    assert examples({"prompt": "do un", "completion": "do"}, tokenizer) == [([1, 4, 5, 2], [5, 2])]
    for task in ("classification", "masked_token"):
        found = examples({"text": "[CLS] do [SEP]", "label": 1}, tokenizer, task=task)
        assert found[0][0] == [1, 4, 2]


def test_special_tokens_that_a_text_spells_are_not_doubled(examples, tmp_path):
    a, b = map(LLAMA.fast.token_to_id, "ab")
    assert examples({"text": "<s>a</s>"}, LLAMA)[0][0] == [1, a, 2]
    assert examples({"prompt": "<s>a", "completion": "b</s>"}, LLAMA) == [([1, a, b, 2], [b, 2])]
    assert examples({"text": "a", "target": "b</s>"}, LLAMA, task="seq2seq")[0][0][-2:] == [b, 2]
    (path := tmp_path / "a.txt").write_text("<s>ab")
    stream = tokenize_text(open_source(DataConfig(str(path))), LLAMA)
    assert stream.tokens.tolist() == [1, a, b]
    model = SimpleNamespace(tokenizer=LLAMA, architecture=SimpleNamespace(encoder_layers=0))
    assert encode_prompt(model, "<s>ab").tolist() == [1, a, b]


@pytest.mark.parametrize("name", ["a.txt", "a.csv"])
def test_unknown_characters_are_reported_as_a_share(command, tmp_path, caplog, name):
    def run(text):
        (tmp_path / name).write_text("text\n" * (name == "a.csv") + text, "utf-8")
        command("data", tmp_path / name, f"--tokenizer={STORED / 'tokenizer'}")
        return caplog.text

    assert "unknown token" not in run("a <unk> that is spelled out")
    assert "30.0% of the characters became the tokenizer's unknown token" in run("abc 世界中 de")


def test_a_tokenizer_may_truncate_on_the_left(examples, tmp_path):
    files = ByteTokenizer(True).files()
    settings = json.loads(files["tokenizer_config.json"]) | {"truncation_side": "left"}
    tokenizer = HubTokenizer(files | {"tokenizer_config.json": json.dumps(settings)})
    ((tokens, _),) = examples({"text": "abcdefgh", "label": 1}, tokenizer, 4, "classification")
    assert tokenizer.spelled(tokens) == "<s>fgh"
    pair = Encoder(tokenizer, 7).whole(Record("", "abcdef", pair="xy"), Notes())
    assert tokenizer.spelled(pair.tokens) == "<s>def</s>xy"


@pytest.mark.parametrize(
    "flag", [{"weight": 0}, {"weight": 0.0}, {"train": False}, {"loss": False}]
)
@pytest.mark.parametrize(("completion_only", "want"), [(True, "2;"), (False, "[u]q;[a][u]r;[a]2;")])
def test_a_turn_of_weight_0_carries_no_loss(examples, flag, completion_only, want):
    messages = chat("q", "1", "r", "2")
    messages[1] |= flag
    messages[3] |= {"weight": 1}
    (found,) = examples({"messages": messages}, CHAT, completion_only=completion_only)
    assert list(map(CHAT.decode, found)) == ["[u]q;[a]1;[u]r;[a]2;", want]


@pytest.mark.parametrize("flag", [{"weight": 0.5}, {"masked": True}, {"train_detail": [1]}])
def test_other_ways_to_weigh_a_turn_are_refused(examples, flag):
    with pytest.raises(UserError, match=f"line 1: a message has '{next(iter(flag))}'"):
        examples({"messages": [*chat("q"), chat("", "a")[1] | flag]}, CHAT)


def test_sharegpt_chats_are_read(examples):
    turns = [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]
    (found,) = examples({"id": "x", "system": "be", "conversations": turns}, CHAT)
    assert list(map(CHAT.decode, found)) == ["[s]be;[u]q;[a]a;", "a;"]


def test_a_chat_keeps_the_date_on_which_its_run_began(small_config, tmp_path, monkeypatch):
    (folder := tmp_path / "tokenizer").mkdir()
    template = "{{ strftime_now('%d %b %Y') }}" + CHAT_TEMPLATE
    for name, text in (CHAT.files() | {"chat_template.jinja": template}).items():
        (folder / name).write_text(text, encoding="utf-8")
    rows = (json.dumps({"messages": chat("q", str(n))}) + "\n" for n in range(9))
    (path := tmp_path / "a.jsonl").write_text("".join(rows))
    config = small_config(data__path=str(path), data__tokenizer=str(folder), model__seq_len=40)
    first = prepare(config).dataset
    assert CHAT.decode(first.train.opening(11)) == time.strftime("%d %b %Y")

    rules = json.loads(json.dumps(first.rules())) | {"date": "2020-02-29"}
    info = {"config": to_json(config), "data_rules": rules, "data_sha256": ""}
    later = prepare(config, Checkpoint(1, {}, info | {"tokenizer": first.tokenizer.to_json()}))
    assert CHAT.decode(later.dataset.train.opening(11)) == "29 Feb 2020"
    assert later.dataset.rules() == rules


def epoch(job, number=0):
    steps = job.config.train.steps
    batches = [job.dataset.train.get_batch(0, number * steps + step) for step in range(steps)]
    return np.concatenate([x.targets[x.weights == 1] for x in batches])


@pytest.mark.parametrize(("count", "rows"), [(1000, 8), (129, 8), (130, 8), (40, 8), (500, 1)])
def test_an_epoch_predicts_every_token_once(small_config, tmp_path, count, rows):
    (path := tmp_path / "a.txt").write_text("".join(chr(256 + n) for n in range(count)), "utf-8")
    data = {"data__path": str(path), "data__validation_path": str(path), "data__tokenizer": "char"}
    job = prepare(small_config(train__epochs=1, train__batch_size=rows, **data))
    assert job.config.train.steps == math.ceil((count - 1) / (16 * rows))
    first, second = epoch(job), epoch(job, 1)
    assert sorted(first) == sorted(second) == list(range(1, count))
    assert count < 100 or first.tolist() != second.tolist()


def test_a_run_of_epochs_keeps_its_order_when_it_is_extended_by_steps(small_config):
    job = prepare(small_config(train__epochs=1))
    stored = {"config": {}, "data_rules": json.loads(json.dumps(job.dataset.rules()))}
    stored["data_sha256"] = job.dataset.fingerprint
    stored["tokenizer"] = job.dataset.tokenizer.to_json()
    longer = prepare(small_config(train__steps=job.config.train.steps), Checkpoint(1, {}, stored))
    np.testing.assert_array_equal(epoch(longer), epoch(job))


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Runs of data version 1. The figures below come from the release that wrote them."""
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("stored")
@pytest.mark.slow
def test_a_run_whose_data_was_misread_resumes_on_the_corrected_data_and_says_so_once(
    command, caplog
):
    before = Checkpoints(Path("pairs")).load_newest()
    for steps, notices in ((10, 1), (12, 0)):
        caplog.clear()
        assert (
            command("train", "--workdir=pairs", f"--config.train.steps={steps}")["steps"] == steps
        )
        assert caplog.text.count("goes on with the corrected data") == notices
    corrected = prepare(load_config("pairs/config.json")).dataset.fingerprint
    after = Checkpoints(Path("pairs")).load_newest()
    assert after.info["data_sha256"] == corrected != before.info["data_sha256"]

    Path("sums.jsonl").write_text(Path("sums.jsonl").read_text().replace("1", "2"))
    with pytest.raises(SystemExit):
        command("train", "--workdir=pairs", "--config.train.steps=14")


@pytest.mark.usefixtures("stored")
def test_a_stored_run_resumes_in_its_old_order_every_time(command):
    summary = command("train", "--workdir=text", "--config.train.epochs=2")
    assert (summary["steps"], summary["val_loss"]) == (18, pytest.approx(2.450007, abs=1e-5))
    job = prepare(load_config("text/config.json"), Checkpoints(Path("text")).load_newest())
    assert job.dataset.train.get_batch(0, 9).targets[0].tolist() == [
        4,
        6,
        0,
        3,
        11,
        1,
        5,
        8,
        3,
        0,
        4,
        2,
    ]


@pytest.mark.usefixtures("stored")
@pytest.mark.parametrize("workdir", ["corpus/runs/a", "corpus"])
@pytest.mark.parametrize("path", ["corpus", "corpus/**/*"])
def test_our_own_files_are_not_data(workdir, path):
    Path("corpus/checkpoints").mkdir(parents=True)
    Path("corpus/border.txt").write_text("mine\n")
    shutil.copytree("text", workdir, dirs_exist_ok=True)
    for name in (".lock", "metrics.jsonl", "sample.txt", "events.out.tfevents.1.host"):
        Path(workdir, name).write_text("ours")
    Path("corpus/hf").mkdir()
    for name in ("sunformer.json", "config.json"):
        Path("corpus/hf", name).write_text("{}")
    assert "".join(open_source(DataConfig(path)).text()) == "mine\n"


def test_a_users_files_of_the_same_names_are_data(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    for name in ("checkpoints/a.txt", "sample.txt"):
        (tmp_path / name).write_text("mine\n")
    assert "".join(open_source(DataConfig(str(tmp_path))).text()) == "mine\n" * 2


@pytest.mark.parametrize(
    ("output", "reference", "tokenizer"),
    [
        ("我今天早上去了学校。", "我今天早上去了公园。", "zh"),
        ("私は今朝学校へ行きました。", "私は今朝公園へ行きました。", "char"),
        ("ฉันไปโรงเรียนเมื่อเช้า", "ฉันไปโรงเรียนเมื่อวาน", "char"),
        ("We all went to 北京 by a slow train", "We all went to 北京 by a slow boat", "13a"),
    ],
)
def test_bleu_splits_words_as_the_script_needs(output, reference, tokenizer):
    scores = translation_scores([output], [reference])
    assert 50 < scores["bleu"] < 100
    assert f"|tok:{tokenizer}|" in scores["bleu_signature"]
