import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sunformer.data.dataset import DataConfig, consecutive_windows, load_dataset, random_windows
from sunformer.data.tokenizers import fit_tokenizer, tokenizer_from_json
from sunformer.errors import UserError


@given(st.sampled_from(["byte", "char"]), st.text(min_size=1))
def test_tokenizers_lose_nothing(kind, text):
    tokenizer = tokenizer_from_json(fit_tokenizer(kind, text).to_json())
    tokens = tokenizer.encode(text)
    assert tokens.max() < tokenizer.size
    assert tokenizer.decode(tokens.tolist()) == text


def test_an_unknown_character_is_named():
    with pytest.raises(UserError, match="'cé'"):
        fit_tokenizer("char", "ab").encode("abcé")


@given(st.integers(2, 200), st.integers(1, 4), st.integers(1, 20))
def test_validation_predicts_every_token_once(count, rows, seq_len):
    batches = list(consecutive_windows(np.arange(count), rows, seq_len))
    inputs, targets, weights, _ = (np.concatenate(x) for x in zip(*batches, strict=True))
    np.testing.assert_array_equal(targets[weights == 1], np.arange(1, count))
    np.testing.assert_array_equal(inputs[weights == 1], np.arange(count - 1))


def test_training_windows_reach_both_ends_and_depend_on_seed_and_step():
    batch = random_windows(np.arange(10), 64, 8, seed=0, step=0)
    np.testing.assert_array_equal(batch.targets, batch.inputs + 1)
    assert (batch.inputs.min(), batch.targets.max()) == (0, 9)
    for seed, step in ((0, 0), (0, 1), (1, 0)):
        other = random_windows(np.arange(10), 64, 8, seed, step)
        assert np.array_equal(other.inputs, batch.inputs) == (seed == step == 0)


def test_a_text_shorter_than_a_window_is_refused(text_file):
    with pytest.raises(UserError, match=r"too short.*needs 100001"):
        load_dataset(DataConfig(str(text_file)), 100_000)


def test_a_validation_path_adds_to_the_alphabet(text_file, tmp_path):
    (tmp_path / "held.txt").write_text("ü?", encoding="utf-8")
    data = load_dataset(DataConfig(str(text_file), str(tmp_path / "held.txt"), tokenizer="char"), 8)
    assert data.tokenizer.decode(data.validation) == "ü?"
    assert len(data.train) == len(text_file.read_text())


@pytest.mark.usefixtures("shakespeare")
def test_tiny_shakespeare_splits_as_in_nanogpt():
    data = load_dataset(DataConfig("corpus:tinyshakespeare", tokenizer="char"), 64)
    assert (data.tokenizer.size, len(data.train), len(data.validation)) == (65, 1_003_854, 111_540)
