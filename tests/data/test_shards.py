"""Shards of tokens, mixtures of corpora, and a BPE of one's own."""

import itertools
import os
import pickle

import numpy as np
import pytest

from sunformer.checkpoints.tokenizers import named_tokenizer
from sunformer.data.batches import Windows
from sunformer.data.dataset import Dataset
from sunformer.data.mixture import Mixture
from sunformer.data.shards import open_shards
from sunformer.errors import UserError
from sunformer.jobs.config_checks import check_config
from sunformer.jobs.prepare import prepare

TOKENS = np.random.default_rng(0).integers(300, size=3000)


def llmc(tokens, dtype="<u2", count=None):
    header = np.zeros(256, "<i4")
    header[:3] = (20240520, 1, 0) if dtype == "<u2" else (20240801, 7, 0)
    header[2] = len(tokens) if count is None else count
    return header.tobytes() + tokens.astype(dtype).tobytes()


@pytest.fixture
def job(small_config):
    def make(**settings):
        config = small_config(**settings)
        if "data__mixture" in settings:
            config.data.path = ""
        check_config(config)
        return prepare(config)

    return make


def test_every_format_is_one_stream(tmp_path):
    parts = np.split(TOKENS, [700, 701, 1500, 2000])
    (tmp_path / "a.bin").write_bytes(parts[0].astype("<u2").tobytes())
    (tmp_path / "b.bin").write_bytes(llmc(parts[1]))
    (tmp_path / "c.bin").write_bytes(llmc(parts[2], "<u4"))
    np.save(tmp_path / "d.npy", parts[3].astype(">i8"))
    np.save(tmp_path / "e.npy", parts[4].astype("u2").reshape(10, 100))
    shards = open_shards(sorted(tmp_path.iterdir()), 300)
    np.testing.assert_array_equal(shards[np.arange(len(shards))], TOKENS)
    for step in range(3):
        got, want = (Windows(x, 9, 400).get_batch(1, step, range(4, 12)) for x in (shards, TOKENS))
        np.testing.assert_equal(got[:4], want[:4])


def test_an_epoch_over_shards_predicts_each_token_once(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(1000))
    windows = Windows(open_shards([tmp_path / "a.npy"], 1000), 4, 9, in_epochs=True)
    steps = int(windows.steps_per_epoch)

    def epoch(number):
        batches = (windows.get_batch(0, number * steps + step) for step in range(steps))
        return np.concatenate([x.targets[x.weights > 0] for x in batches]).tolist()

    assert sorted(epoch(0)) == sorted(epoch(1)) == list(range(1, 1000))
    assert epoch(0) != epoch(1)


def test_a_terabyte_is_not_read(tmp_path, job):
    (path := tmp_path / "big.bin").write_bytes(TOKENS.astype("<u2").tobytes())
    os.truncate(path, 1 << 40)  # sparse, but reading or hashing it would take many minutes
    dataset = job(data__path=str(path), model__vocab_size=300, train__epochs=0.001).dataset
    assert (dataset.train.size, dataset.validation.size) == ((1 << 39) - (1 << 20), 1 << 20)
    assert dataset.train.get_batch(0, 0).inputs.shape == (8, 16)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.bin", llmc(TOKENS)[:-2], "cut short: its header calls for 7,024 bytes"),
        ("a.bin", llmc(TOKENS)[:8], "cut short"),
        ("a.bin", llmc(TOKENS, count=5), "too long"),
        ("a.bin", TOKENS.astype("<u2").tobytes()[:-1], "cut short, within a token"),
        ("a.bin", TOKENS.astype("<i8").tobytes(), "wider than uint16"),
        ("a.bin", b"", "has no tokens"),
        ("a.bin", llmc(np.append(TOKENS, 300)), "token 300 at position 3,000, outside"),
        ("a.npy", b"\x93NUMPY", "cut short"),
        ("a.npy", TOKENS, "cut short"),
        ("a.npy", np.append(TOKENS, [-1, 0]), "token -1"),
        ("a.npy", TOKENS / 2, "must hold integers"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_shard_is_refused_before_the_run(tmp_path, job, name, content, message):
    path = tmp_path / name
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        np.save(path, content)
        os.truncate(path, path.stat().st_size - 8 * (message == "cut short"))
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        job(data__path=str(path), model__vocab_size=300)


def test_a_stray_token_that_the_sample_missed_stops_the_batch_that_has_it(tmp_path):
    tokens = np.ones(1 << 24, "u2")
    tokens[20_000] = 999
    np.save(tmp_path / "a.npy", tokens)
    windows = Windows(open_shards([tmp_path / "a.npy"], 300), 1, 16)
    with pytest.raises(UserError, match="token 999 at position 20,000"):
        windows.at(np.array([19_990]))


def test_nanogpts_folder_needs_no_setting(tmp_path, job):
    (folder := tmp_path / "shakespeare_char").mkdir()
    for name, tokens in (("train.bin", TOKENS % 3), ("val.bin", np.arange(50) % 3)):
        tokens.astype("<u2").tofile(folder / name)
    for name in ("input.txt", "prepare.py", "readme.md"):
        (folder / name).write_text("not the tokens\n")
    with pytest.raises(UserError, match=r"is tokens already; set data\.tokenizer"):
        job(data__path=str(folder))

    (folder / "meta.pkl").write_bytes(pickle.dumps({"itos": dict(enumerate("xyz"))}))
    dataset = job(data__path=str(folder), data__validation_tokens=40).dataset
    assert (dataset.train.size, dataset.validation.size) == (3000, 40)
    assert dataset.tokenizer.decode(dataset.validation.opening(4)) == "xyzx"

    (folder / "meta.pkl").write_bytes(pickle.dumps({"itos": os.getcwd}))
    with pytest.raises(UserError, match=r"it names \w+\.getcwd"):
        job(data__path=str(folder))


def test_a_stray_array_leaves_a_folder_of_text_as_it_is(text_file, job):
    alone = job().dataset.fingerprint
    np.save(text_file.with_name("embeddings.npy"), np.zeros(9))
    assert job(data__path=str(text_file.parent)).dataset.fingerprint == alone


def test_the_data_command_counts_them(tmp_path, command):
    (tmp_path / "a.bin").write_bytes(llmc(TOKENS))
    found = command("data", tmp_path / "a.bin")
    assert (found["shards"], found["tokens"]) == (1, 3000)


@pytest.mark.parametrize("weights", [(0.7, 0.29, 0.01), (1 / 3, 2 / 3, 0.0)])
def test_a_mixture_draws_each_source_within_a_hundredth_of_its_weight(weights):
    parts = tuple(Windows(np.full(50 * n + 9, n), 12, 8) for n in range(3))
    mixture = Mixture(("a", "b", "c"), weights, parts)
    for seed in range(3):
        drawn = np.concatenate([mixture.get_batch(seed, x).targets.ravel() for x in range(2000)])
        np.testing.assert_allclose(np.bincount(drawn, minlength=3) / len(drawn), weights, rtol=0.01)


def test_a_mixture_of_each_kind_gives_every_process_its_rows(tmp_path, text_file, job):
    np.save(tmp_path / "a,b=c.npy", TOKENS % 256)
    (tmp_path / "docs.jsonl").write_text("".join(f'{{"text": "doc {n}"}}\n' for n in range(99)))
    mixture = {text_file: 2, tmp_path / "a,b=c.npy": 1, tmp_path / "docs.jsonl": 1}
    dataset = job(data__mixture=mixture, data__tokenizer="byte").dataset
    assert dataset.train.names == ("text.txt", "a,b=c.npy", "docs.jsonl")
    assert dataset.tokenizer.spelled(dataset.train.parts[2].opening(8)) == "<s>doc 0</s><s>"

    dataset.save(tmp_path / "sent")
    received, whole = Dataset.mapped(tmp_path / "sent", None), dataset.train.get_batch(3, 5)
    shares = [received.train.get_batch(3, 5, x) for x in (range(5), range(5, 10))]
    for field in range(4):
        np.testing.assert_array_equal(np.concatenate([x[field] for x in shares])[:8], whole[field])
    assert not shares[1].weights[3:].any()
    assert [x.size for x in received.validation.parts] == [x.size for x in dataset.validation.parts]


@pytest.mark.parametrize(
    ("mixture", "settings", "message"),
    [
        ("TEXT=1,nowhere.txt=2", {}, "data.mixture='nowhere.txt' does not exist"),
        ("TEXT", {}, "must be NAME=NUMBER"),
        ("TEXT=-1", {}, "no number below 0"),
        ("TEXT=0", {}, "needs a weight above 0"),
        ("TEXT=1, TEXT=2", {}, "twice"),
        ("TEXT=1", {"model__family": "bert"}, "is for a decoder on text"),
    ],
)
def test_a_bad_mixture_is_refused(text_file, job, mixture, settings, message):
    with pytest.raises(UserError, match=message):
        job(data__mixture=mixture.replace("TEXT", str(text_file)), **settings)


def test_a_bpe_has_its_size_and_spells_any_text(text_file):
    text = text_file.read_text()
    tokenizer, again = (named_tokenizer("bpe:300", [text], marked=False) for _ in range(2))
    assert tokenizer.size == 300
    assert tokenizer.to_json() == again.to_json()
    assert len(tokenizer.encode(" times is")) == 2
    other = "Ünseen 語\ttext \U0001f600\n\n  x"
    assert tokenizer.decode(tokenizer.encode(other)) == other
    assert set(named_tokenizer("bpe:300", [text], True).special_ids) == {
        "pad",
        "bos",
        "eos",
        "mask",
    }


@pytest.mark.parametrize("name", ["bpe", "bpe:", "bpe:256", "bpe:4k", "bpe:999999999"])
def test_a_bpe_needs_a_size_before_it_reads(name):
    with pytest.raises(UserError, match="must be bpe:SIZE"):
        named_tokenizer(name, itertools.repeat("endless"), marked=False)
