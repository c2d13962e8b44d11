"""Fused linear cross-entropy: the output projection and the loss, a chunk of tokens at a time.

The result is a scalar, so its gradients are known up to a factor as soon as a chunk's logits are.
The forward pass computes them then, and nothing is recomputed.

The gradient of a row of logits is one large entry, at the target, and many small ones that together
weigh as much. int8 would round those to 0. So its matmuls get the small ones alone, and the
target's share is added in float32. Some still round to 0, and that would push every token's
features along the table's mean row, so the table is centred. A softcap sees the shift that this
gives a row's logits, so under one the shift is added back, in float32.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from sunformer.ops import cuda, int8, matmul, native
from sunformer.ops.derivatives import differentiable
from sunformer.ops.dispatch import (
    CUDA,
    NATIVE,
    XLA,
    Choice,
    Kernels,
    choose,
    default_if,
    delegate,
    for_dtypes,
)
from sunformer.ops.dtypes import downcast, floats, storage_name
from sunformer.ops.matmul import BindMatmul, Products
from sunformer.ops.sharding import (
    Arrays,
    Given,
    as_rows,
    call_per_row,
    present,
    sharded_like,
    vary_like,
)
from sunformer.ops.tiles import Tiles, given_tiles
from sunformer.scalars import plain
from sunformer.trees import Tree

_AXES = {"x": "BD", "dx": "BD", "table": "VD", "d_table": "VD", "bias": "V", "d_bias": "V"}
_AXES |= dict.fromkeys(("targets", "weights", "losses"), "B") | {"centre": "D"}
_CHUNK_LOGITS, _MIN_CHUNK = 1 << 22, 512  # each chunk passes over the table's gradient once
_GPU_CHUNK_LOGITS = 1 << 29  # 2 GB. Smaller chunks leave a large GPU's matmuls short of work
_GPU_CLASSES = 64  # its matmuls are fastest on a table that is padded to a multiple of this
_SAMPLED_ROWS = 4096

FORMATS = ("float32", "bfloat16", *int8.FORMATS)

Softmax = Callable[[jax.Array, Arrays], Arrays]


class _Loss(NamedTuple):
    dtype: str
    formats: tuple[str, ...]  # of the three matmuls
    chunk: int
    choice: Choice
    tiles: Tiles | None
    softcap: float | None

    def read_as(self, *products: int) -> str:
        """Returns the dtype of an operand shared by the matmuls at these indices of `formats`."""
        return "float32" if "float32" in (self.formats[n] for n in products) else self.dtype

    @property
    def splits_targets(self) -> bool:
        """Returns whether a backward matmul is int8, so that targets are added apart in float32."""
        return any(format in int8.FORMATS for format in self.formats[1:])


def default_chunk(vocab_size: int) -> int:
    """Returns how many tokens' logits are held at once, unless the caller says."""
    if cuda.gpu():  # a power of two, which divides the usual batches
        return max(_GPU_CHUNK_LOGITS >> (vocab_size - 1).bit_length(), _MIN_CHUNK)
    return max(_CHUNK_LOGITS // vocab_size, _MIN_CHUNK)


def in_chunks(rows: Tree, most: int) -> Tree:
    """Reshapes each array to (chunks, at most `most`, ...), padded with zeros."""
    total = len(jax.tree.leaves(rows)[0])
    count = -(-total // most)
    size = min(-(-total // (8 * count)) * 8, most)  # or a GPU's matmuls would pad the logits

    def cut(x: jax.Array) -> jax.Array:
        padding = [(0, count * size - total), *[(0, 0)] * (x.ndim - 1)]
        return jnp.pad(x, padding).reshape(count, -1, *x.shape[1:])

    return jax.tree.map(cut, rows)


def linear_cross_entropy(
    x: ArrayLike,
    table: ArrayLike,
    targets: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    bias: ArrayLike | None = None,
    softcap: float | None = None,
    dtype: DTypeLike | None = None,
    products: tuple[str | None, str | None, str | None] = (None, None, None),
    chunk: int | None = None,
    backend: str = "auto",
    tiles: Tiles | None = None,
) -> jax.Array:
    """Returns the weighted sum of the cross-entropy of `x @ table.T + bias`, a float32 scalar.

    Args:
      x, table, bias: (..., D), (V, D) and (V,), in float32, bfloat16 or float16.
      targets: (...) integers. One outside 0 to V - 1 makes the loss NaN, unless its weight is 0.
      weights: (...), and 1 by default. They are constants, with no gradient.
      softcap: the logits are then `softcap * tanh(logits / softcap)`.
      dtype: of the products' operands: float32 or bfloat16. Defaults to bfloat16 if x is. Logits
        are float32. float16 is refused, since its gradients would be rounded before any loss scale.
      products: as for `linear`, but neither float16 nor float8.
      chunk: the most tokens whose logits exist at once.
      backend, tiles: as for `linear`. There is also "cuda", which "auto" takes for bfloat16.
    """
    x = floats("x", x)
    table = floats("table", table, ("V", x.shape[-1]))
    bias = None if bias is None else floats("bias", bias, table.shape[:1])
    targets = jnp.asarray(targets)
    weights = jnp.ones_like(targets, jnp.float32) if weights is None else jnp.asarray(weights)
    if not jnp.issubdtype(targets.dtype, jnp.integer):
        raise TypeError(f"targets must hold integers, got {targets.dtype}")
    if not targets.shape == weights.shape == x.shape[:-1]:
        raise ValueError(
            f"targets and weights must have shape {x.shape[:-1]}, "
            f"got {targets.shape} and {weights.shape}"
        )
    name = storage_name("dtype", dtype or ("bfloat16" if x.dtype == jnp.bfloat16 else "float32"))
    if name == "float16":
        raise TypeError("dtype must be float32 or bfloat16: float16 gradients need a loss scale")
    formats = tuple(format or name for format in Products.among(FORMATS, products))
    chunk = plain(chunk)
    if chunk is not None and (type(chunk) is not int or chunk < 1):
        raise ValueError(f"chunk must be a positive integer or None, got {chunk!r}")
    softcap = plain(softcap)
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap must be positive or None, got {softcap!r}")
    chunk = chunk or default_chunk(len(table))
    if run := delegate("linear_cross_entropy", backend):
        options = {
            "bias": bias,
            "softcap": softcap,
            "dtype": default_if(x.dtype == table.dtype == name, name),
            "products": default_if({*formats} == {name}, products),
            "chunk": default_if(chunk == default_chunk(len(table)) or chunk >= targets.size, chunk),
            "tiles": given_tiles(tiles),
        }
        weights = jax.lax.stop_gradient(weights.astype(jnp.float32))
        return run(jax.ShapeDtypeStruct((), jnp.float32), x, table, targets, weights, **options)
    choice = choose("linear_cross_entropy", backend, among=for_dtypes(name))
    loss = _Loss(name, formats, chunk, choice, given_tiles(tiles), softcap)
    return sunformer_loss(x, table, bias, targets, weights, loss=loss) if x.size else jnp.float32(0)


def reference(logits: jax.Array, targets: jax.Array, weights: jax.Array) -> jax.Array:
    """Returns each row's weighted cross-entropy, from logits (rows, V)."""
    chosen = jnp.take_along_axis(
        logits, targets[:, None], 1, mode="fill", wrap_negative_indices=False
    )
    return _weighted(jax.nn.logsumexp(logits, 1) - chosen[:, 0], weights)


def softcapped(logits: jax.Array, softcap: float | None) -> jax.Array:
    """Bounds the logits smoothly by `softcap`, if there is one."""
    return softcap * jnp.tanh(logits / softcap) if softcap else logits


def centre(table: jax.Array) -> jax.Array:
    """Returns the mean of a sample of the table's rows, (1, D).

    Subtracting one vector from every row leaves the softmax as it is.
    """
    sample = jax.lax.stop_gradient(table[:: len(table) // _SAMPLED_ROWS + 1])
    return sample.mean(0, jnp.float32, keepdims=True)


def shifts(x: jax.Array, mean_row: jax.Array) -> jax.Array:
    """Returns what centring the table takes off each row's logits, (rows, 1)."""
    return (x.astype(jnp.float32) * mean_row).sum(1, keepdims=True)


def _weighted(losses: jax.Array, weights: jax.Array) -> jax.Array:
    return jnp.where(weights != 0, losses, 0) * weights


@functools.partial(jax.jit, static_argnames="loss")
def sunformer_loss(x: jax.Array, *others: jax.Array | None, loss: _Loss) -> jax.Array:
    def run(
        x: jax.Array,
        table: jax.Array,
        bias: jax.Array | None,
        targets: jax.Array,
        weights: jax.Array,
    ) -> jax.Array:
        arrays = present(
            {"x": as_rows(x), "table": table, "bias": bias, "weights": weights.ravel()}
        )
        arrays = {name: a.astype(jnp.float32) for name, a in arrays.items()}
        arrays["targets"] = targets.ravel().astype(jnp.int32)
        return _summed(loss, vary_like(arrays, arrays))

    return sharded_like(run, like=x.sum())(x, *others)


def _softmax_on_xla(loss: _Loss, logits: jax.Array, rows: Arrays) -> Arrays:
    """Returns the weighted `losses`, and `d_logits` in the backward matmuls' dtype."""
    losses, pull_back = jax.vjp(lambda x: reference(x, rows["targets"], rows["weights"]), logits)
    (d_logits,) = pull_back(jnp.ones_like(losses))
    outputs = {"losses": losses, "d_logits": downcast(d_logits, loss.read_as(1, 2))}
    return _without_targets(outputs, rows) if loss.splits_targets else outputs


def _without_targets(outputs: Arrays, rows: Arrays) -> Arrays:
    """Zeroes each row's entry of `d_logits` at its target."""
    is_target = rows["targets"][:, None] == jnp.arange(outputs["d_logits"].shape[1])[None]
    return outputs | {"d_logits": jnp.where(is_target, 0, outputs["d_logits"])}


def _with_targets(outputs: Arrays, a: Arrays) -> Arrays:
    """Adds the targets' share to the gradients, in float32."""
    targets, weights = a["targets"].clip(0, len(a["table"]) - 1), a["weights"]
    entries = weights * jnp.expm1(-outputs["losses"] / jnp.where(weights != 0, weights, 1))
    entries *= outputs.pop("target_slopes", 1)
    dx = outputs["dx"] + entries[:, None] * a["table"][targets]
    if "centre" in a:
        dx += (outputs.pop("d_shifts") + entries)[:, None] * a["centre"][None]
    added = {
        "dx": dx,
        "d_table": outputs["d_table"].at[targets].add(entries[:, None] * a["x"]),
        "d_bias": outputs["d_bias"].at[targets].add(entries) if "bias" in a else None,
    }
    return outputs | present(added)


def _softmax_kernel(
    handler: Callable[..., Arrays], loss: _Loss, with_grads: bool, logits: jax.Array, rows: Arrays
) -> Arrays:
    """Returns the weighted `losses` from an FFI handler, and `d_logits` if `with_grads`."""
    d_logits = jax.ShapeDtypeStruct(logits.shape, loss.read_as(1, 2)) if with_grads else None
    weights = rows["weights"]
    results = handler([logits, rows["targets"], weights], {"losses": weights, "d_logits": d_logits})
    return results | {"losses": _weighted(results["losses"], weights)}


def _over_chunks(
    loss: _Loss, with_grads: bool, bind_matmul: BindMatmul, softmax: Softmax, a: Arrays
) -> Arrays:
    """Scans over chunks of rows for `losses`, and if `with_grads`, the gradients of their sum."""
    bind = functools.partial(bind_matmul, loss.tiles)
    table, bias = a["table"], a.get("bias")
    forward, of_input, of_table = loss.formats
    to_logits, to_dx = bind("MK,NK", table, forward), bind("MK,KN", table, of_input)

    def one_chunk(sums: Arrays, rows: Arrays) -> tuple[Arrays, Arrays]:
        logits = to_logits(rows["x"], bias=bias)[0]
        if "centre" in a:
            logits += shifts(rows["x"], a["centre"][None])
        logits = softcapped(logits, loss.softcap)
        outputs = softmax(logits, rows)
        if not with_grads:
            return {}, {"losses": outputs["losses"]}
        d_logits = outputs.pop("d_logits")
        if loss.softcap:
            d_logits = (d_logits * (1 - jnp.square(logits / loss.softcap))).astype(d_logits.dtype)
        if loss.softcap and "centre" in a:
            outputs["d_shifts"] = d_logits.sum(1, jnp.float32)
            chosen = jnp.take_along_axis(logits, rows["targets"][:, None], 1, mode="clip")[:, 0]
            outputs["target_slopes"] = 1 - jnp.square(chosen / loss.softcap)
        d_table, _ = bind("KM,KN", rows["x"], of_table)(d_logits, addend=sums.get("d_table"))
        d_bias = None if bias is None else sums.get("d_bias", 0) + d_logits.sum(0, jnp.float32)
        outputs["dx"] = to_dx(d_logits)[0]
        return present({"d_table": d_table, "d_bias": d_bias}), outputs

    rows = {name: a[name] for name in ("x", "targets", "weights")}
    count = len(a["x"])
    if count <= loss.chunk:
        sums, by_row = one_chunk({}, rows)
    else:
        like = present({"d_table": table, "d_bias": bias}) if with_grads else {}
        zeros = {name: jnp.zeros_like(x, jnp.float32) for name, x in like.items()}
        chunks = in_chunks(rows, loss.chunk)
        sums, by_row = jax.lax.scan(lambda s, x: vary_like(one_chunk(s, x), x), zeros, chunks)
        by_row = {name: x.reshape(-1, *x.shape[2:])[:count] for name, x in by_row.items()}
    return _with_targets(sums | by_row, a) if with_grads and loss.splits_targets else sums | by_row


def _on_xla(a: Arrays, loss: _Loss, with_grads: bool) -> Arrays:
    # Chunks are cut from each device's own rows here too, or the rows would be gathered.
    softmax = functools.partial(_softmax_on_xla, loss)
    kernel = functools.partial(_over_chunks, loss, with_grads, matmul.on_xla, softmax)
    return call_per_row(kernel, a, _AXES)


def _on_native(a: Arrays, loss: _Loss, with_grads: bool) -> Arrays:
    overwrites = with_grads and loss.read_as(1, 2) == "float32" and not loss.softcap
    in_place = {0: 1} if overwrites else None
    handler = functools.partial(
        native.call, "SunformerSoftmaxLoss", aliases=in_place, without_target=loss.splits_targets
    )
    softmax = functools.partial(_softmax_kernel, handler, loss, with_grads)
    return _over_chunks(loss, with_grads, matmul.on_native, softmax, a)


def _on_cuda(a: Arrays, loss: _Loss, with_grads: bool) -> Arrays:
    def resized(arrays: Arrays, rows: int) -> Arrays:
        def resize(x: jax.Array) -> jax.Array:
            return jnp.pad(x[:rows], [(0, max(rows - len(x), 0)), *[(0, 0)] * (x.ndim - 1)])

        return {k: resize(x) if _AXES[k][0] == "V" else x for k, x in arrays.items()}

    classes = len(a["table"])
    handler = functools.partial(cuda.call, "SunformerCudaSoftmaxLoss", classes=np.int64(classes))

    def softmax(logits: jax.Array, rows: Arrays) -> Arrays:
        outputs = _softmax_kernel(handler, loss, with_grads, logits, rows)
        return _without_targets(outputs, rows) if with_grads and loss.splits_targets else outputs

    padded = resized(a, classes + -classes % _GPU_CLASSES)
    return resized(_over_chunks(loss, with_grads, matmul.on_xla, softmax, padded), classes)


XLA.register("linear_cross_entropy", Kernels(_on_xla))
NATIVE.register("linear_cross_entropy", Kernels(_on_native))
CUDA.register("linear_cross_entropy", Kernels(_on_cuda))


def _compute(arrays: Arrays, loss: _Loss, with_grads: bool) -> Arrays:
    arrays = arrays | {"x": downcast(arrays["x"], loss.read_as(0, 2))}
    if loss.splits_targets:
        mean_row = centre(arrays["table"])
        arrays["table"] = downcast(arrays["table"] - mean_row, loss.read_as(0, 1))
        if loss.softcap:
            arrays["centre"] = mean_row[0]
    elif loss.formats[0] == loss.formats[1] == "bfloat16":  # once for both
        arrays["table"] = downcast(arrays["table"], "bfloat16")
    plain = loss._replace(dtype="float32", formats=("float32",) * 3)
    softmax = functools.partial(_softmax_on_xla, plain)
    return loss.choice.run_per_row(
        lambda kernels, a: kernels.forward(a, loss, with_grads),
        arrays | {"weights": jax.lax.stop_gradient(arrays["weights"])},
        _AXES,
        reference=functools.partial(_over_chunks, plain, with_grads, matmul.on_xla, softmax),
    )


def _primal(loss: _Loss, arrays: Arrays) -> jax.Array:
    return _compute(arrays, loss, with_grads=False)["losses"].sum()


def _forward(loss: _Loss, arrays: Arrays) -> tuple[jax.Array, Arrays]:
    outputs = _compute(arrays, loss, with_grads=True)
    gradients = {"x": outputs["dx"], "table": outputs["d_table"], "bias": outputs.get("d_bias")}
    return outputs["losses"].sum(), present(gradients)


def _backward(_loss: _Loss, gradients: Arrays, g: jax.Array, _: object) -> tuple[Given]:
    return ({name: x * g for name, x in gradients.items()} | {"targets": None, "weights": None},)


_summed = differentiable(_primal, _forward, _backward)
