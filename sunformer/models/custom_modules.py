"""A user's block: loading it, and running its plain modules' matmuls in the policy's formats."""

import functools
import logging
import sys

import jax
from flax import nnx

from sunformer.errors import UserError
from sunformer.models.attention import SelfAttention
from sunformer.models.block import Block, BlockOutput, Context
from sunformer.models.layers import StandIn, StandIns, Stream, named_layers
from sunformer.plugins import load_plugin
from sunformer.precision.accelerate import Call
from sunformer.precision.formats import Format
from sunformer.precision.observers import Observers, observer_for
from sunformer.precision.policy import layer_of, linear_layer_of
from sunformer.precision.weight_flow import Matmul
from sunformer.trees import by_name, path_name

log = logging.getLogger("sunformer")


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


def add_stand_ins(block: Block) -> None:
    """Checks a user's block, and gives it a `StandIn` for each of its plain layers."""
    name = type(block).__name__
    if not isinstance(block.attention, SelfAttention):
        raise UserError(f"{name}.attention must be a sunformer.SelfAttention or a subclass of it")
    for path, _ in jax.tree.leaves_with_path(nnx.state(block, nnx.Not(nnx.Param))):
        raise UserError(f"{name} can hold no state but nnx.Param; remove {path_name(path)}")
    ours = dict(named_layers(block))
    plain = {k: x for k, x in by_name(nnx.state(block)).items() if layer_of(k) not in ours}
    layers = [linear_layer_of(k) for k, x in plain.items() if x.ndim >= 2]
    for layer in (layer_of(k) for k in plain if "/" in k):  # such as a norm, for its `weights`
        if not any(f"{other}/".startswith(f"{layer}/") for other in (*ours, *layers)):
            layers.append(layer)
    block.stand_ins = StandIns(layers)


def call_custom_block(block: Block, stream: Stream, context: Context) -> BlockOutput:
    """Calls a user's block, with its plain layers' matmuls on our kernels and in their formats."""
    block = _with_observers(block, context.scales)
    stand_ins = {k: x for k, x in named_layers(block) if isinstance(x, StandIn)}
    if not stand_ins:
        return block(stream, context)

    def format_of(matmul: Matmul) -> Format | None:
        layer = stand_ins.get(linear_layer_of(matmul.weight))
        return None if layer is None else layer.format

    call = Call(format_of, lambda block: block(stream, context), block, has_heads=False)
    for layer, reason in call.left.items():
        if layer in stand_ins and not stand_ins[layer].format.computes_in_float32:
            _report_left(type(block).__name__, layer, reason)
    probes = {path: layer.probe(None) for path, layer in stand_ins.items()}
    observers = {path: probe for path, probe in probes.items() if probe is not None}
    return call.run(observers, block.attention.core.kernels)


@functools.cache  # a block is traced many times
def _report_left(block: str, layer: str, reason: str) -> None:
    log.warning("%s's %s does not compute in the policy's format: %s", block, layer, reason)


def _with_observers(block: Block, scales: Observers) -> Block:
    """Returns a copy of a user's block whose layers report to `scales`, however it calls them."""
    if not scales:
        return block
    block = nnx.clone(block)
    for _, layer in named_layers(block):
        if probe := observer_for(scales, layer.path):
            layer.probes = nnx.data({layer.path: probe})
    return block
