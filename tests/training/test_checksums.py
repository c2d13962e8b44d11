import json

import ml_dtypes
import numpy as np
import pytest

from sunformer.checkpoints.manager import Checkpoint, Checkpoints

INFO = {"val_loss": 1.25, "config": {"rate": 0.001, "labels": ["é", "b"], "seed": None}}


@pytest.fixture
def saved(tmp_path):
    """Two checkpoints. The weights are too large and too random to be stored in Orbax's index."""
    rng, checkpoints = np.random.default_rng(0), Checkpoints(tmp_path)
    weights = rng.normal(size=(32, 32)).astype(np.float32)
    arrays = {"weights/w": weights, "working/w": weights.T.astype(ml_dtypes.bfloat16)}
    arrays["count"] = np.array(7, np.int32)
    for step in (1, 2):
        checkpoints.save(Checkpoint(step, arrays, INFO), keep=2)
    checkpoints.finish(keep=2)
    return checkpoints


def flip(path, bit):
    content = bytearray(path.read_bytes())
    content[bit // 8] ^= 1 << bit % 8
    path.write_bytes(content)


def content(checkpoint):
    return checkpoint.info, {
        name: (x.dtype, x.shape, x.tobytes()) for name, x in checkpoint.arrays.items()
    }


def test_each_flipped_bit_is_found_or_changes_nothing(saved, tmp_path):
    rng, good = np.random.default_rng(1), content(saved.load(2))
    files = sorted(x for x in (tmp_path / "checkpoints/2").rglob("*") if x.is_file())
    bits = np.array([8 * path.stat().st_size for path in files])
    steps = []
    for index in rng.choice(len(files), 100, p=bits / bits.sum()):
        flip(files[index], bit := rng.integers(bits[index]))
        steps.append((loaded := saved.load_first_whole([2, 1])).step)
        assert content(loaded) == good, (files[index], bit)
        flip(files[index], bit)
    assert steps.count(1) > 30


@pytest.mark.parametrize("text", ['"format_version": 7', '"val_loss": 1.25', '"info_checksum'])
def test_damaged_info_is_not_taken_for_another_version_or_loss(saved, tmp_path, text):
    path = tmp_path / "checkpoints/2/info/metadata"
    for bit in range(8):
        place = 8 * (path.read_text().index(text) + len(text) - 1) + bit
        flip(path, place)
        assert (saved.ranked_steps(), saved.load_first_whole([2, 1]).step) == ([1], 1)
        flip(path, place)


def test_a_later_version_is_refused_and_not_set_aside(saved, tmp_path):
    (tmp_path / "checkpoints/2/info/metadata").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(ValueError, match="needs a newer sunformer"):
        saved.load_newest()
    assert saved.steps() == [1, 2]
