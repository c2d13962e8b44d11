"""Checks of decoding from the KV cache, against a full forward pass in float32 on the CPU."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from sunformer.batch import Packing
from sunformer.checkpoints.model_source import ModelSource, Usage
from sunformer.checks.oracle import Check, require
from sunformer.checks.training import SETTINGS, random_weights, reference_graph
from sunformer.config.fields import Config
from sunformer.config.files import updated
from sunformer.data.tokenizers import ByteTokenizer
from sunformer.inference.decoding import KVCacheDecoder
from sunformer.inference.model import Model
from sunformer.inference.scheduler import Request, Sampling, sample_requests
from sunformer.models.architecture import Architecture
from sunformer.models.families import from_scratch
from sunformer.models.transformer import abstract_model
from sunformer.ops import cuda
from sunformer.parallel.mesh import on_host
from sunformer.precision.policy import Policy
from sunformer.trees import Params, by_name

_ERRORS = {"float32": 1e-4, "bfloat16": 0.03, "int8": 0.06}  # of a logit, relative to the largest
_PROMPT, _SHARED, _NEW = 20, 12, 4  # tokens
_TOKENIZER = ByteTokenizer()


def _reference(
    a: Architecture, weights: Params, prompts: np.ndarray, tokens: np.ndarray
) -> np.ndarray:
    """Returns the logits (B, T, V) after each of the decoder's tokens."""
    graph = reference_graph(a)
    packing = Packing(source=prompts) if a.encoder_layers else Packing()

    def logits(weights: Params) -> jax.Array:
        return nnx.merge(graph, weights)(jnp.asarray(tokens), None, packing)

    with on_host():
        return np.asarray(jax.jit(logits)(weights))


def check_decoding(settings: dict[str, object], policy: str) -> None:
    """Checks a prefill with a shared prefix, a loop of greedy steps, and the last one's logits."""
    config = updated(Config(), SETTINGS | settings | {"model.vocab_size": _TOKENIZER.size})
    a = from_scratch(config.model)
    weights = random_weights(abstract_model(a)[1])
    source = ModelSource("check", a, lambda _: by_name(weights), _TOKENIZER, {}, Usage())
    rng = np.random.default_rng(0)
    prompts = rng.integers(1, a.vocab_size, size=(3, _PROMPT), dtype=np.int32)
    prompts[2, :_SHARED] = prompts[0, :_SHARED]

    decoder = KVCacheDecoder(Model(source, Policy(policy)), list(prompts), _NEW, len(prompts))
    list(sample_requests(decoder, [Request(x, rng) for x in prompts], _NEW, Sampling()))
    tokens = np.array(decoder.tokens, np.int32)
    decoder.tokens = tokens[:, :-1].tolist()  # the last step is taken again, for its logits
    got = decoder.logits(np.ones(len(prompts), bool))

    want = _reference(a, weights, prompts, tokens[:, :-1])[:, -_NEW:]
    allowed = _ERRORS[policy] * np.abs(want).max()
    error = np.abs(got - want[:, -1]).max()
    require(error <= allowed, f"the logits are off by {error:.3g}, and may be by {allowed:.3g}")
    of_chosen = np.take_along_axis(want, tokens[:, -_NEW:, None], axis=2)[..., 0]
    shortfall = (want.max(2) - of_chosen).max()
    require(shortfall <= 2 * allowed, f"a greedy token's logit is {shortfall:.3g} below the best")


def checks() -> Iterator[tuple[str, Check]]:
    """Yields the name and function of each check of decoding."""
    gpu = cuda.gpu()
    usual = "bfloat16" if gpu and gpu.has_bfloat16 else "float32"
    window = {"model.family": "mistral", "model.kv_heads": 1, "model.window": 8}
    cases: dict[str, tuple[dict[str, object], str]] = {
        "with grouped heads and a window": (window, usual),
        "with ALiBi": ({"model.family": "bloom"}, usual),
        "with an encoder": ({"model.family": "t5"}, usual),
        "of GPT-2": ({}, "float32" if usual == "bfloat16" else "bfloat16"),
        "with quantized weights": ({"model.family": "llama"}, "int8"),
    }
    for name, (settings, policy) in cases.items():
        yield f"decoding {name}, {policy}", functools.partial(check_decoding, settings, policy)
