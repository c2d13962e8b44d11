"""Muon's orthogonalization: five Newton-Schulz steps, which take each singular value towards 1.

A step is X <- Z X, where Z = a I + b R + c R^2 and R = X X^T is the Gram matrix on X's shorter
side. The Gram form never makes the X in between. It updates R <- Z R Z and Q <- Z Q, which are
small, square and symmetric, and ends with Q X. Q may stretch by a^5, nearly 500, and R by its
square, so that form needs float32. In bfloat16 the steps run on X itself, which corrects rounding.
"""

import collections
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from sunformer.ops import native
from sunformer.ops.dispatch import NATIVE, XLA, Kernels, choose
from sunformer.ops.sharding import is_on_one_device, vary_like

STEPS = 5
A, B, C = 3.4445, -4.7750, 2.0315  # Keller Jordan's, as in optax
EPSILON = 1e-8
DTYPES = ("float32", "bfloat16")
Stacks = list[jax.Array]  # each is (G, m, n)


def orthogonalize(
    matrices: Sequence[jax.Array], dtype: str = "float32", backend: str = "auto"
) -> list[jax.Array]:
    """Returns each float32 matrix, or stack of them (..., m, n), roughly orthogonalized.

    `dtype` is that of the matmuls' operands. The native kernel is float32, and takes all of the
    matrices in one call. XLA takes those of one shape in one.
    """
    if not matrices:
        return []
    stacks = [x.reshape(-1, *x.shape[-2:]) for x in matrices]
    among = [NATIVE] if dtype == "float32" and is_on_one_device() else []
    choice = choose("newton_schulz", backend, among=among)
    results = choice.run(lambda kernels, xs: kernels.forward(xs, dtype), stacks)
    return [y.reshape(x.shape) for x, y in zip(matrices, results, strict=True)]


def flops(shape: tuple[int, ...]) -> float:
    """Returns the FLOPs of the Gram form on matrices (..., m, n). Symmetric products count half."""
    short, long = sorted(shape[-2:])
    squares = 4 * STEPS - 3
    return math.prod(shape[:-2]) * (3 * short**2 * long + squares * short**3)


def _matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    """Multiplies stacks of matrices. float32 operands are not rounded to TF32."""
    return jnp.matmul(a, b, precision="highest" if a.dtype == jnp.float32 else None)


def _gram_form(x: jax.Array) -> jax.Array:
    identity = jnp.eye(x.shape[1], dtype=x.dtype)[None]
    gram = _matmul(x, x.mT)
    q = identity
    for step in range(STEPS):
        z = A * identity + B * gram + C * _matmul(gram, gram)
        q = _matmul(z, q) if step else z
        gram = _matmul(z, _matmul(gram, z))
    return _matmul(q, x)


def _direct_form(x: jax.Array) -> jax.Array:
    for _ in range(STEPS):
        gram = _matmul(x, x.mT)
        x = A * x + _matmul(B * gram + C * _matmul(gram, gram), x)
    return x


def _on_xla(stacks: Stacks, dtype: str) -> Stacks:
    is_tall = [x.shape[1] > x.shape[2] for x in stacks]
    wide = [x.mT if tall else x for x, tall in zip(stacks, is_tall, strict=True)]
    by_shape = collections.defaultdict[tuple[int, ...], list[int]](list)
    for number, x in enumerate(wide):
        by_shape[x.shape[1:]].append(number)
    iterate = _gram_form if dtype == "float32" else _direct_form
    for numbers in by_shape.values():
        x = jnp.concatenate([wide[n] for n in numbers])
        x /= jnp.linalg.matrix_norm(x, keepdims=True) + EPSILON
        y = iterate(x.astype(dtype)).astype(jnp.float32)
        for n, part in zip(numbers, jax.lax.split(y, [len(wide[n]) for n in numbers]), strict=True):
            wide[n] = part
    return [x.mT if tall else x for x, tall in zip(wide, is_tall, strict=True)]


def _on_native(stacks: Stacks, _dtype: str) -> Stacks:
    settings = {"a": A, "b": B, "c": C, "epsilon": EPSILON}
    results = native.call(
        "SunformerOrthogonalize",
        vary_like(stacks, stacks),
        {str(number): x for number, x in enumerate(stacks)},
        None,
        steps=np.int64(STEPS),
        **{name: np.float32(x) for name, x in settings.items()},
    )
    return vary_like(list(results.values()), stacks)


XLA.register("newton_schulz", Kernels(_on_xla))
NATIVE.register("newton_schulz", Kernels(_on_native))
