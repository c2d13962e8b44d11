"""Writes a model as a GGUF file in float32 or Q8_0, for llama.cpp and the tools built on it."""

import logging
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np

from sunformer.checkpoints.model_source import ModelSource
from sunformer.data.tokenizers import HubTokenizer
from sunformer.errors import UserError, argument
from sunformer.exporting.gguf_architecture import add_architecture, kind_of
from sunformer.exporting.gguf_prompts import add_chat_template, add_special_tokens
from sunformer.exporting.gguf_vocabulary import add_vocabulary
from sunformer.models.architecture import Architecture
from sunformer.models.families import FAMILIES
from sunformer.models.families.family import Gguf
from sunformer.models.hub.weights import Weights, hub_names, split_rows, with_fixed_biases

log = logging.getLogger("sunformer")

QUANTIZATIONS = ("Q8_0",)
_ARCHITECTURES = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
_BLOCK = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType.Q8_0][0]  # weights that share a scale
# Matrices that stay in float32: tables that are added to activations, and a classifier's last.
_NEVER_QUANTIZED = ("position_embd", "token_types", "attn_rel_b", "cls.output")


def write_gguf(model: ModelSource, path: Path, quantize: str | None = None) -> None:
    """Writes the file, or refuses before any weight is read. `quantize` is of `QUANTIZATIONS`."""
    a = model.architecture
    kind = kind_of(a)
    if quantize and a.width % _BLOCK:
        raise UserError(
            f"{quantize} needs a width that is a multiple of {_BLOCK}, and {model.name} has "
            f"{a.width}; export it without {argument('quantize')}"
        )
    if model.tokenizer is None:
        raise UserError(f"{model.name} has no tokenizer.json, which a GGUF file needs")
    tokenizer = HubTokenizer(model.tokenizer.files())
    writer = gguf.GGUFWriter(path, kind.name)
    add_architecture(writer, a, kind, model.seq_len)
    vocabulary = add_vocabulary(writer, tokenizer, a.vocab_size)
    add_special_tokens(writer, model, tokenizer, vocabulary)
    add_chat_template(writer, tokenizer, vocabulary)
    # Without labels, an encoder is served for its features, and needs no head.
    weights = model.read(a) if a.is_masked_lm else model.weights()
    tensors = ((k, np.ascontiguousarray(x, np.float32)) for k, x in _tensors(a, weights, kind))
    if quantize:
        _add_quantized(writer, tensors, quantize)
    else:
        writer.add_file_type(gguf.LlamaFileType.ALL_F32)
        for name, x in tensors:
            writer.add_tensor(name, x)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _add_quantized(
    writer: gguf.GGUFWriter, tensors: Iterator[tuple[str, np.ndarray]], quantize: str
) -> None:
    """Adds the matrices in that format, and gains and biases in float32."""
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{quantize}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    dtype = gguf.GGMLQuantizationType[quantize]
    uneven = []
    for name, x in tensors:
        if x.ndim != 2 or name.removesuffix(".weight").endswith(_NEVER_QUANTIZED):
            writer.add_tensor(name, x)
        elif x.shape[1] % _BLOCK:
            uneven.append(name)
            writer.add_tensor(name, x)
        else:
            writer.add_tensor(name, gguf.quantize(x, dtype), raw_dtype=dtype)
    if uneven:
        log.warning(
            "%d matrices stay in float32, such as %s, since their rows are no multiple of %d long",
            len(uneven),
            uneven[0],
            _BLOCK,
        )


def _tensors(a: Architecture, weights: Weights, kind: Gguf) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the weights by llama.cpp's names, each with a row for each output."""
    names = gguf.get_tensor_name_map(_ARCHITECTURES[kind.name], max(a.layers, a.encoder_layers))
    for parameter, x in with_fixed_biases(a, weights).items():
        if a.is_masked_lm and parameter.startswith("head/"):
            continue
        layer, _, part = parameter.rpartition("/")
        ending = ".bias" if part == "bias" else ".weight"
        rows = _fold_constants(a, layer, x.T if part == "kernel" else x, part)
        if a.labels and layer.startswith("head/"):
            yield ("cls" if layer == "head/dense" else "cls.output") + ending, rows
            continue
        prefixed = hub_names(a, parameter, FAMILIES[a.family].prefix)
        pairs = zip(prefixed, hub_names(a, parameter), strict=True)
        parts = split_rows(a, rows, len(prefixed))
        for number, (spellings, tensor) in enumerate(zip(pairs, parts, strict=True)):
            if kind.interleaved and layer.endswith("qkv") and number < 2:
                halves = tensor.reshape(-1, 2, a.head_size // 2, *tensor.shape[1:])
                tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
            matches = (names.get_name(name.removesuffix(ending)) for name in spellings)
            yield next(filter(None, matches)) + ending, tensor


def _fold_constants(a: Architecture, layer: str, x: np.ndarray, part: str) -> np.ndarray:
    """Folds into a weight the constants that llama.cpp has no setting for."""
    if layer == "position_embedding":
        return x[a.first_position :]
    x = x + 1 if part == "gain" and a.gain_offset else x
    if layer.endswith("query_norm") and a.score_width:
        is_largest = a.layers == 62  # by which it knows Gemma 3 27B
        return x * ((a.width // a.heads if is_largest else a.head_size) / a.score_width) ** 0.5
    return x * a.width**-0.5 if layer == "final_norm" and a.scaled_output else x
