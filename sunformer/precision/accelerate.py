"""`sunformer.accelerate`: any JAX function's matmuls by weights, on our kernels and by a policy."""

import collections
import functools
import logging
import os
from collections.abc import Callable, Mapping
from typing import Concatenate, Generic, ParamSpec, TypeVar

import jax

from sunformer.config.fields import KernelConfig
from sunformer.errors import UserError
from sunformer.ops import number_formats
from sunformer.precision.formats import PRODUCTS, Format
from sunformer.precision.observers import Observer
from sunformer.precision.policy import Policy, columns, linear_layer_of, nameable_layers
from sunformer.precision.rewriting import Planned, Rewriter
from sunformer.precision.tracing import trace
from sunformer.precision.weight_flow import DATA, Matmul, Origin, follow
from sunformer.trees import Function, Params, Tree

_Args = ParamSpec("_Args")
_Result = TypeVar("_Result")
_MOST_NAMED = 5
log = logging.getLogger("sunformer")


class Call:
    """One call of a function, traced, with its matmuls by weights found and given their formats.

    Args:
      format_of: gives a matmul's formats, or None to leave it as it is.
    """

    def __init__(
        self,
        format_of: Callable[[Matmul], Format | None],
        function: Function,
        /,
        *args: Tree,
        **kwargs: Tree,
    ) -> None:
        self._traced = trace(function, args, kwargs)
        origins = [Origin(name, is_static=True) if name else DATA for name in self._traced.names]
        self._flow = follow(self._traced.program, origins)
        formats = {x: format_of(x) for x in self._flow.matmuls.values()}
        self.planned = {x: Planned(x, format) for x, format in formats.items() if format}

    @property
    def layers(self) -> list[str]:
        """Returns the layers that have a matmul, in order of use."""
        return list(dict.fromkeys(linear_layer_of(x.weight) for x in self.planned))

    def run(
        self, observers: Mapping[str, Observer] | None = None, kernels: KernelConfig | None = None
    ) -> Tree:
        """Returns the function's result. Each matmul reports to its layer's observer, if any."""
        layers = {x.weight: linear_layer_of(x.weight) for x in self.planned}
        by_weight = {k: observers[x] for k, x in layers.items() if observers and x in observers}
        rewriter = Rewriter.of(self._flow, self.planned.get, kernels or KernelConfig())
        traced = self._traced
        return traced.finish(rewriter.run(traced.program, by_weight, *traced.arguments))

    def check(self, policy: Policy) -> None:
        """Refuses a policy that would change nothing here, or that has such a rule."""
        if not self.planned:
            left = "".join(f"\n{line}" for line in self._skipped_table().splitlines())
            raise UserError(
                "the policy would change nothing, as no matmul can take it; the weights must be "
                f"the function's first argument, and not closed over{left}"
            )
        policy.resolve([*nameable_layers(list(filter(None, self._traced.names))), *self.layers])
        listed = ", ".join(self.layers[:_MOST_NAMED]) + ", ..." * (len(self.layers) > _MOST_NAMED)
        if pattern := policy.idle_matmul_rule(self.layers):
            raise UserError(
                f"the policy's pattern {pattern!r} matches no layer that has a matmul; those are "
                f"{listed}"
            )
        is_float32 = all(x.format.computes_in_float32 for x in self.planned.values())
        if is_float32 and (policy.preset != "float32" or policy.rules):
            raise UserError(
                f"the policy would change nothing: it leaves every matmul ({listed}) in float32; "
                "give one a rule, or use the policy 'float32'"
            )

    def custom_formats(self) -> tuple[str, ...]:
        products = (name for x in self.planned.values() for name in x.format.products)
        return number_formats.custom_among(products)

    def __str__(self) -> str:
        """Tabulates each matmul with its formats, and each that is left with the reason."""
        rows: list[tuple[str, ...]] = [("layer", "operands", *PRODUCTS, "result")]
        for matmul, format in self.planned.values():
            result = "float32 (logits)" if matmul.is_head else format.activation_dtype
            rows.append((linear_layer_of(matmul.weight), matmul.shapes, *format.operands, result))
        parts = [columns(rows), *map(number_formats.simulation_notice, self.custom_formats())]
        return "\n\n".join(filter(None, [*parts, self._skipped_table()]))

    def _skipped_table(self) -> str:
        counts = collections.Counter(self._flow.skipped.values())
        rows = [
            (linear_layer_of(x.weight) if x.weight else "-", x.shapes or "-", str(count), x.reason)
            for x, count in counts.items()
        ]
        return columns([("left as it is", "operands", "times", "reason"), *rows]) if rows else ""


def formats_by(policy: Policy) -> Callable[[Matmul], Format]:
    """Returns the function that gives each matmul its formats under a policy."""
    return lambda x: policy.linear_format(linear_layer_of(x.weight), is_head=x.is_head)


class Accelerated(Generic[_Args, _Result]):
    """What `accelerate` returns. It is called as the function was."""

    def __init__(
        self, function: Callable[Concatenate[Params, _Args], _Result], policy: Policy
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function, self.policy = function, policy
        self._announced = set[str]()

    def __call__(self, weights: Params, /, *args: _Args.args, **kwargs: _Args.kwargs) -> _Result:
        call = Call(formats_by(self.policy), self.function, weights, *args, **kwargs)
        call.check(self.policy)
        for name in sorted(set(call.custom_formats()) - self._announced):
            log.warning("%s", number_formats.simulation_notice(name))
            self._announced.add(name)
        return call.run()

    def __get__(self, instance: object, owner: type | None = None) -> Function:
        """Binds as a function does, so that `accelerate` can decorate a module's method."""
        return self if instance is None else functools.partial(self, instance)

    def explain(self, weights: Params, /, *args: _Args.args, **kwargs: _Args.kwargs) -> str:
        """Returns a table of that call's matmuls: the formats of each, or why it is left.

        Nothing is computed.
        """
        return str(Call(formats_by(self.policy), self.function, weights, *args, **kwargs))


def accelerate(
    function: Callable[Concatenate[Params, _Args], _Result],
    policy: Policy | str | os.PathLike[str] = "int8",
) -> Accelerated[_Args, _Result]:
    """Returns `function` with each matmul by a weight on our kernels, in its layer's formats.

    All else runs unchanged, and results keep their dtypes. Apply `grad` and `jit` to the result.

    Args:
      function: its first argument is the weights: any pytree, or an NNX or Equinox module. A
        layer's path is its weight's path there, such as `blocks/0/mlp/Dense_0`.
      policy: a `Policy`, a preset's name, the name of a format of your own, or a file.
    """
    holds_weights = any(isinstance(x, jax.Array) for x in jax.tree.leaves(function))
    if holds_weights or not callable(function):
        raise UserError(
            f"accelerate takes a function of the weights, and got a {type(function).__name__}; "
            "for a model that holds its own, pass `lambda model, x: model(x)`"
        )
    policy = policy if isinstance(policy, Policy) else Policy.load(policy)
    inner = function.function if isinstance(function, Accelerated) else function
    return Accelerated(inner, policy.migrated(has_gated_mlp=False))
