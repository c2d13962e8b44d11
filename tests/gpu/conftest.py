"""Lowering needs no device, so a description of a card stands in for one."""

import re

import jax
import pytest

from sunformer.ops import cuda


@pytest.fixture
def pretend(monkeypatch):
    """Makes the library choose for a card: by default an H100, with our kernels built."""

    def pretend(capability=(9, 0), is_built=True):
        monkeypatch.setattr(cuda, "gpu", lambda: cuda.Gpu(capability, is_built))

    return pretend


@pytest.fixture
def lower():
    """The text of a function's program for a platform."""

    def lower(function, *arguments, platform="cuda"):
        jitted = function if hasattr(function, "trace") else jax.jit(function)
        return jitted.trace(*arguments).lower(lowering_platforms=(platform,)).as_text()

    return lower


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
