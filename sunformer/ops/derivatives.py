"""Derivatives of any order, forward and reverse, for ops whose first gradient is a kernel.

`jax.custom_vjp` has no forward mode. Here an op's tangent is a linear primitive, whose transpose is
the op's own backward pass: `jax.grad` runs that alone. Anything more differentiates the two passes,
and there each kernel takes the derivatives of a reference in plain JAX.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from sunformer.ops.sharding import vary_like
from sunformer.trees import Function, Tree

Leaves = Sequence[jax.Array]
Axes = Sequence[int | None]


def like(reference: Function, kernel: Function, *arguments: Tree) -> Tree:
    """Returns `kernel(*arguments)`, with the derivatives of `reference`.

    It is no `jax.custom_jvp`, since JAX 0.10 drops those from a loop that it has differentiated.
    """
    out = kernel(*jax.lax.stop_gradient(arguments))
    results, out_tree = jax.tree.flatten(out)
    given, in_tree = jax.tree.flatten(arguments)

    def flat(*xs: jax.Array) -> Leaves:
        return jax.tree.leaves(reference(*jax.tree.unflatten(in_tree, xs)))

    marked = _like.bind(*results, *given, reference=flat, count=len(results))
    return jax.tree.unflatten(out_tree, marked)


def barrier(tree: Tree) -> Tree:
    """Applies `optimization_barrier`, with the derivatives of the identity.

    JAX 0.12 cannot transpose its own if a leaf's tangent is zero.
    """
    return like(lambda x: x, jax.lax.optimization_barrier, tree)


def differentiable(
    compute: Function, forward: Function, backward: Function, *, tells_forward: bool = False
) -> Function:
    """Builds an op of `(static, *arguments)` with a custom VJP that also has forward mode.

    Args:
      compute: the op, where no derivative is asked for.
      forward: takes the same, and gives the result and the residuals.
      backward: takes `static`, the residuals, the result's cotangent and a flag for each argument's
        leaf that says if it is wanted. It gives the arguments' cotangents. None is zero, both ways.
      tells_forward: `forward` gets those flags too, as `wanted=`.
    """

    def rule(static: object, primals: Tree, tangents: Tree) -> tuple[Tree, Tree]:
        in_tangents = jax.tree.leaves(tangents)
        in_tree: Tree = jax.tree.structure(tangents)
        wanted = [not isinstance(x, SymbolicZero) for x in in_tangents]
        flags = jax.tree.unflatten(in_tree, wanted)
        out, saved = forward(static, *primals, **({"wanted": flags} if tells_forward else {}))
        results, out_tree = jax.tree.flatten(out)
        residuals, saved_tree = jax.tree.flatten(saved)
        are_floats = [jnp.issubdtype(x.dtype, jnp.inexact) for x in results]

        def pull_back(residuals: Leaves, cotangents: Leaves) -> Leaves:
            g = jax.tree.unflatten(out_tree, _among(cotangents, are_floats, itertools.repeat(None)))
            outputs = backward(static, jax.tree.unflatten(saved_tree, residuals), g, flags)
            each = jax.tree.broadcast(outputs, flags, is_leaf=lambda x: x is None)
            return list(itertools.compress(in_tree.flatten_up_to(each), wanted))

        types = [jax.typeof(x).to_tangent_aval() for x in itertools.compress(results, are_floats)]
        inputs = *residuals, *itertools.compress(in_tangents, wanted)
        outputs = _tangent.bind(*inputs, linear=_Linear(pull_back, len(residuals), tuple(types)))
        zeros = (zero_from_primal(x, symbolic_zeros=True) for x in results)
        return out, jax.tree.unflatten(out_tree, _among(outputs, are_floats, zeros))

    op = jax.custom_jvp(compute, nondiff_argnums=(0,))
    op.defjvp(rule, symbolic_zeros=True)
    return op


def _among(some: Leaves, flags: Sequence[bool], others: Tree) -> list[Tree]:
    """Merges two sequences: the next of `some` where a flag is true, and else `others`' entry."""
    remaining = iter(some)
    return [next(remaining) if flag else other for flag, other in zip(flags, others, strict=False)]


@dataclasses.dataclass(frozen=True)
class _Linear:
    """A linear map that is given by its transpose. Its operands are residuals, then tangents."""

    pull_back: Callable[[Leaves, Leaves], Leaves]
    num_residuals: int
    types: tuple[jax.core.ShapedArray, ...]  # of its results

    def zeros(self) -> list[jax.Array]:
        return [ad.instantiate_zeros(ad.Zero(x)) for x in self.types]

    def __call__(self, *operands: jax.Array) -> Leaves:
        pull_back = functools.partial(self.pull_back, operands[: self.num_residuals])
        outputs, push_forward = jax.vjp(pull_back, self.zeros())
        pairs = zip(outputs, operands[self.num_residuals :], strict=True)
        return push_forward([None if x is None else t for x, t in pairs])[0]


def _transpose(cotangents: Tree, *operands: jax.Array, linear: _Linear) -> list[Tree]:
    given = [None if isinstance(x, ad.Zero) else x for x in cotangents]
    if all(x is None for x in given):
        return [None] * len(operands)
    outputs = linear.pull_back(operands[: linear.num_residuals], given)  # type: ignore[arg-type]
    pairs = zip(outputs, operands[linear.num_residuals :], strict=True)
    of_tangents = [x if ad.is_undefined_primal(t) else None for x, t in pairs]
    return [None] * linear.num_residuals + of_tangents


def _jvp(primals: Leaves, tangents: Tree, linear: _Linear) -> Tree:
    return jax.jvp(linear, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


def _batch_size(operands: Leaves, axes: Axes) -> int:
    return next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)


def _in_front(operands: Leaves, axes: Axes, size: int) -> Leaves:
    return jax.vmap(lambda *xs: xs, tuple(axes), axis_size=size)(*operands)


def _batched(operands: Leaves, axes: Axes, linear: _Linear) -> Tree:
    """Batches the tangent primitive as one primitive, so its transpose stays the backward pass."""
    size, count = _batch_size(operands, axes), linear.num_residuals
    in_front = _in_front(operands[count:], axes[count:], size)
    pull_back = jax.vmap(lambda xs, g: linear.pull_back(xs, g), (tuple(axes[:count]), 0))
    types = tuple(map(jax.typeof, jax.vmap(linear.zeros, axis_size=size)()))
    outputs = _tangent.bind(*operands[:count], *in_front, linear=_Linear(pull_back, count, types))
    return outputs, [0] * len(outputs)


def _evaluate(*operands: jax.Array, linear: _Linear) -> Leaves:
    """Applies the linear map, without the kernels' own pass at zero, which nothing reads."""
    traced = jax.make_jaxpr(linear)(*operands)
    live, _ = partial_eval.dce_jaxpr(traced.jaxpr, [True] * len(linear.types), instantiate=True)
    return jax.core.eval_jaxpr(live, traced.consts, *operands)


_tangent = Primitive("tangent")
_tangent.multiple_results = True
_tangent.def_impl(_evaluate)
_tangent.def_abstract_eval(lambda *_, linear: linear.types)
mlir.register_lowering(_tangent, mlir.lower_fun(_evaluate))
ad.primitive_transposes[_tangent] = _transpose
ad.primitive_jvps[_tangent] = _jvp
batching.primitive_batchers[_tangent] = _batched


def _like_jvp(primals: Leaves, tangents: Tree, reference: Function, count: int) -> Tree:
    results = _like.bind(*primals, reference=reference, count=count)
    in_tangents = tuple(map(ad.instantiate_zeros, tangents[count:]))
    outputs = jax.jvp(reference, tuple(primals[count:]), in_tangents)[1]
    return results, [vary_like(t.astype(x.dtype), x) for x, t in zip(results, outputs, strict=True)]


def _like_batched(operands: Leaves, axes: Axes, reference: Function, count: int) -> Tree:
    size = _batch_size(operands, axes)
    results = _in_front(operands[:count], axes[:count], size)
    mapped = jax.vmap(reference, tuple(axes[count:]), axis_size=size)
    return _like.bind(*results, *operands[count:], reference=mapped, count=count), [0] * count


def _first(*operands: Tree, reference: Function, count: int) -> list[Tree]:
    return list(operands[:count])


# Takes a kernel's results and then its arguments, and gives the results as they are.
_like = Primitive("like")
_like.multiple_results = True
_like.def_impl(_first)
_like.def_abstract_eval(_first)
mlir.register_lowering(_like, lambda _, *xs, **static: _first(*xs, **static), cacheable=False)
ad.primitive_jvps[_like] = _like_jvp
batching.primitive_batchers[_like] = _like_batched
