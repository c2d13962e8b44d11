"""A user's collective or whole exchange that keeps state."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from examples.top_k import TopK
from sunformer import ring_sharded
from sunformer.errors import UserError
from sunformer.jobs.prepare import prepare
from sunformer.training import snapshot
from tests.parallel.test_optimizer import make_mesh, random_tree, under_shard_map
from tests.training.test_local_steps import arrays_of, loop_at

HERE = "tests.training.test_stateful"


class Coarse:
    """Sends multiples of 1/64, and keeps the rest."""

    def init(self, x):
        return x

    def reduce_scatter(self, x, axis_name, unsent):
        sent = jnp.round(64 * (x + unsent)) / 64
        return jax.lax.psum_scatter(sent, axis_name), x + unsent - sent

    def all_gather(self, x, axis_name):
        return jax.lax.all_gather(x, axis_name)


class Forgetful(TopK):
    def all_reduce(self, grads, axis_name, state):
        return jax.lax.psum(grads, axis_name), {}


@pytest.mark.parametrize("collective", [Coarse(), TopK()])
def test_what_is_kept_back_is_not_lost_and_an_overflow_leaves_it_alone(collective):
    params, grads = random_tree(), random_tree(3, 5, seed=1)
    grads["cube"][1, 2, 0, 0, 0] = np.nan
    tx = ring_sharded(optax.sgd(3), "data", collective=collective)
    got, state = under_shard_map(tx, make_mesh(3), params, grads)
    assert state.skipped_steps.tolist() == [1, 1, 1]
    unsent = state.exchange_state["kernel"].sum(0).reshape(3, 5)
    assert unsent.any()
    wanted = params["kernel"] - np.delete(grads["kernel"], 2, 1).sum((0, 1))
    np.testing.assert_allclose(got["kernel"] - unsent, wanted, atol=1e-5)


@pytest.mark.parametrize("name", ["TopK", pytest.param("Coarse", marks=pytest.mark.full)])
def test_a_checkpoint_holds_the_state(small_config, name, caplog):
    changes = {"mesh__data": 2, "optimizer__collective": f"{HERE}:{name}"}
    loop = loop_at(small_config(**changes), 2)
    saved = arrays_of(loop)
    list(loop.run_until(4))
    unbroken = arrays_of(loop)
    loop.state, loop.step = snapshot.from_arrays(loop.trainer, saved), 2
    list(loop.run_until(4))
    np.testing.assert_equal(arrays_of(loop), unbroken)
    assert saved["exchange/token_embedding/table"].any()

    other = prepare(small_config(**changes | {"mesh__data": 3})).trainer()
    state = snapshot.from_arrays(other, saved).optimizer.exchange_state
    assert not any(x.any() for x in jax.tree.leaves(state))
    assert "starts afresh" in caplog.text


def test_misuse_is_refused(small_config):
    tx = ring_sharded(optax.sgd(1), "data", collective=Forgetful())
    with pytest.raises(ValueError, match="state has nothing at 'bias', and must have float32"):
        under_shard_map(tx, make_mesh(2), random_tree(), random_tree(2, 1))
    changes = {"mesh__data": 2, "mesh__fsdp": True, "optimizer__collective": f"{HERE}:Coarse"}
    with pytest.raises(UserError, match="keeps state"):
        prepare(small_config(**changes)).trainer()
