"""A hub model's weights, read a region at a time."""

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from sunformer.config.fields import ModelConfig
from sunformer.models.families import FAMILIES, from_scratch
from sunformer.models.hub.model import StoredTensor, TensorFiles
from sunformer.models.hub.weights import read_weights, weight_shapes, write_weights
from sunformer.parallel.regions import Region


@pytest.mark.parametrize("family", FAMILIES)
def test_a_region_is_that_of_the_whole_weight_and_less_is_read(family, tmp_path, monkeypatch):
    vocab_size = 1 if FAMILIES[family].reads_images else 13
    bias = family == "gpt2"  # which its files always have
    a = from_scratch(ModelConfig(1, 24, 3, None, 8, vocab_size, bias, family=family))
    rng = np.random.default_rng(0)
    weights = {
        k: rng.normal(size=x).astype(ml_dtypes.bfloat16) for k, x in weight_shapes(a).items()
    }
    save_file(write_weights(a, weights, ""), path := tmp_path / "model.safetensors")
    lazy = read_weights(a, TensorFiles(a, [path]).unread(), a)
    assert lazy.keys() == weights.keys()
    for name, whole in weights.items():
        for region in (Region.whole(whole.shape).part(n, 5) for n in range(5)):
            want = region.cut(whole.astype(np.float32))
            np.testing.assert_array_equal(lazy[name].read(region), want, err_msg=name)

    sizes, read = [], StoredTensor.__getitem__

    def counted(tensor, box):
        sizes.append((x := read(tensor, box)).size)
        return x

    monkeypatch.setattr(StoredTensor, "__getitem__", counted)
    kernel = lazy["blocks/0/attention/out/kernel"]
    kernel.read(Region.whole(kernel.shape).part(1, 4))
    assert sum(sizes) == kernel.size // 4
