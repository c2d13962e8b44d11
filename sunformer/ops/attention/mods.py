"""`mask_mod` and `score_mod`, as in FlexAttention: functions of one score and its indices.

Each is traced once, on scalars, and then mapped over a tile. The arrays that it closes over become
operands of the call, so that they get gradients.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, Literal

from sunformer.ops.sharding import vary_like
from sunformer.trees import Tree

MaskMod = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], jax.Array]
ScoreMod = Callable[[jax.Array, jax.Array, jax.Array, jax.Array, jax.Array], jax.Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mod:
    """A traced `mask_mod` or `score_mod`. It is a pytree of the arrays that it closes over."""

    floats: Sequence[jax.Array]
    others: Sequence[jax.Array]
    jaxpr: Jaxpr = dataclasses.field(metadata={"static": True})  # of those, and then its scalars

    def __call__(self, *scalars: jax.Array) -> jax.Array:
        return jax.core.eval_jaxpr(self.jaxpr, (), *self.floats, *self.others, *scalars)[0]

    def with_floats(self, floats: Sequence[jax.Array]) -> "Mod":
        return dataclasses.replace(self, floats=floats)

    @property
    def is_additive(self) -> bool:
        """Returns whether a `score_mod` only adds a term, which does not depend on the score."""
        sums = {self.jaxpr.invars[-5]}
        for equation in self.jaxpr.eqns:
            reads = [not isinstance(x, Literal) and x in sums for x in equation.invars]
            if not any(reads):
                continue
            name = equation.primitive.name
            is_sum = name == "add" and not all(reads)
            keeps_it = equation.params.get("new_dtype") == jnp.float32 or name in (
                "reshape",
                "pvary",
            )
            if not (is_sum or keeps_it or (name == "sub" and not reads[1])):
                return False
            sums.update(equation.outvars)
        return any(self.jaxpr.outvars[0] is x for x in sums)

    def _reads(self, index: int) -> bool:
        used = (x for equation in self.jaxpr.eqns for x in equation.invars)
        return any(x is self.jaxpr.invars[index] for x in (*used, *self.jaxpr.outvars))

    def over_tile(
        self, q: jax.Array, queries: jax.Array, keys: jax.Array, scores: jax.Array | None = None
    ) -> jax.Array:
        """Maps the function over a tile, for all of q's examples and heads.

        Args:
          queries, keys: positions, (B or 1, t) and (B or 1, s).
          scores: (B, H, t, s). Without them a `score_mod` gets 0, and the result (b, h, t, s) has
            size 1 along an axis that the function does not read.
        """
        B, _, H, _ = q.shape
        if scores is None:
            B = B if self._reads(-4) else len(queries)
            H = H if self._reads(-3) else 1
        has_score = len(self.jaxpr.invars) - len(self.floats) - len(self.others) == 5
        score = 0 if scores is not None else None

        def one(x: jax.Array, *indices: jax.Array) -> jax.Array:
            return self(x, *indices) if has_score else self(*indices)

        mapped = jax.vmap(one, (score, None, None, None, 0))
        mapped = jax.vmap(mapped, (score, None, None, 0, None))
        mapped = jax.vmap(mapped, (score, None, 0, None, None))
        mapped = jax.vmap(mapped, (score, 0, None, 0, 0))
        indices = (
            *(jnp.arange(size, dtype=jnp.int32) for size in (B, H)),
            *(jnp.broadcast_to(x, (B, x.shape[1])) for x in (queries, keys)),
        )
        return mapped(*vary_like((jnp.float32(0) if scores is None else scores, *indices), q))


def reindexed(
    mod: Callable[..., jax.Array] | None, indices: Callable[..., Sequence[jax.Array]]
) -> Callable[..., jax.Array] | None:
    """Returns a `mask_mod` or a `score_mod` that gets `indices(b, h, i, j)` in place of those."""
    if mod is None:
        return None
    return lambda *arguments: mod(*arguments[:-4], *indices(*arguments[-4:]))


def trace_mask_mod(function: MaskMod | None, like: Tree = ()) -> Mod | None:
    """Traces a `mask_mod`, on indices that vary over the mesh as `like` does."""
    return _trace("mask_mod", function, jnp.bool_, [jnp.int32] * 4, like)


def trace_score_mod(function: ScoreMod | None, like: Tree = ()) -> Mod | None:
    """Traces a `score_mod`, on a score and indices that vary over the mesh as `like` does."""
    return _trace("score_mod", function, jnp.floating, [jnp.float32, *[jnp.int32] * 4], like)


def _trace(
    name: str, function: Callable[..., Tree] | None, kind: type, dtypes: list[type], like: Tree
) -> Mod | None:
    if function is None or isinstance(function, Mod):
        return function
    parameters = ", ".join(("score", "b", "h", "i", "j")[-len(dtypes) :])
    if not callable(function):
        raise TypeError(f"{name} must be a function of ({parameters}), got {type(function)}")

    def checked(*scalars: jax.Array) -> jax.Array:
        result = jnp.asarray(function(*scalars))
        if result.size != 1 or not jnp.issubdtype(result.dtype, kind):
            raise TypeError(
                f"{name} must give one {kind.__name__} value for each ({parameters}); for scalars "
                f"it gave {result.dtype}{list(result.shape)}"
            )
        return result.reshape(()).astype(jnp.float32 if kind is jnp.floating else kind)

    scalars = vary_like([jnp.zeros((), dtype) for dtype in dtypes], like)
    try:
        closed = jax.make_jaxpr(checked)(*scalars)
    except (jax.errors.TracerArrayConversionError, jax.errors.TracerBoolConversionError) as error:
        raise TypeError(
            f"{name} is traced: index JAX arrays and not NumPy's, and write &, | and jnp.where for "
            "`and`, `or` and `if`"
        ) from error
    constants = list(map(jnp.asarray, closed.consts))
    is_float = [jnp.issubdtype(x.dtype, jnp.floating) for x in constants]
    floats = [x for x, flag in zip(constants, is_float, strict=True) if flag]
    others = [x for x, flag in zip(constants, is_float, strict=True) if not flag]

    def hoisted(floats: list[jax.Array], others: list[jax.Array], *scalars: jax.Array) -> Tree:
        remaining = iter(others), iter(floats)
        run = functools.partial(jax.core.eval_jaxpr, closed.jaxpr)
        return run([next(remaining[flag]) for flag in is_float], *scalars)

    return Mod(floats, others, jax.make_jaxpr(hoisted)(floats, others, *scalars).jaxpr)
