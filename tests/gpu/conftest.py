"""Lowering needs no device, so a description of a card stands in for one."""

import re

import jax
import pytest

from sunformer.batch import Packing
from sunformer.checks.training import packed_batch
from sunformer.ops import cuda
from sunformer.ops.attention.plan import recording


@pytest.fixture
def pretend(monkeypatch):
    """Makes the library choose for a card: by default an H100, with our kernels built."""

    def pretend(capability=(9, 0), is_built=True):
        monkeypatch.setattr(cuda, "gpu", lambda: cuda.Gpu(capability, is_built, "a card"))

    return pretend


@pytest.fixture
def lower():
    """The text of a function's program for a platform."""

    def lower(function, *arguments, platform="cuda"):
        jitted = function if hasattr(function, "trace") else jax.jit(function)
        return jitted.trace(*arguments).lower(lowering_platforms=(platform,)).as_text()

    return lower


@pytest.fixture
def step(lower):
    """The text of a trainer's step. `step.reported` is then the back ends of its attention."""

    def step(trainer, packed=True, platform="cuda"):
        batch = packed_batch(trainer)
        batch = batch if packed else batch._replace(packing=Packing())
        inputs = trainer.state_shapes(), batch, trainer.loader.stop_flags(False)
        with recording(plans := []):
            text = lower(trainer.step, *inputs, platform=platform)
        step.reported = {plan.backend for plan in plans}
        return text

    return step


@pytest.fixture
def kernels_in():
    """The kernels that a program calls, with cuDNN's as "cudnn" and "cudnn backward"."""

    def kernels_in(text):
        names = re.findall(r'custom_call @"?((?:Sunformer|__cudnn)[\w$]*)', text)
        return {
            name.removeprefix("Sunformer")
            if name[0] == "S"
            else "cudnn" + " backward" * ("Backward" in name)
            for name in names
        }

    return kernels_in
