"""The config's options of the block, which replace any family's own choices."""

import dataclasses

from sunformer.config.fields import BLOCK_OPTIONS, ModelConfig
from sunformer.errors import UserError
from sunformer.models.architecture import Architecture
from sunformer.models.positions import ROPE_BASE, rope_inverse_frequencies

# The architecture's field for an option, where the two differ.
_FIELDS = {"qk_norm": "head_norm", "rms_norm": "rms", "tied_head": "tied"}
OPTION_OF_FIELD = {_FIELDS.get(option, option): option for option in BLOCK_OPTIONS}


def chosen_options(config: ModelConfig) -> dict[str, object]:
    """Returns the options that the config does not leave to the family."""
    options = {name: getattr(config, name) for name in BLOCK_OPTIONS}
    return {name: x for name, x in options.items() if x not in (None, "auto")}


def options_of(a: Architecture) -> dict[str, object]:
    """Returns the value of each option that describes an architecture."""
    options = {option: getattr(a, field) for field, option in OPTION_OF_FIELD.items()}
    if len(a.frequencies) > 1:  # as a hub model stores it only through those
        base = (a.frequencies[0] / a.frequencies[1]) ** len(a.frequencies)
        options["rope_base"] = a.rope_base or float(f"{base:.4g}")
    return options | {"softcap": a.softcap or 0.0}


def with_options(a: Architecture, config: ModelConfig) -> Architecture:
    """Returns a new model's architecture with the config's options, and RoPE's frequencies."""
    chosen = chosen_options(config)
    changes = {_FIELDS.get(name, name): x for name, x in chosen.items()}
    if config.softcap == 0:
        changes["softcap"] = None
    if config.rope_base:
        changes.setdefault("positions", "rotary")
    positions = changes.get("positions", a.positions)
    if config.rope_base and positions != "rotary":
        raise UserError(f"model.rope_base has no effect with model.positions={positions}; unset it")
    if positions != a.positions and not a.is_causal_lm:
        raise UserError(f"the {a.family} family has only its own positions; leave them unset")
    if positions == "learned" and not a.context:
        changes["context"] = config.seq_len
    if positions == "rotary":
        if a.head_size % 2:
            raise UserError(
                f"rotary positions need model.width / model.heads even, got {a.head_size}"
            )
        frequencies = rope_inverse_frequencies(a.head_size, config.rope_base or ROPE_BASE)
        changes["frequencies"] = tuple(frequencies.tolist())
    return dataclasses.replace(a, **changes)  # type: ignore[arg-type]
