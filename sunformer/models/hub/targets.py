"""The layers that LoRA can target, by our paths and by Transformers' names."""

import collections
import fnmatch
import re
from typing import NamedTuple

from sunformer.errors import UserError
from sunformer.models.adapters import parts
from sunformer.models.architecture import Architecture, without_adapters
from sunformer.models.families import FAMILIES
from sunformer.models.hub.weights import hub_names, runtime_name, weight_shapes


class Target(NamedTuple):
    """A linear module of Transformers that LoRA can adapt, and our layer that holds it."""

    layer: str
    module: str  # Transformers' name, with the base model's prefix
    inputs: int
    outputs: int


def possible_targets(a: Architecture) -> dict[str, Target]:
    """Returns a LoRA target for each of Transformers' linear modules, except the logits'."""
    targets, prefix = {}, FAMILIES[a.family].prefix
    for name, shape in weight_shapes(without_adapters(a)).items():
        layer, _, kind = name.rpartition("/")
        if kind == "kernel":
            modules = [x.removesuffix(".weight") for x in hub_names(a, name, prefix)]
            spans = parts(a, layer, shape[1]) if modules[1:] else {layer: range(shape[1])}
            for (target, span), module in zip(spans.items(), modules, strict=True):
                targets[target] = Target(layer, module, shape[0], len(span))
    return targets


def chosen_targets(a: Architecture, patterns: str | None) -> tuple[str, ...]:
    """Returns the LoRA targets that the comma-separated glob patterns select.

    A pattern may match any run of words in our path, or the end of Transformers' name.
    """
    if a.experts or a.block:
        raise UserError("model.lora_rank goes with neither experts nor a block of your own")
    possible = {k: x for k, x in possible_targets(a).items() if not k.startswith("head/")}
    chosen = set[str]()

    def matches(pattern: str, target: str) -> bool:
        layer, module, *_ = possible[target]
        if any(fnmatch.fnmatchcase(f"/{x}/", f"*/{pattern}/*") for x in (target, layer)):
            return True
        spellings = module, runtime_name(a, module)
        return any(fnmatch.fnmatchcase(f".{x}", f"*.{pattern}") for x in spellings)

    for pattern in map(str.strip, ("blocks" if patterns is None else patterns).split(",")):
        if not (matching := [target for target in possible if matches(pattern, target)]):
            shown = dict.fromkeys(re.sub(r"/\d+/", "/*/", target) for target in possible)
            raise UserError(
                f"model.lora_targets: {pattern!r} matches no layer; they are {', '.join(shown)}"
            )
        chosen.update(matching)
    return tuple(target for target in possible if target in chosen)


def targets_by_layer(a: Architecture) -> dict[str, list[Target]]:
    """Returns each layer's targets that have an adapter, in the order of their columns."""
    by_layer = collections.defaultdict(list)
    for name, target in possible_targets(a).items():
        if name in a.adapted:
            by_layer[target.layer].append(target)
    return by_layer


def factor_shapes(a: Architecture, target: Target) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the shapes of PEFT's `lora_A` and `lora_B`: convolutions, on a convolution."""
    matrix = target.outputs, target.inputs
    _, inputs, *window = FAMILIES[a.family].shapes(a).get(f"{target.layer}/kernel", matrix)
    pointwise = [1 for _ in window]
    return (a.adapter_rank, inputs, *window), (target.outputs, a.adapter_rank, *pointwise)
