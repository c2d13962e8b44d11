"""Steps that send while they compute, and runs whose messages are narrow."""

import json
import re

import jax
import numpy as np
import pytest

from experiments.traffic import compiled_optimizer
from sunformer import Format
from sunformer.checkpoints.arrays import weights_in
from sunformer.checkpoints.manager import Checkpoints
from sunformer.errors import UserError
from sunformer.jobs import routing
from sunformer.jobs.prepare import prepare
from sunformer.jobs.train import train
from sunformer.parallel.route import Route
from sunformer.training import snapshot
from sunformer.training.loop import Loop
from sunformer.training.trainer import make_trainer

RING = {"mesh__data": 3, "optimizer__collective": "ring", "optimizer__bucket_bytes": 8000}
INT8 = {"optimizer__transport": "int8", "optimizer__weight_transport": "int8"}


def arrays_after(config, *runs):
    """Each run is a list of the steps at which it is stored and restored."""
    trainer = (job := prepare(config)).trainer()
    loop = Loop(trainer, job.dataset, None)
    for ends in runs:
        loop.state, loop.step = trainer.init(), 0
        for end in ends:
            list(loop.run_until(end))
            arrays = snapshot.to_arrays(trainer, loop.state)
            loop.state = snapshot.from_arrays(trainer, arrays)
        yield arrays


@pytest.mark.parametrize(
    "changes",
    [
        INT8,
        pytest.param(
            {"precision__policy": "float16", "train__micro_batches": 2}, marks=pytest.mark.slow
        ),
        pytest.param(
            {"optimizer__name": "muon", "optimizer__collective": "xla"}, marks=pytest.mark.slow
        ),
    ],
)
def test_overlap_changes_only_rounding_and_a_resume_no_bit(small_config, changes):
    (in_turn,) = arrays_after(small_config(**RING | changes), [4])
    overlapped = small_config(**RING | changes, optimizer__overlap=True)
    unbroken, resumed = arrays_after(overlapped, [4], [2, 4])
    np.testing.assert_equal(resumed, unbroken)
    for name, x in weights_in(in_turn).items():  # which moved by 1e-2
        np.testing.assert_allclose(unbroken[f"weights/{name}"], x, atol=1e-5, err_msg=name)


def test_each_transfer_is_one_collective_and_runs_beside_the_compute(small_config):
    """In a larger program XLA may block a thread of its pool, and two channels could hang."""
    trainer = (
        job := prepare(small_config(**RING, model__layers=3, optimizer__overlap=True))
    ).trainer()
    schedule = trainer.step.lower(trainer.state_shapes(), *trainer.inputs(job.dataset.train, 0))
    kinds = ""
    for launch in schedule.plan.launches:
        text = schedule.programs[launch.program].as_text()
        operations = re.findall(r"= \"?stablehlo\.(\w+)", text)
        if "collective_permute" in operations:
            assert set(operations) <= {
                "collective_permute",
                "reshape",
                "broadcast_in_dim",
                "transpose",
            }
            kinds += "m" if launch.is_mirrored else "p"
        elif "SunformerMultiply" in text:
            assert launch.channel is None
            kinds += "c"
    assert re.fullmatch("(pp|mm)+c{3,}((pp|mm)+c+){3,}(pp|mm)+", kinds), kinds
    assert len(schedule.programs) < 0.7 * len(schedule.plan.launches)  # like stages share one


def test_a_pause_compiles_nothing(small_config, caplog):
    trainer = (job := prepare(small_config(**RING, optimizer__overlap=True))).trainer()
    (loop := Loop(trainer, job.dataset, trainer.init())).compiled()
    with jax.log_compiles():
        list(loop.run_until(1))
    assert "Compiling" not in caplog.text


@pytest.mark.slow
def test_a_resumed_run_keeps_the_levels_of_its_ring(small_config, tmp_path, monkeypatch):
    def groups(**changes):
        train(config := small_config(**changes), tmp_path / "run")
        return Checkpoints(tmp_path / "run").load(config.train.steps).info.get("groups")

    with monkeypatch.context() as patch:
        patch.setattr(routing, "choose", lambda *_: (Route(chips=2), {}))
        assert groups(mesh__data=4, train__steps=1) == [4, 2]
    assert groups(mesh__data=4, train__steps=2) == [4, 2]
    assert groups(mesh__data=3, train__steps=3) is None


def test_a_policy_gives_a_layer_its_own_transport(small_config, tmp_path):
    def sent(**changes):
        config = small_config(**RING, model__width=128, model__vocab_size=1536, **changes)
        return compiled_optimizer(make_trainer(config)).ring_bytes

    rules = {"format_version": 1, "rules": {"token_embedding": {"transport": "bfloat16"}}}
    (path := tmp_path / "policy.json").write_text(json.dumps(rules))
    assert sent() - sent(precision__policy=str(path)) == 2 * 1536 * 128 * 2 / 3
    assert Format(transport="int8") == Format()  # so its layer keeps float32's fusions


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optimizer__overlap": True, "mesh__fsdp": True}, "overlap cannot go with mesh.fsdp"),
        ({"optimizer__overlap": True, "mesh__tensor": 2}, "overlap cannot go with mesh.tensor"),
        (INT8 | {"mesh__fsdp": True}, "they gather none"),
    ],
)
def test_what_cannot_go_together_is_refused(small_config, changes, message):
    with pytest.raises(UserError, match=message):
        make_trainer(small_config(**RING | changes, model__vocab_size=256))
