"""Runs a jaxpr with its matmuls by weights on our kernels. Control flow around them is rebuilt."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import zero_from_primal
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal

from sunformer.config.fields import KernelConfig
from sunformer.ops.backends import matmul_options
from sunformer.ops.derivatives import differentiable
from sunformer.ops.row_batching import by_rows
from sunformer.ops.sharding import sharded_like
from sunformer.precision import lowering
from sunformer.precision.error_observers import ErrorObserver
from sunformer.precision.formats import Format
from sunformer.precision.jaxpr_parts import Program, bind, constants_of, jaxpr_of, scan_arity
from sunformer.precision.observers import Observer, RangeObserver
from sunformer.precision.weight_flow import DATA, Location, Matmul, Origin, WeightFlow, follow
from sunformer.trees import Function, Tree

Values = list[jax.Array]
ByWeight = Mapping[str, Observer]  # observers, by the name of a weight


class Planned(NamedTuple):
    """A matmul, and the formats that it is to run in."""

    matmul: Matmul
    format: Format


@dataclasses.dataclass(frozen=True)
class _Linear:
    """A linear layer without a bias. Equal ones share a trace."""

    format: Format
    transposed: bool
    is_head: bool
    kernels: KernelConfig

    def __call__(
        self, x: jax.Array, kernel: jax.Array, observer: Observer | None = None
    ) -> jax.Array:
        options = matmul_options(self.kernels) | {"transposed": self.transposed}
        return self.format.linear(x, kernel, None, observer, wide_output=self.is_head, **options)


@dataclasses.dataclass(frozen=True)
class Rewriter:
    """Runs a program with those matmuls replaced. It can be a static argument."""

    planned: tuple[tuple[Location, Planned], ...]
    inputs: tuple[tuple[Location, tuple[Origin, ...]], ...]  # of the program's calls
    kernels: KernelConfig

    @classmethod
    def of(
        cls, flow: WeightFlow, plan: Callable[[Matmul], Planned | None], kernels: KernelConfig
    ) -> "Rewriter":
        """Builds one from `plan`, which gives None for a matmul that stays as it is."""
        planned = ((location, plan(matmul)) for location, matmul in flow.matmuls.items())
        return cls(tuple((k, x) for k, x in planned if x), tuple(flow.inputs.items()), kernels)

    def run(self, program: Program, observers: ByWeight, *arguments: jax.Array) -> Values:
        """Returns the program's results."""
        jaxpr = jaxpr_of(program)
        values = dict(zip(jaxpr.constvars, constants_of(program), strict=True))
        values.update(zip(jaxpr.invars, arguments, strict=True))
        planned = dict(self.planned)
        changed = {location[0] for location in planned}

        def read(atom: Tree) -> jax.Array:
            return atom.val if isinstance(atom, Literal) else values[atom]

        for index, equation in enumerate(jaxpr.eqns):
            operands = list(map(read, equation.invars))
            source = equation.source_info  # so that errors and profiles point at the user's code
            names = source_info_util.current_name_stack() + source.name_stack
            located = source_info_util.user_context(source.traceback, name_stack=names)
            with located, equation.ctx.manager:
                if index not in changed:
                    results = bind(equation, *operands)
                elif (index,) in planned:
                    results = [self._matmul(equation, planned[index,], observers, operands)]
                else:
                    results = self._control_flow(equation, index, observers, operands)
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _inside(self, *prefix: int) -> "Rewriter":
        """Returns the rewriter of a program in an equation, given their two indices."""

        def below(entries: Tree) -> Tree:
            return tuple((at[2:], x) for at, x in entries if at[:2] == prefix)

        return Rewriter(below(self.planned), below(self.inputs), self.kernels)

    def _matmul(
        self, equation: JaxprEqn, planned: Planned, observers: ByWeight, operands: Values
    ) -> jax.Array:
        matmul, format = planned
        result: Tree = equation.outvars[0].aval
        observer = observers.get(matmul.weight)
        if matmul.is_head and isinstance(observer, ErrorObserver):
            observer = observer.forward_only()

        def compute(observer: Observer | None, *operands: jax.Array) -> jax.Array:
            def linear(x: jax.Array, kernel: jax.Array, transposed: bool) -> jax.Array:
                layer = _Linear(format, transposed, matmul.is_head, self.kernels)
                return by_rows(layer, x, kernel) if observer is None else layer(x, kernel, observer)

            if equation.primitive.name == "dot_general":
                layout = matmul.operand, matmul.is_transposed
                y = lowering.dot_general(linear, equation, list(operands), *layout)
            else:
                y = lowering.convolution(linear, equation, *operands)
            return y.astype(result.dtype)

        like = jax.ShapeDtypeStruct(result.shape, result.dtype, sharding=result.sharding)
        return sharded_like(compute, like)(observer, *map(jnp.asarray, operands))

    def _control_flow(
        self, equation: JaxprEqn, index: int, observers: ByWeight, operands: Values
    ) -> Values:
        """Runs an equation that has matmuls inside it."""
        params = equation.params

        def body(program: Program, branch: int = 0) -> Callable[..., Values]:
            return functools.partial(self._inside(index, branch).run, program, observers)

        match equation.primitive.name:
            case "jit":
                return _jitted(self._inside(index, 0), params["jaxpr"], observers, *operands)
            case "remat2":
                prevent_cse = any(jax.tree.leaves(params["prevent_cse"]))
                options = {"prevent_cse": prevent_cse, "policy": params["policy"]}
                return jax.checkpoint(body(params["jaxpr"]), **options)(*operands)
            case "shard_map":
                options = {x: params[x] for x in ("mesh", "in_specs", "check_vma")}
                options |= {"axis_names": params["newly_manual_axes"]}
                mapped = jax.shard_map(
                    body(params["jaxpr"]), out_specs=list(params["out_specs"]), **options
                )
                return mapped(*operands)
            case "cond":
                branches = [body(x, number) for number, x in enumerate(params["branches"])]
                return jax.lax.switch(operands[0], branches, *operands[1:])
            case "scan":
                return _scan(equation, body(params["jaxpr"]), operands)
            case "while":
                test, step = body(params["cond_jaxpr"], 1), body(params["body_jaxpr"])
                return _while(equation, test, step, operands)
        call = _CustomDerivative(equation, self._inside(index, 0), dict(self.inputs)[index,])
        calibrating = {k: x for k, x in observers.items() if isinstance(x, RangeObserver)}
        return _with_custom_derivative(call, operands, calibrating)


_jitted = jax.jit(Rewriter.run, static_argnums=(0, 1))


def _scan(equation: JaxprEqn, body: Callable[..., Values], operands: Values) -> Values:
    first, carried = scan_arity(equation)

    def turn(carry: Values, slices: Values) -> tuple[Values, Values]:
        results = body(*operands[:first], *carry, *slices)
        return results[:carried], results[carried:]

    options = {name: equation.params[name] for name in ("length", "reverse", "unroll")}
    start, stacks = operands[first : first + carried], operands[first + carried :]
    carry, stacked = jax.lax.scan(turn, start, stacks, **options)
    return [*carry, *stacked]


def _while(
    equation: JaxprEqn, test: Callable[..., Values], body: Callable[..., Values], operands: Values
) -> Values:
    first = equation.params["cond_nconsts"]
    end = first + equation.params["body_nconsts"]
    return jax.lax.while_loop(
        lambda carry: test(*operands[:first], *carry)[0],
        lambda carry: body(*operands[first:end], *carry),
        operands[end:],
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Residuals:
    pull_back: Function
    for_observers: tuple[Values, ByWeight] | None
    origins: tuple[Origin, ...] = dataclasses.field(metadata={"static": True})  # of `pull_back`'s


@dataclasses.dataclass(frozen=True, eq=False)
class _CustomDerivative:
    """A call of a `custom_jvp` or `custom_vjp` function. Its rule is kept, and rewritten too."""

    equation: JaxprEqn
    rewriter: Rewriter  # of the function itself
    origins: tuple[Origin, ...]  # of the operands

    def compute(self, operands: Values, observers: ByWeight) -> Values:
        return self.rewriter.run(self.equation.params["call_jaxpr"], observers, *operands)

    def forward(self, operands: Values, observers: ByWeight, *, wanted: Tree) -> Tree:
        def with_pull_back(operands: Values) -> Tree:
            def of_wanted(*some: jax.Array) -> Values:
                given = iter(some)
                pairs = zip(operands, wanted[0], strict=True)
                return bind(self.equation, *(next(given) if flag else x for x, flag in pairs))

            return jax.vjp(of_wanted, *itertools.compress(operands, wanted[0]))

        (results, pull_back), origins = self._rewritten(with_pull_back, operands, self.origins)
        for_observers = (operands, observers) if observers else None
        return results, (results, _Residuals(pull_back, for_observers, origins[len(results) :]))

    def backward(self, saved: Tree, cotangents: Tree, wanted: Tree) -> Tree:
        results, residuals = saved
        pairs = zip(results, cotangents, strict=True)
        given = [zero_from_primal(y) if g is None else g for y, g in pairs]

        def pull(arguments: Tree) -> Tree:
            return arguments[0](arguments[1])

        origins = *residuals.origins, *[DATA] * len(given)
        found = iter(self._rewritten(pull, (residuals.pull_back, given), origins, True)[0])
        of_observers = None
        if residuals.for_observers:  # which the rule knows nothing of
            operands, observers = residuals.for_observers
            (of_observers,) = jax.vjp(functools.partial(self.compute, operands), observers)[1](
                given
            )
        return [next(found) if flag else None for flag in wanted[0]], of_observers

    def _rewritten(
        self, function: Function, argument: Tree, origins: Sequence[Origin], backward: bool = False
    ) -> tuple[Tree, tuple[Origin, ...]]:
        """Runs a pass of the rule in the function's formats. Also returns its results' origins."""
        by_weight = {x.matmul.weight: x for _, x in self.rewriter.planned}

        def plan(matmul: Matmul) -> Planned | None:
            if (own := by_weight.get(matmul.weight)) is None:
                return None
            format = own.format.of_input_gradient() if backward else own.format
            return Planned(matmul._replace(is_head=own.matmul.is_head), format)

        program, shapes = jax.make_jaxpr(function, return_shape=True)(argument)
        flow = follow(program, origins)
        rewriter = Rewriter.of(flow, plan, self.rewriter.kernels)
        results = rewriter.run(program, {}, *jax.tree.leaves(argument))
        return jax.tree.unflatten(jax.tree.structure(shapes), results), flow.outputs


_with_custom_derivative = differentiable(
    _CustomDerivative.compute,
    _CustomDerivative.forward,
    _CustomDerivative.backward,
    tells_forward=True,
)
