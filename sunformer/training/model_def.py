"""A model apart from its weights, ours or a user's, and which of those weights are trained."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, traverse_util

from sunformer.batch import AnyBatch, row_keys
from sunformer.config.fields import KernelConfig
from sunformer.errors import UserError
from sunformer.models.adapters import LORA_NAMES
from sunformer.models.architecture import Architecture
from sunformer.models.block import Block
from sunformer.models.layers import Linear, named_layers
from sunformer.models.transformer import Transformer, abstract_model
from sunformer.ops.dtypes import dtype_of
from sunformer.ops.frozen_weights import FrozenWeight, quantize_blocks
from sunformer.parallel.exchange import Exchange, Presharded
from sunformer.parallel.mesh import on_host
from sunformer.parallel.regions import AnyArray, LazyArray
from sunformer.precision.accelerate import Call, formats_by
from sunformer.precision.formats import Format
from sunformer.precision.master import upcast
from sunformer.precision.observers import Observers
from sunformer.precision.policy import Policy, layer_of, layers_of, linear_layer_of, nameable_layers
from sunformer.training.groups import matching
from sunformer.training.weight_sharding import WeightSharding
from sunformer.trees import Params, Tree, by_name, map_named

_LARGE = ("/kernel", "token_embedding/table", "projection/table")
Seed = jax.Array | np.uint32
# Patterns over a parameter's path, a function of that, or an NNX filter.
Trainable = str | Sequence[str] | Callable[..., object]


@dataclasses.dataclass(frozen=True)
class ModelDef:
    graph: nnx.GraphDef[nnx.Module]
    shapes: Params  # of every parameter, as nested dicts
    fresh: Callable[[Seed], dict[str, jax.Array]]  # from a seed to weights by name
    policy: Policy
    formats: Mapping[str, Format]  # by layer
    branches: Sequence[str]
    architecture: Architecture | None = None  # None for a user's model
    constants: Tree = None  # a user's model's other variables
    frozen: frozenset[str] = frozenset()
    frozen_dtype: str = "float32"
    kernels: KernelConfig = dataclasses.field(default_factory=KernelConfig)  # of a user's model

    @property
    def size(self) -> int:
        return sum(x.size for x in jax.tree.leaves(self.shapes))

    @property
    def transformer(self) -> Architecture:
        """Returns the architecture, for tuning or the cost model. Refuses a user's model."""
        if self.architecture is None:
            raise UserError("this needs one of sunformer's models; leave model.module unset")
        return self.architecture

    def split(self, weights: Params) -> tuple[Params, Params]:
        """Splits the weights into the trainable and the frozen."""
        parts: tuple[Params, Params] = {}, {}
        for path, x in traverse_util.flatten_dict(weights).items():
            parts["/".join(map(str, path)) in self.frozen][path] = x
        return traverse_util.unflatten_dict(parts[0]), traverse_util.unflatten_dict(parts[1])

    def training(
        self, trainable: Trainable | None, frozen: str | None = None, dtype: str = "float32"
    ) -> "ModelDef":
        """Returns a copy that trains only what `trainable` selects and `frozen` does not match.

        Adapters train beside `trainable`, and so does the head that they feed if it has labels.
        """
        names, a = list(by_name(self.shapes)), self.architecture
        chosen = set(names) if trainable is None else self._selected(trainable, names)
        if a and a.adapted:
            lora = {
                x for x in names if x.endswith(LORA_NAMES) or (a.labels and x.startswith("head/"))
            }
            chosen = lora if trainable is None else lora | chosen
        if frozen:
            chosen -= matching(names, frozen, "train.frozen")
        if not chosen:
            raise UserError(f"no parameter is trainable; they have names such as {names[0]!r}")
        if chosen == set(names):
            return self
        model_def = dataclasses.replace(self, frozen=frozenset(names) - chosen, frozen_dtype=dtype)
        return model_def._with_frozen_layers() if a else model_def

    def all_frozen(self, dtype: str) -> "ModelDef":
        """Returns the model with every weight frozen, and stored in that format."""
        names = frozenset(by_name(self.shapes))
        return dataclasses.replace(self, frozen=names, frozen_dtype=dtype)._with_frozen_layers()

    def with_policy(self, policy: Policy) -> "ModelDef":
        """Returns a copy that computes in another policy's formats, from the same weights."""
        if self.architecture is None:
            return dataclasses.replace(self, policy=policy, formats=_formats(policy, self.shapes))
        model, formats = self.model(self.shapes), policy.resolve(self.formats)
        for _, layer in named_layers(model):
            layer.format = formats.get(layer.path, layer.format)
        return dataclasses.replace(self, graph=nnx.graphdef(model), policy=policy, formats=formats)

    def _selected(self, trainable: Trainable, names: list[str]) -> set[str]:
        if isinstance(trainable, type) or type(trainable).__module__.startswith("flax."):
            model = self.model(self.shapes)
            return set(by_name(nnx.to_pure_dict(nnx.state(model, nnx.All(nnx.Param, trainable)))))
        if callable(trainable):
            return set(filter(trainable, names))
        return matching(names, trainable, "trainable")

    def _with_frozen_layers(self) -> "ModelDef":
        model = self.model(self.shapes)
        for path, layer in named_layers(model):
            layer.frozen = tuple(x for x in vars(layer) if f"{path}/{x}" in self.frozen)
        if model.head.projection.table is None and "token_embedding/table" in self.frozen:
            model.head.projection.frozen += ("table",)
        return dataclasses.replace(self, graph=nnx.graphdef(model))

    def rounds(self, name: str, weight: Tree) -> bool:
        """Returns whether this weight is frozen in low precision, with no float32 master."""
        is_large = name.endswith(_LARGE) and np.ndim(weight) == 2
        return name in self.frozen and self.frozen_dtype != "float32" and is_large

    def to_stored(self, name: str, weight: Tree) -> FrozenWeight:
        """Converts a weight to the format that the run stores it in, if it is frozen.

        With int8, the blocks' kernels are quantized, and the embeddings are downcast to bfloat16.
        So are the kernels of a user's plain modules, which read only arrays.
        """
        if not self.rounds(name, weight):
            return weight
        if (
            self.frozen_dtype == "int8"
            and "blocks/" in name
            and layer_of(name) in self._our_linears
        ):
            return quantize_blocks(np.asarray(weight) if isinstance(weight, LazyArray) else weight)
        return weight.astype(jnp.bfloat16)

    def to_working(self, name: str, weight: AnyArray) -> LazyArray:
        """Returns a trained weight in its layer's format. It is cast on the host, as it is read."""
        lazy = LazyArray.of(weight)
        dtype = dtype_of(self.policy.format(layer_of(name)).weights)
        if lazy.dtype == dtype or not jnp.issubdtype(lazy.dtype, jnp.floating):
            return lazy

        def cast(x: np.ndarray) -> np.ndarray:
            with on_host():
                return self.policy.cast({name: x})[name]

        return lazy.map(cast, dtype)

    @functools.cached_property
    def _our_linears(self) -> set[str]:
        layers = named_layers(self.model(self.shapes))
        return {path for path, layer in layers if isinstance(layer, Linear)}

    def model(self, params: Params, frozen: Params = None) -> Tree:
        return nnx.merge(self.graph, params, frozen or {}, self.constants or {})

    def run(
        self, function: Callable[[nnx.Module], Tree], model: nnx.Module, observers: Observers = None
    ) -> Tree:
        """Returns `function(model)`. A user's model runs as under `sunformer.accelerate`."""
        if self.architecture:
            return function(model)
        return self.traced(function, model).run(observers, self.kernels)

    def traced(self, function: Callable[[nnx.Module], Tree], model: nnx.Module) -> Call:
        """Traces `function(model)` on a user's model, and gives its matmuls their formats."""
        return Call(formats_by(self.policy), function, model)

    def on_device(
        self,
        sharding: WeightSharding,
        exchange: Exchange,
        params: Params,
        frozen: Params,
        batch: AnyBatch | None = None,
    ) -> nnx.Module:
        """Builds the model from this device's weights, in the step. Only training gives a batch."""
        frozen = sharding.local(frozen)

        def gather(name: str, shard: jax.Array) -> jax.Array:
            if not isinstance(exchange, Presharded) or name not in sharding.layout.shapes:
                return shard  # a layer may hold observers too
            return exchange.gathered(name, shard, sharding.layout.block_shape(name))

        if self.architecture:
            model = self.model(params, frozen)
            return model.with_fsdp_gather(gather) if sharding.shards_weights else model
        model = self.model(upcast(map_named(gather, params)), map_named(gather, frozen))
        set_mode(model, batch)
        return model


def set_mode(model: nnx.Module, batch: AnyBatch | None) -> None:
    """Puts a user's model in training mode with the batch's keys, or without one in evaluation."""
    if batch is None:
        model.eval()
    else:
        model.train()
        _reseed(model, row_keys(batch)[0])


def _reseed(model: nnx.Module, key: jax.Array) -> None:
    """Gives a model's RNG streams keys derived from `key`, as a step keeps no change to them."""
    keys = [x for _, x in nnx.iter_graph(model) if isinstance(x, nnx.RngKey)]
    for number, variable in enumerate(keys):
        variable.set_value(jax.random.split(jax.random.fold_in(key, number), variable.shape))


def transformer_def(
    a: Architecture, policy: Policy, kernels: KernelConfig, block: type[Block] = Block
) -> ModelDef:
    def fresh(seed: Seed) -> dict[str, jax.Array]:
        return by_name(nnx.state(Transformer(a, block=block, rngs=nnx.Rngs(jax.random.key(seed)))))

    model, shapes = abstract_model(a, policy, kernels, block)
    formats = policy.resolve(model.layer_paths)
    return ModelDef(
        nnx.graphdef(model), shapes, fresh, policy, formats, model.branches, model.architecture
    )


def module_def(module: nnx.Module, policy: Policy, kernels: KernelConfig) -> ModelDef:
    """Builds the `ModelDef` of a user's NNX module, which starts from the module's weights.

    `module.branches` may name marked branches.
    """
    if running := list(by_name(nnx.state(module, nnx.BatchStat))):
        raise UserError(
            f"the model has running statistics ({running[0]}), which a step does not update; "
            "use a LayerNorm, an RMSNorm or a GroupNorm"
        )
    graph = nnx.graphdef(module)
    params, rest = nnx.state(module, nnx.Param, ...)
    weights = upcast(nnx.to_pure_dict(params))
    if not jax.tree.leaves(weights):
        raise UserError(f"the model, a {type(module).__name__}, has no nnx.Param to train")
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(np.shape(x), x.dtype), weights)
    branches, constants = tuple(getattr(module, "branches", ())), nnx.to_pure_dict(rest)
    formats = _formats(policy, shapes)
    return ModelDef(
        graph,
        shapes,
        lambda _: by_name(weights),
        policy,
        formats,
        branches,
        None,
        constants,
        kernels=kernels,
    )


def _formats(policy: Policy, shapes: Params) -> dict[str, Format]:
    """Returns the formats of a user's model's layers, as linear layers if they have a matrix."""
    weights = by_name(shapes)
    linear = (linear_layer_of(name) for name, x in weights.items() if x.ndim >= 2)
    named = policy.resolve(nameable_layers(weights))
    return {x: named[x] for x in layers_of(shapes)} | {x: policy.linear_format(x) for x in linear}
