"""`mask_mod`, `score_mod`, the log-sum-exp and `dot_product_attention`, against plain JAX."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sunformer

B, T, H, E = 2, 75, 2, 8  # which no tile divides
TILES = (32, 32)
RNG = np.random.default_rng(0)
Q, D_OUT = RNG.standard_normal((2, B, T, H, E), "f")
K, V = RNG.standard_normal((2, B, T, 1, E), "f")
TABLE = RNG.standard_normal((H, 2 * T), "f")
DOCUMENTS = jnp.array(np.sort(RNG.integers(3, size=(B, T))))
close = functools.partial(chex.assert_trees_all_close, rtol=1e-4, atol=2e-5)


def in_document(b, h, i, j):
    return (DOCUMENTS[b, i] == DOCUMENTS[b, j]) & ((j % 3 != h) | (i == j))


def relative(table):
    return lambda score, b, h, i, j: score + table[h, i - j + T]


def gated(table):
    return lambda score, b, h, i, j: jnp.tanh(score) * table[h, i - j + T] + score * b


def plain(q, k, v, mask_mod=None, score_mod=None, bias=0.0, causal=False, return_lse=True):
    b, h, i, j = jnp.indices((len(q), H, q.shape[1], k.shape[1]))
    i += k.shape[1] - q.shape[1]
    x = jnp.einsum("BTHE,BSE->BHTS", q, k[:, :, 0]) * E**-0.5 + bias
    x = score_mod(x, b, h, i, j) if score_mod else x
    x = jnp.where(mask_mod(b, h, i, j), x, -jnp.inf) if mask_mod else x
    x = jnp.where(j <= i, x, -jnp.inf) if causal else x
    return jnp.einsum("BHTS,BSE->BTHE", jax.nn.softmax(x), v[:, :, 0]), jax.nn.logsumexp(x, -1)


def with_gradients(attend, make_mod, **options):
    def loss(q, k, v, table, bias):
        score_mod = make_mod and make_mod(table)
        out, lse = attend(q, k, v, score_mod=score_mod, bias=bias, return_lse=True, **options)
        return (out * D_OUT).sum() + jnp.sin(lse).sum(), (out, lse)

    return jax.jit(jax.grad(loss, range(5), has_aux=True))(Q, K, V, TABLE, TABLE[None, :, None, :T])


@pytest.mark.parametrize(
    ("name", "make_mod"),
    [
        ("native-fine", None),
        ("native-fine", relative),
        ("xla-fine", gated),
        pytest.param("native-coarse", relative, marks=pytest.mark.slow),
        pytest.param("xla-coarse", relative, marks=pytest.mark.slow),
        pytest.param("xla-none", gated, marks=pytest.mark.slow),
    ],
)
def test_values_and_all_gradients_equal_plain_jax(bind, name, make_mod):
    options = {"mask_mod": in_document, "causal": True}
    ours = functools.partial(bind(name), tiles=TILES)
    close(with_gradients(ours, make_mod, **options), with_gradients(plain, make_mod, **options))


def test_indices_are_positions_so_decoding_in_chunks_equals_one_pass():
    attend = functools.partial(sunformer.attention, causal=True, mask_mod=in_document, tiles=TILES)
    options = {"score_mod": relative(jnp.array(TABLE))}
    whole, _ = plain(Q, K, V, in_document, causal=True, **options)
    close(attend(Q[:, 40:60], K, V, q_offset=40, **options), whole[:, 40:60])


def test_dropout_and_rows_that_see_nothing_are_as_with_a_dense_mask():
    def late(b, h, i, j):
        return (i > 40) & (j > 33)

    def gradients(**mask):
        def loss(*qkv):
            key = jax.random.key(0)
            out = sunformer.attention(*qkv, dropout_rate=0.3, dropout_key=key, tiles=TILES, **mask)
            return (out * D_OUT).sum(), out

        return jax.jit(jax.grad(loss, range(3), has_aux=True))(Q, K, V)

    got = gradients(mask_mod=late)
    close(got, gradients(mask=late(0, 0, *jnp.indices((T, T)))))
    assert not got[1][:, :41].any()


def test_a_hidden_tile_is_never_read():
    poisoned = np.where(np.arange(64)[None, :, None, None] < 32, V[:, :64], np.nan)
    first = {"mask_mod": lambda b, h, i, j: j < 32, "tiles": TILES, "backend": "xla"}
    assert np.isfinite(sunformer.attention(Q, K[:, :64], poisoned, **first)).all()


def test_memory_is_linear_in_the_length():
    def temporaries(length):
        def loss(q, table):
            mods = {"score_mod": gated(table), "mask_mod": lambda b, h, i, j: (i - j) % 2 == 0}
            return sunformer.attention(q, q, q, **mods).sum()

        q = jax.ShapeDtypeStruct((1, length, H, E), "f")
        compiled = jax.jit(jax.grad(loss, (0, 1))).lower(q, TABLE).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporaries(2**14) < 2**28 / 8  # a bit for each pair of positions would take that


@pytest.mark.slow
@pytest.mark.parametrize("make_mod", [relative, gated])
def test_a_replicated_table_gets_its_gradient_under_shard_map_and_vmap(make_mod):
    def loss(attend, table, q, k, v, documents):
        def same(b, h, i, j):
            return documents[b, i] == documents[b, j]

        def score_mod(score, b, *indices):
            return make_mod(table)(score, 0 * b, *indices)

        return (attend(q, k, v, mask_mod=same, score_mod=score_mod, return_lse=True)[0] ** 2).sum()

    ours = functools.partial(loss, functools.partial(sunformer.attention, tiles=TILES))
    rows, mesh = (Q, K, V, DOCUMENTS), jax.sharding.Mesh(jax.devices()[:2], "data")
    want = jax.jit(jax.grad(functools.partial(loss, plain)))(TABLE, *rows)
    specs = (jax.P(), *[jax.P("data")] * 4)
    sharded = jax.shard_map(jax.grad(ours), mesh=mesh, in_specs=specs, out_specs=jax.P())
    close(jax.jit(sharded)(TABLE, *rows), want)
    each = jax.vmap(jax.grad(ours), (None, 0, 0, 0, 0))
    close(jax.jit(each)(TABLE, *(x[:, None] for x in rows)).sum(0), want)


@pytest.mark.parametrize(
    ("score_mod", "backend"),
    [
        (lambda s, b, h, i, j: s - abs(i - j) * 0.5**h + 1, "native"),
        (lambda s, b, h, i, j: 1 - s, "xla"),
        (lambda s, b, h, i, j: s + s, "xla"),
        (lambda s, b, h, i, j: s + jax.lax.stop_gradient(jnp.round(s) - s), "xla"),
        (lambda s, b, h, i, j: 1.0 * i, "xla"),
    ],
)
def test_only_a_mod_that_adds_a_term_runs_natively(use, score_mod, backend):
    use("native")
    assert sunformer.attention_plan(Q, K, V, score_mod=score_mod).backend == backend


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask_mod": lambda b, h, i, j: i - j}, "mask_mod must give one bool"),
        ({"score_mod": lambda s, b, h, i, j: s + jnp.ones(3)}, r"gave float32\[3\]"),
        ({"score_mod": relative(TABLE)}, "index JAX arrays"),
        ({"mask_mod": np.ones((T, T), bool)}, r"must be a function of \(b, h, i, j\)"),
        ({"score_mod": lambda s, *_: s * 2, "backend": "native"}, "score [+] term"),
        ({"mask_mod": in_document, "backend": "cudnn"}, "takes no mask_mod"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sunformer.attention(Q, K, V, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "scale": 0.2, "bias": TABLE[None, :, None, :T]},
        {"local_window_size": (5, 2), "mask": np.arange(T)[None] != 7, "return_residual": True},
        {"query_seq_lengths": np.int32([9, 40]), "key_value_seq_lengths": np.int32([70, 3])},
    ],
)
def test_dot_product_attention_equals_that_of_jax(options):
    ours, theirs = (
        jax.jit(functools.partial(x.dot_product_attention, **options)) for x in (sunformer, jax.nn)
    )
    with jax.numpy_rank_promotion("allow"):
        close(ours(Q[:, :40], K, V), theirs(Q[:, :40], K, V))
        if "is_causal" in options:
            close(ours(Q[0], K[0], V[0]), theirs(Q[0], K[0], V[0]))
