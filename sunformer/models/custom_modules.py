"""Gives the plain NNX modules in a user's block or model a precision format and observers."""

import functools
import sys
from collections.abc import Iterator
from typing import cast

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from sunformer.config.fields import KernelConfig
from sunformer.errors import UserError
from sunformer.models.attention import SelfAttention
from sunformer.models.block import Block
from sunformer.models.layers import Layer, named_layers, value_of
from sunformer.plugins import load_plugin
from sunformer.precision.formats import Format
from sunformer.precision.observers import Observers, observer_for
from sunformer.precision.policy import Policy, layers_of
from sunformer.trees import path_name


def load_block(reference: str) -> type[Block]:
    """Imports the subclass of `Block` that `module:name` refers to."""
    module, _, name = reference.partition(":")
    if "." in name or (module == "__main__" and not hasattr(sys.modules[module], name)):
        raise UserError(
            f"model.block={reference!r} cannot be imported here; define the class at the top level "
            "of a module, or of the script that loads the model"
        )
    block_class = load_plugin("model.block", reference)
    if not (isinstance(block_class, type) and issubclass(block_class, Block)):
        raise UserError(f"model.block={reference!r} must be a subclass of sunformer.Block")
    return block_class


class Adopted(Layer):
    """A mixin for a user's module, which rounds its result to the layer's format."""

    def __call__(self, x: Array, *arguments: object, **options: object) -> Array:
        y = super().__call__(x, *arguments, **options)
        return Layer.output(self, y, None, source=x) if isinstance(y, jax.Array) else y


class AdoptedLinear(Adopted, nnx.Linear):
    def __call__(self, x: Array) -> Array:  # type: ignore[override]
        return self.product(x, self.kernel[...], value_of(self.bias), None)


class WideningLinear(AdoptedLinear):
    """A linear layer that upcasts its result to at least float32.

    It is for a user's model, whose code between layers expects no narrower type than it gave.
    """

    def __call__(self, x: Array) -> Array:  # type: ignore[override]
        return super().__call__(x).astype(jnp.promote_types(x.dtype, jnp.float32))


@functools.cache
def _adopted(kind: type, linear: type) -> type:
    return linear if kind is nnx.Linear else type(kind.__name__, (Adopted, kind), {})


def _make_layer(module: nnx.Module, linear: type = AdoptedLinear) -> None:
    if taken := sorted(vars(module).keys() & {"path", "format", "kernels", "probe", "probes"}):
        raise UserError(f"rename {type(module).__name__}.{taken[0]}: the precision needs that name")
    module.__class__ = _adopted(type(module), linear)


def _leaf_modules(module: nnx.Module) -> Iterator[nnx.Module]:
    children = [x for _, x in nnx.iter_children(module) if isinstance(x, nnx.Module)]
    if not children:
        yield module
    for child in children:
        yield from _leaf_modules(child)


def adopt(block: Block) -> None:
    """Makes a `Layer` of each innermost module with parameters. It keeps its attributes."""
    name = type(block).__name__
    if not isinstance(block.attention, SelfAttention):
        raise UserError(f"{name}.attention must be a sunformer.SelfAttention or a subclass of it")
    for path, _ in jax.tree.leaves_with_path(nnx.state(block, nnx.Not(nnx.Param))):
        raise UserError(f"{name} can hold no state but nnx.Param; remove {path_name(path)}")
    for module in _leaf_modules(block):
        if callable(module) and not isinstance(module, Layer) and jax.tree.leaves(module):
            _make_layer(module)


def with_formats(
    model: nnx.Module, policy: Policy, kernels: KernelConfig
) -> tuple[nnx.Module, dict[str, Format]]:
    """Returns a copy whose leaf modules compute as the policy says, and each layer's formats."""
    model = nnx.clone(model)
    formats = policy.resolve(layers_of(nnx.state(model, nnx.Param)))
    innermost = set(map(id, _leaf_modules(model)))
    for keys, module in nnx.iter_modules(model):
        path = "/".join(map(str, keys))
        format = formats.get(path, Format())
        if format != Format() and callable(module) and id(module) in innermost:
            if not isinstance(module, Layer):
                _make_layer(module, WideningLinear)
            layer = cast(Layer, module)
            layer.path, layer.format, layer.kernels = path, format, kernels
    return model, formats


def with_observers(block: Block, scales: Observers) -> Block:
    """Returns a copy of a user's block whose layers report to `scales`, however it calls them."""
    if not (scales and block.architecture.block):
        return block
    block = nnx.clone(block)
    for _, layer in named_layers(block):
        if probe := observer_for(scales, layer.path):
            layer.probes = nnx.data({layer.path: probe})
    return block
