"""A model as a workdir or Hugging Face's format stores it, and one that is ready to run."""

import dataclasses
from collections.abc import Callable
from typing import Any, get_args

import jax
import jax.numpy as jnp
from flax import nnx

from sunformer.data.chat import turn_end
from sunformer.data.encoding import Encoder
from sunformer.data.packing import Framing
from sunformer.data.tokenizers import Tokenizer, read_tokenizer
from sunformer.errors import UserError
from sunformer.files import JsonObject, take_version
from sunformer.models.adapters import ADAPTER_FIELDS, merged, without_adapters
from sunformer.models.architecture import Architecture, LabelTask
from sunformer.models.hub.adapter import Head, HubAdapter, read_settings
from sunformer.models.hub.model import HubModel
from sunformer.models.hub.repository import ADAPTER_CONFIG, USAGE_FILE, Repository
from sunformer.models.hub.weights import Weights, their_names, weight_shapes
from sunformer.models.transformer import Transformer, outline
from sunformer.ops.backends import KernelConfig
from sunformer.ops.dtypes import narrow
from sunformer.precision.policy import Policy
from sunformer.trees import map_named

USAGE_VERSION = 2  # 2 added pair_column, and an adapter's task and labels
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
    pair_column: str | None = None


def framing_of(a: Architecture, tokenizer: Tokenizer) -> Framing:
    mask = tokenizer.mark("mask") if a.task == "masked_token" else 0
    has_types = a.pools and a.token_types > 1
    return Framing(a.task, a.causal, a.start_token, mask, tokenizer.size, len(a.labels), has_types)


def _read_usage(repository: Repository) -> tuple[Usage, Head | None]:
    stored = repository.read_json(USAGE_FILE)
    take_version(stored, USAGE_VERSION)
    task, labels = stored.pop("task", None), stored.pop("labels", None)
    kinds = {field.name: field.type for field in dataclasses.fields(Usage)}
    odd = [k for k, x in stored.items() if not isinstance(x, kinds.get(k, ()))]  # type: ignore[arg-type]
    odd += ["task"] * (task not in (None, *get_args(LabelTask)))
    odd += ["labels"] * bool(task and not (isinstance(labels, list) and labels))
    if odd:
        raise UserError(f"{repository.name}: {USAGE_FILE} has an unknown or invalid {odd[0]!r}")
    return Usage(**stored), task and (task, tuple(map(str, labels)))


def _base_of(adapter: str, name: str) -> Repository:
    try:
        return Repository(name)
    except UserError as error:
        raise UserError(f"the base model in {adapter}'s {ADAPTER_CONFIG}: {error}") from None


@dataclasses.dataclass(frozen=True)
class StoredModel:
    name: str
    architecture: Architecture
    read: Callable[[Architecture], Weights]  # what it has of the weights of a variant of itself
    tokenizer: Tokenizer | None
    hub_files: JsonObject  # the config.json and generation settings that it first came with
    usage: Usage
    base: str | None = None  # of a model with adapters: the one that they were trained on

    @classmethod
    def from_hub(cls, name: str) -> "StoredModel":
        """A model, or an adapter on the base model that it names."""
        own = whole = Repository(name)
        (usage, head), settings = _read_usage(own), own.find(ADAPTER_CONFIG) and read_settings(own)
        if settings and not own.find("config.json"):
            whole = _base_of(name, settings["base_model_name_or_path"])
        base = HubModel(whole)
        model = HubAdapter(own, settings, base, head) if settings else base
        files = {"config.json": base.config, GENERATION_FILE: whole.read_json(GENERATION_FILE)}
        tokenizer = read_tokenizer(own) or (read_tokenizer(whole) if whole is not own else None)
        under = whole.name if settings else None
        return cls(name, model.architecture, model.weights, tokenizer, files, usage, under)

    def read_for(self, a: Architecture) -> Weights:
        """What it has of the weights of a run that starts from it, and may add adapters."""
        return self.read(a if self.architecture.adapted else without_adapters(a))

    def merged(self) -> "StoredModel":
        """With any adapters added into their layers' weights."""
        if not (a := self.architecture).adapted:
            return self

        def read(variant: Architecture) -> Weights:
            kept = {x: getattr(a, x) for x in ADAPTER_FIELDS}
            return merged(a, self.read(dataclasses.replace(variant, **kept)))

        return dataclasses.replace(self, architecture=without_adapters(a), read=read, base=None)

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
        self.stored, self.tokenizer, plain = stored, stored.tokenizer, stored.merged()
        self.architecture = a = plain.architecture
        self.task, self.seq_len = a.task, stored.seq_len
        self.outline, shapes = outline(a, policy, kernels)
        weights = plain.weights()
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
