"""A model as a workdir or Hugging Face's format stores it, and one that is ready to run."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from sunformer.data.chat import turn_end
from sunformer.data.encoding import Encoder, Task
from sunformer.data.packing import Framing
from sunformer.data.tokenizers import Tokenizer, read_tokenizer
from sunformer.errors import UserError
from sunformer.files import JsonObject, take_version
from sunformer.models.architecture import Architecture
from sunformer.models.hub.model import HubModel
from sunformer.models.hub.repository import USAGE_FILE, Repository
from sunformer.models.hub.weights import Weights, their_names, weight_shapes
from sunformer.models.transformer import Transformer, outline
from sunformer.ops.backends import KernelConfig
from sunformer.ops.dtypes import narrow
from sunformer.precision.policy import Policy
from sunformer.trees import map_named

USAGE_VERSION = 1
GENERATION_FILE = "generation_config.json"


@dataclasses.dataclass(frozen=True)
class Usage:
    """How a model's training read its data, which is the default for reading more."""

    seq_len: int | None = None
    batch_size: int = 8
    template: str = "{text}"
    text_column: str | None = None
    label_column: str | None = None
    target_column: str | None = None
    completion_only: bool = True
    format: str = "auto"


def natural_task(a: Architecture) -> Task:
    if a.labels or a.encoder_layers:
        return "classification" if a.labels else "seq2seq"
    return "next_token" if a.causal else "masked_token"


def framing_of(a: Architecture, tokenizer: Tokenizer) -> Framing:
    task = natural_task(a)
    mask = tokenizer.mark("mask") if task == "masked_token" else 0
    return Framing(task, a.causal, a.start_token, mask, tokenizer.size)


@dataclasses.dataclass(frozen=True)
class StoredModel:
    name: str
    architecture: Architecture
    read: Callable[[Architecture], Weights]  # what it has of the weights of a variant of itself
    tokenizer: Tokenizer | None
    hub_files: JsonObject  # the config.json and generation settings that it first came with
    usage: Usage

    @classmethod
    def from_hub(cls, name: str) -> "StoredModel":
        repository = Repository(name)
        model, usage = HubModel(repository), repository.read_json(USAGE_FILE)
        take_version(usage, USAGE_VERSION)
        kinds = {field.name: field.type for field in dataclasses.fields(Usage)}
        if odd := [k for k, x in usage.items() if not isinstance(x, kinds.get(k, ()))]:  # type: ignore[arg-type]
            raise UserError(f"{name}: {USAGE_FILE} has an unknown or invalid {odd[0]!r}")
        files = {
            "config.json": model.config,
            GENERATION_FILE: repository.read_json(GENERATION_FILE),
        }
        tokenizer = read_tokenizer(repository)
        return cls(name, model.architecture, model.weights, tokenizer, files, Usage(**usage))

    @property
    def seq_len(self) -> int:
        """The length to which an input is cut."""
        return self.usage.seq_len or min(self.architecture.context or 512, 1024)

    @property
    def stop_tokens(self) -> list[int]:
        """The end of a chat's turn, then every token that anything names as the end of text."""
        own = [turn_end(self.tokenizer), self.tokenizer.marks.get("eos")] if self.tokenizer else []
        named = [stored.get("eos_token_id") for stored in self.hub_files.values()]
        return list(dict.fromkeys(jax.tree.leaves([own, named])))

    def weights(self) -> Weights:
        a, found = self.architecture, self.read(self.architecture)
        if missing := sorted(weight_shapes(a).keys() - found.keys()):
            raise UserError(
                f"{self.name}: the weight {their_names(a, missing[0])[0]} is missing, so it has no "
                "head; fine-tune it to train one"
            )
        return found


class Model:
    """What `sunformer.load_model` returns, for `sunformer.generate`. Its attributes may change."""

    def __init__(
        self, stored: StoredModel, policy: Policy, kernels: KernelConfig | None = None
    ) -> None:
        if stored.tokenizer is None:
            raise UserError(f"{stored.name} has no tokenizer.json, which text needs")
        if stored.tokenizer.size > stored.architecture.vocab_size:
            raise UserError(
                f"{stored.name} has {stored.tokenizer.size} tokens in its tokenizer, and "
                f"embeddings for only {stored.architecture.vocab_size}"
            )
        self.stored, self.tokenizer, self.architecture = (
            stored,
            stored.tokenizer,
            stored.architecture,
        )
        a = self.architecture
        self.task, self.seq_len = natural_task(a), stored.seq_len
        self.outline, shapes = outline(a, policy, kernels)
        weights = stored.weights()
        self.params = policy.cast(map_named(lambda name, _: jnp.asarray(weights.pop(name)), shapes))
        if a.tied and not a.labels:  # or each call would round the whole table again
            embedding = self.params["token_embedding"]
            embedding["table"] = narrow(
                embedding["table"], policy.format("head/projection").weights
            )

        graph = nnx.graphdef(self.outline)

        def jitted(method: Callable[..., Any], **options: Any) -> Callable[..., Any]:
            run = jax.jit(lambda params, *rest: method(nnx.merge(graph, params), *rest), **options)
            return lambda *rest: run(self.params, *rest)

        self.logits, self.loss = jitted(Transformer.__call__), jitted(Transformer.loss)
        self.empty_cache = jitted(Transformer.empty_cache, static_argnums=(1, 2))
        self.decode = jitted(Transformer.decode, donate_argnums=1)

    def encoder(self, template: str = "{text}") -> Encoder:
        completion_only = self.stored.usage.completion_only
        return Encoder(self.task, self.tokenizer, self.seq_len, template, completion_only)

    @property
    def stop_tokens(self) -> set[int]:
        return set(self.stored.stop_tokens)
