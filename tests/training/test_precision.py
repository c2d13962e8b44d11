import json

import chex
import optax
import pytest

from sunformer import Policy
from sunformer.checkpoints.manager import Checkpoints
from sunformer.checkpoints.workdir import read_metrics
from sunformer.cli import calibrate
from sunformer.errors import UserError
from sunformer.jobs.train import train
from sunformer.training.trainer import make_trainer
from tests.training.test_step import loss_and_gradients


def gradient(small_config, **changes):
    trainer = make_trainer(small_config(model__vocab_size=256, model__bias=True, **changes))
    return loss_and_gradients(trainer)[1]


@pytest.mark.parametrize("remat", [False, True])
def test_in_float32_scaling_changes_no_bit(small_config, remat):
    settings = {"model__remat": remat, "model__layers": 2, "model__dropout": 0.1}
    modes = (gradient(small_config, precision__loss_scale=x, **settings) for x in ("none", "layer"))
    chex.assert_trees_all_equal(*modes)


@pytest.mark.parametrize(("policy", "epsilon"), [("bfloat16", 2**-8), ("pure_float16", 2**-11)])
def test_narrow_gradients_are_off_by_rounding(small_config, policy, epsilon):
    want, got = gradient(small_config), gradient(small_config, precision__policy=policy)
    error = optax.tree.norm(optax.tree.sub(got, want)) / optax.tree.norm(want)
    assert epsilon / 20 < error < 4 * epsilon


@pytest.mark.parametrize(
    ("policy", "mode"), [("bfloat16", "none"), ("float16", "layer"), ("pure_float16", "global")]
)
def test_auto_picks_what_the_policy_needs(small_config, policy, mode):
    trainer = make_trainer(small_config(model__vocab_size=256, precision__policy=policy))
    assert trainer.optimizer.scaling.mode == mode


@pytest.mark.slow
def test_a_forward_overflow_is_named_and_calibration_cures_it(
    small_config, text_file, tmp_path, capsys
):
    workdir, policy = tmp_path / "run", tmp_path / "policy.json"
    train(small_config(train__steps=2), workdir)
    checkpoints = Checkpoints(workdir)
    saved = checkpoints.load(2)
    saved.arrays["weights/blocks/0/mlp/hidden/kernel"] *= 1e3
    saved.arrays["weights/blocks/0/mlp/out/kernel"] *= 1e5
    checkpoints.save(
        saved._replace(step=3, info=saved.info | {"validation": {"val_loss": 0.0}}), keep=1
    )
    checkpoints.finish(keep=1)

    with pytest.raises(UserError, match=r'in blocks/0/mlp/out: .*"blocks/0/mlp/out": \{"compute"'):
        train(small_config(train__steps=40, precision__policy="float16"), workdir)

    calibrate.run([f"--model={workdir}", f"--data={text_file}", f"--out={policy}"])
    output = capsys.readouterr()
    assert json.loads(output.out)["promoted"] == ["blocks/0/mlp/out"]
    assert "output up to 2^" in output.err
    assert Policy.load(policy).format("blocks/0/mlp/hidden").compute == "float16"

    summary = train(small_config(train__steps=40, precision__policy=str(policy)), workdir)
    assert (summary["skipped_steps"], summary["loss_scale"]) == (0, "layer")
    assert read_metrics(workdir)[-1].keys() >= {"scale", "overflows", "flushed"}
    assert Policy.load(workdir / "policy.json") == Policy.load(policy)
