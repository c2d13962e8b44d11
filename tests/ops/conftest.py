import collections
from pathlib import Path

import pytest

from sunformer.ops import native


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "sampled: a grid of which `make test` runs each value, but not each combination"
    )


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the marks
def pytest_collection_modifyitems(items):
    """Marks as slow the middle instruction sets, and the redundant cases of `sampled` grids."""
    best = set(native.supported_instruction_sets()[:1])
    grids = collections.defaultdict(list)
    for item in items:
        if not (item.path.is_relative_to(Path(__file__).parent) and hasattr(item, "callspec")):
            continue
        if _instruction_sets(item) - best - {"baseline"}:
            item.add_marker(pytest.mark.slow)
        elif item.get_closest_marker("sampled"):
            grids[item.function].append(item)
    for grid in grids.values():
        for item in _redundant(grid, always=[x for x in grid if _instruction_sets(x) & best]):
            item.add_marker(pytest.mark.slow)


def _instruction_sets(item):
    return set(item.callspec.id.split("-")) & set(native.INSTRUCTION_SETS)


def _redundant(grid, always):
    """Returns the cases left once `always` and a few others cover each parameter's every value."""
    values = {x: {(name, repr(v)) for name, v in x.callspec.params.items()} for x in grid}
    uses = collections.Counter(value for x in always for value in values[x])
    rest = [x for x in grid if x not in always]

    def novelty(item):
        counts = [uses[value] for value in values[item]]
        return counts.count(0), -sum(counts)

    while any(novelty(x)[0] for x in rest):
        chosen = max(rest, key=novelty)
        uses.update(values[chosen])
        rest.remove(chosen)
    return rest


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
