"""Writes an Architecture as GGUF metadata. llama.cpp's models are code with few settings.

A field is listed here as one that llama.cpp honours or that cannot change a result. Any other,
a new one included, must have its family's usual value, which is what that code computes.
"""

import dataclasses
import logging

import gguf
import numpy as np

from sunformer.errors import UserError
from sunformer.models.architecture import Architecture
from sunformer.models.families import FAMILIES
from sunformer.models.families.family import Gguf, words
from sunformer.models.hub.config import require_block_of_family
from sunformer.models.positions import rope_inverse_frequencies

log = logging.getLogger("sunformer")

# Written as settings, or with the values that the checks below allow.
_WRITTEN = words(
    "family layers width heads kv_heads head_size feed_forward vocab_size context epsilon "
    "encoder_layers start_token buckets token_types labels per_token problem_type activation gated "
    "attention_bias frequencies window full_layers window_frequencies rope_base pooling"
)
_IN_WEIGHTS = words("tied mlp_bias norm_bias score_width scaled_output first_position")
# Of training, of padding, which llama.cpp has none of, and of the head for masked tokens.
_INERT = words(
    "dropout remat experts_per_token gate_scale balance_weight z_weight pad_token transform "
    "custom_task zero_init"
)
_OF_THE_CALLER = words(
    "normalizes prompts default_prompt"
)  # llama.cpp takes these with each request
# Those of llama.cpp's architectures that ignore the head size, although their family has the key.
_HEADS_FILL_WIDTH = (gguf.MODEL_ARCH_NAMES[gguf.MODEL_ARCH.QWEN2],)
_USUAL_CONTEXT = 2048  # for a model that has no limit
_POOLING = {
    "mean": gguf.PoolingType.MEAN,
    "cls": gguf.PoolingType.CLS,
    "lasttoken": gguf.PoolingType.LAST,
}


def kind_of(a: Architecture) -> Gguf:
    """Returns the architecture in llama.cpp, or refuses by the field that it would get wrong."""
    family = FAMILIES[a.family]
    kind = family.gguf
    if not kind:
        raise UserError(f"the {a.family} family has no export as gguf; use hf")
    for field in dataclasses.fields(a):
        value = getattr(a, field.name)
        is_known = field.name in (*_WRITTEN, *_IN_WEIGHTS, *_INERT, *_OF_THE_CALLER)
        if not is_known and value != family.traits.get(field.name, field.default):
            key = family.keys[field.name][0] if field.name in family.keys else field.name
            raise _unsupported(a, f"{key}={value}")
    require_block_of_family(a)

    if a.labels and not (a.pools and a.pooler == "tanh"):
        raise _unsupported(a, "head for tokens" if a.per_token else "classification head")
    activations = kind.activations
    if kind.ungated_activations and not a.gated:
        activations = kind.ungated_activations
    if a.activation not in activations:
        raise _unsupported(a, f"activation {a.activation}")
    if a.attention_bias and not kind.attention_bias:
        raise _unsupported(a, "attention_bias")
    if kind.name in _HEADS_FILL_WIDTH and a.heads * a.head_size != a.width:
        raise _unsupported(a, f"head_dim={a.head_size} with {a.heads} heads of width {a.width}")
    if 0 < a.encoder_layers < a.layers:
        raise _unsupported(a, f"more decoder than encoder layers (num_decoder_layers={a.layers})")
    every = kind.full_every
    if _window(a) and every and a.full_layers != tuple(range(every - 1, a.layers, every)):
        raise _unsupported(a, "such order of windows (layer_types)")
    return kind


def _unsupported(a: Architecture, trait: str) -> UserError:
    return UserError(f"llama.cpp's {a.family} has no {trait}; export it as hf")


def _window(a: Architecture) -> int:
    """Returns the sliding window, or 0 if no layer has one."""
    return a.window if a.window and len(a.full_layers) < a.layers else 0


def add_architecture(writer: gguf.GGUFWriter, a: Architecture, kind: Gguf, seq_len: int) -> None:
    """Writes the settings. The file must serve inputs of `seq_len` tokens."""
    writer.add_context_length(_context(a, kind, seq_len))
    writer.add_embedding_length(a.width)
    writer.add_feed_forward_length(a.feed_forward)
    writer.add_block_count(a.encoder_layers or a.layers)
    writer.add_head_count(a.heads)
    writer.add_head_count_kv(a.kv_heads)
    writer.add_key_length(a.head_size)
    writer.add_value_length(a.head_size)
    if a.rms:
        writer.add_layer_norm_rms_eps(a.epsilon)
    else:
        writer.add_layer_norm_eps(a.epsilon)
    if _window(a) and kind.full_every:
        writer.add_sliding_window(_window(a))
    if a.encoder_layers:
        writer.add_decoder_block_count(a.layers)
        writer.add_relative_attn_buckets_count(a.buckets)
        writer.add_decoder_start_token_id(a.start_token)
    if a.positions == "rotary":
        _add_rope(writer, a, kind)
    if not a.causal:
        writer.add_causal_attention(False)
        writer.add_token_type_count(max(a.token_types, 1))
        writer.add_classifier_output_labels(a.labels)
    if a.embeds or not a.causal:
        writer.add_pooling_type(
            gguf.PoolingType.RANK if a.labels else _POOLING[a.pooling or "mean"]
        )


def _context(a: Architecture, kind: Gguf, seq_len: int) -> int:
    """Returns the context, cut to the sliding window if llama.cpp would ignore that window."""
    context = a.context or max(_USUAL_CONTEXT, seq_len)
    window = _window(a)
    if not window or kind.full_every or window >= context:
        return context
    if window < seq_len:
        raise _unsupported(a, f"sliding_window, and {window} is less than the length {seq_len}")
    log.warning("llama.cpp has no sliding window here, so the file's context is %d tokens", window)
    return window


def _add_rope(writer: gguf.GGUFWriter, a: Architecture, kind: Gguf) -> None:
    """Writes RoPE as a base and one factor where the frequencies allow, or else a factor a pair."""
    writer.add_rope_dimension_count(a.head_size)
    if plain := _base_and_factor(a.frequencies):
        base, factor = plain
        if factor != 1:
            writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(factor)
    elif kind.interleaved:
        # The factors make up for any base. The fastest pairs give the published one.
        base = float(f"{(a.frequencies[0] / a.frequencies[1]) ** len(a.frequencies):.4g}")
        factors = rope_inverse_frequencies(a.head_size, base) / np.array(a.frequencies, np.float32)
        writer.add_tensor("rope_freqs.weight", factors)
    else:
        raise _unsupported(a, "rope_scaling but linear")
    writer.add_rope_freq_base(base)

    if _window(a) and kind.full_every:
        sliding = _base_and_factor(a.window_frequencies or a.frequencies)
        if not sliding or sliding[1] != 1:
            raise _unsupported(a, "scaling in the rope_parameters of sliding_attention")
        writer.add_rope_freq_base_swa(sliding[0])


def _base_and_factor(frequencies: tuple[float, ...]) -> tuple[float, float] | None:
    """Finds the `rope_theta` and the linear factor that give these frequencies, if any do."""
    pairs = len(frequencies)
    exponent = pairs / max(pairs - 1, 1)
    base = float(f"{(frequencies[0] / frequencies[-1]) ** exponent:.6g}")
    factor = float(f"{1 / frequencies[0]:.6g}")
    fitted = rope_inverse_frequencies(2 * pairs, base) / factor
    return (base, factor) if np.allclose(fitted, frequencies, rtol=2e-5, atol=0) else None
