"""How weights are sharded for tensor and expert parallelism, and each device's block of them."""

import functools
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sunformer.config.fields import MeshConfig
from sunformer.errors import UserError
from sunformer.models.architecture import Architecture
from sunformer.parallel.axes import EXPERT, SEQUENCE, TENSOR
from sunformer.parallel.regions import Region, runs_of
from sunformer.parallel.shards import Shape
from sunformer.trees import Tree, by_name

# The end of a parameter's name, the axis that cuts it, and along which dimension. What no rule
# names is whole on every device. A fused projection is cut within each of its parts.
RULES = (
    (r"attention/(qkv|q|kv)/\w+", TENSOR, -1),  # column-parallel
    (r"attention/out/kernel", TENSOR, -2),  # row-parallel
    (r"distance_embedding/table", TENSOR, -1),
    (r"mlp/(hidden|gate|up)/\w+", TENSOR, -1),  # column-parallel
    (r"mlp/out/kernel", TENSOR, -2),  # row-parallel
    (r"(token_embedding|head/projection)/\w+", TENSOR, 0),  # vocabulary-parallel, padded with zeros
    (r"mlp/(hidden|gate|up|out)/\w+", EXPERT, 0),  # expert-parallel
)


class Cut(NamedTuple):
    """The sharding of one dimension of a parameter over one mesh axis."""

    axis: str
    dimension: int
    indices: np.ndarray  # a row for each device on the axis; one past the end is padding


def fitting_sizes(a: Architecture, axis: str) -> list[int]:
    """Returns the sizes of the tensor or expert axis that the model can be sharded over."""
    if a.block or (a.adapted and axis == TENSOR):
        return [1]
    whole = math.gcd(a.heads, a.kv_heads, a.feed_forward) if axis == TENSOR else a.experts or 1
    return [n for n in range(1, whole + 1) if whole % n == 0]


def check_mesh(a: Architecture | None, mesh: MeshConfig) -> None:
    """Raises a `UserError` if the model cannot be sharded over the mesh."""
    if a is None or a.block:  # their layers write no collectives
        if mesh.per_replica > 1:
            raise UserError(
                f"a {'block' if a else 'model'} of your own needs mesh.tensor, mesh.sequence and "
                "mesh.expert to be 1; use mesh.data"
            )
        return
    if a.adapted and mesh.tensor > 1:
        raise UserError("model.lora_rank needs mesh.tensor=1; split the weights with mesh.fsdp")
    heads = f"{a.heads} heads, {a.kv_heads} key heads and feed-forward width of {a.feed_forward}"
    for axis, what in ((TENSOR, heads), (EXPERT, f"{a.experts or 'no'} experts")):
        size, sizes = getattr(mesh, axis), fitting_sizes(a, axis)
        if size not in sizes:
            raise UserError(
                f"mesh.{axis}={size} does not divide the model's {what}; it can be "
                + ", ".join(map(str, sizes))
            )
    if mesh.sequence > 1 and a.encoder_layers:
        raise UserError(
            "mesh.sequence can only be 1 with an encoder, whose bias is by query and key"
        )


class Layout:
    """The sharding of each of a model's parameters, by name, on a mesh whose sizes are known.

    A model of a user's own has no architecture, and every device has all of each parameter.
    """

    def __init__(self, a: Architecture | None, shapes: Tree, mesh: MeshConfig) -> None:
        check_mesh(a, mesh)
        self._architecture, self.mesh = a, mesh
        self.shapes = {name: x.shape for name, x in by_name(shapes).items()}
        self.cuts = {name: self._cuts(name, shape) for name, shape in self.shapes.items()}

    def _cuts(self, name: str, shape: Shape) -> list[Cut]:
        if (a := self._architecture) is None:
            return []
        cuts = []
        for pattern, axis, dimension in RULES:
            count = getattr(self.mesh, axis)
            if count > 1 and re.search(f"{pattern}$", name) and not (a.labels and "head/" in name):
                parts = {"qkv": (a.heads, a.kv_heads, a.kv_heads), "kv": (1, 1)}
                shares = parts.get(name.split("/")[-2], (1,))
                indices = _indices(shape[dimension], shares, count)
                cuts.append(Cut(axis, dimension % len(shape), indices))
        return cuts

    def owner(self, path: str) -> str | None:
        """Returns the parameter that a leaf of the optimizer's state belongs to, if any."""
        words = path.split("/")
        suffixes = ("/".join(words[n:]) for n in range(len(words)))
        return next((name for name in suffixes if name in self.shapes), None)

    def block_shape(self, name: str) -> Shape:
        sizes = {cut.dimension: cut.indices.shape[1] for cut in self.cuts[name]}
        return tuple(sizes.get(n, size) for n, size in enumerate(self.shapes[name]))

    def replicated_along(self, name: str, axes: tuple[str, ...]) -> tuple[str, ...]:
        """Returns those of the axes that have several devices, each with the same block."""
        cut = {cut.axis for cut in self.cuts[name]}
        return tuple(axis for axis in axes if axis not in cut and getattr(self.mesh, axis) > 1)

    def copies(self, name: str) -> int:
        """Counts the replicas of a block among the devices at one index of the data axis."""
        whole = self.replicated_along(name, (EXPERT, SEQUENCE, TENSOR))
        return math.prod(getattr(self.mesh, axis) for axis in whole)

    def block(self, name: str, whole: jax.Array, coordinates: Mapping[str, Any]) -> jax.Array:
        """Slices out the block of the device at those mesh coordinates, which may be traced."""
        for axis, dimension, indices in self.cuts[name]:
            local = jnp.asarray(indices)[coordinates[axis]]
            whole = jnp.take(whole, local, dimension, mode="fill", fill_value=0)
        return whole

    def region(self, name: str, coordinates: Mapping[str, int]) -> Region:
        """Returns which of a parameter's elements that block has."""
        runs = list(Region.whole(self.shapes[name]).runs)
        for axis, dimension, indices in self.cuts[name]:
            runs[dimension] = runs_of(indices[coordinates[axis]])
        return Region.block(self.shapes[name], tuple(runs))


@functools.lru_cache(64)
def _indices(size: int, parts: tuple[int, ...], count: int) -> np.ndarray:
    """Returns a row of indices for each of `count` devices, with a share of each fused part."""
    everything = np.arange(size + -size % count)
    pieces = np.split(everything, np.cumsum(parts)[:-1] * size // sum(parts))
    return np.concatenate([piece.reshape(count, -1) for piece in pieces], axis=1)
