"""Compiles a mapped step as a program for each stage, so that collectives run beside the compute.

Gloo's collectives block the thread that runs them, and in one program XLA chooses that thread.
Here the host launches each on a channel, and goes on with the compute. No result changes.
"""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, Var
from jax.interpreters.partial_eval import dce_jaxpr
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from sunformer.parallel import channels, stages
from sunformer.parallel.channels import MAIN, MIRROR
from sunformer.parallel.schedule import Launch, Plan, Schedule
from sunformer.parallel.stages import Stage
from sunformer.precision.jaxpr_parts import bind, shape_of
from sunformer.trees import Function, Tree


class _Traced(NamedTuple):
    """A step as one device runs it. Each result is a different equation's."""

    equations: list[JaxprEqn]
    constants: dict[Var, jax.Array]
    arguments: list[Var]
    results: list[Var]
    result_shapes: Tree


class StagedStep:
    """Takes the place of `jit(shard_map(step), donate_argnums=0)`, and is lowered as that is.

    With `timed`, it writes a timestamp wherever the compute waits for a transfer.
    """

    def __init__(
        self, step: Function, mesh: Mesh, in_specs: Tree, out_specs: Tree, timed: bool = False
    ) -> None:
        self._step, self._mesh, self._timed = step, mesh, timed
        self._in_specs, self._out_specs = in_specs, out_specs
        self._compiled: Schedule | None = None

    def __call__(self, *arguments: Tree) -> Tree:
        if self._compiled is None:
            self._compiled = self.lower(*arguments).compile()
        return self._compiled(*arguments)

    def lower(self, *arguments: Tree) -> Schedule:
        traced = self._trace(arguments)
        specs = dict(zip(traced.arguments, _flat_specs(self._in_specs, arguments), strict=True))
        result_specs = _flat_specs(self._out_specs, traced.result_shapes)
        specs |= zip(traced.results, result_specs, strict=True)
        state = traced.arguments[: len(jax.tree.leaves(arguments[0]))]
        return _Lowering(traced, self._mesh, specs, set(state)).schedule(self._timed)

    def _trace(self, arguments: Tree) -> _Traced:
        found = []

        def trace(*local: Tree) -> None:
            closed, shapes = jax.make_jaxpr(self._step, return_shape=True)(*local)
            jaxpr, _ = dce_jaxpr(closed.jaxpr, [True] * len(closed.out_avals), instantiate=True)
            equations, results = list(jaxpr.eqns), []
            unclaimed = {x for equation in equations for x in equation.outvars}
            for atom, like in zip(jaxpr.outvars, jax.tree.leaves(shapes), strict=True):
                if isinstance(atom, Literal) or atom not in unclaimed:
                    (copy,) = jax.make_jaxpr(jax.jit(jnp.copy))(like).eqns
                    copy = copy.replace(invars=[atom], outvars=[Var(atom.aval)])
                    equations.append(copy)
                    results += copy.outvars
                else:
                    unclaimed.remove(atom)
                    results.append(atom)
            constants = dict(zip(jaxpr.constvars, closed.consts, strict=True))
            found.append(_Traced(equations, constants, list(jaxpr.invars), results, shapes))

        jax.eval_shape(_mapped(trace, self._mesh, self._in_specs, None), *arguments)
        return found[0]


def _mapped(function: Function, mesh: Mesh, inputs: Tree, outputs: Tree) -> Function:
    return jax.shard_map(function, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)


def _flat_specs(specs: Tree, tree: Tree) -> list[P]:
    return jax.tree.leaves(jax.tree.broadcast(specs, tree))


class _Lowering:
    """Lowers a traced step's stages. Like stages, such as those of like blocks, share a program."""

    def __init__(self, traced: _Traced, mesh: Mesh, specs: dict[Var, P], state: set[Var]) -> None:
        self._traced, self._mesh, self._specs, self._state = traced, mesh, specs, state
        self._results = set(traced.results)
        self._stages = [
            stage._replace(inputs=[x for x in stage.inputs if x not in traced.constants])
            for stage in stages.cut(traced.equations, traced.results)
        ]
        self._last_reader = {x: n for n, stage in enumerate(self._stages) for x in stage.inputs}
        self._sent = {x for stage in self._stages if stage.is_transfer for x in stage.inputs}
        self._programs: list[jax.stages.Lowered] = []
        self._numbers: dict[tuple[int | None, str], int] = {}  # by channel and text

    def schedule(self, timed: bool) -> Schedule:
        values = [*self._traced.arguments, *(x for stage in self._stages for x in stage.outputs)]
        slot = {x: number for number, x in enumerate(values)}
        launches, rings = [], 0
        for number, stage in enumerate(self._stages):
            dead = [x for x in stage.inputs if self._last_reader[x] == number]
            dead = [x for x in dead if x not in self._results]
            donated = [] if stage.is_transfer else self._donated(stage, dead)
            is_ring = stage.is_transfer and channels.can_mirror(stage.equations[0])
            for channel, part, is_kept in self._parts(stage, is_ring, rings):
                program = self._program(part, channel, donated)
                inputs = [slot[x] for x in stage.inputs]
                outputs = [slot[x] for x in stage.outputs if is_kept]
                launches.append(Launch(program, channel, inputs, outputs, [], is_ring))
            launches[-1].freed.extend(slot[x] for x in dead)
            rings += is_ring
        results = [slot[x] for x in self._traced.results]
        structure = jax.tree.structure(self._traced.result_shapes)
        return Schedule(self._programs, Plan(self._mesh, launches, results, structure, timed))

    def _parts(
        self, stage: Stage, is_ring: bool, rings_before: int
    ) -> Iterator[tuple[int | None, Stage, bool]]:
        """Yields the channel of a stage, what runs there, and whether that gives its results.

        Rings take the channels in turn. But two processes that swap arrays on one connection would
        take turns on the link, since each asks for the other's behind its own. So there each
        direction has a channel. They change over each time, so that the request for the next
        array arrives with the last, and costs no round trip.
        """
        if not is_ring:
            yield MAIN if stage.is_transfer else None, stage, True
            return
        (equation,) = stage.equations
        is_pair = self._mesh.size == jax.process_count() == 2
        if not (is_pair and len(equation.params.get("perm", ())) == 2):
            yield (MAIN, MIRROR)[rings_before % 2], stage, True
            return
        position = list(self._mesh.devices.flat).index(self._mesh.local_devices[0])
        pairs = sorted(equation.params["perm"], reverse=rings_before % 2 == 1)
        for channel, pair in zip((MAIN, MIRROR), pairs, strict=True):
            one_way = equation.replace(params=equation.params | {"perm": (pair,)})
            yield channel, stage._replace(equations=[one_way]), pair[1] == position

    def _donated(self, stage: Stage, dead: Sequence[Var]) -> list[Var]:
        """Chooses dead inputs to reuse: the state for any output, and others for the results."""

        def kind(x: Var) -> tuple[int, object]:
            shape = self._whole(x, self._mesh)
            return math.prod(shape.shape), shape.dtype

        outputs = collections.Counter(map(kind, stage.outputs))
        results = collections.Counter(kind(x) for x in stage.outputs if x in self._results)
        own = [x for x in dead if x in self._state]
        temporary = [x for x in dead if x not in self._traced.arguments]
        donated = []
        for candidates, room in ((own, outputs), (temporary, results)):
            for x in candidates:
                if x not in self._sent and room[kind(x)] > 0:  # a channel may still be reading it
                    donated.append(x)
                    outputs[kind(x)] -= 1
                    results[kind(x)] -= 1
        return donated

    def _spec(self, x: Var) -> P:
        """Returns how the devices' values of x make one array: by default, end to end."""
        shape = shape_of(x)
        can_stack = shape and math.prod(shape)
        return self._specs.get(x, P(self._mesh.axis_names) if can_stack else P())

    def _whole(self, x: Var, mesh: Mesh) -> jax.ShapeDtypeStruct:
        spec, shape = self._spec(x), list(shape_of(x))
        for dimension, axes in enumerate(spec):
            names = (axes,) if isinstance(axes, str) else axes or ()
            shape[dimension] *= math.prod(mesh.shape[name] for name in names)
        dtype = getattr(x.aval, "dtype")  # noqa: B009
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))

    def _program(self, stage: Stage, channel: int | None, donated: Sequence[Var]) -> int:
        """Lowers a stage, and returns the number of its program."""

        def run(*inputs: jax.Array) -> list[jax.Array]:
            values = self._traced.constants | dict(zip(stage.inputs, inputs, strict=True))
            for equation in stage.equations:
                _evaluate(channels.mirrored(equation) if channel == MIRROR else equation, values)
            return [values[x] for x in stage.outputs]

        name = run.__name__ = f"stage{len(self._programs)}"
        mesh = channels.mesh_of(channel or MAIN, self._mesh)
        specs = tuple(map(self._spec, stage.inputs)), list(map(self._spec, stage.outputs))
        jitted = jax.jit(
            _mapped(run, mesh, *specs),
            donate_argnums=[stage.inputs.index(x) for x in donated],
            out_shardings=[NamedSharding(mesh, spec) for spec in specs[1]],
        )
        lowered = jitted.lower(*(self._whole(x, mesh) for x in stage.inputs))
        key = channel, lowered.as_text().replace(name, "")
        if key not in self._numbers:
            self._numbers[key] = len(self._programs)
            self._programs.append(lowered)
        return self._numbers[key]


def _evaluate(equation: JaxprEqn, values: dict[Var, jax.Array]) -> None:
    """Applies an equation to `values`, and adds its results. It keeps its scope, for profiles."""
    operands = [x.val if isinstance(x, Literal) else values[x] for x in equation.invars]
    source = equation.source_info
    with (
        source_info_util.user_context(source.traceback, name_stack=source.name_stack),
        equation.ctx.manager,
    ):
        values.update(zip(equation.outvars, bind(equation, *operands), strict=True))
