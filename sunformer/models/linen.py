"""A user's Linen module as the NNX module that the trainer takes, with the same paths."""

from collections.abc import Callable, Mapping

import jax
from flax import linen, nnx
from flax.core import meta, unfreeze

from sunformer.errors import UserError
from sunformer.trees import Tree


class LinenModel(nnx.Module):
    """Holds a Linen module's variables. Calling it calls `apply`, which takes `method=` too."""

    def __init__(self, module: linen.Module, variables: Mapping[str, Tree]) -> None:
        collections = unfreeze(meta.unbox(dict(variables)))
        params = collections.pop("params", {})
        if "batch_stats" in collections:
            raise UserError(
                "the model has running statistics, which a step does not update; "
                "use a LayerNorm, an RMSNorm or a GroupNorm"
            )
        self.linen_module, self.linen_names = module, tuple(params)
        self.linen_rngs = nnx.Rngs(0)  # which the trainer reseeds at each step
        self.linen_collections = nnx.data(jax.tree.map(nnx.Variable, collections))
        for name, tree in params.items():
            setattr(self, name, nnx.data(jax.tree.map(nnx.Param, tree)))

    def __call__(self, *args: Tree, **kwargs: Tree) -> Tree:
        params = {name: getattr(self, name) for name in self.linen_names}
        variables = jax.tree.map(
            lambda x: x.get_value(),
            {"params": params, **self.linen_collections},
            is_leaf=lambda x: isinstance(x, nnx.Variable),
        )
        # Linen's other streams default to this one.
        kwargs["rngs"] = {"params": self.linen_rngs(), **kwargs.get("rngs", {})}
        return self.linen_module.apply(variables, *args, **kwargs)


def from_linen(module: linen.Module, use: Callable[[Tree], object], seed: int) -> LinenModel:
    """Wraps a bound module with its variables, or initialises one by the calls that `use` makes."""
    if module.scope is not None:
        return LinenModel(*module.unbind())

    def initial_variables(key: jax.Array) -> Tree:
        variables: dict[str, Tree] = {}

        def call(*args: Tree, mutable: Tree = False, **kwargs: Tree) -> Tree:
            kwargs["rngs"] = {"params": key, **kwargs.get("rngs", {})}
            made = linen.DenyList("intermediates")
            _, new = module.apply(variables, *args, mutable=made, **kwargs)
            variables.update(new)
            return module.apply(variables, *args, mutable=mutable, **kwargs)

        use(call)
        return variables

    return LinenModel(module, jax.jit(initial_variables)(jax.random.key(seed)))
