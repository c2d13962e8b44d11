"""Writes a model as a GGUF file in float32, for llama.cpp and the tools that are built on it."""

import logging
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np

from sunformer.data.tokenizers import HubTokenizer
from sunformer.errors import UserError
from sunformer.infer.gguf_vocabulary import add_vocabulary
from sunformer.infer.stored import StoredModel
from sunformer.models.architecture import Architecture
from sunformer.models.families import FAMILIES
from sunformer.models.families.family import Gguf
from sunformer.models.hub.config import write_architecture
from sunformer.models.hub.weights import Weights, split_rows, their_names, with_fixed_biases
from sunformer.models.positions import rotary_frequencies

log = logging.getLogger("sunformer")

_ARCHITECTURES = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
_USUAL_CONTEXT = 2048  # for a model that has no limit


def write_gguf(model: StoredModel, path: Path) -> None:
    a, kind = model.architecture, _kind_of(model.architecture)
    if model.tokenizer is None:
        raise UserError(f"{model.name} has no tokenizer.json, which a GGUF file needs")
    writer, tokenizer = gguf.GGUFWriter(path, kind.name), HubTokenizer(model.tokenizer.files())
    add_vocabulary(writer, tokenizer, a.vocab_size, model.stop_tokens, a.task != "next_token")
    _add_sizes(writer, a, kind)
    if a.positions == "rotary":
        _add_rotation(writer, a, kind)
    if not a.causal:
        writer.add_causal_attention(False)
        writer.add_token_type_count(max(a.token_types, 1))
        writer.add_pooling_type(gguf.PoolingType.RANK if a.labels else gguf.PoolingType.MEAN)
        writer.add_classifier_output_labels(a.labels)
    # Without labels, an encoder is served for its features, and needs no head.
    weights = model.read(a) if a.task == "masked_token" else model.weights()
    for name, x in _tensors(a, weights, kind):
        writer.add_tensor(name, np.ascontiguousarray(x, np.float32))
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _kind_of(a: Architecture) -> Gguf:
    if not (kind := FAMILIES[a.family].gguf):
        raise UserError(f"llama.cpp does not run {a.family}; export it as hf")
    write_architecture(a, {})  # refuses what is not of the family
    fixed = (not a.gated and kind.ungated_activations) or kind.activations
    full = tuple(range(every - 1, a.layers, every)) if (every := kind.full_every) else None
    lacks = {
        f"head for {a.task}": a.labels and not (a.pools and a.pooler == "tanh"),
        f"activation {a.activation}": a.activation not in fixed,
        "such order of windows": a.window and full not in (None, a.full_layers),
        "bias in attention": a.attention_bias and not kind.attention_bias,
    }
    if what := next((name for name, applies in lacks.items() if applies), None):
        raise UserError(f"llama.cpp's {a.family} has no {what}; export it as hf")
    return kind


def _add_sizes(writer: gguf.GGUFWriter, a: Architecture, kind: Gguf) -> None:
    context = a.context or _USUAL_CONTEXT
    if a.window and kind.full_every:
        writer.add_sliding_window(a.window)
    elif a.window and a.window < context:
        log.warning("llama.cpp has no window here, so the context is cut to %d", a.window)
        context = a.window
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_context_length(context)
    writer.add_embedding_length(a.width)
    writer.add_feed_forward_length(a.feed_forward)
    writer.add_block_count(a.encoder_layers or a.layers)
    writer.add_head_count(a.heads)
    writer.add_head_count_kv(a.kv_heads)
    writer.add_key_length(a.head_size)
    writer.add_value_length(a.head_size)
    (writer.add_layer_norm_rms_eps if a.rms else writer.add_layer_norm_eps)(a.epsilon)
    if a.encoder_layers:
        writer.add_decoder_block_count(a.layers)
        writer.add_relative_attn_buckets_count(a.buckets)
        writer.add_decoder_start_token_id(a.start_token)


def _add_rotation(writer: gguf.GGUFWriter, a: Architecture, kind: Gguf) -> None:
    """As a base and one factor where the frequencies allow, and else as a factor for each."""

    def base_of(frequencies: tuple[float, ...]) -> float:
        return float(f"{(frequencies[0] / frequencies[1]) ** len(frequencies):.4g}")

    base, factor = base_of(a.frequencies), 1 / a.frequencies[0]
    factors = rotary_frequencies(a.head_size, base) / np.array(a.frequencies, np.float32)
    writer.add_rope_dimension_count(a.head_size)
    writer.add_rope_freq_base(base)
    if a.window_frequencies:
        writer.add_rope_freq_base_swa(base_of(a.window_frequencies))
    if not np.allclose(factors, factor, rtol=1e-4):
        if not kind.interleaved:
            raise UserError(f"llama.cpp's {a.family} has no such rope_scaling; export it as hf")
        writer.add_tensor("rope_freqs.weight", factors)
    elif factor != 1:
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(factor)


def _tensors(a: Architecture, weights: Weights, kind: Gguf) -> Iterator[tuple[str, np.ndarray]]:
    """Each has a row for each output."""
    names = gguf.get_tensor_name_map(_ARCHITECTURES[kind.name], max(a.layers, a.encoder_layers))
    for parameter, x in with_fixed_biases(a, weights).items():
        if a.task == "masked_token" and parameter.startswith("head/"):
            continue
        layer, _, part = parameter.rpartition("/")
        ending = ".bias" if part == "bias" else ".weight"
        rows = _as_it_computes(a, layer, x.T if part == "kernel" else x, part)
        if a.labels and layer.startswith("head/"):
            yield ("cls" if layer == "head/dense" else "cls.output") + ending, rows
            continue
        prefixed = their_names(a, parameter, FAMILIES[a.family].prefix)
        pairs = zip(prefixed, their_names(a, parameter), strict=True)
        parts = split_rows(a, rows, len(prefixed))
        for number, (spellings, own) in enumerate(zip(pairs, parts, strict=True)):
            if kind.interleaved and layer.endswith("qkv") and number < 2:
                halves = own.reshape(-1, 2, a.head_size // 2, *own.shape[1:])
                own = halves.swapaxes(1, 2).reshape(own.shape)
            found = (names.get_name(name.removesuffix(ending)) for name in spellings)
            yield next(filter(None, found)) + ending, own


def _as_it_computes(a: Architecture, layer: str, x: np.ndarray, part: str) -> np.ndarray:
    """With the constants that llama.cpp has no setting for."""
    if layer == "position_embedding":
        return x[a.first_position :]
    x = x + 1 if part == "gain" and a.gain_offset else x
    if layer.endswith("query_norm") and a.score_width:
        is_largest = a.layers == 62  # by which it knows Gemma 3 27B
        return x * ((a.width // a.heads if is_largest else a.head_size) / a.score_width) ** 0.5
    return x * a.width**-0.5 if layer == "final_norm" and a.scaled_output else x
