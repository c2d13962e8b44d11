"""Runs like blocks as one `lax.scan`, so that a deep model compiles as fast as a shallow one.

Each turn copies its block's weights, and the backward pass recomputes the block. That suits a
program that runs seldom, such as calibration's, and not the training step.
"""

import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array

from sunformer.models.auxiliary import Auxiliary
from sunformer.models.block import Block, BlockOutput, Context, fold_keys
from sunformer.models.layers import Stream, named_layers
from sunformer.precision.observers import RangeObserver
from sunformer.trees import Tree

RunBlock = Callable[[Block, Stream, Context], BlockOutput]


def scan_blocks(
    run: RunBlock, blocks: Sequence[Block], x: Array, context: Context
) -> tuple[Array, list[Auxiliary]]:
    """Returns the residual stream after the blocks, and their auxiliary losses.

    Like blocks must have the same formats, and hold their observers as `Layer.probes`.
    """
    auxiliaries = []
    for _, group in itertools.groupby(enumerate(blocks, start=1), lambda x: _kind(x[1])):
        numbers, like = zip(*group, strict=True)
        x, stacked = _scan(run, like, jnp.array(numbers), x, context)
        if stacked:
            auxiliaries += [jax.tree.map(lambda x: x[n], stacked) for n in range(len(like))]  # noqa: B023
    return x, auxiliaries


def _is_observer(leaf: object) -> bool:
    return isinstance(leaf, RangeObserver)


def _kind(block: Block) -> object:
    frozen = [layer.frozen for _, layer in named_layers(block)]
    return block.architecture, frozen, [(x.shape, x.dtype) for x in jax.tree.leaves(block)]


def _scan(
    run: RunBlock, blocks: Sequence[Block], numbers: Array, x: Array, context: Context
) -> tuple[Array, Auxiliary | None]:
    """Runs the first block's code on each block's weights and observers."""
    first, structure = jax.tree.flatten(blocks[0], _is_observer)
    leaves = [jax.tree.leaves(block, _is_observer) for block in blocks]
    # Stacking the weights would copy them all at once, so a switch picks each turn's.
    pickers = [lambda own=own: [x for x in own if not _is_observer(x)] for own in leaves]
    observers = [list(filter(_is_observer, own)) for own in leaves]

    @jax.checkpoint
    def turn(x: Array, inputs: Tree) -> tuple[Array, Auxiliary | None]:
        number, own_observers = inputs
        weights, probes = iter(jax.lax.switch(number - numbers[0], pickers)), iter(own_observers)
        own = [next(probes if _is_observer(leaf) else weights) for leaf in first]
        block = jax.tree.unflatten(structure, own)
        keys = fold_keys(context.keys, number)
        stream, _, auxiliary = run(block, Stream(x), context._replace(keys=keys))
        return stream.summed(), auxiliary

    stacked = jax.tree.map(lambda *each: jnp.stack(each), *observers)
    return jax.lax.scan(turn, x, (numbers, stacked))
