"""Converts between our weights and the tensors of Hugging Face's format."""

import dataclasses
import functools
import re
from collections.abc import Mapping
from typing import Protocol, runtime_checkable

import numpy as np

from sunformer.errors import UserError
from sunformer.models.architecture import Architecture, without_adapters
from sunformer.models.families import FAMILIES
from sunformer.models.families.family import BIASES
from sunformer.parallel.regions import AnyArray, Box, LazyArray, Region
from sunformer.trees import by_name

Weights = dict[str, np.ndarray]
LazyWeights = Mapping[str, AnyArray]
Tensors = Mapping[str, np.ndarray]

EMBEDDING = "token_embedding/table"
HEAD_TABLE = "head/projection/table"

# Buffers, and heads that Transformers leaves out of the same models.
_UNUSED = (
    r"(attn\.(masked_)?bias|position_ids|token_type_ids|inv_freq)$",
    r"^(pooler|cls|lm_head)\.",
)


@runtime_checkable
class Tensor(Protocol):
    """A stored tensor, which a slice may read in part."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, box: Box, /) -> np.ndarray: ...


def plain_name(a: Architecture, name: str) -> str:
    """Returns a tensor's name without the base model's prefix, as the family's table spells it."""
    family = FAMILIES[a.family]
    name = name.removeprefix(family.prefix)
    for stored, runtime in family.renamed.items():
        name = name.replace(runtime, stored)
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("Norm.beta", "Norm.bias")


def runtime_name(a: Architecture, name: str) -> str:
    """Returns the name that a stored tensor or module has once Transformers has loaded it."""
    for stored, runtime in FAMILIES[a.family].renamed.items():
        name = name.replace(stored, runtime)
    return name


def hub_names(a: Architecture, parameter: str, prefix: str = "") -> list[str]:
    """Returns the names of Transformers' tensors that hold one of our parameters."""
    family = FAMILIES[a.family]
    number = re.search(r"(?<=/)\d+(?=/)", parameter)
    table = _head_names(a) if a.labels and parameter.startswith("head/") else family.names
    pattern = re.sub(r"/\d+/", "/#/", parameter)
    layer, _, kind = pattern.rpartition("/")
    modules = table.get(pattern) or table[layer]
    modules = modules.replace("#", number[0] if number else "").replace("~", prefix)
    ending = ".bias" if kind == "bias" else ".weight"
    return [x[:-1] if x.endswith("!") else x + ending for x in modules.split()]


def _head_names(a: Architecture) -> dict[str, str]:
    family = FAMILIES[a.family]
    if a.per_token:
        last = {"head/projection": family.tagger[1] if family.tagger else "classifier"}
        return family.classifier | last if a.shared_transform else last
    return family.classifier


def has_same_outputs(one: Architecture, other: Architecture) -> bool:
    """Whether one head's last layer can serve as the other's."""
    fields = "labels", "pools", "score_mean", "score_std"
    return all(getattr(one, field) == getattr(other, field) for field in fields)


def weight_shapes(a: Architecture) -> dict[str, tuple[int, ...]]:
    # Imported here, since a warm start does without Flax.
    from sunformer.models.transformer import abstract_model

    return {name: x.shape for name, x in by_name(abstract_model(a)[1]).items()}


def _to_hub_layout(a: Architecture, parameter: str, x: np.ndarray) -> list[np.ndarray]:
    """Converts a parameter to Transformers' tensors: transposed, reordered and split as needed."""
    x = in_hub_order(a, parameter, x.T if _is_transposed(a, parameter) else x)
    x = x.reshape(FAMILIES[a.family].shapes(a).get(parameter, x.shape))
    names = hub_names(a, parameter)
    parts = zip(names, split_rows(a, x, len(names)), strict=True)
    return [with_rope_reversed(a, name, part) for name, part in parts]


def split_rows(a: Architecture, x: np.ndarray, parts: int) -> list[np.ndarray]:
    """Splits a fused projection's rows into q, k and v, or k and v. One part is left whole."""
    return np.split(x, [len(x) - n * a.kv_heads * a.head_size for n in range(parts - 1, 0, -1)])


def in_hub_order(a: Architecture, path: str, x: np.ndarray) -> np.ndarray:
    """Interleaves q, k and v by head, if the family stores them so. `x` has a row per output."""
    if not _is_by_head(a, path):
        return x
    return x.reshape(3, a.heads, a.head_size, -1).swapaxes(0, 1).reshape(x.shape)


def with_rope_reversed(a: Architecture, name: str, x: np.ndarray) -> np.ndarray:
    """Swaps the halves of each head's rows, in either direction, if the module `name` needs it."""
    if set(name.split(".")).isdisjoint(FAMILIES[a.family].reversed_rope):
        return x
    return x.reshape(len(x) // a.head_size, 2, -1)[:, ::-1].reshape(x.shape)


def from_hub_layout(a: Architecture, parameter: str, parts: list[np.ndarray]) -> np.ndarray:
    """Joins Transformers' tensors into one float32 parameter in our layout."""
    x = np.concatenate(parts, dtype=np.float32)
    if parameter in FAMILIES[a.family].shapes(a):
        x = x.reshape((a.width, -1) if _is_transposed(a, parameter) else (-1, a.width))
    x = _from_hub_order(a, parameter, x)
    return np.ascontiguousarray(x.T) if _is_transposed(a, parameter) else x


def _from_hub_order(a: Architecture, parameter: str, x: np.ndarray) -> np.ndarray:
    """Undoes `in_hub_order`."""
    if not _is_by_head(a, parameter):
        return x
    return x.reshape(a.heads, 3, a.head_size, -1).swapaxes(0, 1).reshape(x.shape)


def _is_transposed(a: Architecture, parameter: str) -> bool:
    return parameter.endswith("/kernel") and FAMILIES[a.family].transposed


def _is_by_head(a: Architecture, parameter: str) -> bool:
    return "/qkv" in parameter and FAMILIES[a.family].qkv_by_head


@dataclasses.dataclass(frozen=True)
class _StoredParameter:
    """One of our parameters in Transformers' tensors. A matrix is read by slice."""

    a: Architecture
    parameter: str
    parts: dict[str, Tensor]  # by name
    dtype = np.dtype(np.float32)

    def read(self, region: Region) -> np.ndarray:
        is_matrix = len(region.shape) == 2 and self.parameter not in FAMILIES[self.a.family].shapes(
            self.a
        )
        if is_matrix and not region.is_whole:
            return region.cut(self)
        parts = [with_rope_reversed(self.a, name, x[()]) for name, x in self.parts.items()]
        return LazyArray.of(from_hub_layout(self.a, self.parameter, parts)).read(region)

    def __getitem__(self, box: Box) -> np.ndarray:
        is_transposed = _is_transposed(self.a, self.parameter)
        rows, columns = box[::-1] if is_transposed else box
        wanted = self._stored_rows[rows]
        x = np.empty((len(wanted), columns.stop - columns.start), np.float32)
        offset = 0
        for part in self.parts.values():
            inside = (offset <= wanted) & (wanted < offset + part.shape[0])
            if (own := wanted[inside] - offset).size:
                first = int(own.min())
                x[inside] = part[slice(first, int(own.max()) + 1), columns][own - first]
            offset += part.shape[0]
        return x.T if is_transposed else x

    @functools.cached_property
    def _stored_rows(self) -> np.ndarray:
        """Returns where each row comes from in the joined parts, by converting their numbers."""
        numbers: list[np.ndarray] = []
        for name, part in self.parts.items():
            column = sum(map(len, numbers)) + np.arange(part.shape[0])[:, None]
            numbers.append(with_rope_reversed(self.a, name, column))
        return _from_hub_order(self.a, self.parameter, np.concatenate(numbers)).ravel()


def read_weights(
    a: Architecture, tensors: Mapping[str, Tensor], stored: Architecture
) -> dict[str, AnyArray]:
    """Checks `tensors`, by plain name, and returns them as the lazy weights of `a`.

    Only a head may be missing.
    """
    family = FAMILIES[a.family]
    weights: dict[str, AnyArray] = {}
    used = set(family.embedding_copies)
    for parameter, shape in weight_shapes(without_adapters(a)).items():
        names = hub_names(a, parameter)
        if missing := [name for name in names if name not in tensors]:
            if parameter.startswith("head/"):
                continue
            raise UserError(f"the weight {missing[0]} is missing, and {a.family} needs it")
        is_classifier = a.labels and parameter.startswith("head/projection/")
        if is_classifier and not has_same_outputs(a, stored):
            continue
        parts = [tensors[name] for name in names]
        blanks = _to_hub_layout(a, parameter, np.empty(shape, bool))
        for name, part, blank in zip(names, parts, blanks, strict=True):
            if part.shape != blank.shape or part.dtype.kind in "iub":
                raise UserError(
                    f"the weight {name} is {part.dtype} {part.shape}, and config.json needs "
                    f"floats of shape {blank.shape}"
                )
        source = _StoredParameter(a, parameter, dict(zip(names, parts, strict=True)))
        weights[parameter] = LazyArray(shape, source.dtype, source.read)
        used.update(names)
    others = *family.classifier.values(), *_head_names(stored).values()
    heads = tuple(f"{name.split('.')[0]}." for name in others)
    for name in sorted(tensors.keys() - used):
        if not re.search("|".join(_UNUSED + family.unused), name) and not name.startswith(heads):
            raise UserError(f"the weight {name} has no place in the {a.family} of config.json")
    return weights


def with_fixed_biases(a: Architecture, weights: Weights) -> Weights:
    """Adds zeros for the biases that the family's config.json cannot turn off."""
    family = FAMILIES[a.family]
    always = {name: family.traits.get(name, True) for name in BIASES if name not in family.keys}
    shapes = weight_shapes(dataclasses.replace(a, **always))
    return {k: weights[k] if k in weights else np.zeros(x, np.float32) for k, x in shapes.items()}


def write_weights(a: Architecture, weights: Weights, prefix: str) -> Weights:
    """Converts our weights to Transformers' tensors, by name."""
    family, tensors = FAMILIES[a.family], Weights()
    for parameter, x in with_fixed_biases(a, weights).items():
        parts = map(np.ascontiguousarray, _to_hub_layout(a, parameter, x))
        tensors |= dict(zip(hub_names(a, parameter, prefix), parts, strict=True))
    for copy, name in family.copies.items():
        if name in tensors and not a.tied:  # Transformers fills in only the copies that are tied
            tensors[copy] = tensors[name].copy()
    return tensors
