"""`sunformer.accelerate`: any JAX function's matmuls by weights, on our kernels and by a policy."""

import collections
import functools
import logging
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Concatenate, ParamSpec, Protocol, TypeVar, cast

import jax

from sunformer.config.fields import KernelConfig
from sunformer.errors import UserError
from sunformer.ops import cuda, number_formats
from sunformer.precision import float8_layers
from sunformer.precision.formats import PRODUCTS, Format
from sunformer.precision.observers import Observer
from sunformer.precision.policy import Policy, columns, linear_layer_of, nameable_layers
from sunformer.precision.rewriting import Planned, Rewriter
from sunformer.precision.tracing import trace
from sunformer.precision.weight_flow import ALREADY_OURS, DATA, Matmul, Origin, follow
from sunformer.trees import Function, Params, Tree

_Args = ParamSpec("_Args")
_Result = TypeVar("_Result", covariant=True)
_ACCELERATED = weakref.WeakSet[Function]()
_MOST_NAMED = 5
log = logging.getLogger("sunformer")


class Call:
    """One call of a function, traced, with its matmuls by weights found and given their formats.

    Args:
      format_of: gives a matmul's formats, or None to leave it as it is.
      has_heads: false for a part of a model, whose last matmul gives no logits.
    """

    def __init__(
        self,
        format_of: Callable[[Matmul], Format | None],
        function: Function,
        weights: Params,
        args: Sequence[Tree] = (),
        kwargs: Mapping[str, Tree] | None = None,
        *,
        has_heads: bool = True,
    ) -> None:
        self._traced = trace(function, (weights, *args), kwargs or {})
        origins = [Origin(name, is_static=True) if name else DATA for name in self._traced.names]
        self._flow = follow(self._traced.program, origins, has_heads=has_heads)
        formats = {x: format_of(x) for x in self._flow.matmuls.values()}
        self.planned = {x: Planned(x, format) for x, format in formats.items() if format}

    @property
    def left(self) -> dict[str, str]:
        """Returns why a matmul is left as it is, for each layer that has such a one."""
        return {
            linear_layer_of(x.weight): x.reason for x in self._flow.skipped.values() if x.weight
        }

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
            fix = "the weights must be the function's first argument, and not closed over"
            if ALREADY_OURS in self.left.values():
                fix = "give the policy in one place, with no `accelerate` inside"
            raise UserError(
                f"the policy would change nothing, as no matmul can take it; {fix}{left}"
            )
        policy.resolve([*nameable_layers(list(filter(None, self._traced.names))), *self.layers])
        listed = ", ".join(self.layers[:_MOST_NAMED]) + ", ..." * (len(self.layers) > _MOST_NAMED)
        if pattern := policy.idle_matmul_rule([name for x in self.planned for name in _layers(x)]):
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
            rows.append((" + ".join(_layers(matmul)), matmul.shapes, *format.operands, result))
        parts = [columns(rows), *map(number_formats.simulation_notice, self.custom_formats())]
        return "\n\n".join(filter(None, [*parts, self._skipped_table()]))

    def _skipped_table(self) -> str:
        counts = collections.Counter(self._flow.skipped.values())
        rows = [
            (linear_layer_of(x.weight) if x.weight else "-", x.shapes or "-", str(count), x.reason)
            for x, count in counts.items()
        ]
        return columns([("left as it is", "operands", "times", "reason"), *rows]) if rows else ""


def _layers(matmul: Matmul) -> list[str]:
    return [linear_layer_of(weight) for weight in (matmul.weight, *matmul.joined)]


def formats_by(policy: Policy) -> Callable[[Matmul], Format]:
    """Returns the function that gives each matmul its formats under a policy."""
    return lambda x: policy.linear_format(*_layers(x), is_head=x.is_head)


def _automatic() -> tuple[Policy, Callable[[Matmul], Format]]:
    """Returns the policy to check for "auto" here, and what gives each matmul its formats."""
    gpu = cuda.gpu()
    if not (gpu and gpu.has_bfloat16):
        return Policy("int8"), formats_by(Policy("int8"))

    def format_of(matmul: Matmul) -> Format:
        pays = matmul.sizes and float8_layers.saving(*matmul.sizes)
        return formats_by(Policy("float8" if pays else "bfloat16"))(matmul)

    return Policy(), format_of  # a head alone stays in float32, which is no mistake of the user's


class Accelerated(Protocol[_Args, _Result]):
    """What `accelerate` returns."""

    def __call__(self, weights: Params, /, *args: _Args.args, **kwargs: _Args.kwargs) -> _Result:
        """Is called as the function was."""

    def explain(self, weights: Params, /, *args: _Args.args, **kwargs: _Args.kwargs) -> str:
        """Returns a table of that call's matmuls: the formats of each, or why it is left."""


def unaccelerated(function: Function) -> Function:
    """Returns the function that `accelerate` was given, if this is its result."""
    return function.__wrapped__ if any(function is x for x in _ACCELERATED) else function  # type: ignore[attr-defined]


def accelerate(
    function: Callable[Concatenate[Params, _Args], _Result],
    policy: Policy | str | os.PathLike[str] = "auto",
) -> Accelerated[_Args, _Result]:
    """Returns `function` with each matmul by a weight on our kernels, in its layer's formats.

    All else runs unchanged, and results keep their dtypes. Apply `grad` and `jit` to the result.
    Its `explain` takes the same arguments, and tabulates the matmuls without computing anything.

    Args:
      function: its first argument is the weights: any pytree, or an NNX or Equinox module. A
        layer's path is its weight's path there, such as `blocks/0/mlp/Dense_0`.
      policy: a `Policy`, a preset's name, the name of a format of your own, or a file. "auto"
        is int8. On an NVIDIA GPU it is bfloat16, with float8 where that was measured to pay.
    """
    holds_weights = any(isinstance(x, jax.Array) for x in jax.tree.leaves(function))
    if holds_weights or not callable(function):
        raise UserError(
            f"accelerate takes a function of the weights, and got a {type(function).__name__}; "
            "for a model that holds its own, pass `lambda model, x: model(x)`"
        )
    given = None
    if policy != "auto":
        given = policy if isinstance(policy, Policy) else Policy.load(policy)
        given = given.migrated(has_gated_mlp=False)
    plain = unaccelerated(function)
    announced = set[str]()

    def traced(*arguments: Tree) -> tuple[Call, Policy]:
        rules, format_of = (given, formats_by(given)) if given else _automatic()
        return Call(format_of, plain, *arguments), rules

    @functools.wraps(plain, updated=())
    def accelerated(weights: Params, /, *args: Tree, **kwargs: Tree) -> Tree:
        call, rules = traced(weights, args, kwargs)
        call.check(rules)
        for name in sorted(set(call.custom_formats()) - announced):
            log.warning("%s", number_formats.simulation_notice(name))
            announced.add(name)
        return call.run()

    def explain(weights: Params, /, *args: Tree, **kwargs: Tree) -> str:
        call, rules = traced(weights, args, kwargs)
        if call.planned:  # or else the table has the reasons
            call.check(rules)
        return str(call)

    accelerated.explain = explain  # type: ignore[attr-defined]
    _ACCELERATED.add(accelerated)
    return cast(Accelerated[_Args, _Result], accelerated)
