import types

import pytest

from sunformer.analysis.footprint import check_fit
from sunformer.errors import UserError
from sunformer.jobs.prepare import prepare
from sunformer.training import memory
from sunformer.training.trainer import make_trainer


def test_only_a_run_that_the_compiler_finds_too_large_is_refused(small_config, monkeypatch):
    trainer = (job := prepare(small_config(train__batch_size=64))).trainer()
    inputs = trainer.inputs(job.dataset.train, 0)
    compiled = trainer.step.lower(trainer.state_shapes(), *inputs).compile()
    sizes = compiled.memory_analysis()
    limit = sizes.argument_size_in_bytes + sizes.temp_size_in_bytes
    limit += sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    monkeypatch.setattr(memory, "available_memory_bytes", lambda: limit)
    check_fit(trainer, job.dataset)
    memory.check_compiled(trainer, compiled)
    limit -= 1
    with pytest.raises(UserError, match=r"raise train\.micro_batches"):
        memory.check_compiled(trainer, compiled)


def test_the_expert_axis_counts_every_devices_tokens(small_config, monkeypatch):
    config = small_config(model__experts=4, mesh__data=1, mesh__expert=4, train__batch_size=256)
    trainer, temporaries = (job := prepare(config)).trainer(), []
    monkeypatch.setattr(memory, "check", lambda _, __, size, *___: temporaries.append(size))
    check_fit(trainer, job.dataset)
    inputs = trainer.inputs(job.dataset.train, 0)
    memory.check_compiled(trainer, trainer.step.lower(trainer.state_shapes(), *inputs).compile())
    assert temporaries[0] == pytest.approx(temporaries[1], rel=0.3)


def test_on_an_accelerator_the_step_must_fit_there_and_a_checkpoint_on_the_host(
    small_config, monkeypatch
):
    card = types.SimpleNamespace(device_kind="card", memory_stats=lambda: {"bytes_limit": 60e9})
    trainer = make_trainer(small_config(model__vocab_size=10**9 // 16))  # a billion parameters
    trainer.sharding.mesh = types.SimpleNamespace(local_devices=[card] * 8)
    monkeypatch.setattr(memory.jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(memory, "available_memory_bytes", lambda: 16e9)
    memory.check(trainer, 14e9, 40e9)
    with pytest.raises(UserError, match=r"about 64.0 GB .* each card .* has 60.0 GB"):
        memory.check(trainer, 14e9, 50e9)
    monkeypatch.setattr(memory, "available_memory_bytes", lambda: 8e9)
    with pytest.raises(UserError, match=r"a checkpoint needs about 12.0 GB"):
        memory.check(trainer, 14e9, 40e9)
