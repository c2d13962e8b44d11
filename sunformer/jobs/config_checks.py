"""Refuses a config that no run could use, before any data is read."""

import dataclasses
import math
import operator
from collections.abc import Callable

from sunformer.config.fields import MOST_STEPS, Config, refuse_ignored, warmup_steps
from sunformer.config.tables import TABLE_FIELDS, parse_table
from sunformer.data.templates import check_template
from sunformer.errors import UserError
from sunformer.models.families import family_of, from_scratch

_RANGES: dict[str, tuple[Callable[[float], bool], str]] = {
    "positive": (
        lambda x: 0 < x < math.inf,
        "model.layers model.width model.heads model.kv_heads model.seq_len model.vocab_size "
        "train.batch_size train.micro_batches train.log_every "
        "optimizer.learning_rate optimizer.bucket_bytes mesh.data mesh.chips checkpoint.keep "
        "kernels.query_tile kernels.key_tile kernels.product_rows kernels.product_depth "
        "kernels.loss_chunk model.feed_forward model.experts model.gate_scale "
        "mesh.tensor mesh.sequence mesh.expert model.lora_rank model.lora_alpha train.patience "
        "model.image_size model.patch_size model.channels optimizer.head_learning_rate "
        "model.rope_base model.window optimizer.outer_learning_rate optimizer.fragments "
        "train.distill_temperature train.dpo_beta",
    ),
    "positive and below 2**31": (lambda x: 0 < x < MOST_STEPS, "train.steps train.epochs"),
    "0 or more": (
        lambda x: 0 <= x < math.inf,
        "train.eval_every train.sample_tokens optimizer.warmup_steps optimizer.weight_decay "
        "optimizer.max_grad_norm checkpoint.every model.balance_weight model.z_weight "
        "model.softcap optimizer.local_steps",
    ),
    "at least 0 and below 1": (
        lambda x: 0 <= x < 1,
        "model.dropout model.lora_dropout optimizer.beta1 optimizer.beta2 optimizer.outer_momentum",
    ),
    "above 0 and below 1": (lambda x: 0 < x < 1, "data.validation_fraction"),
    "above 0 and at most 1": (lambda x: 0 < x <= 1, "train.distill_weight"),
    "from 0 to 0.99999": (lambda x: 0 <= x <= 0.99999, "optimizer.ema_decay"),  # for float32
    "2 or more": (lambda x: x >= 2, "data.validation_tokens"),
    "from 0 to 1": (lambda x: 0 <= x <= 1, "optimizer.final_fraction optimizer.decay_fraction"),
    "from 0 to 2**32 - 1": (lambda x: 0 <= x < 2**32, "train.seed data.seed"),
}


def check_config(config: Config) -> None:
    """Refuses values that no run could use, and given ones that this run would ignore."""
    for wanted, (holds, fields) in _RANGES.items():
        for field in fields.split():
            value = operator.attrgetter(field)(config)
            if value is not None and not holds(value):
                raise UserError(f"{field} must be {wanted}, got {value}")

    for field in TABLE_FIELDS:
        parse_table(field, operator.attrgetter(field)(config))

    model, train = config.model, config.train
    family_of(model)
    check_template(config.data.template, "data.template")
    if model.width % model.heads and not model.pretrained:
        raise UserError(f"model.heads={model.heads} must divide model.width={model.width}")
    if model.kv_heads and model.heads % model.kv_heads:
        raise UserError(f"model.kv_heads={model.kv_heads} must divide model.heads={model.heads}")
    most_experts = model.experts or (2 if model.pretrained else 1)
    allowed = (1, 2)[:most_experts]
    if model.experts_per_token not in allowed:
        raise UserError(
            f"model.experts_per_token={model.experts_per_token} must be "
            f"{' or '.join(map(str, allowed))}, with model.experts={model.experts}"
        )
    if not model.pretrained and (model.lora_rank or config.precision.frozen != "float32"):
        field = "model.lora_rank" if model.lora_rank else "precision.frozen"
        raise UserError(f"{field} is for fine-tuning; set model.pretrained too")
    if train.patience and not train.eval_every:
        raise UserError("train.patience counts evaluations; set train.eval_every above 0")
    if train.epochs is None:  # otherwise the steps are known only with the data
        warmup_steps(config)
    if train.micro_batches > train.batch_size:
        raise UserError(
            f"train.micro_batches={train.micro_batches} must be at most "
            f"train.batch_size={train.batch_size}"
        )
    refuse_ignored(config)
    if not model.pretrained and not model.module:
        _refuse_what_the_family_decides(config)


def _refuse_what_the_family_decides(config: Config) -> None:
    """Refuses a given value that a new model of the family would not have."""
    a = from_scratch(dataclasses.replace(config.model, vocab_size=1))
    decided: dict[str, object] = {"bias": a.mlp_bias, "post_norm": a.norm == "post"}
    if family_of(config.model).reads_images:
        decided |= {"seq_len": a.context, "vocab_size": a.vocab_size}
    for name, value in decided.items():
        asked = getattr(config.model, name)
        if f"model.{name}" in config.given and asked not in (None, value):
            raise UserError(
                f"model.{name}={asked}, but this {a.family} has {value}; leave it unset"
            )
