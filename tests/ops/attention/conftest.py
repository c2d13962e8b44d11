import functools

import pytest

import sunformer
from sunformer.ops import native
from sunformer.ops.attention import native as on_native
from sunformer.ops.attention import xla

FUSED = ["xla-coarse", "xla-fine", "native-coarse", "native-fine"]
SLOW = [
    pytest.param(x, marks=pytest.mark.slow) for x in ("xla-none", "xla-coarse", "native-coarse")
]
FORCED = [
    f"native-{fusion}-{isa}" for isa in native.INSTRUCTION_SETS for fusion in ("coarse", "fine")
]


@pytest.fixture
def small_tiles(monkeypatch):
    """At a head size of 16, tiles of 64 keys, and a switch from coarse to fine above them."""
    monkeypatch.setattr(on_native, "fast_memory_bytes", lambda: 80_000)
    monkeypatch.setattr(xla, "_FAST_MEMORY", 80_000)
    monkeypatch.setattr(xla, "_COARSE_QUERIES", 32)


@pytest.fixture
def bind(use, small_tiles):
    def bind(name):
        backend, fusion, *isa = name.split("-")
        use("-".join([backend, *isa]))
        return functools.partial(sunformer.attention, backend=backend, fusion=fusion)

    return bind


@pytest.fixture(params=["xla-none", *FUSED])
def attend(request, bind):
    """Every back end and fusion."""
    return bind(request.param)


@pytest.fixture(params=["xla-none", "xla-coarse", "xla-fine", *FORCED])
def attend_each_isa(request, bind):
    """The same, with the native ones on every instruction set."""
    return bind(request.param)


@pytest.fixture(params=["xla-fine", "native-fine", *SLOW])
def attend_any_fusion(request, bind):
    """`attend`, for what the fusions share: `make test` runs one fusion of each back end."""
    return bind(request.param)


@pytest.fixture(params=["xla-fine", "native-fine"])
def attend_each_backend(request, bind):
    return bind(request.param)
