import time

import chex
import jax
import numpy as np
import pytest

from sunformer.cluster.recorder import Timeline
from sunformer.cluster.records import Attempt, Status, Step, attempts
from sunformer.data.batches import Windows
from sunformer.errors import UserError
from sunformer.jobs.train import train
from sunformer.parallel import timestamps
from sunformer.parallel.timestamps import Phase
from sunformer.training.trainer import make_trainer

STEP = [Phase.WAITING, Phase.COMPUTE, Phase.WAITING, Phase.TRANSFER] * 2
STEP[-2:] = Phase.TRANSFER, Phase.DONE


def test_time_goes_to_the_phase_that_it_was_spent_in():
    def step(start, device, compute):
        seconds = start + np.cumsum([1, 2, compute, 8, 16, 32, 64, 128])
        return [(x, phase, device) for x, phase in zip(seconds, STEP, strict=True)]

    timeline = Timeline(step=7, devices=2, now=0)
    assert (
        timeline.follow([(1, Phase.COMPILING, 0), *step(2, 0, 4), (300, Phase.TRAINING, 0)]) == []
    )
    assert timeline.follow([*step(300, 4, 4), *step(300, 5, 5)[:4], (320, Phase.HOP, 5)]) == []
    assert timeline.position() == {"step": 7, "marks": 5, "phase": "transfer", "exchanging": True}
    assert timeline.follow(step(300, 5, 5)[4:]) == [Step(8, 1, 5 + 64, 2 + 8 + 32, 16 + 128)]
    timeline.follow([(600, Phase.SAVING, 0), (603, Phase.ENDED, 0)])
    assert timeline.paused == {"starting": 1, "compiling": 299, "saving": 3}


@pytest.mark.parametrize("natively", [True, False])
def test_each_device_passes_the_marks_in_order_and_no_bit_changes(
    small_config, monkeypatch, natively
):
    if not natively:
        monkeypatch.setattr(timestamps, "are_native", lambda: False)
    config = small_config(mesh__data=2, optimizer__collective="ring", model__vocab_size=256)
    results = []
    tokens = Windows(np.arange(200), 8, 16)
    with timestamps.listening() as take:
        for timed in (False, True):
            trainer, start = make_trainer(config, timestamps=timed), timestamps.clock()
            results.append(jax.device_get(trainer.step(trainer.init(), *trainer.inputs(tokens, 0))))
        stream = list(take())
    for device in (0, 1):
        assert [phase for _, phase, place in stream if place == device] == STEP
    assert all(start < seconds < timestamps.clock() for seconds, *_ in stream)
    chex.assert_trees_all_equal(*results)


def test_one_process_records_each_step_and_its_slow_input(small_config, tmp_path, monkeypatch):
    draw = Windows.get_batch
    monkeypatch.setattr(Windows, "get_batch", lambda *x: time.sleep(0.02) or draw(*x))
    train(small_config(checkpoint__every=4), tmp_path / "run")
    (attempt,) = attempts(tmp_path / "run")
    steps, _ = attempt.steps(0)
    assert [x.step for x in steps] == list(range(1, 11))
    assert sum(x.input for x in steps) > 10 * 0.02
    (status,) = attempt.statuses().values()
    assert (status.step, status.phase, status.timed) == (10, "ended", False)
    assert {"compiling", "evaluating", "saving"} < status.paused.keys()
    assert status.host_bytes > 1e8


def test_a_line_that_is_being_written_waits_and_damage_is_left_out(tmp_path, caplog):
    attempt, step = Attempt.begin(tmp_path, 0), Step(1, 0, 1, 2, 3)
    attempt.add_steps(0, [step, step])
    whole = (path := attempt.file(0, "jsonl")).read_bytes()
    path.write_bytes(whole[:-9])
    first, offset = attempt.steps(0)
    path.write_bytes(whole)
    assert first == attempt.steps(0, offset)[0] == [step]

    path.write_bytes(whole[:-9] + b"\0\0\n" + whole)
    assert attempt.steps(0)[0] == [step] * 3
    assert f"damaged in {path}" in caplog.text
    attempt.write_status(0, Status())
    path = attempt.file(0, "json")
    path.write_text(path.read_text().replace('"format_version": 1', '"format_version": 2'))
    with pytest.raises(UserError, match="needs a newer sunformer"):
        attempt.statuses()
