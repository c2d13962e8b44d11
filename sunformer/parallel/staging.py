"""Compiles a mapped step as a program for each stage, so that collectives run beside the compute.

Gloo's collectives block the thread that runs them, and in one program XLA chooses that thread.
Here the host launches each on a channel, and goes on with the compute. Only rounding changes.
"""

import itertools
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
from sunformer.parallel.mesh import local_positions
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

    The step's first result is the new value of its first argument, the state.
    With `timed`, it writes a timestamp wherever the compute waits for a transfer. A function that
    is launched `beside_steps` as a whole keeps to its thread, and to the mirror's connections.
    """

    def __init__(
        self,
        step: Function,
        mesh: Mesh,
        in_specs: Tree,
        out_specs: Tree,
        *,
        timed: bool = False,
        beside_steps: bool = False,
    ) -> None:
        self._step, self._mesh, self._timed = step, mesh, timed
        self._in_specs, self._out_specs = in_specs, out_specs
        self._place = _on_mirror if beside_steps else _on_channels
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
        successors = dict(zip(state, traced.results, strict=False))
        all_stages = stages.cut(traced.equations, traced.results, traced.constants)
        placed = list(self._place(all_stages, self._mesh))
        return _Lowering(traced, placed, self._mesh, specs, successors).schedule(self._timed)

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


class _Placed(NamedTuple):
    """A stage, and where it runs."""

    stage: Stage
    channel: int | None = None
    is_mirrored: bool = False
    is_kept: bool = True  # its outputs; not those of a process that only sends


def _is_permute(collective: JaxprEqn) -> bool:
    return collective.primitive.name == "ppermute" and len(collective.params["axis_name"]) == 1


def _on_channels(all_stages: list[Stage], mesh: Mesh) -> Iterator[_Placed]:
    """Gives each transfer a channel. Rings take the two in turn, and the rest the main one."""
    is_pair = mesh.size == jax.process_count() == 2
    turns = itertools.cycle([(MAIN, MIRROR), (MIRROR, MAIN)])
    for transfer, group in itertools.groupby(all_stages, lambda x: x.transfer):
        parts = list(group)
        collectives = [x.collective for x in parts if x.collective]
        if transfer is None or not all(map(_is_permute, collectives)):
            yield from (_Placed(x, None if transfer is None else MAIN) for x in parts)
        elif is_pair and len(parts) == 1 and len(collectives[0].params["perm"]) == 2:
            yield from _each_way(parts[0], mesh, next(turns))
        else:
            channel = next(turns)[0]
            yield from (
                _Placed(x, channel, channel == MIRROR and bool(x.collective)) for x in parts
            )


def _each_way(swap: Stage, mesh: Mesh, order: tuple[int, int]) -> Iterator[_Placed]:
    """Splits two processes' swap of arrays into a transfer each way, on a channel each.

    On one connection the two would take turns on the link, since each process asks for the other's
    array behind its own. The channels change over at each swap, so that the request for the next
    array arrives with the last, and costs no round trip.
    """
    *reshapes, permute = swap.equations
    for channel, pair in zip(order, sorted(permute.params["perm"]), strict=True):
        one_way = permute.replace(params=permute.params | {"perm": (pair,)})
        stage = swap._replace(equations=[*reshapes, one_way], collective=one_way)
        yield _Placed(stage, channel, channel == MIRROR, is_kept=[pair[1]] == local_positions(mesh))


def _on_mirror(all_stages: list[Stage], _: Mesh) -> Iterator[_Placed]:
    """Leaves every stage on the calling thread, with the permutes on the mirror's connections."""
    assert all(_is_permute(x.collective) for x in all_stages if x.collective)
    return (_Placed(x, is_mirrored=bool(x.collective)) for x in all_stages)


class _Lowering:
    """Lowers a traced step's stages. Like stages, such as those of like blocks, share a program."""

    def __init__(
        self,
        traced: _Traced,
        placed: Sequence[_Placed],
        mesh: Mesh,
        specs: dict[Var, P],
        successors: dict[Var, Var],
    ) -> None:
        self._traced, self._placed, self._mesh = traced, placed, mesh
        self._specs, self._successors, self._results = specs, successors, set(traced.results)
        self._last_reader = {x: n for n, each in enumerate(placed) for x in each.stage.inputs}
        self._sent = {x for each in placed if each.channel is not None for x in each.stage.inputs}
        self._programs: list[jax.stages.Lowered] = []
        self._numbers: dict[tuple[bool, str], int] = {}  # by whether it is mirrored, and its text

    def schedule(self, timed: bool) -> Schedule:
        made = (x for each in self._placed for x in each.stage.outputs)
        slot = {x: number for number, x in enumerate([*self._traced.arguments, *made])}
        launches = []
        for number, (stage, channel, is_mirrored, is_kept) in enumerate(self._placed):
            dead = [x for x in stage.inputs if self._last_reader[x] == number and x in slot]
            dead = [x for x in dead if x not in self._results]
            stage, donated = self._in_place(stage, dead)
            launch = Launch(
                self._program(stage, is_mirrored, donated),
                channel,
                is_mirrored,
                inputs=[slot[x] for x in stage.inputs],
                outputs=[slot[x] for x in stage.outputs if is_kept],
                freed=[slot[x] for x in dead],
                is_bulk=stage.equations[-1].primitive.name != "psum",
            )
            launches.append(launch)
        results = [slot[x] for x in self._traced.results]
        structure = jax.tree.structure(self._traced.result_shapes)
        return Schedule(self._programs, Plan(self._mesh, launches, results, structure, timed))

    def _in_place(self, stage: Stage, dead: Sequence[Var]) -> tuple[Stage, list[Var]]:
        """Returns the state's arrays that a stage replaces, and the stage with those first.

        JAX pairs donated inputs with outputs by their order, and XLA copies what is paired wrongly.
        """
        free, outputs = set(dead) - self._sent, set(stage.outputs)
        pairs = {x: new for x, new in self._successors.items() if x in free and new in outputs}
        inputs = [x for x in stage.inputs if x not in self._traced.constants]
        ordered = stage._replace(
            inputs=list(dict.fromkeys([*pairs, *inputs])),
            outputs=list(dict.fromkeys([*pairs.values(), *stage.outputs])),
        )
        return ordered, list(pairs)

    def _spec(self, x: Var) -> P:
        """Returns how the devices' values of x make one array: by default, end to end."""
        shape = shape_of(x)
        can_stack = len(shape) > 0 and 0 not in shape
        return self._specs.get(x, P(self._mesh.axis_names) if can_stack else P())

    def _whole(self, x: Var, mesh: Mesh) -> jax.ShapeDtypeStruct:
        spec, shape = self._spec(x), list(shape_of(x))
        for dimension, axes in enumerate(spec):
            names = (axes,) if isinstance(axes, str) else axes or ()
            shape[dimension] *= math.prod(mesh.shape[name] for name in names)
        dtype = getattr(x.aval, "dtype")  # noqa: B009
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))

    def _program(self, stage: Stage, is_mirrored: bool, donated: Sequence[Var]) -> int:
        """Lowers a stage, and returns the number of its program."""

        def run(*inputs: jax.Array) -> list[jax.Array]:
            values = self._traced.constants | dict(zip(stage.inputs, inputs, strict=True))
            for equation in stage.equations:
                is_moved = is_mirrored and equation is stage.collective
                _evaluate(channels.mirrored(equation, mesh) if is_moved else equation, values)
            return [values[x] for x in stage.outputs]

        name = run.__name__ = f"stage{len(self._programs)}"
        mesh = channels.mirror_of(self._mesh) if is_mirrored else self._mesh
        specs = tuple(map(self._spec, stage.inputs)), list(map(self._spec, stage.outputs))
        jitted = jax.jit(
            _mapped(run, mesh, *specs),
            donate_argnums=[stage.inputs.index(x) for x in donated],
            out_shardings=[NamedSharding(mesh, spec) for spec in specs[1]],
        )
        lowered = jitted.lower(*(self._whole(x, mesh) for x in stage.inputs))
        key = is_mirrored, lowered.as_text().replace(name, "")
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
