"""A loaded model. Flax and the layers are imported only if something has to be compiled."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sunformer.batch import Batch, Packing, Rows
from sunformer.checkpoints.model_source import ModelSource
from sunformer.checkpoints.opening import open_model
from sunformer.config.fields import KernelConfig
from sunformer.data.encoding import Encoder
from sunformer.data.templates import TEXT
from sunformer.errors import UserError
from sunformer.files import PathName, path_text
from sunformer.inference import programs
from sunformer.inference.decode_loop import DecodeLoopArgs, SamplingRules
from sunformer.inference.executables import CachedExecutable
from sunformer.inference.weights import RuntimeWeights, runtime_weights
from sunformer.models import decoding
from sunformer.ops.backends import backend_for
from sunformer.ops.dispatch import AUTO, CUDA, CUDNN, NATIVE, XLA, Backend
from sunformer.ops.kv_cache import BlockTable, KVCache
from sunformer.ops.number_formats import simulation_notice
from sunformer.precision.policy import Policy, RunningPolicy
from sunformer.trees import Function, Params, Tree, map_named

if TYPE_CHECKING:
    from sunformer.models.transformer import Transformer
    from sunformer.tasks.base import Task

Caches = list[KVCache]  # one for each block


class Model:
    """What `sunformer.load_model` returns.

    Calling it, `hidden_states`, `tokenize` and `tokenizer.encode` are public. Its other attributes
    may change. An encoder without a head, as a sentence encoder is, has only hidden states.
    """

    def __init__(
        self, source: ModelSource, policy: Policy, kernels: KernelConfig | None = None
    ) -> None:
        if source.tokenizer is None:
            raise UserError(f"{source.name} has no tokenizer.json, which text needs")
        if source.tokenizer.size > source.architecture.vocab_size:
            raise UserError(
                f"{source.name} has {source.tokenizer.size} tokens in its tokenizer, and "
                f"embeddings for only {source.architecture.vocab_size}"
            )
        merged = source.merged()
        self.source = source
        self._merged = merged
        self.tokenizer = source.tokenizer
        self.architecture = merged.architecture
        self.seq_len = source.seq_len
        self._asked_policy = policy
        self.policy = RunningPolicy.of(policy.migrated(has_gated_mlp=self.architecture.gated))
        self._kernels = kernels or source.kernels
        self._executables: dict[Function, CachedExecutable] = {}
        for name in self.policy.custom_formats:
            logging.getLogger("sunformer").warning("%s", simulation_notice(name))
        self.weights = runtime_weights(merged, self.policy, lambda: self.abstract)

    def __call__(
        self,
        input_ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        *,
        token_type_ids: ArrayLike | None = None,
        decoder_input_ids: ArrayLike | None = None,
    ) -> jax.Array:
        """Returns the logits (B, T, V), or (B, labels) from a classifier of whole texts.

        The arguments are Transformers', each (B, T). It works under `jax.jit` and `jax.vmap`.
        """
        tokens, packing = self._inputs(input_ids, attention_mask, token_type_ids, decoder_input_ids)
        if not self.architecture.pools:
            return self.logits(tokens, packing)
        is_real = jnp.ones(tokens.shape, bool) if packing.segments is None else packing.segments > 0
        first = is_real.argmax(1)
        last = tokens.shape[1] - 1 - is_real[:, ::-1].argmax(1)
        pooled = last if self.architecture.causal else first
        return self.logits(tokens, packing._replace(gather_positions=pooled[:, None]))[:, 0]

    def hidden_states(
        self,
        input_ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        *,
        token_type_ids: ArrayLike | None = None,
        decoder_input_ids: ArrayLike | None = None,
    ) -> jax.Array:
        """Returns the last hidden state (B, T, D), for the same arguments as a call."""
        inputs = self._inputs(input_ids, attention_mask, token_type_ids, decoder_input_ids)
        return self._run(programs.hidden_states, *inputs)

    def tokenize(self, texts: str | Sequence[str]) -> dict[str, np.ndarray]:
        """Returns `input_ids` and `attention_mask` (B, T), with the special tokens.

        Texts are padded on the right, and none is cut.
        """
        tokenizer = self.tokenizer
        encoded = tokenizer.encode_all([texts] if isinstance(texts, str) else list(texts))
        rows = [[*tokenizer.prefix, *tokens, *tokenizer.suffix] for tokens in encoded]
        lengths = np.array([len(row) for row in rows], int)
        mask = np.arange(lengths.max(initial=0))[None] < lengths[:, None]
        input_ids = np.full(mask.shape, tokenizer.special_ids.get("pad", 0), np.int32)
        input_ids[mask] = [token for row in rows for token in row]
        return {"input_ids": input_ids, "attention_mask": mask.astype(np.int32)}

    def _inputs(self, *arguments: ArrayLike | None) -> tuple[jax.Array, Packing]:
        """Checks Transformers' arguments, and returns them as the layers take them."""
        a = self.architecture
        if a.reads_images:
            raise UserError(f"{self.source.name} reads images; use sunformer.predict")
        given = [x if x is None else jnp.asarray(x) for x in arguments]
        tokens, mask, types, decoder_tokens = given
        assert tokens is not None
        for ids in (tokens, decoder_tokens):
            if ids is not None:
                self._check_tokens(ids)
        for name, x in (("attention_mask", mask), ("token_type_ids", types)):
            if x is not None and x.shape != tokens.shape:
                raise UserError(f"{name} has shape {x.shape}, and input_ids {tokens.shape}")
        if bool(a.encoder_layers) != (decoder_tokens is not None):
            raise UserError("decoder_input_ids are needed by an encoder-decoder, and by no other")
        segments = None if mask is None else (mask != 0).astype(jnp.int32)
        if decoder_tokens is None:
            return tokens, Packing(segments, types=types if a.token_types > 1 else None)
        whole = None if segments is None else jnp.ones_like(decoder_tokens)
        return decoder_tokens, Packing(whole, source=tokens, source_segments=segments)

    def _check_tokens(self, ids: jax.Array) -> None:
        a = self.architecture
        if ids.ndim != 2 or not ids.size or not jnp.issubdtype(ids.dtype, jnp.integer):
            raise UserError(f"token ids must be integers (B, T), got {ids.dtype} {ids.shape}")
        if a.context and ids.shape[1] > a.context:
            raise UserError(f"got {ids.shape[1]} tokens, but the model's context is {a.context}")
        if not isinstance(ids, jax.core.Tracer):
            values = np.asarray(ids)
            if values.min() < 0 or values.max() >= a.vocab_size:
                raise UserError(f"token ids must be from 0 to {a.vocab_size - 1}")

    # Its compiled programs

    def logits(self, tokens: Rows, packing: Packing | None = None) -> jax.Array:
        """Returns the logits (B, P, V) of packed rows."""
        if self.architecture.embeds:
            raise UserError(
                f"{self.source.name} has no head; use sunformer.embed, or fine-tune it to train one"
            )
        return self._run(programs.logits, tokens, packing)

    def embed(self, tokens: Rows, packing: Packing) -> jax.Array:
        """Returns an embedder's vectors (B, P, D) of the texts in packed rows."""
        return self._run(programs.embed, tokens, packing)

    def score(self, batch: Batch) -> Tree:
        """Returns the task's `score` of a batch, for its metrics."""
        return self._run(self._score, batch, self._frozen_models)

    def empty_caches(self, slots: int, source_slots: int) -> tuple[Caches, Caches]:
        """Makes the KV caches for self-attention and for any cross-attention."""
        return self._run(decoding.empty_caches, slots, source_slots)

    def prefill(self, caches: Caches, tokens: Rows, table: BlockTable) -> Caches:
        """Adds a chunk of prompts to the KV caches, which it uses up."""
        return self._run(decoding.prefill, caches, tokens, table, donates=True)

    def prefill_hidden(
        self, caches: Caches, tokens: Rows, table: BlockTable
    ) -> tuple[jax.Array, Caches]:
        """Is `prefill`, and also returns the tokens' last hidden states (T, D)."""
        return self._run(decoding.prefill_hidden, caches, tokens, table, donates=True)

    def log_probs(self, hidden: Rows, rows: Rows, targets: Rows) -> tuple[jax.Array, jax.Array]:
        """Runs the head on hidden states: see `programs.log_probs`."""
        return self._run(programs.log_probs, hidden, rows, targets)

    def encode(self, cross_caches: Caches, tokens: Rows, table: BlockTable) -> Caches:
        """Adds an encoder's sources to the cross-attention caches, which it uses up."""
        return self._run(decoding.encode, cross_caches, tokens, table, donates=True)

    def decode(
        self,
        caches: Caches,
        cross_caches: Caches,
        tokens: Rows,
        table: BlockTable,
        source_table: BlockTable | None,
    ) -> tuple[jax.Array, Caches]:
        """Takes one decode step, and returns the logits and the new KV caches."""
        arguments = caches, cross_caches, tokens, table, source_table
        return self._run(decoding.decode, *arguments, donates=True)

    def decode_loop(
        self,
        caches: Caches,
        cross_caches: Caches,
        args: DecodeLoopArgs,
        tokens: Rows,
        table: BlockTable,
        source_table: BlockTable | None,
    ) -> tuple[tuple[jax.Array, jax.Array], Caches]:
        """Takes several decode steps with sampling: see `programs.decode_loop`."""
        arguments = caches, cross_caches, args, tokens, table, source_table, self.tokenizer.size
        return self._run(programs.decode_loop, *arguments, donates=True)

    def sample(self, logits: Rows, draws: Rows, rules: SamplingRules) -> jax.Array:
        """Samples a token for each row of logits."""
        return self._run(programs.sample, logits, draws, rules, logits.shape[1])

    def _run(self, program: Callable[..., Tree], *arguments: Tree, donates: bool = False) -> Tree:
        """Calls `program(module, *arguments)`, compiled once for each shape."""

        def make() -> Function:
            self._merged.require_weights(
                self.weights, needs_head=program is not programs.hidden_states
            )
            _ = self.abstract  # made outside the trace
            return lambda weights, *rest: program(self.with_weights(weights), *rest)

        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(arguments)):
            return make()(self.weights, *arguments)
        if program not in self._executables:
            a = self.architecture
            is_ours = not (a.block or a.custom_task or self.policy.custom_formats)
            is_ours = is_ours and self._kernels in (None, KernelConfig())
            key = [program.__name__, repr(a), self.policy.to_json(), len(self.weights)]
            executable = CachedExecutable(make, self.weights, key if is_ours else None, donates)
            self._executables.setdefault(program, executable)
        return self._executables[program](*arguments)

    def _score(self, module: "Transformer", batch: Batch, others: dict[str, Tree]) -> Tree:
        from sunformer.tasks.evaluation import score_batch

        return score_batch(self.task, module, batch, others)

    @functools.cached_property
    def _frozen_models(self) -> dict[str, "Transformer"]:
        loaded = {name: load_model(source) for name, source in self.task.models.items()}
        return {name: model.with_weights(model.weights) for name, model in loaded.items()}

    # Its parts

    @functools.cached_property
    def task(self) -> "Task":
        """The task that its head is for."""
        from sunformer.tasks.registry import task_of

        return task_of(self.architecture)

    @property
    def embedder(self) -> "Model":
        """The model itself if it gives embeddings, and otherwise a copy without its head."""
        return self if self.architecture.embeds else self._headless

    @functools.cached_property
    def _headless(self) -> "Model":
        return Model(self.source.as_embedder(), self._asked_policy, self._kernels)

    @functools.cached_property
    def _abstract(self) -> tuple["Transformer", Params]:
        from sunformer.models.transformer import abstract_model

        return abstract_model(self.architecture, self.policy, self._kernels)

    @property
    def abstract(self) -> "Transformer":
        """The module, with shapes in place of its weights."""
        return self._abstract[0]

    @property
    def params(self) -> Params:
        """The weights, nested as the module's are."""
        self._merged.require_weights(self.weights)
        return self._nested(self.weights)

    def _nested(self, weights: RuntimeWeights) -> Params:
        return map_named(lambda name, _: weights.get(name), self._abstract[1])

    def with_weights(self, weights: RuntimeWeights) -> "Transformer":
        """Returns the module with those weights in it."""
        from flax import nnx

        return nnx.merge(nnx.graphdef(self.abstract), self._nested(weights))

    @property
    def supports_kv_cache(self) -> bool:
        """Whether decoding from a KV cache is known to equal a full forward pass.

        A user's attention back end would see slots of the cache in place of positions. A user's
        block must say so in its own class, since a subclass may undo what its parent promised.
        """
        attention = Backend.named(backend_for(self._kernels or KernelConfig(), "attention"))
        if attention not in (AUTO, XLA, NATIVE, CUDA, CUDNN):
            return False
        if not self.architecture.block:
            return True
        return bool(vars(type(self.abstract.blocks[0])).get("supports_kv_cache"))

    def encoder(self, template: str = TEXT) -> Encoder:
        """Returns what tokenizes records as its training did."""
        completion_only, prompts = (
            self.source.usage.completion_only,
            self.architecture.search_prompts,
        )
        return Encoder(self.tokenizer, self.seq_len, template, completion_only, prompts=prompts)

    @property
    def stop_tokens(self) -> set[int]:
        return set(self.source.stop_tokens)


def load_model(name: PathName, *, policy: Policy | str = "float32") -> Model:
    """Loads a model from a hub name, a folder in that format, or a run's workdir.

    `policy` is a `Policy`, a preset's name or a file. The weights are stored as it says.
    """
    policy = policy if isinstance(policy, Policy) else Policy.load(policy)
    return Model(open_model(path_text(name, "model")), policy)
