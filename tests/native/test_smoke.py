"""The native kernels against XLA's, in two programs each: few enough to run under emulation."""

import functools

import jax
import numpy as np
import pytest

import sunformer
from sunformer.ops import native


def block(x, kernel, table, dtype, backend):
    ours = {"backend": backend}
    q = sunformer.linear(x, kernel, dtype=dtype, **ours).reshape(1, 70, 2, 19)
    y = sunformer.attention(
        q, q, q, causal=True, fusion="fine" if backend == "native" else "none", **ours
    )
    y = sunformer.activate(y.reshape(x.shape), **ours)
    _, z = sunformer.add_norm(x, y, table[0], **ours)
    return sunformer.linear_cross_entropy(z, table, np.arange(70) % len(table), **ours)


@pytest.mark.skipif(not native.library(), reason=native.NOT_BUILT)
@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-5), ("float16", 5e-3)])
def test_a_block_agrees_with_xla(dtype, error):
    rng = np.random.default_rng(0)
    arrays = [np.float32(rng.normal(0, 0.4, (rows, 38))) for rows in (70, 38, 23)]

    def run(backend):
        function = functools.partial(block, dtype=dtype, backend=backend)
        return map(
            np.array, jax.tree.leaves(jax.jit(jax.value_and_grad(function, (0, 1, 2)))(*arrays))
        )

    for got, want in zip(run("native"), run("xla"), strict=True):
        np.testing.assert_allclose(got, want, atol=error * abs(want).max())


@pytest.mark.skipif(not native.library(), reason=native.NOT_BUILT)
@pytest.mark.parametrize("isa", sorted({*native.supported_instruction_sets()[:1], "baseline"}))
def test_int8_gives_xlas_integers(isa, monkeypatch):
    monkeypatch.setenv("SUNFORMER_ISA", isa)
    rng = np.random.default_rng(0)
    x, kernel, dy = (rng.standard_normal(n, "f") for n in [(21, 1100), (1100, 38), (21, 38)])

    def run(backend):
        products = "int8_hadamard", "int8", "int8"
        layer = functools.partial(sunformer.linear, products=products, backend=backend)
        y, pull_back = jax.vjp(layer, x, kernel)
        return y, *pull_back(dy)

    for got, want in zip(
        *(jax.jit(run, static_argnums=0)(x) for x in ("native", "xla")), strict=True
    ):
        np.testing.assert_allclose(got, want, rtol=0, atol=2e-6 * abs(np.array(want)).max())
