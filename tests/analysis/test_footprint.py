import types

import pytest

from sunformer.analysis.footprint import check_fit
from sunformer.errors import UserError
from sunformer.jobs.resolve import prepare
from sunformer.training import memory


def test_only_a_run_that_the_compiler_finds_too_large_is_refused(small_config, monkeypatch):
    trainer = (job := prepare(small_config(train__batch_size=64))).trainer()
    inputs = trainer.step_inputs(job.dataset.train, 0)
    compiled = trainer.step.lower(trainer.state_shapes(), *inputs).compile()
    sizes = compiled.memory_analysis()
    limit = sizes.argument_size_in_bytes + sizes.temp_size_in_bytes
    monkeypatch.setattr(memory, "available_memory_bytes", lambda: limit)
    check_fit(trainer, job.dataset)
    memory.check_compiled(trainer, compiled)
    limit -= 1
    with pytest.raises(UserError, match=r"raise train\.micro_batches"):
        memory.check_compiled(trainer, compiled)


def test_on_an_accelerator_the_step_must_fit_there_and_a_checkpoint_on_the_host(monkeypatch):
    card = types.SimpleNamespace(device_kind="card", memory_stats=lambda: {"bytes_limit": 60e9})
    trainer = types.SimpleNamespace(
        mesh=types.SimpleNamespace(local_devices=[card] * 8),
        shapes=[types.SimpleNamespace(size=10**9)],
    )
    monkeypatch.setattr(memory.jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(memory, "available_memory_bytes", lambda: 16e9)
    memory.check(trainer, 14e9, 40e9)
    with pytest.raises(UserError, match=r"about 64.0 GB .* each card .* has 60.0 GB"):
        memory.check(trainer, 14e9, 50e9)
    monkeypatch.setattr(memory, "available_memory_bytes", lambda: 8e9)
    with pytest.raises(UserError, match=r"a checkpoint needs about 12.0 GB"):
        memory.check(trainer, 14e9, 40e9)
