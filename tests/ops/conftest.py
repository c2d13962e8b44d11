import pytest

from sunformer.ops import native


@pytest.fixture
def use(monkeypatch):
    """From "xla", "native" or "native-ISA" to a back end's name, with that ISA forced."""

    def use(name):
        backend, *isa = name.split("-")
        if backend == "native" and not native.library():
            pytest.skip(native.NOT_BUILT)
        if isa:
            if isa[0] not in native.supported_instruction_sets():
                pytest.skip(f"this processor has no {isa[0]}")
            monkeypatch.setenv("SUNFORMER_ISA", isa[0])
        return backend

    return use


@pytest.fixture(params=["xla", "native"])
def backend(request, use):
    return use(request.param)


@pytest.fixture(params=["xla", *(f"native-{isa}" for isa in native.INSTRUCTION_SETS)])
def each_isa(request, use):
    return use(request.param)
