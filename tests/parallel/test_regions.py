"""A region against NumPy's own indexing."""

import hypothesis
import hypothesis.strategies as st
import numpy as np

from sunformer.parallel.regions import LazyArray, Region, Shard, runs_of
from sunformer.parallel.shards import shard_of


@st.composite
def shardings(draw, whole):
    """Draws shards that have each element once. Their data is cut without `Region`."""
    padded = np.pad(whole, [(0, 2)] * whole.ndim) if whole.ndim else whole
    blocks = [[np.arange(size) for size in whole.shape]]
    for axis, size in enumerate(whole.shape):
        if draw(st.booleans()):
            halves = np.array_split(np.array(draw(st.permutations(range(size + 2)))), 2)
            blocks = [[*x[:axis], half, *x[axis + 1 :]] for x in blocks for half in halves]
    devices, pieces = (draw(st.integers(1, 4)) if whole.ndim else 1 for _ in range(2))
    shards = []
    for indices in blocks:
        block = np.asarray(padded[np.ix_(*indices)])
        region = Region.block(whole.shape, tuple(map(runs_of, indices)))
        for device, piece in np.ndindex(devices, pieces):
            data = shard_of(shard_of(block, device, devices), piece, pieces)
            shards.append(Shard(region.part(device, devices).part(piece, pieces), data.ravel()))
    return shards


@hypothesis.settings(max_examples=60)
@hypothesis.given(st.lists(st.integers(1, 5), max_size=3), st.data())
def test_any_sharding_fills_any_other(shape, data):
    whole = np.arange(1, 1 + np.prod(shape, dtype=int)).reshape(shape)
    stored, wanted = (data.draw(shardings(whole)) for _ in range(2))
    np.testing.assert_array_equal(Region.whole(whole.shape).assemble(int, stored), whole.ravel())
    for region, want in wanted[:: 1 + len(wanted) // 8]:
        np.testing.assert_array_equal(LazyArray.of(whole).read(region), want)
        needed = [x for x in stored if x.region.overlaps(region)]
        np.testing.assert_array_equal(region.assemble(int, needed), want)
        assert all(set(x.data) & set(want) - {0} for x in needed)
