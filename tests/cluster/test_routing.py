import numpy as np
import pytest

from sunformer.cluster.links import groups, sustained_seconds
from sunformer.cluster.planning import plan, plan_together
from sunformer.cluster.routing import Load, best_plan, pipeline_bucket_bytes, route_for
from tests.cluster.test_planning import links, neighbours

HOST = np.arange(4) % 2
TWO_HOSTS = links(4, HOST[:, None] != HOST)


def route(measured, load, may_group=True):
    shape = 1, len(measured.delay)
    return route_for(*best_plan(measured, shape, load, one_way=True, may_group=may_group), load)


def test_groups_are_found_only_where_every_rank_is_in_one():
    assert groups(TWO_HOSTS) == [[0, 2], [1, 3]]
    assert groups(links(4)) == groups(links(4, (0, 1))) == [[0, 1, 2, 3]]


def test_two_levels_are_for_a_slow_uplink():
    found = route(TWO_HOSTS, Load(10**8, 1))
    assert (found.chips, HOST[found.order].tolist()) == (2, [0, 0, 1, 1])
    assert (
        route(links(4), Load(10**8, 1)).chips == route(TWO_HOSTS, Load(10**8, 1), False).chips == 1
    )


def test_overlap_is_for_a_step_that_dwarfs_its_launches():
    cases = (4, Load(10**8, 0.5)), (4, Load(10**5, 1e-4)), (200, Load(10**8, 0.5))
    assert [bool(pipeline_bucket_bytes(x, ranks, 1)) for ranks, x in cases] == [True, False, False]


def test_no_measured_rate_changes_a_pipeline_but_a_far_link_makes_larger_buckets():
    load, slow, far = Load(10**8, 5), links(4), links(4)
    slow.bandwidth[...] /= 50
    far.delay[...] = 0.05
    usual = route(links(4), load)
    assert usual.overlap
    assert route(slow, load).bucket_bytes == usual.bucket_bytes < route(far, load).bucket_bytes


def test_the_probe_reads_the_rate_after_a_burst(monkeypatch):
    seconds = iter([1, 1, 1, 7, 8, 30, 2, 8])  # a pause, and the burst that comes back in it
    monkeypatch.setattr("sunformer.cluster.links.best_seconds", lambda *_: next(seconds))
    assert sustained_seconds(int) == 8


def test_jobs_that_are_planned_together_share_no_link_where_they_need_not():
    jobs = [[0, 1, 2, 3], [3, 0, 1, 2]]
    orders = plan_together(links(4), jobs)
    first, second = (neighbours(np.array(x)[y]) for x, y in zip(jobs, orders, strict=True))
    assert not first & second


def test_the_command_gives_each_jobs_order(command, tmp_path, capsys):
    plan(links(3), (1, 3), 1e8, one_way=True).save(path := tmp_path / "links.json")
    found = command("routes", path, "--job=0,1,2", "--job=0,1,2", "--job=1")
    assert found == {"orders": ["0,1,2", "0,2,1", "0"]}
    mistakes = {
        "has hosts 0 to 2": ("routes", path, "--job=0,3"),
        "is not the links.json": ("routes", tmp_path, "--job=0,1"),
        "whole numbers": ("routes", path, "--job=a,b"),
        "each rank from 0 to 0 once": ("train", "--order=1,0", f"--workdir={tmp_path}/run"),
    }
    for message, arguments in mistakes.items():
        with pytest.raises(SystemExit):
            command(*arguments)
        assert message in capsys.readouterr().err
