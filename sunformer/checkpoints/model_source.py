"""A model as a workdir or Hugging Face's format stores it. Weights are read on demand."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable
from pathlib import Path

import jax

from sunformer.checkpoints.tokenizers import read_preprocessor, read_tokenizer
from sunformer.config.fields import KernelConfig
from sunformer.config.migrations import HEADS_BY_TASK
from sunformer.data.chat import end_of_turn_token
from sunformer.data.preprocessors import SETTINGS
from sunformer.data.tokenizers import HubTokenizer, Tokenizer
from sunformer.errors import UserError
from sunformer.files import JsonObject, take_version
from sunformer.models.architecture import ADAPTER_FIELDS, Architecture, without_adapters
from sunformer.models.hub import sentence_files
from sunformer.models.hub.model import HubModel, has_weights
from sunformer.models.hub.repository import ADAPTER_CONFIG, ADAPTER_WEIGHTS, USAGE_FILE, Repository
from sunformer.models.hub.weights import LazyWeights, Weights, hub_names, weight_shapes
from sunformer.parallel.regions import AnyArray, loaded

# 2 added pair_column, and an adapter's task and labels; 3 ignore_columns and label_names,
# and has per_token and problem_type for the task.
USAGE_VERSION = 3
ADAPTER_HEAD_FIELDS = ("labels", "per_token", "problem_type")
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
    ignore_columns: str | None = None
    label_names: str | None = None


def _read_usage(repository: Repository) -> tuple[Usage, JsonObject]:
    """Reads sunformer.json. An adapter's also has its head's fields, which PEFT does not store."""
    stored = repository.read_json(USAGE_FILE)
    take_version(stored, USAGE_VERSION)
    if str(stored.get("task")) in HEADS_BY_TASK:
        stored |= HEADS_BY_TASK[stored.pop("task")]
    head = {name: stored.pop(name) for name in ADAPTER_HEAD_FIELDS if name in stored}
    kinds = {field.name: field.type for field in dataclasses.fields(Usage)}
    invalid = [k for k, x in stored.items() if not isinstance(x, kinds.get(k, ()))]  # type: ignore[arg-type]
    labels = head.pop("labels", None)
    if head and head not in HEADS_BY_TASK.values():
        invalid.append("problem_type")
    if head and not (isinstance(labels, list) and labels):
        invalid.append("labels")
    if invalid:
        raise UserError(f"{repository.name}: {USAGE_FILE} has an unknown or invalid {invalid[0]!r}")
    return Usage(**stored), head and head | {"labels": tuple(map(str, labels))}


def _base_of(adapter: Repository, settings: JsonObject) -> Repository:
    """Opens the model that an adapter names, unless it lies in a whole model's local folder."""
    is_local = adapter.revision is None
    if is_local and adapter.find("config.json") and has_weights(adapter):  # as in Transformers
        return adapter
    try:
        return Repository(settings["base_model_name_or_path"], _pinned_revision(settings))
    except UserError as error:
        raise UserError(f"the base model in {adapter.name}'s {ADAPTER_CONFIG}: {error}") from None


def _is_uncased(tokenizer: Tokenizer | None) -> bool:
    if not isinstance(tokenizer, HubTokenizer):
        return False
    upper, lower = tokenizer.encode_all(["The Élan", "the élan"])
    return upper.tolist() == lower.tolist()


def _pinned_revision(settings: JsonObject) -> str | None:
    revision = settings.get("revision")
    return None if revision == "main" else revision


@dataclasses.dataclass(frozen=True)
class ModelSource:
    name: str
    architecture: Architecture
    open_weights: Callable[[Architecture], LazyWeights]  # that it has for a variant
    tokenizer: Tokenizer | None
    hub_files: JsonObject  # the settings that it first came with: config.json, and those of its use
    usage: Usage
    base: str | None = None  # of a model with adapters: the one that they were trained on
    files: tuple[Path, ...] = ()  # that decide its weights, unless it is a run
    revision: str | None = None  # the hub's commit, if it came by a name there
    kernels: KernelConfig | None = None  # a run's back ends, if they are the user's
    base_revision: str | None = None  # of `base` on the hub, if the adapter names one

    @classmethod
    def from_hub(cls, name: str, revision: str | None = None) -> "ModelSource":
        """Opens a model in Hugging Face's format, or an adapter on the base that it names."""
        repository = base_repo = Repository(name, revision)
        usage, head = _read_usage(repository)
        if adapter := repository.find(ADAPTER_CONFIG):
            from sunformer.models.hub.adapter import HubAdapter, read_settings

            settings = read_settings(repository)
            base_repo = _base_of(repository, settings)
        base = HubModel(base_repo)
        model = HubAdapter(repository, settings, base, head) if adapter else base
        hub_files = {
            "config.json": base.config,
            GENERATION_FILE: base_repo.read_json(GENERATION_FILE),
        }
        tokenizer: Tokenizer | None
        if model.architecture.reads_images:
            tokenizer = read_preprocessor(
                model.architecture, repository if repository.find(SETTINGS) else base_repo
            )
        else:
            rows = model.architecture.vocab_size
            tokenizer = read_tokenizer(repository, rows=rows)
            if tokenizer is None and base_repo is not repository:
                tokenizer = read_tokenizer(base_repo, rows=rows)
        files = (
            *base.files,
            *filter(None, [adapter, adapter and repository.find(ADAPTER_WEIGHTS)]),
        )
        base_name = base_repo.name if adapter else None
        with_modules = repository if repository.find(sentence_files.MODULES) else base_repo
        if with_modules.find(sentence_files.MODULES):
            is_uncased = _is_uncased(tokenizer)
            hub_files[sentence_files.KEY] = sentence_files.read_files(with_modules, is_uncased)
        source = cls(
            name,
            model.architecture,
            model.weights,
            tokenizer,
            hub_files,
            usage,
            base_name,
            files,
            repository.revision,
            base_revision=_pinned_revision(settings) if adapter else None,
        )
        if sentence_files.KEY in hub_files and not model.architecture.labels:
            with contextlib.suppress(UserError):  # which comes again if it is asked to embed
                is_for_embeddings = adapter and with_modules is repository
                if is_for_embeddings or not source._has_head():
                    return source.as_embedder()
        return source

    def _has_head(self) -> bool:
        """Returns whether its config names a class with a head, and it has that head's weights."""
        classes = str(self.hub_files["config.json"].get("architectures"))
        a = self.architecture
        has_weights = weight_shapes(a).keys() <= self.open_weights(a).keys()
        return has_weights and ("For" in classes or "LMHead" in classes)

    def as_embedder(self) -> "ModelSource":
        """Returns the model without a head, pooled and cut as sentence-transformers would."""
        if self.architecture.embeds:
            return self
        try:
            a = sentence_files.as_embedder(self.architecture, self.hub_files)
        except UserError as error:
            raise UserError(f"{self.name}: {error}") from None
        settings = self.tokenizer.settings if isinstance(self.tokenizer, HubTokenizer) else {}
        seq_len = sentence_files.max_length(a, self.hub_files, settings.get("model_max_length"))
        usage = dataclasses.replace(self.usage, seq_len=seq_len)
        return dataclasses.replace(self, architecture=a, usage=usage)

    def read(self, variant: Architecture) -> Weights:
        """Reads the weights that it has for a variant of its architecture."""
        return loaded(self.open_weights(variant))

    def read_for(self, a: Architecture) -> LazyWeights:
        """Reads the weights that it has for a run of architecture `a`, which may add adapters.

        For one of several processes they stay lazy, since it may need only its own part.
        """
        weights = self.open_weights(a if self.architecture.adapted else without_adapters(a))
        return dict(weights) if jax.process_count() > 1 else loaded(weights)

    def merged(self) -> "ModelSource":
        """Returns the model with any LoRA adapters merged into their layers' weights."""
        a = self.architecture
        if not a.adapted:
            return self

        def merge(variant: Architecture) -> LazyWeights:
            from sunformer.models.adapters import merge_lora

            adapter_fields = {x: getattr(a, x) for x in ADAPTER_FIELDS}
            return merge_lora(a, self.open_weights(dataclasses.replace(variant, **adapter_fields)))

        return dataclasses.replace(
            self, architecture=without_adapters(a), open_weights=merge, base=None
        )

    @property
    def seq_len(self) -> int:
        """The length to which an input is cut."""
        return self.usage.seq_len or min(self.architecture.context or 512, 1024)

    @property
    def stop_tokens(self) -> list[int]:
        """The ids that end generation: a chat's end of turn, then every named end of text."""
        ends = []
        if self.tokenizer:
            ends = [end_of_turn_token(self.tokenizer), self.tokenizer.special_ids.get("eos")]
        named = [stored.get("eos_token_id") for stored in self.hub_files.values()]
        return list(dict.fromkeys(jax.tree.leaves([ends, named])))

    def weights(self, *, needs_head: bool = True) -> Weights:
        """Reads all of its weights, and refuses if one that is needed is missing."""
        return loaded(self.lazy_weights(needs_head=needs_head))

    def lazy_weights(self, *, needs_head: bool = True) -> dict[str, AnyArray]:
        """Returns the same, to be read as far as they are needed."""
        weights = dict(self.open_weights(self.architecture))
        self.require_weights(weights.keys(), needs_head=needs_head)
        return weights

    def require_weights(self, names: Iterable[str], *, needs_head: bool = True) -> None:
        """Refuses if `names` lack one of the model's weights."""
        a = self.architecture
        missing = sorted(weight_shapes(a).keys() - names)
        if not needs_head:
            missing = [name for name in missing if not name.startswith("head/")]
        if missing:
            raise UserError(
                f"{self.name}: the weight {hub_names(a, missing[0])[0]} is missing, so it has no "
                "head; fine-tune it to train one"
            )
