"""The effect of the config's fields that no other test sets."""

import dataclasses
import json
import operator
import re
from pathlib import Path

import jax
import numpy as np
import pytest

from sunformer.config.fields import Config
from sunformer.config.files import FIELDS
from sunformer.jobs.prepare import prepare
from sunformer.ops.backends import matmul_options


@pytest.fixture
def pairs(tmp_path):
    rows = (json.dumps({"prompt": f"q{n:02}", "completion": f"a{n:02}"}) for n in range(40))
    path = tmp_path / "pairs.jsonl"
    path.write_text("\n".join(rows))
    return str(path)


def test_each_field_is_set_by_some_test():
    text = "".join(x.read_text(encoding="utf-8") for x in Path(__file__).parents[1].rglob("*.py"))
    assert [x for x in FIELDS if not re.search(x.replace(".", r"(\.|__)"), text)] == []


def test_the_datas_seed_chooses_the_split_and_the_trainings_does_not(small_config, pairs):
    def held_out(**seeds):
        return set(prepare(small_config(data__path=pairs, **seeds)).dataset.validation.members)

    assert held_out() == held_out(train__seed=1) != held_out(data__seed=1)


@pytest.mark.parametrize(("completion_only", "each"), [(True, 4), (False, 7)])
def test_a_prompt_carries_the_loss_only_if_asked(completion_only, each, small_config, pairs):
    config = small_config(data__path=pairs, data__completion_only=completion_only)
    split = prepare(config).dataset.validation
    predicted = sum(batch.weights.sum() for batch in split.eval_batches(4))
    assert predicted == each * len(split.members)  # three bytes or all six, and the end


def test_the_gate_scale_multiplies_the_experts_output(small_config):
    def output(**scale):
        model_def = prepare(small_config(model__experts=4, **scale)).trainer().model_def
        weights = jax.tree.map(lambda x: jax.numpy.full(x.shape, 0.1, "f"), model_def.shapes)
        return model_def.model(weights).blocks[0].mlp(jax.numpy.ones((1, 2, 16)))[0]

    np.testing.assert_allclose(output(), 4 * output(model__gate_scale=1.0), rtol=1e-5)


def test_the_tiles_reach_the_kernels(small_config):
    tiles = {"kernels__query_tile": 32, "kernels__key_tile": 128, "model__seq_len": 256}
    sizes = {"kernels__product_rows": 48, "kernels__product_depth": 64}
    trainer = prepare(small_config(**tiles, **sizes, kernels__attention_fusion="fine")).trainer()
    assert operator.attrgetter("query_tile", "key_tile")(trainer.attention_plan) == (32, 128)
    kernels = trainer.model_def.model(trainer.model_def.shapes).blocks[0].mlp.out.kernels
    assert kernels != Config().kernels
    assert tuple(matmul_options(kernels)["tiles"]) == (48, 64)


def test_the_options_of_the_block_make_one_family_another(small_config):
    options = {"model__activation": "relu2", "model__rms_norm": True, "model__norm_gain": False}
    options |= {"model__qk_norm": True, "model__embedding_norm": True, "model__gated": False}
    options |= {"model__positions": "rotary", "model__tied_head": False, "model__softcap": 15.0}
    options |= {"model__zero_init": True}
    nanochat = prepare(small_config(model__family="nanochat")).architecture
    described = prepare(small_config(**options)).architecture
    assert described == dataclasses.replace(nanochat, family="gpt2", epsilon=1e-5)

    weights = prepare(small_config(**options, model__rope_base=9.0)).trainer().model_def.fresh(0)
    zeros = {name.rpartition("/")[0] for name, x in weights.items() if not x.any()}
    assert zeros == {"blocks/0/attention/out", "blocks/0/mlp/out", "head/projection"}
    assert len(weights) == 6
