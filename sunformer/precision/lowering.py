"""Lowers a `dot_general`, or a convolution over patches, to a linear layer's matmul."""

import math
from collections.abc import Callable

import jax
from jax.extend.core import JaxprEqn

from sunformer.precision.jaxpr_parts import shape_of

MATMULS = ("dot_general", "conv_general_dilated")
# From rows (M, K), a kernel (K, N) or (N, K), and whether it is the second, to (M, N).
Linear = Callable[[jax.Array, jax.Array, bool], jax.Array]


def dot_general(
    linear: Linear, equation: JaxprEqn, operands: list[jax.Array], side: int, is_transposed: bool
) -> jax.Array:
    """Computes a `dot_general` whose operand `side` is the weight. Batch axes become a loop.

    `is_transposed` says that the weight is a transposed view, so undoing that costs no copy.
    """
    summed, batch = equation.params["dimension_numbers"]
    weight, x = operands[side], operands[1 - side]
    weight_free, x_free = (
        [axis for axis in range(operands[n].ndim) if axis not in (*summed[n], *batch[n])]
        for n in (side, 1 - side)
    )
    stack = [weight.shape[axis] for axis in batch[side]]
    depth = math.prod(weight.shape[axis] for axis in summed[side])
    # The weight's summed axes go in the order that they are stored in.
    weight_summed, x_summed = zip(
        *sorted(zip(summed[side], summed[1 - side], strict=True)), strict=True
    )

    rows = x.transpose(*batch[1 - side], *x_free, *x_summed).reshape(math.prod(stack), -1, depth)
    kernel = weight.transpose(*batch[side], *weight_summed, *weight_free)
    kernel = kernel.reshape(math.prod(stack), depth, -1)
    sums_last = bool(weight_free) and weight_free[-1] < weight_summed[0]
    transposed = sums_last != is_transposed
    kernel = kernel.mT if transposed else kernel
    if len(kernel) == 1:
        y = linear(rows[0], kernel[0], transposed)
    else:
        y = jax.lax.map(lambda pair: linear(pair[0], pair[1], transposed), (rows, kernel))

    y = y.reshape(*stack, *(x.shape[a] for a in x_free), *(weight.shape[a] for a in weight_free))
    if side == 1:
        return y
    first, end = len(stack), len(stack) + len(x_free)
    return y.transpose(*range(first), *range(end, y.ndim), *range(first, end))


def convolution_refusal(equation: JaxprEqn) -> str | None:
    """Returns why a convolution is no matmul of separate patches, as a ViT's first layer is."""
    params = equation.params
    kernel = shape_of(equation.invars[1])
    window = tuple(kernel[axis] for axis in params["dimension_numbers"].rhs_spec[2:])
    factors = *params["lhs_dilation"], *params["rhs_dilation"]
    groups = params["feature_group_count"], params["batch_group_count"]
    is_plain = {*factors, *groups} == {1} and not any(map(any, params["padding"]))
    if is_plain and window == tuple(params["window_strides"]):
        return None
    return "it is a convolution with overlap, gaps, padding or groups"


def convolution(linear: Linear, equation: JaxprEqn, x: jax.Array, weight: jax.Array) -> jax.Array:
    """Computes a convolution that `convolution_refusal` accepts."""
    of_input, of_kernel, of_output = equation.params["dimension_numbers"]
    x = x.transpose(of_input[0], *of_input[2:], of_input[1])  # (batch, *space, channels)
    kernel = weight.transpose(*of_kernel[2:], of_kernel[1], of_kernel[0])
    window = kernel.shape[:-2]
    grid = [size // step for size, step in zip(x.shape[1:-1], window, strict=True)]

    covered = x[(slice(None), *(slice(n * step) for n, step in zip(grid, window, strict=True)))]
    split = covered.reshape(
        len(x), *(n for pair in zip(grid, window, strict=True) for n in pair), -1
    )
    last = split.ndim - 1
    patches = split.transpose(0, *range(1, last, 2), *range(2, last, 2), last)
    kernel = kernel.reshape(-1, kernel.shape[-1])
    y = linear(patches.reshape(-1, len(kernel)), kernel, False).reshape(len(x), *grid, -1)
    return jax.numpy.moveaxis(y, range(y.ndim), (of_output[0], *of_output[2:], of_output[1]))
