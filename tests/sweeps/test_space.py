import pytest

from sunformer import UserError
from sunformer.sweeps import search, space
from sunformer.sweeps.executor import Resources
from sunformer.sweeps.local import Accelerators, plan_slots

RATE = "optimizer.learning_rate"


def test_values_take_their_fields_types():
    vary = {RATE: "1e-3, 1", "model.bias": "true,False", "train.frozen": '"a,b",None'}
    parsed = space.parse_space(vary | {"model.width": range(32, 96, 32)})
    assert list(parsed.values()) == [[1e-3, 1.0], [True, False], ["a,b", None], [32, 64]]
    assert space.parse_space(space.to_json(parsed)) == parsed
    assert len(space.grid(parsed)) == space.size(parsed) == 16


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        ({"optimizer.learningrate": "1"}, "did you mean optimizer.learning_rate"),
        ({"model.width": "32,wide"}, "type int, got 'wide'"),
        ({"model.width": "32,"}, "type int"),
        ({"model.width": 32}, "must be a list"),
        ({"model.width": ""}, "no values"),
        ({RATE: "1e-3,0.001"}, "same value twice"),
        ({RATE: "1,nan"}, "finite"),
        ({RATE: "1..0.1"}, "lower number first"),
        ({"boost": "O1,O9"}, "must be one of"),
        ({"train.seed": "1,2"}, "number of seeds"),
    ],
)
def test_a_mistake_in_a_field_is_named(vary, message):
    with pytest.raises(UserError, match=message):
        space.parse_space(vary)


def test_each_run_has_a_folder_name_of_its_own():
    values = ["a/b", "a_b", "../a", "A", "a", "x" * 300, "x" * 301]
    names = {space.run_name({"data.path": x}, 0).lower() for x in values}
    assert len(names) == len(values)
    assert all("/" not in x and len(x) < 200 for x in names)


def test_a_search_is_repeatable_and_closes_in_on_the_best_value():
    ranges = space.parse_space({RATE: "1e-5..1"})

    def searched():
        tried = []
        for _ in range(8):
            tried += [(x, abs(x[RATE] / 1e-2 - 1)) for x in search.suggest(ranges, tried, 4, 0)]
        return [x[RATE] for x, _ in tried]

    rates = searched()
    assert rates == searched()
    assert len(set(rates)) == 32
    assert sum(3e-3 < x < 3e-2 for x in rates[16:]) >= 7  # by chance, 3


def test_a_run_is_pruned_only_below_the_median_of_three_and_before_the_end():
    finished = [{10: x, 20: x - 1, 30: x - 2} for x in (4, 5, 6)]
    assert search.poor_at({10: 4.5, 20: 4.2, 30: 0}, finished) == 20
    assert search.poor_at({10: float("inf")}, finished) == 10
    assert search.poor_at({10: 4.5, 20: 3.9, 30: 9}, finished) is None
    assert search.poor_at({10: 9}, finished[:2]) is None


@pytest.mark.parametrize(
    ("asked", "most", "present", "expected"),
    [
        ({}, 99, ("cpu", 1), [(1, 0, None)] * 8),
        ({}, 3, ("cpu", 1), [(2, 0, None)] * 3),
        ({"cpus": 4}, 99, ("cpu", 1), [(4, 0, None)] * 2),
        ({"quota": 1}, 99, ("cpu", 1), [(8, 0, None)]),
        ({}, 99, ("gpu", 2), [(4, 1, "0"), (4, 1, "1")]),
        ({"gpus": 0.5}, 99, ("gpu", 2), [(2, 0.5, x) for x in "0101"]),
        ({"gpus": 2}, 99, ("gpu", 5), [(4, 2, "0,1"), (4, 2, "2,3")]),
        ({}, 99, ("tpu", 4), [(8, None, None)]),
    ],
)
def test_a_machine_is_shared_by_its_cores_or_gpus(asked, most, present, expected, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert plan_slots(Resources(**asked), most, 8, Accelerators(*present), 1) == expected


@pytest.mark.parametrize(
    "asked",
    [{"executor": "k8s"}, {"quota": 0}, {"gpus": 1.5}, {"priority": 1}, {"address": "head:6379"}],
)
def test_resources_that_cannot_be_had_are_refused(asked):
    with pytest.raises(UserError, match=next(iter(asked))):
        Resources(**asked)
