"""Makes `vmap` over a linear layer's input give one matmul of more rows, and not a loop of them.

`custom_vmap` has no gradient. So a primitive stands for the layer until it is differentiated or
lowered, and is the layer itself from then on.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from sunformer.trees import Tree

Layer = Callable[[jax.Array, jax.Array], jax.Array]  # from rows (M, K) and a kernel to (M, N)


def by_rows(layer: Layer, x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Returns `layer(x, kernel)`. The layer must treat each row alone, and close over no tracer."""
    # JAX looks into an equation's programs to learn what lowering will need, such as the devices.
    return _by_rows.bind(x, kernel, layer=layer, program=jax.make_jaxpr(layer)(x, kernel))


def _run(x: jax.Array, kernel: jax.Array, layer: Layer, program: ClosedJaxpr) -> jax.Array:
    return jaxpr_as_fun(program)(x, kernel)[0]


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Tree], layer: Layer, **_: Tree) -> Tree:
    x, kernel = primals
    if isinstance(tangents[1], ad.Zero):
        return jax.jvp(lambda x: layer(x, kernel), (x,), (tangents[0],))
    if isinstance(tangents[0], ad.Zero):
        return jax.jvp(lambda kernel: layer(x, kernel), (kernel,), (tangents[1],))
    return jax.jvp(layer, tuple(primals), tuple(tangents))


def _batched(operands: Sequence[jax.Array], axes: Sequence[Tree], layer: Layer, **_: Tree) -> Tree:
    if axes[1] is not None:
        return jax.vmap(layer, tuple(axes))(*operands), 0
    x = jnp.moveaxis(operands[0], axes[0], 0)
    y = by_rows(layer, x.reshape(-1, x.shape[-1]), operands[1])
    return y.reshape(*x.shape[:-1], -1), 0


_by_rows = Primitive("sunformer_rows")
_by_rows.def_impl(_run)
_by_rows.def_abstract_eval(lambda *_, layer, program: program.out_avals[0])
mlir.register_lowering(_by_rows, mlir.lower_fun(_run, multiple_results=False))
ad.primitive_jvps[_by_rows] = _jvp
batching.primitive_batchers[_by_rows] = _batched
