"""A task's other models, such as a teacher: frozen, and sharded and quantized like the rest."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from sunformer.checkpoints.model_source import ModelSource
from sunformer.checkpoints.opening import open_model
from sunformer.config.fields import Config, MeshConfig
from sunformer.models.sharding import Layout
from sunformer.ops.frozen_weights import FrozenWeight
from sunformer.precision.policy import Policy
from sunformer.training.model_def import ModelDef, transformer_def
from sunformer.training.weight_sharding import WeightSharding
from sunformer.trees import Params, map_named


@dataclasses.dataclass(frozen=True)
class FrozenModel:
    source: ModelSource
    model_def: ModelDef
    sharding: WeightSharding

    @classmethod
    def open(
        cls, name: str, config: Config, preset: str, mesh: Mesh, sizes: MeshConfig
    ) -> "FrozenModel":
        """Opens a model for the run's mesh, in its policy's preset and its frozen format."""
        source = open_model(name).merged()
        a = dataclasses.replace(source.architecture, dropout=0.0)
        model_def = transformer_def(a, Policy(preset), config.kernels)
        model_def = model_def.all_frozen(config.precision.frozen)
        return cls(source, model_def, WeightSharding(mesh, Layout(a, model_def.shapes, sizes)))

    def load(self) -> Params:
        """Reads the weights, and gives each device its part."""
        weights = self.source.lazy_weights()
        shapes = self.model_def.shapes
        stored = map_named(
            lambda name, _: self.model_def.to_stored(name, weights.pop(name)), shapes
        )
        return self.sharding.shard_weights(stored)

    def zeros(self) -> Params:
        """Returns this device's part of blank weights, inside the mapped step, for their shapes."""

        def blank(name: str, x: jax.ShapeDtypeStruct) -> FrozenWeight:
            return self.model_def.to_stored(
                name, self.sharding.shard(name, jnp.zeros(x.shape, x.dtype))
            )

        return self.sharding.stacked(map_named(blank, self.model_def.shapes))
