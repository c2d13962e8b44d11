"""`sunformer.accelerate` on functions that know nothing of sunformer."""

import functools
import types

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import sunformer
from sunformer import Policy, UserError, accelerate
from sunformer.precision.formats import PRODUCTS

RNG = np.random.default_rng(0)
X = jnp.array(RNG.standard_normal((4, 6, 8), "f"))
W = {"a": jnp.array(RNG.standard_normal((8, 8), "f")) / 3}
W["stack"] = jnp.array(RNG.standard_normal((2, 8, 8), "f")) / 3
close = functools.partial(chex.assert_trees_all_close, rtol=2e-5, atol=2e-5)

# A format with an exact effect: each of a matmul's two operands is doubled.
sunformer.register_format("doubled", lambda x: 2 * x)
FOUR_TIMES = Policy(rules={"*": dict.fromkeys(PRODUCTS, "doubled")})


def mesh(kind="Auto"):
    return jax.make_mesh((2,), ("data",), (jax.sharding.AxisType[kind],), devices=jax.devices()[:2])


def straight_through(dot):
    @jax.custom_vjp
    def layer(w, x):
        return jnp.round(dot(x, w))

    def backward(saved, g):
        return 3 * jnp.einsum("btk,btn->kn", saved[1], g), dot(g, saved[0].T)

    layer.defvjp(lambda w, x: (layer(w, x), (w, x)), backward)
    return layer


def steep(dot):
    layer = jax.custom_jvp(lambda w, x: jnp.tanh(dot(x, w)))
    layer.defjvp(lambda primals, tangents: (layer(*primals), 5 * dot(tangents[1], primals[0])))
    return layer


def patches(w, x):
    layout = "NCW", "OIW", "NCW"
    return jax.lax.conv_general_dilated(
        x, w[:6].reshape(4, 6, 2), (2,), "VALID", None, None, layout
    )


def in_shard_map(w, x, dot):
    specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P("data")}
    return jax.shard_map(lambda w, x: dot(x, w), mesh=mesh(), **specs)(w["a"], x)


# Each gets `dot(x, w)`, and `times` for other forms of a matmul. The reference's are four times.
FORMS = {
    "tied": lambda w, x, dot, times: dot(x + w["a"][jnp.zeros((4, 6), int)], w["a"].T),
    "weight first": lambda w, x, dot, times: times(jnp.einsum("nk,btk->ntb", w["a"], x)),
    "general": lambda w, x, dot, times: times(
        jnp.einsum("btij,jni->btn", x.reshape(4, 6, 2, 4), w["a"].reshape(4, 8, 2))
    ),
    "experts": lambda w, x, dot, times: times(jnp.einsum("etk,ekn->etn", x[:2], w["stack"])),
    "vector": lambda w, x, dot, times: times(w["a"] @ x[0, 0]),
    "normalised": lambda w, x, dot, times: dot(x, w["a"] / jnp.linalg.norm(w["a"], axis=0)[None]),
    "merged lora": lambda w, x, dot, times: dot(x, w["a"] + w["stack"][0] @ w["stack"][1]),
    "pruned": lambda w, x, dot, times: dot(x, w["a"] * np.tri(8, dtype="f")),
    "patches": lambda w, x, dot, times: times(patches(w["a"], x)),
    "jit": lambda w, x, dot, times: jax.jit(lambda x: dot(x, w["a"]))(x),
    "scan of remat": lambda w, x, dot, times: jax.lax.scan(
        jax.checkpoint(lambda x, v: (jnp.tanh(dot(x, v)), dot(x, w["a"]))), x, w["stack"]
    )[1],
    "cond": lambda w, x, dot, times: jax.lax.cond(
        x[0, 0, 0] > 0, lambda: dot(x, w["a"]), lambda: dot(x, w["stack"][1])
    ),
    "fori": lambda w, x, dot, times: jax.lax.fori_loop(0, 2, lambda n, x: dot(x, w["stack"][n]), x),
    "custom_vjp": lambda w, x, dot, times: straight_through(dot)(w["a"], x),
    "custom_jvp": lambda w, x, dot, times: steep(dot)(w["a"], x),
    "shard_map": lambda w, x, dot, times: in_shard_map(w, x, dot),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_matmul_by_a_weight_takes_the_format_in_both_passes(form):
    def plain(w, x, factor=1):
        y = FORMS[form](w, x, lambda x, w: factor * (x @ w), lambda y: factor * y)
        return (y * jnp.cos(jnp.arange(y.size)).reshape(y.shape)).sum() / 4

    got = jax.jit(jax.value_and_grad(accelerate(plain, FOUR_TIMES), (0, 1)))(W, X)
    close(got, jax.jit(jax.value_and_grad(functools.partial(plain, factor=4), (0, 1)))(W, X))


def test_a_while_loop_and_forward_mode_work():
    def looped(w, x):
        def turn(carry):
            return carry[0] + 1, carry[1] @ w["a"]

        return jax.lax.while_loop(lambda carry: carry[0] < 2, turn, (0, x))[1]

    close(accelerate(looped, FOUR_TIMES)(W, X), 16 * looped(W, X))
    close(jax.jvp(accelerate(looped, "float32"), (W, X), (W, X)), jax.jvp(looped, (W, X), (W, X)))


def mlp(w, x):
    return jnp.tanh(jnp.tanh(x @ w["a"]) @ w["stack"][0]).mean()


def test_int8_is_that_of_linear():
    def by_hand(w, x):
        for kernel in (w["a"], w["stack"][0]):
            x = jnp.tanh(Policy("int8").format("layer").linear(x, kernel).astype("f"))
        return x.mean()

    got, want, exact = (jax.jit(jax.grad(f))(W, X) for f in (accelerate(mlp), by_hand, mlp))
    close(got, want)
    assert 1e-3 < np.linalg.norm(got["a"] - exact["a"]) / np.linalg.norm(exact["a"]) < 0.05


def test_vmap_outside_gives_one_matmul_and_per_example_gradients():
    fast = accelerate(mlp, FOUR_TIMES)
    batched = jax.grad(lambda w: jax.vmap(fast, (None, 0))(w, X).mean())
    assert " scan[" not in str(jax.make_jaxpr(batched)(W))
    close(jax.jit(batched)(W), jax.jit(jax.grad(fast))(W, X))
    each = jax.jit(jax.vmap(jax.grad(fast), (None, 0)))(W, X)
    close(each["a"][1], jax.jit(jax.grad(fast))(W, X[1])["a"])
    ensemble = jax.tree.map(lambda w: jnp.stack([w, -w]), W)
    close(jax.jit(jax.vmap(fast, (0, None)))(ensemble, X)[0], fast(W, X))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_sharded_batch_gives_the_same_gradient(kind):
    gradient, want = jax.grad(accelerate(mlp, "float32")), jax.grad(mlp)(W, X)
    with jax.set_mesh(mesh(kind)):
        w, x = jax.device_put(W, jax.P()), jax.device_put(X, jax.P("data"))
        mapped = jax.shard_map(gradient, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P())
        found = jax.jit(gradient)(w, x), jax.tree.map(lambda g: g / 2, jax.jit(mapped)(w, x))
    close(*jax.device_get(found), want)


def test_a_loss_scale_keeps_its_float16_gradients():
    def tiny(w, x, scales):
        return 2.0**-26 * sunformer.branch(lambda x: mlp(w, x), scales and scales["mlp"])(x)

    policy = Policy("float16", scales={"mlp": 2.0**30})
    tx = sunformer.with_loss_scaling(optax.identity(), branches=["mlp"], policy=policy)
    _, grads, _ = sunformer.value_and_grad(accelerate(tiny, policy))(W, tx.scales(tx.init(W)), X)
    want = jax.grad(tiny)(W, X, None)["a"]
    assert 0 < np.linalg.norm(grads["a"] - want) < 0.01 * np.linalg.norm(want)
    assert not jax.grad(accelerate(tiny, policy))(W, X, None)["a"].any()


class Tagger(nnx.Module):
    def __init__(self, rngs):
        self.embed, self.norm = nnx.Embed(9, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
        self.conv, self.dropout = nnx.Conv(8, 8, 3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x, note="plain"):
        x = self.dropout(self.norm(self.conv(self.attention(x))))
        self.hidden = nnx.Intermediate(x)
        return self.embed.attend(x), note


def test_an_nnx_modules_state_moves_on_and_other_values_pass_through():
    ours, theirs = Tagger(nnx.Rngs(0)), Tagger(nnx.Rngs(0))
    fast = accelerate(Tagger.__call__, "float32")
    for _ in range(2):
        (got, note), (want, _) = fast(ours, X, note="kept"), theirs(X)
        close(got, want)
    assert note == "kept"
    floats = nnx.Not(nnx.RngState)
    close(nnx.state(ours, floats), nnx.state(theirs, floats))


def test_a_bare_variable_changes_and_a_dict_keeps_its_order():
    def counting(w, parts, calls):
        calls[...] += 1
        return jnp.concatenate(list(parts.values())) @ w["a"]

    parts, calls = {"z": X[0], "a": X[1]}, nnx.Variable(jnp.zeros(()))
    close(accelerate(counting, "float32")(W, parts, calls), counting(W, parts, calls))
    assert calls[...] == 2
    with pytest.raises(UserError, match="SimpleNamespace, which is no pytree"):
        accelerate(lambda w: types.SimpleNamespace(y=X @ w["a"]))(W)


def test_a_rule_for_any_of_several_joined_weights_sets_their_matmul():
    def fused(w, x):
        return x @ jnp.concatenate([w["a"], w["stack"][0]], 1)

    fast = accelerate(fused, Policy(rules={"stack": {"forward": "doubled"}}))
    close(fast(W, X), 4 * fused(W, X))
    assert "a + stack" in fast.explain(W, X)


def test_logits_whose_choice_is_fed_back_are_still_a_heads():
    def twice(w, x):
        logits = x @ w["a"]
        return jax.nn.logsumexp(logits) + (w["a"][logits.argmax(-1)] @ w["stack"][0]).sum()

    lines = accelerate(twice).explain(W, X).splitlines()
    assert [line.endswith("(logits)") for line in lines[1:3]] == [True, False]


def test_the_table_has_each_format_and_each_reason():
    policy = Policy("int8", {"attention/out": {"weight_gradient": "float32"}})
    lines = accelerate(Tagger.__call__, policy).explain(Tagger(nnx.Rngs(0)), X).splitlines()
    rows = {line.split()[0]: " ".join(line.split()) for line in lines if line}
    assert rows["attention/query"].endswith("(8, 2, 4) int8 int8 int8 bfloat16")
    assert rows["attention/out"].endswith("int8 int8 float32 bfloat16")
    assert rows["embed"].endswith("int8 bfloat16 bfloat16 float32 (logits)")
    assert "convolution with overlap" in rows["conv"]
    assert rows["-"].endswith("neither operand is a weight")


@pytest.mark.parametrize(
    "function",
    [
        lambda w, x: sunformer.linear(x, w["stack"][0]),
        lambda w, x: (x[0, :1] * w["stack"][0, 0, :][None]) @ x[0].T,
        lambda w, x: (x[0] + w["stack"][0, :6]) @ x[0].T,
        lambda w, x: x.astype("complex64") @ w["stack"][0].astype("complex64"),
        lambda w, x: jnp.linalg.solve(w["stack"][0], x[0].T),
    ],
)
def test_what_it_cannot_take_runs_unchanged(function):
    got = jax.jit(accelerate(lambda w, x: (function(w, x), x @ w["a"]), FOUR_TIMES))(W, X)
    close(got, (function(W, X), 4 * X @ W["a"]))


@pytest.mark.parametrize(
    ("function", "policy", "message"),
    [
        (lambda w, x: x @ W["a"], "int8", "would change nothing.*first argument"),
        (mlp, Policy("int8", {"*": {"compute": "float32"}}), "leaves every matmul"),
        (mlp, Policy("int8", {"b": {"forward": "float32"}}), "'b' matches no layer"),
        (lambda w, x: x @ w["a"], Policy(rules={"stack": {"forward": "int8"}}), "has a matmul"),
        (lambda w, x: accelerate(mlp)(w, x), "int8", "no `accelerate` inside"),
        (nnx.Linear(8, 8, rngs=nnx.Rngs(0)), "int8", "lambda model, x"),
    ],
)
def test_a_policy_that_would_change_nothing_is_refused(function, policy, message):
    with pytest.raises(UserError, match=message):
        accelerate(function, policy)(W, X)


class Outliers(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.Dense(64, name="plain")(x)
        spiky = x.at[..., 0].set(1e5)
        kernel = self.param("spiky", lambda key: jax.random.normal(key, (64, 8)).at[0].set(0))
        frozen = jax.lax.stop_gradient(linen.Dense(8, name="frozen")(x))
        return linen.Dense(8, name="last")(frozen + steep(jnp.matmul)(kernel / 8, spiky))


@pytest.mark.parametrize("dtype", ["int8", pytest.param("float16", marks=pytest.mark.slow)])
def test_calibrate_takes_the_same_function_and_its_policy_mends_it(dtype):
    def loss(params, x, y):
        return ((Outliers().apply(params, x) - y) ** 2).mean()

    params = jax.jit(Outliers().init)(jax.random.key(0), X)
    found = sunformer.calibrate(loss, params, [(X, X)], dtype=dtype)
    assert {"spiky", "frozen"} <= found.promoted.keys()
    exact = pytest.approx(float(loss(params, X, X)), rel=0.03)
    assert float(accelerate(loss, found.policy)(params, X, X)) == exact
    assert float(accelerate(loss, dtype)(params, X, X)) != exact


@pytest.mark.slow
def test_calibrate_takes_an_nnx_module_with_state_and_a_function_that_gives_logits():
    model = Tagger(nnx.Rngs(0))
    found = sunformer.calibrate(accelerate(Tagger.__call__), model, [(X, "note")], dtype="int8")
    assert "attention/value" in str(found)
    assert not model.norm.mean[...].any()


@pytest.mark.parametrize("is_mapped", [False, True])
def test_the_ring_in_an_nnx_optimizer_on_an_explicit_mesh_equals_adamw(is_mapped):
    def trained(tx, wrap, x):
        model = nnx.Linear(8, 3, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        loss = accelerate(lambda model, x: jnp.sin(model(x)).mean(), "float32")

        @nnx.jit
        @wrap
        def step(model, optimizer, x):
            optimizer.update(model, nnx.grad(loss)(model, x))

        for _ in range(3):
            step(model, optimizer, x)
        return jax.device_get(model.kernel[...]), optimizer

    state = nnx.StateSharding({nnx.PathContains("opt_state"): jax.P("data"), ...: jax.P()})
    with jax.set_mesh(two := mesh("Explicit")):
        specs = {"in_specs": (jax.P(), state, jax.P("data")), "out_specs": None}
        wrap = nnx.shard_map(mesh=two, check_vma=False, **specs) if is_mapped else lambda f: f
        ring = sunformer.ring_adamw(0.1, axis_name="data", eps=0.1)
        got, optimizer = trained(ring, wrap, jax.device_put(X, jax.P("data")))
    close(got, trained(optax.adamw(0.1, eps=0.1), lambda f: f, X)[0])
    moment = optimizer.opt_state.inner_state[0].mu["kernel"].get_value()
    assert moment.addressable_data(0).size == 8 * 3 // 2
