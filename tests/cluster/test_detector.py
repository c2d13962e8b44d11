import dataclasses
import signal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sunformer.cluster.detector import Kind, Limits, Rank, detect
from sunformer.cluster.records import Status, Step
from sunformer.errors import LOST_CONTACT_STATUS

PATIENCE = 600
LIMITS = Limits(patience=PATIENCE)
USUAL = np.array([0.002, 0.1, 0.005, 0.02])  # input, compute, waiting, transfer
rings = st.integers(2, 9).flatmap(lambda n: st.tuples(st.just(n), st.integers(0, n - 1)))


def times(count, seed=0, steps=60):
    """Returns noisy seconds by rank, step and part, with one step in 15 held up on some rank."""
    rng = np.random.default_rng(seed)
    seconds = USUAL * rng.lognormal(0, 0.06, (count, steps, 4))
    seconds[rng.integers(count), ::15] *= 5
    return seconds


def job(seconds):
    """Returns ranks that wait for the slowest, at the start of their next step."""
    whole = seconds.sum(-1)
    seconds[..., 2] += whole.max(0) - whole
    count, steps = whole.shape
    return [
        Rank(
            Status(step=steps, marks=1, phase="waiting", upstream=(rank - 1) % count),
            [Step(n + 1, *x) for n, x in enumerate(seconds[rank])],
        )
        for rank in range(count)
    ]


def change(ranks, which=None, **fields):
    own = {name: fields.pop(name) for name in ("silent", "exit_status", "exited") if name in fields}
    for index in range(len(ranks)) if which is None else which:
        status = dataclasses.replace(ranks[index].status, **fields)
        ranks[index] = dataclasses.replace(ranks[index], status=status, **own)
    return ranks


def verdicts(ranks):
    return [(x.kind, *x.ranks, *filter(None, [x.link])) for x in detect(ranks, LIMITS)]


@given(rings, st.integers(0, 999))
def test_noise_and_a_slow_spell_of_the_whole_machine_raise_no_alarm(ring, seed):
    seconds = times(ring[0], seed)
    assert verdicts(job(seconds)) == []
    seconds[:, -20:] *= 4
    assert verdicts(job(seconds)) == []


@given(rings, st.integers(0, 999), st.sampled_from([Kind.SLOW_INPUT, Kind.SLOW_COMPUTE]))
def test_a_slow_rank_is_told_from_those_that_wait_for_it(ring, seed, kind):
    (count, culprit), seconds = ring, times(ring[0], seed)
    seconds[culprit, -12:, int(kind == Kind.SLOW_COMPUTE)] += 0.1
    assert verdicts(job(seconds.copy())) == [(kind, culprit)]
    assert detect(job(seconds), LIMITS)[0].slowdown == pytest.approx(1.75, abs=0.25)
    brief = times(count, seed)
    brief[culprit, -6:] *= 3
    assert verdicts(job(brief)) == []


@given(rings)
def test_a_slow_link_is_the_one_into_the_rank_that_ends_last(ring):
    (count, receiver), seconds = ring, times(ring[0])
    seconds[:, -12:, 3] += 0.2
    seconds[receiver, -12:, 3] += 0.05
    assert verdicts(job(seconds.copy())) == [(Kind.SLOW_LINK, ((receiver - 1) % count, receiver))]
    assert verdicts(change(job(seconds), upstream=None)) == [(Kind.SLOW_LINK,)]


def test_where_steps_overlap_the_wait_for_a_slow_rank_is_no_slow_link():
    seconds = times(4)
    seconds[2, -12:, 1] += 0.2
    seconds[[0, 1, 3], -12:, 3] += 0.2
    assert verdicts(change(job(seconds), overlapped=True)) == [(Kind.SLOW_COMPUTE, 2)]


def test_a_busy_host_that_is_late_for_every_message_has_no_slow_link():
    seconds = times(2) / 10
    seconds[:, -20:, 2:] += 0.04, 0.025
    assert verdicts(job(seconds)) == []


@given(rings)
def test_a_death_is_told_from_the_failures_that_follow_it(ring):
    count, culprit = ring
    ranks = change(job(times(count)), exit_status=LOST_CONTACT_STATUS, exited=0.3)
    assert verdicts(ranks) == [(Kind.DEAD,)]
    assert verdicts(change(list(ranks), exit_status=1)) == [(Kind.DEAD,)]
    change(ranks, [culprit - 1], exit_status=-signal.SIGABRT)
    killed = change(list(ranks), [culprit], exit_status=-signal.SIGKILL, exited=0)
    assert verdicts(killed) == [(Kind.DEAD, culprit)]
    assert "was killed by SIGKILL" in str(detect(killed, LIMITS)[0])
    assert verdicts(change(list(ranks), [culprit], exit_status=1, exited=0)) == [
        (Kind.DEAD, culprit)
    ]
    aborted = change(ranks, [culprit], exit_status=-signal.SIGABRT, exited=0.4)
    assert verdicts(aborted) == [(Kind.DEAD, culprit)]


@given(rings)
def test_a_hang_is_a_lack_of_progress_with_a_heartbeat_or_without(ring):
    count, culprit = ring
    stuck = change(change(job(times(count)), idle=7), [culprit], phase="input", marks=0)
    assert verdicts(stuck) == [(Kind.HANG_OUTSIDE, culprit)]
    assert verdicts(change(stuck, idle=5)) == []

    frozen = change(change(job(times(count)), idle=7), [culprit], idle=0, silent=7)
    assert verdicts(frozen) == [(Kind.HANG_OUTSIDE, culprit)]
    assert verdicts(change(frozen, [culprit - 1], exchanging=True)) == [(Kind.HANG_INSIDE, culprit)]
    assert verdicts(change(frozen, [culprit - 1], idle=0)) == []  # only its records have stopped


@pytest.mark.parametrize(
    ("behind", "culprit"),
    [([2], [2]), ([4, 0], [(4, 0)]), ([4, 0, 1], [0]), ([1, 3], [1, 3]), ([0, 1, 2, 3, 4], [])],
)
def test_hops_tell_where_in_a_ring_a_hang_is(behind, culprit):
    ranks = change(change(job(times(5)), phase="transfer", marks=8, idle=7), behind, marks=7)
    assert verdicts(ranks) == [(Kind.HANG_INSIDE, *culprit)]


def test_without_timestamps_waiting_is_not_taken_for_compute():
    seconds = times(2)
    seconds[0, :, 0] += 0.2
    seconds[1, :, 1] += 0.2
    assert verdicts(change(job(seconds), timed=False)) == [(Kind.SLOW_INPUT, 0)]


def test_long_steps_get_longer():
    ranks = change(job(100 * times(2)), [1], phase="compute")
    assert verdicts(change(ranks, idle=45)) == []
    assert verdicts(change(ranks, idle=60)) == [(Kind.HANG_OUTSIDE, 1)]


@pytest.mark.parametrize("phase", ["starting", "compiling", "evaluating", "saving"])
def test_a_pause_is_no_fault_until_patience_ends(phase):
    ranks = change(job(times(3)), [1], phase=phase)
    assert verdicts(change(ranks, idle=PATIENCE - 1)) == []
    assert verdicts(change(ranks, idle=PATIENCE)) == [(Kind.HANG_OUTSIDE, 1)]
    assert verdicts(change(ranks, [1], idle=0, silent=59)) == []
    assert verdicts(change(ranks, [1], idle=0, silent=61)) == [(Kind.HANG_OUTSIDE, 1)]


def test_the_start_and_the_end_are_no_faults():
    assert verdicts([Rank(silent=10**5), Rank(silent=10**5)]) == []
    assert verdicts([Rank(Status(phase="compute", idle=100))] * 2) == []  # the first step
    assert verdicts(change(job(times(2)), phase="ended", silent=10**5)) == []
    assert verdicts(change(change(job(times(2)), idle=30), [0], phase="compiling", silent=30)) == []
    assert verdicts(change(job(times(2)), silent=30)) == []  # the file system, more likely


def test_local_steps_may_wait_long_for_an_exchange_but_not_for_a_rank():
    waiting = change(job(times(3)), idle=60, local_steps=True)
    assert verdicts(waiting) == []
    assert verdicts(change([*waiting], idle=PATIENCE)) == [(Kind.HANG_INSIDE,)]
    assert verdicts(change(waiting, [1], phase="compute", step=55)) == [(Kind.HANG_OUTSIDE, 1)]


def test_a_rank_that_froze_just_after_a_save_is_not_taken_to_be_saving():
    ranks = change(change(job(times(2)), idle=7), [1], phase="saving", silent=7)
    assert verdicts(ranks) == []
    assert verdicts(change(ranks, [1], step=55)) == [(Kind.HANG_OUTSIDE, 1)]
