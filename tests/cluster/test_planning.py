import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sunformer.cluster.links import Blame, Links, blame, pairings
from sunformer.cluster.planning import plan


def links(count, *slow, seed=0):
    bandwidth = 1e9 * np.random.default_rng(seed).uniform(0.9, 1.1, (count, count))
    for cells in slow:
        bandwidth[cells] = 1e7
    return Links(np.full((count, count), 1e-4), bandwidth)


def neighbours(order):
    return set(zip(order, np.roll(order, -1), strict=True))


@pytest.mark.parametrize("count", range(2, 10))
def test_the_probe_covers_each_pair_once_and_keeps_pairs_apart(count):
    rounds = pairings(count)
    assert sorted(itertools.chain(*rounds)) == list(itertools.permutations(range(count), 2))
    assert all(len(np.unique(pairs)) == 2 * len(pairs) for pairs in rounds)


@pytest.mark.parametrize(
    ("count", "slow", "wanted"),
    [
        (4, [], Blame([], [], [])),
        (4, [(1, 2)], Blame([], [], [(1, 2)])),
        (4, [np.s_[1, :]], Blame([1], [], [])),
        (4, [np.s_[:, 3]], Blame([], [3], [])),
        (4, [np.s_[2, :], np.s_[:, 2]], Blame([2], [2], [])),
        (6, [np.s_[2, :], (4, 5)], Blame([2], [], [(4, 5)])),
        (2, [(1, 0)], Blame([], [], [(1, 0)])),
        (4, [np.s_[:2, 2:], np.s_[2:, :2]], Blame([], [], [])),  # two hosts are no fault
    ],
)
def test_a_link_is_told_from_a_sender_and_a_receiver(count, slow, wanted):
    assert blame(links(count, *slow)) == wanted


def test_a_long_delay_is_slow_too():
    measured = links(4)
    measured.delay[0, 3] = 0.05
    assert blame(measured).links == [(0, 3)]


@settings(max_examples=15)
@given(st.sampled_from([4, 5, 8, 16]), st.integers(0, 999), st.booleans())
def test_the_ring_avoids_slow_links(count, seed, one_way):
    senders = np.random.default_rng(seed).choice(count, count // 4, replace=False)
    slow = {(a, (a + 1) % count) for a in senders}
    planned = plan(links(count, *slow, seed=seed), (1, count), 1e8, one_way=one_way)
    assert sorted(planned.order) == list(range(count))
    assert not slow & neighbours(planned.order)
    assert one_way or not slow & neighbours(planned.order[::-1])
    assert planned.seconds < planned.default_seconds / 50


@pytest.mark.parametrize(("hosts", "each"), [(2, 2), (2, 3), (2, 4), (4, 4)])
def test_ranks_on_one_host_become_a_group(hosts, each):
    host = np.arange(hosts * each) % hosts  # as a cyclic distribution of tasks has them
    planned = plan(links(len(host), host[:, None] != host), (hosts, each), 1e8, one_way=True)
    assert all(len(set(group)) == 1 for group in host[planned.order].reshape(hosts, each))


def test_processes_with_several_devices_and_a_tensor_axis():
    order = plan(links(4, (0, 1)), (1, 4, 1, 1, 2), 1e8, one_way=True).order
    assert (0, 1) not in neighbours(order)


def test_noise_leaves_the_ranks_in_order():
    assert plan(links(6), (1, 6), 1e8, one_way=True).order == list(range(6))
