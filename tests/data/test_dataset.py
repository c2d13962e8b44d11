import errno
import json

import jax
import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from sunformer.checkpoints.tokenizers import named_tokenizer
from sunformer.config.files import load_config
from sunformer.data import cache, streams
from sunformer.data.batches import Windows
from sunformer.data.dataset import Dataset, hold_out
from sunformer.data.readers import Notes
from sunformer.data.tokenizers import HubTokenizer, tokenizer_from_json
from sunformer.errors import UserError
from sunformer.jobs.prepare import prepare


@given(st.sampled_from(["byte", "char"]), st.text(min_size=1), st.booleans())
def test_tokenizers_lose_nothing_and_keep_their_ids_when_exported(kind, text, marked):
    tokenizer = tokenizer_from_json(named_tokenizer(kind, [text], marked).to_json())
    tokens = tokenizer.encode(text).tolist()
    assert max(tokens) < tokenizer.size
    assert tokenizer.decode(tokens) == text
    exported = HubTokenizer(tokenizer.files())
    assert (exported.encode(text).tolist(), exported.decode(tokens)) == (tokens, text)
    assert (exported.special_ids, exported.prefix) == (tokenizer.special_ids, tokenizer.prefix)


def test_an_unknown_character_is_named():
    with pytest.raises(UserError, match="'cé'"):
        named_tokenizer("char", ["ab"], False).encode("abcé")


@pytest.mark.parametrize("kind", ["ByteLevelBPETokenizer", "SentencePieceBPETokenizer"])
@pytest.mark.skipif(
    not hasattr(tokenizers, "BertWordPieceTokenizer"), reason="its fixture needs tokenizers 0.x"
)
def test_text_in_pieces_gives_the_tokens_of_the_whole(kind, text_file, monkeypatch):
    text, trained = text_file.read_text().replace("7 ", "7  \n\n é"), getattr(tokenizers, kind)()
    trained.train_from_iterator([text], 400, show_progress=False)
    tokenizer = HubTokenizer({"tokenizer.json": trained.to_str()})
    monkeypatch.setattr(streams, "_PIECE", 23)
    parts = list(streams.stream_tokens([text[:999], text[999:]], tokenizer, Notes()))
    assert len(parts) > 100
    assert np.concatenate(parts).tolist() == trained.encode(text).ids


@given(st.integers(2, 200), st.integers(1, 4), st.integers(1, 20))
def test_validation_predicts_every_token_once(count, rows, seq_len):
    batches = list(Windows(np.arange(count), rows, seq_len).eval_batches(rows))
    inputs, targets, weights = (np.concatenate([x[part] for x in batches]) for part in range(3))
    np.testing.assert_array_equal(targets[weights == 1], np.arange(1, count))
    np.testing.assert_array_equal(inputs[weights == 1], np.arange(count - 1))


def test_training_windows_reach_both_ends_and_depend_on_seed_and_step():
    batch = Windows(np.arange(10), 64, 8).get_batch(seed=0, step=0)
    np.testing.assert_array_equal(batch.targets, batch.inputs + 1)
    assert (batch.inputs.min(), batch.targets.max()) == (0, 9)
    for seed, step in ((0, 0), (0, 1), (1, 0)):
        other = Windows(np.arange(10), 64, 8).get_batch(seed, step)
        assert np.array_equal(other.inputs, batch.inputs) == (seed == step == 0)


def test_a_text_shorter_than_a_window_is_refused(small_config):
    with pytest.raises(UserError, match=r"too short.*needs 100001"):
        prepare(small_config(model__seq_len=100_000))


def test_a_validation_path_adds_to_the_alphabet(small_config, text_file, tmp_path):
    (held := tmp_path / "held.txt").write_text("ü?", encoding="utf-8")
    data = prepare(small_config(data__validation_path=str(held), data__tokenizer="char")).dataset
    assert data.tokenizer.decode(data.validation.tokens) == "ü?"
    assert len(data.train.tokens) == len(text_file.read_text())


@pytest.mark.usefixtures("shakespeare")
def test_tiny_shakespeare_splits_as_in_nanogpt():
    data = prepare(load_config("shakespeare_char")).dataset
    sizes = data.tokenizer.size, data.train.size, data.validation.size
    assert sizes == (65, 1_003_854, 111_540)


def test_the_cache_is_used_until_the_source_changes(small_config, text_file, monkeypatch):
    first = prepare(small_config()).dataset
    with monkeypatch.context() as patch:
        patch.setattr(cache, "_write", None)
        assert prepare(small_config()).dataset.fingerprint == first.fingerprint
    text_file.write_text(text_file.read_text().upper())
    assert bytes(prepare(small_config()).dataset.train.tokens[:7]) == b"0 TIMES"


def test_each_corpus_of_a_folder_has_its_share_of_validation(small_config, tmp_path):
    (folder := tmp_path / "corpora").mkdir()
    (folder / "a.txt").write_text("a" * 2850 + "b" * 149 + "\n")
    (folder / "b.txt").write_text("c" * 950 + "d" * 50)
    data = prepare(small_config(data__path=str(folder))).dataset
    data.save(tmp_path / "saved")
    for dataset in (data, Dataset.mapped(tmp_path / "saved", None)):
        train, validation = (
            bytes(
                np.concatenate([x.targets[x.weights == 1] for x in split.eval_batches(4)]).tolist()
            )
            for split in (dataset.train, dataset.validation)
        )
        assert train == b"a" * 2849 + b"c" * 950
        assert validation == b"b" * 148 + b"\n" + b"d" * 50


def test_an_entry_that_another_run_has_just_stored_is_kept(small_config, monkeypatch):
    load, stored = cache._load, []

    def miss_while_another_stores(folder, tokenizer):
        missed = load(folder, tokenizer)
        monkeypatch.setattr(cache, "_load", load)
        prepare(small_config())
        stored.append(folder / "in use")
        stored[0].touch()
        return missed

    monkeypatch.setattr(cache, "_load", miss_while_another_stores)
    prepare(small_config())
    assert stored[0].exists()


def test_the_cache_of_tokens_is_bounded(small_config, text_file, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "MOST_BYTES", 60_000, raising=False)
    monkeypatch.setattr(cache, "_IN_USE_SECONDS", -1, raising=False)
    for number in range(8):
        (path := tmp_path / f"{number}.txt").write_text(text_file.read_text() * 2)
        prepare(small_config(data__path=str(path)))
    sizes = [x.stat().st_size for x in (tmp_path / "cache").rglob("tokens") if x.is_file()]
    assert 0 < sum(sizes) < 60_000


def test_a_full_cache_costs_only_time(small_config, tmp_path, monkeypatch):
    want, write = prepare(small_config()).dataset.fingerprint, cache._write

    def write_until_full(folder, *rest):
        if folder.is_relative_to(tmp_path / "cache"):
            raise OSError(errno.ENOSPC, "No space left on device")
        write(folder, *rest)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_write", write_until_full)
    assert prepare(small_config()).dataset.fingerprint == want


@pytest.fixture
def records(small_config, tmp_path):
    """Prepares a job on rows of JSON."""

    def make(rows, **changes):
        (path := tmp_path / "rows.jsonl").write_text("".join(json.dumps(x) + "\n" for x in rows))
        return prepare(small_config(data__path=str(path), **changes))

    return make


def unpacked(dataset, pick):
    """`pick(row, own)` for each example of both splits, where `own` says which places are its."""
    found = []
    for split in (dataset.train, dataset.validation):
        for batch in split.eval_batches(3):
            for at, segments in enumerate(batch.packing.segments):
                row = jax.tree.map(lambda x, at=at: x[at], batch)
                found += [pick(row, number) for number in range(1, segments.max() + 1)]
    return sorted(found)


PAIRS = [{"prompt": f"{n}+{n}=", "completion": str(2 * n)} for n in range(0, 3000, 37)]


def test_only_completions_and_their_ends_are_predicted(records):
    data = records(PAIRS, model__seq_len=40).dataset

    def pick(row, number):
        own = row.packing.segments == number
        scored = row.targets[own & (row.weights == 1)]
        assert scored[-1] == data.tokenizer.special_ids["eos"]
        return data.tokenizer.decode(row.inputs[own]), data.tokenizer.decode(scored)

    assert unpacked(data, pick) == sorted(
        (x["prompt"] + x["completion"], x["completion"]) for x in PAIRS
    )


def test_sources_stay_with_their_targets(records):
    data = records(PAIRS, model__family="t5").dataset

    def pick(row, number):
        own, packing = row.packing.segments == number, row.packing
        assert row.inputs[own].tolist() == [
            data.tokenizer.special_ids["pad"],
            *row.targets[own][:-1],
        ]
        source = packing.source[packing.source_segments == number]
        return data.tokenizer.decode(source), data.tokenizer.decode(row.targets[own])

    assert unpacked(data, pick) == sorted((x["prompt"], x["completion"]) for x in PAIRS)


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_a_steps_tokens_are_counted_without_padding(records, family):
    split = records(PAIRS, model__family=family, model__seq_len=40).dataset.train
    for step in range(int(split.steps_per_epoch) + 2):
        packing = split.get_batch(3, step).packing
        segments = [x for x in (packing.segments, packing.source_segments) if x is not None]
        assert split.tokens_in(3, step) == sum(map(np.count_nonzero, segments))


@pytest.mark.parametrize("in_epochs", [False, True])
def test_the_tokens_of_windows_are_counted_without_padding(in_epochs):
    split = Windows(np.arange(100), 4, 8, in_epochs)
    for step in range(6):
        assert split.tokens_in(3, step) == split.get_batch(3, step).weights.sum()


def test_an_epoch_has_each_example_once_and_processes_share_a_batch(records, tmp_path):
    job = records(
        [{"text": str(n) * (n % 5 + 1), "label": n} for n in range(200)],
        model__family="bert",
        model__seq_len=64,
    )
    job.dataset.save(tmp_path / "saved")
    split = Dataset.mapped(tmp_path / "saved", lambda _: job.dataset.train.collator).train
    batches = [split.get_batch(1, step) for step in range(int(split.steps_per_epoch))]
    labels = np.concatenate([x.targets[x.weights == 1] for x in batches])
    assert len(set(labels)) == len(labels) > 170
    assert 6 < len(labels) / len(batches) < 10  # train.batch_size is 8
    assert np.mean([x.packing.segments > 0 for x in batches]) > 0.85
    shares = [split.get_batch(1, 0, range(n, n + 1)) for n in range(split.rows + 1)]
    np.testing.assert_array_equal(
        np.concatenate([x.inputs for x in shares[:-1]]), batches[0].inputs
    )
    assert not shares[-1].weights.any()


def test_a_classifier_ignores_targets_and_keeps_its_batch_size_beside_long_texts(records):
    rows = [
        {"text": f"{n}" * (1 + 99 * (n < 2)), "label": n % 3, "target": "x" * (n % 3)}
        for n in range(300)
    ]
    job = records(rows, model__family="bert", model__seq_len=128)
    assert job.architecture.labels == ("0", "1", "2")
    assert job.dataset.train.steps_per_epoch == pytest.approx(285 / 8, rel=0.1)


def test_masking_hides_its_share_and_no_special_token(small_config):
    data = prepare(small_config(model__family="bert", model__seq_len=64)).dataset
    batches = [data.train.get_batch(0, step) for step in range(60)]
    inputs, targets, weights, _, packing = jax.tree.map(lambda *x: np.concatenate(x), *batches)
    shown = np.take_along_axis(inputs, packing.gather_positions, 1)[weights == 1]
    assert weights.sum() / (packing.segments > 0).sum() == pytest.approx(0.14, abs=0.015)
    assert (shown == data.tokenizer.special_ids["mask"]).mean() == pytest.approx(0.8, abs=0.04)
    assert (shown == targets[weights == 1]).mean() == pytest.approx(0.1, abs=0.03)
    assert targets.max() < 256


def test_long_records_are_split_without_loss_and_counted(records, caplog):
    texts = ["abcdefghij" * 5, "short", "x" * 17]
    data = records([{"text": x} for x in [*texts, " "]]).dataset
    parts = unpacked(
        data, lambda row, n: data.tokenizer.decode(row.targets[row.packing.segments == n])
    )
    assert sorted("".join(parts)) == sorted("".join(texts))
    assert "2 records were split" in caplog.text
    assert "1 records with an empty text" in caplog.text


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(0, 99)), min_size=30, max_size=60))
def test_pairs_that_share_a_sentence_stay_on_one_side(pairs):
    pairs += [(100 + n, 100 + n // 3) for n in range(1500)]
    index = np.ones(len(pairs), cache.INDEX)
    index["text_key"], index["target_key"] = np.transpose(pairs)
    held = hold_out(index, 0.3, np.random.default_rng(0))
    assert 0 < held.sum() < len(pairs)
    for key in ("text_key", "target_key"):
        assert not set(index[key][held]) & set(index[key][~held])


def test_a_chat_is_scored_on_the_assistants_turns(records, tmp_path):
    template = (
        "{% for m in messages %}[{{ m.role }}]{% generation %}{{ m.content }}{% endgeneration %};"
        "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
    )
    (folder := tmp_path / "tokenizer").mkdir()
    for name, text in (
        named_tokenizer("byte", [], True).files() | {"chat_template.jinja": template}
    ).items():
        (folder / name).write_text(text, encoding="utf-8")
    chats = [
        {"messages": [{"role": x, "content": f"{x[0]}{n}é"} for x in ("user", "assistant") * 2]}
        for n in range(2)
    ]
    data = records(chats, data__tokenizer=str(folder), model__seq_len=99).dataset
    said = unpacked(data, lambda row, _: data.tokenizer.decode(row.targets[row.weights == 1]))
    assert said == ["a0é;a0é;", "a1é;a1é;"]
    with pytest.raises(UserError, match="line 1: the tokenizer has no chat template"):
        records(chats)
