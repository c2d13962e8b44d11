"""A model that is ready to run. Flax and the layers are imported only if something is compiled."""

import functools
from typing import TYPE_CHECKING

from sunformer.checkpoints.model_source import ModelSource
from sunformer.checkpoints.opening import open_model
from sunformer.config.fields import KernelConfig
from sunformer.data.encoding import Encoder
from sunformer.errors import UserError
from sunformer.files import PathName, path_text
from sunformer.inference.executables import CachedExecutable
from sunformer.inference.weights import RuntimeWeights, runtime_weights
from sunformer.ops.backends import backend_for
from sunformer.ops.dispatch import AUTO, CUDA, CUDNN, NATIVE, XLA, Backend
from sunformer.precision.policy import Policy, RunningPolicy
from sunformer.trees import Function, Params, Tree, map_named

if TYPE_CHECKING:
    from sunformer.models.transformer import Transformer


class Model:
    """What `sunformer.load_model` returns, for `sunformer.generate`. Its attributes may change."""

    def __init__(
        self, stored: ModelSource, policy: Policy, kernels: KernelConfig | None = None
    ) -> None:
        if stored.tokenizer is None:
            raise UserError(f"{stored.name} has no tokenizer.json, which text needs")
        if stored.tokenizer.size > stored.architecture.vocab_size:
            raise UserError(
                f"{stored.name} has {stored.tokenizer.size} tokens in its tokenizer, and "
                f"embeddings for only {stored.architecture.vocab_size}"
            )
        self.stored, self.tokenizer, plain = stored, stored.tokenizer, stored.merged()
        self.architecture, self.task = plain.architecture, plain.architecture.task
        self.seq_len, self.policy = stored.seq_len, RunningPolicy.of(policy)
        self._kernels = kernels or stored.kernels
        self.weights = runtime_weights(plain, self.policy, lambda: self.outline)

        # Each runs the function of its name in programs.py.
        self.logits, self.loss, self.empty = map(self._program, ("logits", "loss", "empty"))
        self.logits_at = self._program("logits_at")
        self.choose = self._program("choose")
        self.read, self.remember, self.step, self.sample = (
            self._program(x, updates_pools=True) for x in ("read", "remember", "step", "sample")
        )

    @functools.cached_property
    def _outlined(self) -> tuple["Transformer", Params]:
        from sunformer.models.transformer import abstract_model

        return abstract_model(self.architecture, self.policy, self._kernels)

    @property
    def outline(self) -> "Transformer":
        return self._outlined[0]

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
        return bool(vars(type(self.outline.blocks[0])).get("supports_kv_cache"))

    @property
    def params(self) -> Params:
        """The weights, nested as the outline's are."""
        return self._nested(self.weights)

    def _nested(self, weights: RuntimeWeights) -> Params:
        return map_named(lambda name, _: weights[name], self._outlined[1])

    def with_weights(self, weights: RuntimeWeights) -> "Transformer":
        from flax import nnx

        return nnx.merge(nnx.graphdef(self.outline), self._nested(weights))

    def _program(self, name: str, updates_pools: bool = False) -> CachedExecutable:
        def make() -> Function:
            from sunformer.inference import programs

            def run(weights: RuntimeWeights, *rest: Tree) -> Tree:
                return getattr(programs, name)(self.with_weights(weights), *rest)

            _ = self.outline  # made outside the trace
            return run

        is_ours = not self.architecture.block and self._kernels in (None, KernelConfig())
        key = [name, repr(self.architecture), self.policy.to_json()] if is_ours else None
        return CachedExecutable(make, self.weights, key, updates_pools)

    def encoder(self, template: str = "{text}") -> Encoder:
        completion_only = self.stored.usage.completion_only
        return Encoder(self.task, self.tokenizer, self.seq_len, template, completion_only)

    @property
    def stop_tokens(self) -> set[int]:
        return set(self.stored.stop_tokens)


def load_model(name: PathName, *, policy: Policy | str = "float32") -> Model:
    """A model that is ready to run, from a hub name, a folder in that format, or a run's workdir.

    `policy` is a `Policy`, a preset's name or a file. The weights are stored as it says.
    """
    policy = policy if isinstance(policy, Policy) else Policy.load(policy)
    return Model(open_model(path_text(name, "model")), policy)
