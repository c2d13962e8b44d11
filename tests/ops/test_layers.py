"""One suite for the ops around attention: each back end against its formula in float64."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import sunformer
from sunformer.ops import amax


class Op(NamedTuple):
    shapes: str  # of the arguments. "BT" are the rows
    ours: Callable
    formula: Callable


def norm(x, gain, rms):
    spread = (x**2).mean(-1, keepdims=True) if rms else x.var(-1, keepdims=True)
    return (x if rms else x - x.mean(-1, keepdims=True)) / jnp.sqrt(spread + 1e-5) * gain


def labels(x, table):
    """Targets and weights that are a function of position alone, some weights being 0."""
    place = np.broadcast_to(np.arange(x.shape[-2]), x.shape[:-1])
    return place * 7 % len(table), (place + 1) % 3 / 2


def our_loss(x, table, bias=None, **options):
    return sunformer.linear_cross_entropy(x, table, *labels(x, table), bias=bias, **options)


def loss(x, table, bias=0, squash=lambda logits: logits):
    targets, weights = labels(x, table)
    chosen = jax.nn.log_softmax(squash(x @ table.T + bias)) * jax.nn.one_hot(targets, len(table))
    return -(chosen.sum(-1) * weights).sum()


def activation(name):
    return functools.partial(sunformer.activate, function=name)


OPS = {
    "linear": Op("BTD DF F", sunformer.linear, lambda x, w, b: x @ w + b),
    "linear in tiles": Op(
        "BTD DF F", functools.partial(sunformer.linear, tiles=(12, 64)), lambda x, w, b: x @ w + b
    ),
    "linear by rows": Op(
        "BTD FD F",
        functools.partial(sunformer.linear, transposed=True),
        lambda x, w, b: x @ w.T + b,
    ),
    "add_norm": Op(
        "BTD BTD D D", sunformer.add_norm, lambda x, y, g, b: (x + y, norm(x + y, g, False) + b)
    ),
    "rms norm": Op(
        "BTD D",
        lambda x, g, **k: sunformer.add_norm(x, None, g, rms=True, **k)[1],
        lambda x, g: norm(x, g, True),
    ),
    "gelu": Op("BTF", activation("gelu"), lambda x: x * jax.scipy.special.ndtr(x)),
    "gelu_tanh": Op("BTF", activation("gelu_tanh"), jax.nn.gelu),
    "relu": Op("BTF", activation("relu"), lambda x: x * (x > 0)),
    "relu2": Op("BTF", activation("relu2"), lambda x: x * x * (x > 0)),
    "swiglu": Op(
        "BTF BTF",
        lambda x, y, **k: activation("silu")(x, gate=y, **k),
        lambda x, y: x * y / (1 + jnp.exp(-x)),
    ),
    "loss": Op("BTD FD", our_loss, loss),
    "loss in chunks": Op("BTD FD F", functools.partial(our_loss, chunk=16), loss),
    "loss with a softcap": Op(
        "BTD FD F",
        functools.partial(our_loss, chunk=16, softcap=1.5),
        functools.partial(loss, squash=lambda logits: 1.5 * jnp.tanh(logits / 1.5)),
    ),
}
KINDS = ["linear", "add_norm", "swiglu", "loss in chunks"]
SIZES = {"B": 4, "T": 19, "D": 139, "F": 75}


def arguments(op, dtype="float32", **sizes):
    rng, sizes = np.random.default_rng(0), SIZES | sizes

    def draw(shape):
        x = rng.normal(size=[sizes[axis] for axis in shape])
        return (x / sizes["D"] ** 0.5 if len(shape) == 2 else x).astype(jnp.dtype(dtype))

    return list(map(draw, op.shapes.split()))


def with_gradients(function):
    """Each result is its own cotangent."""

    def run(*arrays):
        results, pull_back = jax.vjp(function, *arrays)
        return jax.tree.leaves((results, pull_back(results)))

    return run


def assert_right(got, op, arrays):
    with jax.enable_x64(), jax.numpy_rank_promotion("allow"):
        wanted = jax.jit(with_gradients(op.formula))(*(np.float64(x) for x in arrays))
    epsilon = 3 * float(jnp.finfo(arrays[0].dtype).eps) + 5e-6
    for x, want in zip(got, jax.device_get(wanted), strict=True):
        np.testing.assert_allclose(np.float64(x), want, atol=epsilon * max(abs(want).max(), 1e-2))


def check(op, backend, arrays):
    got = jax.jit(with_gradients(functools.partial(op.ours, backend=backend)))(*arrays)
    assert [x.dtype for x in got[-len(arrays) :]] == [x.dtype for x in arrays]
    assert_right(got, op, arrays)


@pytest.mark.parametrize("name", OPS)
def test_values_and_gradients(each_isa, name):
    check(OPS[name], each_isa, arguments(OPS[name]))


def test_a_softcap_in_int8(backend):
    x, table, bias = arguments(OPS["loss with a softcap"])
    arrays = x, table + table[0], bias  # rows with a mean, which a softcap sees

    def run(**options):
        ours = functools.partial(our_loss, softcap=1.5, backend=backend, **options)
        return jax.jit(with_gradients(ours))(*arrays)

    for got, want in zip(run(products=("int8",) * 3), run(), strict=True):
        assert np.linalg.norm(got - want) < 0.03 * np.linalg.norm(want)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["linear in tiles", *KINDS[1:]])
@pytest.mark.sampled
def test_narrow_dtypes(each_isa, name, dtype):
    check(OPS[name], each_isa, arguments(OPS[name], dtype))


@pytest.mark.parametrize(("rows", "dtype"), [(1, "float32"), (7, "bfloat16"), (16, "float32")])
@pytest.mark.sampled
def test_products_of_few_rows(each_isa, rows, dtype):
    """The backward pass reads the kernel the other way round."""
    check(OPS["linear"], each_isa, arguments(OPS["linear"], dtype, B=1, T=rows, F=1030))


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    name=st.sampled_from(KINDS),
    dtype=st.sampled_from(["float32", "bfloat16"]),
    sizes=st.fixed_dictionaries({x: st.sampled_from([1, 7, 64, 65, 530]) for x in "TDF"}),
)
def test_any_shape_on_native(use, name, dtype, sizes):
    check(OPS[name], use("native"), arguments(OPS[name], dtype, B=1, **sizes))


@pytest.mark.parametrize("name", ["linear", "add_norm"])
def test_threads_give_the_same_bits_on_native(use, name):
    op, arrays = OPS[name], arguments(OPS[name], T=300, F=2100)
    run = jax.jit(with_gradients(functools.partial(op.ours, backend=use("native"))))
    assert_right(first := run(*arrays), op, arrays)
    for _ in range(3):
        np.testing.assert_equal(*jax.device_get((run(*arrays), first)))


@pytest.mark.parametrize("how", ["jit", "explicit", "shard_map"])
@pytest.mark.parametrize("name", KINDS)
@pytest.mark.sampled
def test_a_sharded_batch_is_not_gathered(backend, name, how):
    op, kind = OPS[name], AxisType.Explicit if how == "explicit" else AxisType.Auto
    mesh, arrays = jax.make_mesh((4,), ("data",), (kind,)), arguments(op)
    specs = tuple(P("data") if x.ndim == 3 else P() for x in arrays)
    function = local = functools.partial(op.ours, backend=backend)
    if how == "shard_map":
        summed = "loss" in name
        total = (lambda *x: jax.lax.psum(local(*x), "data")) if summed else local
        function = jax.shard_map(
            total, mesh=mesh, in_specs=specs, out_specs=P() if summed else P("data")
        )
    placed = [jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(arrays, specs, strict=True)]
    compiled = jax.jit(with_gradients(function)).lower(*placed).compile()
    assert "all-gather" not in compiled.as_text()
    assert_right(compiled(*placed), op, arrays)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.sampled
def test_vmap_and_remat(backend, name):
    op, arrays = OPS[name], arguments(OPS[name])
    each = jax.checkpoint(functools.partial(op.ours, backend=backend))
    mapped = jax.vmap(each, [0 if x.ndim == 3 else None for x in arrays])
    function = (lambda *x: mapped(*x).sum()) if "loss" in name else mapped
    assert_right(jax.jit(with_gradients(function))(*arrays), op, arrays)


@pytest.mark.parametrize("name", KINDS)
def test_the_platform_chooses_and_a_nan_stays_visible(use, name):
    op, arrays = OPS[name], arguments(OPS[name])
    use("native")
    traced = jax.jit(op.ours).trace(*arrays)
    assert "Sunformer" in traced.lower(lowering_platforms=("cpu",)).as_text()
    assert "Sunformer" not in traced.lower(lowering_platforms=("tpu",)).as_text()
    arrays[0][0, 0, 0] = np.nan
    assert np.isnan(jax.tree.leaves(op.ours(*arrays))[-1]).any()


def test_float32_gradients_pass_through_a_narrow_activation(each_isa):
    op, arrays = OPS["swiglu"], arguments(OPS["swiglu"], "float16")
    function = functools.partial(op.ours, dtype="float16", backend=each_isa)
    out, pull_back = jax.vjp(function, *map(np.float32, arrays))
    assert {x.dtype.name for x in jax.tree.leaves(pull_back)} == {"float16"}
    assert_right([out, *(x * 2.0**40 for x in pull_back(out / 2.0**40))], op, arrays)


def test_logits_never_exist_whole(backend):
    x, table = (jax.ShapeDtypeStruct((size, 8), jnp.float32) for size in (8192, 16384))
    gradient = jax.jit(jax.grad(functools.partial(our_loss, backend=backend), (0, 1)))
    temporary = gradient.lower(x, table).compile().memory_analysis().temp_size_in_bytes
    assert temporary < 4 * 8192 * 16384 / 4


@pytest.mark.parametrize("target", [-100, -1, 3])
@pytest.mark.sampled
def test_a_target_out_of_range_gives_nan_unless_its_weight_is_0(backend, target):
    def of_weight(weight):
        options = {"targets": [0, target], "weights": [1, weight], "backend": backend}
        function = functools.partial(sunformer.linear_cross_entropy, **options)
        return jax.value_and_grad(function)(np.full((2, 3), 1e4, np.float32), np.eye(3, dtype="f"))

    value, gradient = of_weight(0)
    assert value == pytest.approx(np.log(3), abs=1e-3)
    np.testing.assert_array_equal(gradient[1], 0)
    assert np.isnan(of_weight(1)[0])


X = np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sunformer.linear(X, X), r"kernel must have shape \(3, N\), got \(2, 3\)"),
        (lambda: sunformer.linear(X.astype(int), X.T), "x must be float32.* got int32"),
        (lambda: sunformer.linear(X, X.T, backend="cudnn"), "backend must be one of"),
        (lambda: sunformer.linear(X, X.T, tiles=(0, 1)), "tiles must be positive"),
        (lambda: sunformer.add_norm(X, X.T, X[0]), r"y must have shape \(2, 3\), got \(3, 2\)"),
        (lambda: sunformer.activate(X, "tanh"), "one of gelu"),
        (lambda: sunformer.activate(X, gate=np.float16(X)), "gate must have x's dtype"),
        (lambda: sunformer.linear_cross_entropy(X, X, [0]), r"must have shape \(2,\), got \(1,\)"),
        (lambda: sunformer.linear_cross_entropy(X, X, [0, 0], dtype="float16"), "loss scale"),
    ],
)
def test_a_bad_argument_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("peak", [-9e3, np.inf, np.nan])
@pytest.mark.sampled
def test_the_largest_magnitude(each_isa, peak):
    arrays = [np.ones((3, 70_001), np.float32), np.ones(5, np.float16)]
    arrays[0][2, -1] = peak
    function = amax.reference if each_isa == "xla" else amax.amax
    mapped = jax.shard_map(function, mesh=jax.make_mesh((1,), ("x",)), in_specs=P(), out_specs=P())
    np.testing.assert_equal(jax.jit(mapped)(*arrays).item(), abs(peak))
