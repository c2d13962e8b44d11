import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import sunformer
from experiments.traffic import result_bytes
from sunformer import ring_adamw, ring_sharded
from sunformer.ops.adamw import fused_adamw
from sunformer.parallel.mesh import is_key

SHAPES = {"kernel": (3, 5), "bias": (5,), "scalar": (), "one": (1,), "cube": (2, 7, 11)}
ADAMW = {"weight_decay": 0.5, "mask": lambda tree: jax.tree.map(lambda x: x.ndim >= 2, tree)}
RATE = optax.warmup_cosine_decay_schedule(0.01, 0.1, 5, 20)


def random_tree(*lead, seed=0):
    rng = np.random.default_rng(seed)
    return {name: np.float32(rng.normal(size=(*lead, *shape))) for name, shape in SHAPES.items()}


def make_mesh(*shape):
    axes = ("outer", "inner") if len(shape) > 1 else ("data",)
    return Mesh(np.reshape(jax.devices()[: np.prod(shape)], shape), axes)


def scanned(tx, params, state, grads):
    def step(carry, grads):
        updates, state = tx.update(grads, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(step, (params, state), grads)[0]


def under_shard_map(tx, mesh, params, grads, state=None, check_vma=False):
    """`grads` lead with the devices and then the steps."""

    def local(params, state, grads):
        state = tx.init(params) if state is None else state
        return scanned(tx, params, state, jax.tree.map(lambda x: x[0], grads))

    split = P(mesh.axis_names)
    specs = {"in_specs": (P(), split, split), "out_specs": (P(), split)}
    return jax.jit(jax.shard_map(local, mesh=mesh, check_vma=check_vma, **specs))(
        params, state, grads
    )


def under_pmap(tx, mesh, params, grads):
    def run(grads):
        return scanned(tx, params, tx.init(params), grads)

    outer, *inner = mesh.axis_names  # JAX does not nest pmap
    run = jax.pmap(jax.vmap(run, axis_name=inner[0]) if inner else run, outer)
    params, state = run(jax.tree.map(lambda x: x.reshape(*mesh.devices.shape, *x.shape[1:]), grads))
    return jax.tree.map(lambda x: np.asarray(x)[(-1,) * mesh.devices.ndim], params), state


def on_one_device(inner, params, grads):
    return scanned(inner, params, inner.init(params), jax.tree.map(lambda x: x.mean(0), grads))


assert_close = functools.partial(chex.assert_trees_all_close, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("shape", "mapper", "collective"),
    [
        *(
            (shape, mapper, "ring")
            for shape in [(1,), (2,), (3,), (6,), (8,), (2, 6)]
            for mapper in (under_shard_map, under_pmap)
        ),
        *((shape, under_shard_map, x) for shape in [(3,), (2, 6)] for x in ("xla", "replicated")),
        ((3,), functools.partial(under_shard_map, check_vma=True), "xla"),
    ],
)
def test_20_steps_match_one_device(shape, mapper, collective):
    mesh, params = make_mesh(*shape), random_tree()
    grads = random_tree(mesh.size, 20, seed=1)
    options = {"max_grad_norm": 4.0, "collective": collective, "bucket_bytes": 200}
    tx = ring_adamw(RATE, axis_name=mesh.axis_names, **options, **ADAMW)
    got, state = mapper(tx, mesh, params, grads)
    plain = optax.chain(optax.clip_by_global_norm(4.0), optax.adamw(RATE, **ADAMW))
    want, (_, want_state) = on_one_device(plain, params, grads)
    assert_close(jax.device_get((got, tx.unshard_state(state, params))), (want, want_state))


def test_state_moves_between_meshes_and_into_pmap():
    params, tx = random_tree(), ring_adamw(RATE, axis_name="data", **ADAMW)
    _, state = under_shard_map(tx, make_mesh(4), params, random_tree(4, 3))
    whole = tx.unshard_state(state, params)
    moved = tx.shard_state(make_mesh(3), whole, params)
    chex.assert_trees_all_equal(tx.unshard_state(moved, params), whole)

    grads = random_tree(3, 2)
    got, after = jax.pmap(lambda *x: scanned(tx, params, *x), "data")(jax.device_get(moved), grads)
    mean = jax.tree.map(lambda x: x.mean(0), grads)
    want, _ = scanned(optax.adamw(RATE, **ADAMW), params, whole, mean)
    assert_close(jax.tree.map(lambda x: np.asarray(x)[0], got), want)
    chex.assert_trees_all_equal_shapes(after, moved)


@pytest.mark.parametrize("collective", ["ring", "xla", "replicated"])
def test_clipping_and_skipping_are_global(collective):
    tx = ring_sharded(optax.sgd(1, momentum=0.9), "data", max_grad_norm=1, collective=collective)
    grads = np.float32([[[6, 0], [1, 1]], [[0, 8], [np.inf, 1]]])
    params, state = under_shard_map(tx, make_mesh(2), np.zeros(2, np.float32), grads)
    assert_close((-params, tx.unshard_state(state, params)[0].trace), (np.float32([0.6, 0.8]),) * 2)
    assert state.skipped_steps.tolist() == [1, 1]


@pytest.mark.parametrize("check_vma", [False, True])
def test_gradients_by_replicated_weights_are_right_or_refused(check_vma):
    def step(collective, vary):
        tx = ring_sharded(optax.sgd(1), "data", collective=collective)

        def local(w, x):
            by = jax.lax.pcast(w, "data", to="varying") if vary else w
            updates, state = tx.update(jax.grad(lambda w: x[0] @ w)(by), tx.init(w), w)
            return -updates, state.grad_norm

        specs = {"in_specs": (P(), P("data")), "out_specs": (P(), P("data"))}
        mapped = jax.shard_map(local, mesh=make_mesh(2), check_vma=check_vma, **specs)
        return [x.tolist() for x in jax.jit(mapped)(jnp.ones(2), jnp.diag(jnp.array([6.0, 8])))]

    assert step("xla", vary=check_vma) == [[3, 4], [5, 5]]
    if check_vma:
        with pytest.raises(ValueError, match="summed over the devices already"):
            step("xla", vary=False)
        with pytest.raises(ValueError, match=r"needs pmap or shard_map\(check_vma=False\)"):
            step("ring", vary=True)


def test_sums_are_float32_and_16_bit_transport_keeps_its_bound():
    grads = np.random.default_rng(0).normal(size=(8, 1, 1000)).astype(jnp.bfloat16)
    wide = np.float32(grads)[:, 0]

    def error(transport):
        tx = ring_sharded(optax.sgd(8), "data", transport=transport)
        return abs(under_shard_map(tx, make_mesh(8), jnp.zeros(1000), grads)[0] + wide.sum(0))

    assert error("float32").max() < 1e-5 < error("bfloat16").max()
    assert (error("bfloat16") <= 8 / 256 * abs(wide).sum(0)).all()


@pytest.mark.parametrize("shape", [(3,), (8,), (2, 6)])
@pytest.mark.parametrize(("transport", "bytes_each"), [("float32", 8), ("bfloat16", 6)])
def test_the_compiled_program_meets_the_bounds(shape, transport, bytes_each):
    mesh, params = make_mesh(*shape), {"a": jnp.ones((301, 257)), "b": jnp.ones(77)}
    tx, split = ring_adamw(1, axis_name=mesh.axis_names, transport=transport), P(mesh.axis_names)
    specs = {"in_specs": (P(), split, P()), "out_specs": (P(), split)}
    update = jax.jit(jax.shard_map(tx.update, mesh=mesh, check_vma=False, **specs))
    compiled = update.lower(params, tx.init_on(mesh, params), params).compile()
    count, size = mesh.size, optax.tree.size(params)

    state_bytes = compiled.memory_analysis().argument_size_in_bytes - 2 * 4 * size
    assert state_bytes == pytest.approx(8 * size / count, rel=0.02)
    moved = result_bytes(compiled.as_text())
    ring_bound = bytes_each * size * (count - 1) / count
    assert moved.pop("collective-permute") == pytest.approx(ring_bound, rel=0.02)
    assert moved == {"all-reduce": 4}  # the norm


def init(inner):
    tx = ring_sharded(inner, "data")
    return jax.eval_shape(
        functools.partial(tx.init_on, make_mesh(2)), {"w": jnp.ones((200, 200)), "b": jnp.ones(1)}
    )


def by_width():
    return optax.stateless_with_tree_map(lambda x, _: -x / max(x.shape, default=1))


def is_large(params):
    return jax.tree.map(lambda x: x.size > 100, params)  # of the cube, but of no slice of it


MUON = optax.contrib.muon(RATE)
FACTORED = optax.adafactor(RATE, min_dim_size_to_factor=2, momentum=0.9, dtype_momentum="bfloat16")


@pytest.mark.parametrize(
    ("inner", "shape", "mapper", "collective"),
    [
        (MUON, (1,), under_shard_map, "ring"),
        (MUON, (2,), under_shard_map, "replicated"),
        (MUON, (3,), under_pmap, "ring"),
        (MUON, (2,), functools.partial(under_shard_map, check_vma=True), "xla"),
        (FACTORED, (2,), under_shard_map, "ring"),
        (optax.lamb(RATE), (2, 3), under_shard_map, "ring"),  # more devices than tensors
        (optax.noisy_sgd(0.1, key=0), (2,), under_shard_map, "xla"),
        (optax.adamw(RATE, weight_decay=0.5, mask=is_large), (2,), under_shard_map, "xla"),
        (by_width(), (2,), under_shard_map, "xla"),
    ],
)
def test_whole_tensors_match_one_device(inner, shape, mapper, collective):
    mesh, params = make_mesh(*shape), random_tree()
    grads = random_tree(mesh.size, 4, seed=1)
    tx = ring_sharded(inner, mesh.axis_names, max_grad_norm=4.0, collective=collective)
    got, state = mapper(tx, mesh, params, grads)
    unsharded = tx.unshard_state(state, params)
    plain = optax.chain(optax.clip_by_global_norm(4.0), inner)
    want, (_, want_state) = on_one_device(plain, params, grads)
    assert_close(as_numbers((got, unsharded)), as_numbers((want, want_state)))
    again = tx.shard_state(mesh, unsharded, params).inner_state, state.inner_state
    chex.assert_trees_all_equal(*jax.tree.map(np.ravel, as_numbers(again)))


def as_numbers(tree):
    return jax.tree.map(
        lambda x: np.asarray(jax.random.key_data(x) if is_key(x) else x, float), tree
    )


def test_each_device_keeps_and_updates_only_its_own_tensors():
    params = {
        name: jnp.ones((8, 8 * width)) for name, width in zip("abcd", (1, 2, 3, 4), strict=True)
    }

    def program(collective):
        tx, mesh = ring_sharded(MUON, "data", collective=collective), make_mesh(2)
        state = jax.eval_shape(functools.partial(tx.init_on, mesh), params)
        specs = {"in_specs": (P(), P("data"), P()), "out_specs": (P(), P("data"))}
        update = jax.jit(jax.shard_map(tx.update, mesh=mesh, check_vma=False, **specs))
        loops = update.lower(params, state, params).as_text().count("stablehlo.while")
        return sum(x.size for x in jax.tree.leaves(state)) / 2, loops

    (size, loops), (full_size, all_loops) = program("xla"), program("replicated")
    assert full_size - size == optax.tree.size(params) / 2
    assert loops == all_loops == len(params)  # of Newton-Schulz, in the two branches together


@pytest.mark.parametrize(
    "inner",
    [
        optax.chain(optax.clip_by_global_norm(1e9), optax.adam(1)),
        optax.apply_if_finite(optax.lamb(1), 3),
    ],
)
def test_an_optimizer_that_combines_tensors_is_refused(inner):
    with pytest.raises(ValueError, match=r"combines different tensors \(b and w\)"):
        init(inner)


@pytest.mark.parametrize(
    "inner",
    [
        optax.lion(1),
        sunformer.with_loss_scaling(sunformer.with_policy(fused_adamw(RATE), "float16")),
        optax.chain(optax.clip(1), optax.rmsprop(1), optax.contrib.reduce_on_plateau()),
        optax.apply_if_finite(optax.inject_hyperparams(optax.adamw)(1.0), 3),
        optax.MultiSteps(optax.adam(1), 4).gradient_transformation(),
        optax.multi_transform({"x": optax.adam(1), "y": optax.set_to_zero()}, {"w": "x", "b": "y"}),
    ],
)
def test_element_wise_optimizers_are_sharded(inner):
    assert max(x.size for x in jax.tree.leaves(init(inner))) == 200 * 200


def test_misuse_is_refused():
    tx = ring_adamw(1, axis_name="data")
    with pytest.raises(ValueError, match=r"init_on\(mesh, params\)"):
        tx.init(jnp.ones(3))
    with pytest.raises(ValueError, match="not the other way round"):
        jax.pmap(sunformer.with_loss_scaling(tx).init, "data")(jnp.ones((2, 3)))
    with pytest.raises(ValueError, match="collective must be one of ring, xla, replicated"):
        ring_adamw(1, axis_name="data", collective="tree")


def test_loss_scaling_is_read_through_the_ring():
    mesh, w = make_mesh(2), jnp.ones(3)
    tx = ring_sharded(sunformer.with_loss_scaling(optax.sgd(1), "global"), "data")

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P("data"), out_specs=P("data"), check_vma=False)
    def step(state, x):
        gradient = sunformer.value_and_grad(lambda w: (w * x).sum())
        _, grads, stats = gradient(w, tx.scales(state))
        return tx.update(grads, state, w, stats=stats)[1]

    state = tx.init_on(mesh, w)
    assert tx.metrics(state)["scale"] == {"global": 1024}
    assert tx.explain(step(state, jnp.array([1.0, 2.0]))) is None
    assert "forward overflow" in tx.explain(step(state, jnp.array([1.0, jnp.inf])))
    with pytest.raises(ValueError, match="keeps no loss scales"):
        ring_adamw(1, axis_name="data").scales(state)
