"""Makes kernels that treat examples independently behave under `vmap`, `jit` and `shard_map`."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap, sequential_vmap
from jax.experimental.custom_partitioning import SdyShardingRule, custom_partitioning
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from sunformer.trees import Tree

Arrays = dict[str, jax.Array]
Given = Mapping[str, jax.Array | None]
Kernel = Callable[[Arrays], Arrays]

# A letter for each axis of each array, by name. "B" is the batch and "H" the heads. A final "*"
# says that the array may have size 1 on either.
Axes = dict[str, str]
Rows = TypeVar("Rows", jax.Array, jax.Array | None)


def present(arrays: Given) -> Arrays:
    """Returns the arrays that are not None."""
    return {name: x for name, x in arrays.items() if x is not None}


def as_rows(x: Rows) -> Rows:
    """Flattens (..., D) to (rows, D). None stays None."""
    return x if x is None else x.reshape(-1, x.shape[-1])


def vary_like(tree: Tree, like: Tree) -> Tree:
    """Inside `shard_map`, marks each leaf as varying over every mesh axis that `like` varies over.

    The transpose of this marking is the `psum` that a replicated input's gradient needs.
    """

    def varying(x: jax.Array) -> frozenset[str]:
        return jax.typeof(x).manual_axis_type.varying

    wanted = frozenset().union(*map(varying, jax.tree.leaves(like)))

    def vary(x: jax.Array) -> jax.Array:
        missing = tuple(sorted(wanted - varying(x), key=str))
        return jax.lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(vary, tree)


def is_on_one_device() -> bool:
    """Returns whether the compiler has nothing to partition: one device, or inside `shard_map`."""
    mesh = jax.sharding.get_abstract_mesh()
    return jax.device_count() == 1 or bool(mesh.manual_axes and mesh.are_all_axes_manual)


def sharded_like(
    function: Callable[..., Tree], like: jax.Array | jax.ShapeDtypeStruct
) -> Callable[..., Tree]:
    """On a mesh with explicit axes, leaves `function`'s inside to the compiler's partitioner."""
    sharding = jax.typeof(like).sharding
    if not sharding.mesh.explicit_axes:
        return function

    @jax.jit
    def automatic(*args: Tree) -> Tree:
        with jax.sharding.use_abstract_mesh(sharding.mesh):
            axes = sharding.mesh.explicit_axes
            return jax.sharding.auto_axes(function, axes=axes, out_sharding=sharding)(*args)

    return automatic


def call_per_example(kernel: Kernel, arrays: Arrays, axes: Axes, lead: str) -> Arrays:
    """Calls `kernel` so that `vmap` widens its batch and `jit` runs it on each shard.

    Every array has the batch first, and `arrays[lead]` has all of the batch and of the heads. An
    input of size 1 on either axis is shared along it. Such a result is a sum along it, which the
    kernel adds to zeros passed under the same name.
    """

    @custom_vmap
    def call(arrays: Arrays) -> Arrays:
        return _partitioned(kernel, arrays, axes, lead)

    @call.def_vmap
    def widen_batch(size: int, in_mapped: list[dict[str, bool]], arrays: Arrays) -> Tree:
        (mapped,) = in_mapped
        batch = arrays[lead].shape[mapped[lead]]
        one = {name: x[0] if mapped[name] else x for name, x in arrays.items()}
        shapes = jax.eval_shape(kernel, one)

        def fold(name: str, x: jax.Array) -> jax.Array:
            if not mapped[name] and len(x) == 1 and name not in shapes and "*" in axes[name]:
                return x
            rest = one[name].shape[1:]
            return jnp.broadcast_to(x, (size, batch, *rest)).reshape(size * batch, *rest)

        def unfold(name: str, x: jax.Array) -> jax.Array:
            x = x.reshape(size, batch, *x.shape[1:])
            return x if shapes[name].shape[0] == batch else x.sum(1, keepdims=True)

        results = call({name: fold(name, x) for name, x in arrays.items()})
        return {name: unfold(name, x) for name, x in results.items()}, dict.fromkeys(results, True)

    return vary_like(call(arrays), arrays)


def rows_of(arrays: Arrays, axes: Axes) -> str:
    """Returns the name of an array whose first axis is the rows."""
    return "x" if "x" in arrays else next(name for name in arrays if axes[name][0] in "BM")


def call_per_row(kernel: Kernel, arrays: Arrays, axes: Axes) -> Arrays:
    """Calls `kernel` so that `vmap` loops over it and `jit` runs it on each shard of the rows.

    Inputs without a "B" axis are whole on every device, and such results are sums over the rows.
    """
    call = sequential_vmap(lambda arrays: _partitioned(kernel, arrays, axes, rows_of(arrays, axes)))
    return vary_like(call(arrays), arrays)


def _partitioned(kernel: Kernel, arrays: Arrays, axes: Axes, lead: str) -> Arrays:
    """Splits the call over the mesh axes that shard the batch and the heads of `arrays[lead]`."""
    if is_on_one_device():
        return kernel(arrays)
    results = jax.eval_shape(kernel, arrays)
    full = dict(zip(axes[lead], arrays[lead].shape, strict=True))
    shapes = {name: x.shape for name, x in (arrays | results).items()}

    def split_axes(name: str) -> list[str | None]:
        """Returns the letter of each axis that is split like the lead's, and None for others."""
        pairs = zip(axes[name].rstrip("*"), shapes[name], strict=True)
        broadcast = "*" in axes[name]
        return [a if a in "BH" and not (broadcast and n < full[a]) else None for a, n in pairs]

    def partition(mesh: Mesh, operands: tuple[Arrays], _: Arrays) -> tuple[object, ...]:
        spec = cast(NamedSharding, operands[0][lead].sharding).spec
        over = dict(zip(axes[lead], (*spec, *[None] * len(full)), strict=False))
        for name in shapes:  # grouped heads may be too few to split
            for letter, size in zip(split_axes(name), shapes[name], strict=True):
                if letter and size % _devices(mesh, over[letter]):
                    over[letter] = None

        def sharding(name: str) -> NamedSharding:
            return NamedSharding(mesh, PartitionSpec(*(a and over[a] for a in split_axes(name))))

        def on_shard(arrays: Arrays) -> Arrays:
            # Outside any explicit `jax.set_mesh`, under which JAX 0.12 cannot lower the sums.
            with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                local = kernel(arrays)
                for name in local:
                    for letter in "BH":
                        if over.get(letter) and letter not in split_axes(name):
                            local[name] = jax.lax.psum(local[name], over[letter])
            return local

        return (
            mesh,
            on_shard,
            {n: sharding(n) for n in results},
            ({n: sharding(n) for n in arrays},),
        )

    def factors(names: Iterable[str], side: str) -> Tree:
        """Returns Shardy's factors: one per axis, shared between arrays where they split alike."""
        return tuple(
            tuple(
                f"{a}{size}" if a else f"{side}_{name}_{i}"
                for i, (a, size) in enumerate(zip(split_axes(name), shapes[name], strict=True))
            )
            for name in sorted(names)
        )

    call = custom_partitioning(lambda arrays: kernel(arrays))
    rule = SdyShardingRule(factors(arrays, "operand"), factors(results, "result"))
    call.def_partition(partition, sharding_rule=rule)
    return call(arrays)


def _devices(mesh: Mesh, names: str | tuple[str, ...] | None) -> int:
    return math.prod(mesh.shape[name] for name in jax.tree.leaves(names))
