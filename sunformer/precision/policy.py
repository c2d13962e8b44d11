"""Mixed-precision policies, which map patterns over layer paths to formats, and their JSON."""

import dataclasses
import fnmatch
import json
import math
import os
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from sunformer.config.gated_names import rename_in_pattern
from sunformer.errors import UserError
from sunformer.files import decode_file, take_version, without_repeats, write_atomically
from sunformer.ops import int8, number_formats
from sunformer.ops.dtypes import STORAGE, downcast
from sunformer.precision.formats import CHOICES, PRODUCTS, Format
from sunformer.scalars import plain
from sunformer.trees import Params, by_name, map_named

FORMAT_VERSION = 2  # which renamed a gated MLP's layers: see config/gated_names.py

# The compute format of matmuls, and of every other layer.
PRESETS = {
    "float32": ("float32", "float32"),
    "bfloat16": ("bfloat16", "float32"),
    "float16": ("float16", "float32"),
    "pure_float16": ("float16", "float16"),
    "float8": ("bfloat16", "float32"),  # with float8 operands in linear layers outside the head
    "int8": ("bfloat16", "float32"),  # with int8 operands in linear layers, from float32 weights
}
UNGUARDED = "int8_unguarded"  # the preset int8, which a run then neither calibrates nor promotes
# The layers that a preset in 8 bits leaves alone, though they have matmuls.
_SPARED = {
    "float8": re.compile(r"(^|[/_])head($|[/_])|(^|/)core$"),
    "int8": re.compile(r"(^|/)core$"),
}
_WEIGHT_NAMES = ("kernel", "weight", "weights", "w", "embedding", "table")
_TABLE_OR_CACHE = re.compile(r"(^|/)(token_embedding|core)$")
_NOT_A_MATMUL = re.compile(
    r"norm|embed|residual|(^|_)(ln\d*|wte|wpe|head|logits)($|_)", flags=re.IGNORECASE
)


def is_matmul(layer: str) -> bool:
    """Whether a layer is a matmul, judged by the last part of its path.

    Norms, embeddings, the residual stream and logits are not.
    """
    return not _NOT_A_MATMUL.search(layer.rpartition("/")[2])


def is_floating(x: jax.Array) -> bool:
    return jnp.issubdtype(jnp.result_type(x), jnp.floating)


def layer_of(parameter: str) -> str:
    """Returns a parameter's layer: its path without its name or Linen's `params` collection."""
    parameter = parameter.removeprefix("params/")
    return parameter.rpartition("/")[0] or parameter


def linear_layer_of(weight: str) -> str:
    """Returns the layer of a matmul by a weight: its path, without a last part such as `kernel`."""
    is_generic = weight.rpartition("/")[2].lower() in _WEIGHT_NAMES
    return layer_of(weight) if is_generic else weight.removeprefix("params/")


def layers_of(params: Params) -> list[str]:
    return list(dict.fromkeys(map(layer_of, by_name(params))))


def nameable_layers(weights: Collection[str]) -> list[str]:
    """Returns the layers that a policy may name in a user's model, from its weights' names."""
    parents = dict.fromkeys(map(layer_of, weights))
    return list(parents | dict.fromkeys(linear_layer_of(x) for x in weights if not _is_affine(x)))


def _is_affine(weight: str) -> bool:
    return weight.rpartition("/")[2].lower() in ("bias", "b", "scale", "gain")


def _matches(pattern: str, layer: str) -> bool:
    return fnmatch.fnmatchcase(layer, pattern) or fnmatch.fnmatchcase(layer, pattern + "/*")


def rule_line(layer: str, **formats: str) -> str:
    """Returns a line for the "rules" of a policy file."""
    return json.dumps({layer: formats})[1:-1]


@dataclasses.dataclass(frozen=True)
class Policy:
    """A mixed-precision policy: a preset, with rules for some layers on top of it.

    Attributes:
      preset: "float32", "bfloat16", "float16", "pure_float16", "float8" or "int8". Or a format of
        your own, which every linear layer's matmuls then have, with all else in float32.
      rules: from a glob pattern to any of `Format`'s fields. A pattern covers the layers that it
        matches and those below them, and later rules win. Formats that no rule sets follow the
        compute format.
      scales: starting loss scales, by branch.
    """

    preset: str = "float32"
    rules: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)
    scales: Mapping[str, float] = dataclasses.field(default_factory=dict)
    # That of its file, until `migrated` knows which model the patterns are for.
    format_version: int = dataclasses.field(default=FORMAT_VERSION, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        is_ours = isinstance(self.preset, str) and self.preset in PRESETS
        if not (is_ours or number_formats.is_custom(self.preset)):
            raise UserError(
                f"preset must be one of {', '.join(PRESETS)}, or a format that register_format "
                f"has added; got {self.preset!r}"
            )
        if not isinstance(self.rules, Mapping) or not isinstance(self.scales, Mapping):
            raise UserError('rules and scales must each be a mapping, such as {"name": ...}')
        for pattern, formats in self.rules.items():
            if not isinstance(formats, Mapping) or not formats or formats.keys() - CHOICES.keys():
                raise UserError(
                    f"rule {pattern!r} must set some of {', '.join(CHOICES)}; got {formats!r}"
                )
            try:
                Format(**formats)
            except ValueError as error:
                raise UserError(f"rule {pattern!r}: {error}") from None
        object.__setattr__(self, "scales", {k: plain(x) for k, x in self.scales.items()})
        for name, scale in self.scales.items():
            if type(scale) not in (int, float) or not 0 < scale < math.inf:
                raise UserError(f"the scale of {name!r} must be a positive number, got {scale!r}")

    def __hash__(self) -> int:  # so that a policy can be a static argument or a Linen attribute
        return hash(json.dumps(self.to_json()))

    def __eq__(self, other: object) -> bool:  # the order of rules matters, and a dict's would not
        if not isinstance(other, Policy):
            return False
        return json.dumps(self.to_json()) == json.dumps(other.to_json())

    def format(self, layer: str) -> Format:
        """Returns the formats of the layer at a path such as `blocks/7/mlp/out`."""
        spared = _SPARED.get(self.preset, _SPARED["int8"]).search(layer)
        return self._format([layer], is_matmul(layer), () if spared else PRODUCTS)

    def linear_format(self, layer: str, *joined: str, is_head: bool = False) -> Format:
        """Returns the formats of a layer's matmul. Rules for layers `joined` in it count too.

        int8 and a user's format take it whatever its name. But they would round most of a softmax's
        gradient to 0, so a head has them only in its forward matmul, unless a rule says otherwise.
        """
        layers = layer, *joined
        if number_formats.is_quantized(self.preset):
            return self._format(layers, True, PRODUCTS[:1] if is_head else PRODUCTS)
        is_spared = is_head or _SPARED["float8"].search(layer)
        return self._format(layers, is_matmul(layer), () if is_spared else PRODUCTS)

    def _format(self, layers: Iterable[str], has_matmul: bool, quantized: Iterable[str]) -> Format:
        """Returns the layers' formats, where a preset that quantizes takes only those matmuls."""
        matmuls, others = PRESETS.get(self.preset, PRESETS["float32"])
        chosen = self._set_by_rules(*layers)
        if "compute" not in chosen:
            chosen["compute"] = matmuls if has_matmul else others
            if has_matmul and quantized and number_formats.is_quantized(self.preset):
                chosen = dict.fromkeys(quantized, self.preset) | {"weights": "float32"} | chosen
            elif has_matmul and self.preset == "float8":
                chosen = dict.fromkeys(quantized, self.preset) | chosen
        return Format(**(dict.fromkeys(("weights", "gradients"), chosen["compute"]) | chosen))

    def idle_matmul_rule(self, layers: Collection[str]) -> str | None:
        """Returns a pattern that gives matmuls a format, and matches none of these layers."""
        for pattern, formats in self.rules.items():
            if formats.keys() & set(PRODUCTS) and not any(_matches(pattern, x) for x in layers):
                return pattern
        return None

    @property
    def custom_formats(self) -> tuple[str, ...]:
        """Returns the users' formats that it names."""
        named = (formats.get(x) for formats in self.rules.values() for x in PRODUCTS)
        return number_formats.custom_among([self.preset, *named])

    def migrated(self, *, has_gated_mlp: bool) -> "Policy":
        """Returns the policy with today's names for a model's layers."""
        rules = self.rules
        if self.format_version < 2 and has_gated_mlp:
            rules = {rename_in_pattern(pattern): x for pattern, x in rules.items()}
        return dataclasses.replace(self, rules=rules, format_version=FORMAT_VERSION)

    def _set_by_rules(self, *layers: str) -> dict[str, Any]:
        matching = (
            x
            for pattern, x in self.rules.items()
            if any(_matches(pattern, layer) for layer in layers)
        )
        return {field: name for formats in matching for field, name in formats.items()}

    def resolve(self, layers: Iterable[str]) -> dict[str, Format]:
        """Returns each layer's formats. A pattern that matches none of them is an error."""
        table = {layer: self.format(layer) for layer in layers}
        for pattern in self.rules:
            if not any(_matches(pattern, layer) for layer in table):
                raise UserError(
                    f"the policy's pattern {pattern!r} matches no layer; the layers are "
                    + ", ".join(table)
                )
        return table

    def cast(self, params: Params) -> Params:
        """Casts each floating-point leaf of `params` to its layer's weight format."""

        def cast(name: str, x: jax.Array) -> jax.Array:
            return downcast(x, self.format(layer_of(name)).weights) if is_floating(x) else x

        return map_named(cast, params)

    def to_json(self) -> dict[str, object]:
        return {
            "format_version": self.format_version,
            "preset": self.preset,
            "rules": {pattern: dict(formats) for pattern, formats in self.rules.items()},
            "scales": dict(self.scales),
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes JSON with a rule on each line, for editing by hand."""

        def text(value: object) -> str:
            if not isinstance(value, dict) or not value:
                return json.dumps(value)
            lines = (f"    {json.dumps(key)}: {json.dumps(item)}" for key, item in value.items())
            return "{\n" + ",\n".join(lines) + "\n  }"

        fields = (f'  "{name}": {text(value)}' for name, value in self.to_json().items())
        write_atomically(Path(path), "{\n" + ",\n".join(fields) + "\n}\n")

    @classmethod
    def load(cls, name: str | os.PathLike[str]) -> "Policy":
        """Returns the preset of that name, or reads a policy from a JSON file."""
        if not isinstance(name, str | os.PathLike):
            raise UserError(
                f"a policy must be a sunformer.Policy, a preset's name or a file; got {name!r}"
            )
        if isinstance(name, str) and name in PRESETS:
            return cls(name)
        if name == UNGUARDED:
            return cls("int8")
        if not (path := Path(name).expanduser()).is_file():
            if number_formats.is_custom(name):
                return cls(str(name))
            raise UserError(
                f"policy {str(name)!r} is neither a file nor one of {', '.join(PRESETS)}"
            )
        text = decode_file(path)
        try:
            stored = json.loads(text, object_pairs_hook=without_repeats)
            if not isinstance(stored, dict):
                raise UserError("it must hold an object with a preset and rules")
            version = take_version(stored, FORMAT_VERSION)
            if unknown := sorted(stored.keys() - {"preset", "rules", "scales"}):
                raise UserError(f"unknown field {unknown[0]!r}; use preset, rules and scales")
            policy = cls(**stored)
            has_old_names = any(rename_in_pattern(x) != x for x in policy.rules)
            return dataclasses.replace(policy, format_version=version) if has_old_names else policy
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path}: {error}") from None


class RunningPolicy(Policy):
    """A policy as it applies to inference, with quantized weights and KV cache.

    Weights that would be rounded to int8 at every call are stored so. The int8 preset stores the
    token embedding and the KV cache too. Its bfloat16 only saved what the backward pass reads,
    so between matmuls all is float32.
    """

    @classmethod
    def of(cls, policy: Policy) -> "RunningPolicy":
        return cls(policy.preset, policy.rules)

    def format(self, layer: str) -> Format:
        trained, chosen = super().format(layer), self._set_by_rules(layer)
        is_named = chosen.keys() & {"compute", "forward", "activations"}
        is_quantized = self.preset == "int8" and not is_named and _TABLE_OR_CACHE.search(layer)
        if trained.stored or is_quantized or trained.forward in int8.FORMATS:
            return Format(stored=trained.stored or "int8")
        if trained.forward in STORAGE and "weights" not in chosen:
            return dataclasses.replace(trained, weights=trained.forward)
        return trained


def describe(table: Mapping[str, Format]) -> str:
    """Formats a resolved policy as a table.

    Layers that differ only in a number share a row if all agree.
    """
    groups: dict[str, dict[str, Format]] = {}
    for layer, format in table.items():
        groups.setdefault(re.sub(r"(?<=/)\d+(?=/)", "*", layer), {})[layer] = format
    fields = [field for field in CHOICES if any(getattr(x, field) for x in table.values())]
    rows = [("layer", *fields)]
    for pattern, members in groups.items():
        formats = set(members.values())
        shown = {pattern: formats.pop()} if len(formats) == 1 else members
        rows += [
            (name, *(getattr(x, field) or "-" for field in fields)) for name, x in shown.items()
        ]
    return columns(rows)


def columns(rows: Iterable[Iterable[str]]) -> str:
    """Aligns rows of text in columns."""
    cells = [list(row) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
