"""The model's settings beside `model.pretrained`, which decides most of them."""

import dataclasses
import logging

from sunformer.config.fields import SHAPE, Config, ModelConfig
from sunformer.errors import UserError
from sunformer.models.architecture import Architecture
from sunformer.models.families.options import chosen_options, options_of

# These default to the pretrained model's own values, and may be set to others.
ROUTING = ("experts_per_token", "balance_weight", "z_weight")
log = logging.getLogger("sunformer")


def with_pretrained_shape(config: Config, a: Architecture, name: str) -> ModelConfig:
    """Returns `config.model` with the shape of the pretrained model `name`, which is `a`.

    A value that the user gave and that the model does not have is refused.
    """
    model = config.model

    def is_set(field: str) -> bool:
        value = getattr(model, field)
        is_given = f"model.{field}" in config.given
        return value is not None and (is_given or value != getattr(ModelConfig, field))

    shape = {field: getattr(a, field) for field in SHAPE}
    for field in ("experts", "image_size", "patch_size", "channels", "block"):
        shape[field] = getattr(a, field) or None
    fixed = shape | {"bias": a.mlp_bias, "post_norm": a.norm == "post", "gate_scale": a.gate_scale}
    if a.reads_images and "model.seq_len" in config.given:
        fixed["seq_len"] = a.context
    fixed |= {name: x for name, x in options_of(a).items() if name in chosen_options(model)}
    for field, value in fixed.items():
        if is_set(field) and getattr(model, field) != value:
            raise UserError(
                f"model.{field}={getattr(model, field)}, but {name} has {value}; leave it unset"
            )

    for field in ROUTING:
        if not is_set(field):
            shape[field] = getattr(a, field)
        is_changed = f"model.{field}" in config.given and getattr(model, field) != getattr(a, field)
        if is_changed and not a.experts:
            raise UserError(f"model.{field} has no effect: {name} has no experts; leave it unset")

    if a.reads_images:
        shape["seq_len"] = a.context
    elif a.context and model.seq_len > a.context:
        if is_set("seq_len"):
            raise UserError(
                f"model.seq_len={model.seq_len} is past {name}'s context of {a.context}"
            )
        log.info("model.seq_len is %d, the context of %s", a.context, name)
        shape["seq_len"] = a.context
    return dataclasses.replace(model, **shape)
