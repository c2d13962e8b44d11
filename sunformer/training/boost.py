"""Boost levels: values for the settings that a config leaves open."""

import dataclasses
import operator
from typing import Any

import jax

from sunformer.config.fields import Config, refuse_ignored, warmup_steps
from sunformer.config.files import updated
from sunformer.ops import cuda, native
from sunformer.ops.backends import attention_options, backend_for
from sunformer.perf.caches import TuningEntry
from sunformer.perf.machine import core_count
from sunformer.precision import timing
from sunformer.precision.error_observers import Shape

Choices = dict[str, Any]  # by dotted name
_USUAL_SHAPE = Shape(1024, 768, 3072, False)  # also the largest that is timed
_MIN_SPEEDUP = 1.15  # less than this may be noise, and a step gains less than its matmuls


def allows(config: Config, field: str, value: Any = None) -> bool:
    """Returns whether a setting is left open, or has this value already."""
    return operator.attrgetter(field)(config) in ("auto", None, value)


def fastest_policy(shape: Shape = _USUAL_SHAPE, *, int8: bool = False) -> str:
    """Returns the fastest precision preset. On a CPU it times a linear layer, and caches that."""
    if gpu := cuda.gpu():
        return "bfloat16" if gpu.has_bfloat16 else "float16"
    if jax.default_backend() != "cpu":
        return "bfloat16"
    presets = ["float32", "bfloat16", "int8"] if int8 else ["float32", "bfloat16"]
    isa = native.library() and native.instruction_set()
    entry = TuningEntry({"presets": presets, "shape": shape, "isa": isa, "cores": core_count()})

    def check(choices: Choices) -> None:
        if choices["precision.policy"] not in presets:
            raise ValueError("it names another policy")

    if cached := entry.read(check):
        return cached["precision.policy"]
    times = timing.seconds(shape, presets)
    best = presets[0]
    for preset in presets[1:]:
        if times[best] > _MIN_SPEEDUP * times[preset]:
            best = preset
    entry.write({"precision.policy": best})
    return best


def _policy(config: Config) -> str:
    if config.boost in ("O0", "O1"):
        # O1 is every fused op, and on a GPU fused attention takes only 16 bits.
        fused_in_16_bits = config.boost == "O1" and (gpu := cuda.gpu()) and gpu.has_bfloat16
        return "bfloat16" if fused_in_16_bits else "float32"
    model, tokens = config.model, config.train.batch_size * config.model.seq_len
    sizes = tokens, model.width, model.feed_forward or 4 * model.width
    rows, inputs, outputs = map(min, sizes, _USUAL_SHAPE)
    # Weights that were trained elsewhere have outliers, and need calibration.
    from_scratch = not (model.pretrained or model.module)
    ours = backend_for(config.kernels, "linear") in ("auto", "native")
    int8 = config.boost == "O3" and from_scratch and ours
    return fastest_policy(Shape(rows, inputs, outputs, False), int8=int8)


def level_choices(config: Config) -> Choices:
    """Returns the boost level's values for every setting but the precision policy."""
    if config.boost != "O0":
        return {}
    asked = attention_options(config.kernels)
    fused = asked["backend"] not in ("auto", "xla") or any(asked["tiles"])
    return {
        "optimizer.collective": "replicated",
        "kernels.backend": "xla",
        "kernels.attention_fusion": "auto" if fused else "none",
        "kernels.loss_chunk": config.train.batch_size * config.model.seq_len,
    }


def settle(config: Config, choices: Choices | None = None) -> tuple[Config, Choices]:
    """Fills the open settings from `choices` and the boost level. Also returns the values taken."""
    refuse_ignored(config)  # again, since it now names the parts that were given in Python
    offered = level_choices(config) | (choices or {})
    # Never an earlier attempt's choice: like the rest of the schedule, it follows the run's length.
    offered["optimizer.warmup_steps"] = warmup_steps(config)
    if allows(config, "precision.policy") and "precision.policy" not in offered:
        offered = {"precision.policy": _policy(config)} | offered
    taken = {field: value for field, value in offered.items() if allows(config, field)}
    settled = dataclasses.replace(updated(config, taken), given=config.given)
    return settled, taken
