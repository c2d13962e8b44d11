import jax
import numpy as np
import pytest

from sunformer.ops import wire
from sunformer.ops.dispatch import choose

RNG = np.random.default_rng(0)
VALUES = RNG.standard_normal((5, 300), "f") * np.float32([[1], [1e-30], [1e30], [0], [3e-3]])
VALUES[4, 7] = 1e4


def round_trip(backend, values, addend=None):
    def run(values, addend):
        message = wire.encode(values, "int8")
        return message, wire.decode(message, "int8", values.shape[-1], addend)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(wire, "choose", lambda op, _: choose(op, backend))
        return jax.device_get(jax.jit(run)(values, addend))


def test_an_error_is_at_most_half_a_step_of_its_own_block(backend):
    message, arrived = round_trip(backend, VALUES)
    assert message.shape == (5, wire.message_bytes(300, "int8")) == (5, 390)
    for block in (np.s_[:, :128], np.s_[:, 128:256], np.s_[:, 256:]):
        step = abs(VALUES[block]).max(1, keepdims=True) / 127 * (1 + 2**-7)
        assert (abs(arrived - VALUES)[block] <= step / 2).all()
    np.testing.assert_array_equal(round_trip(backend, VALUES, -arrived)[1], 0)


def test_native_messages_are_the_references(use):
    np.testing.assert_equal(*(round_trip(use(x), VALUES) for x in ("native", "xla")))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_spoils_its_block_and_no_other(backend, value):
    values = np.ones((1, 256), "f")
    values[0, 130] = value
    assert np.isnan(round_trip(backend, values)[1]).tolist() == [[False] * 128 + [True] * 128]
