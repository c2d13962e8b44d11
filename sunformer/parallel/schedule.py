"""Runs a staged step: its compute on the calling thread, and its transfers on the channels."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import jax
from jax.sharding import Mesh

from sunformer.parallel import channels
from sunformer.parallel.mesh import local_positions
from sunformer.parallel.timestamps import Phase, note
from sunformer.trees import Tree

Compiler = Callable[[jax.stages.Lowered, list[jax.Device]], jax.stages.Compiled]


class Launch(NamedTuple):
    """One call of a program. Values are known by their slots, of which the arguments come first."""

    program: int
    channel: int | None  # None for the calling thread
    is_mirrored: bool  # its mesh
    inputs: list[int]
    outputs: list[int]
    freed: list[int]  # which nothing later reads
    is_bulk: bool  # gradients or weights, and not a few sums


@dataclasses.dataclass(eq=False)
class Plan:
    """All of a staged step but its programs."""

    mesh: Mesh
    launches: list[Launch]
    results: list[int]
    structure: jax.tree_util.PyTreeDef  # of the results
    timed: bool
    is_connected: bool = False  # so that its transfers may run side by side

    @functools.cached_property
    def mirror(self) -> Mesh:
        return channels.mirror_of(self.mesh)

    @functools.cached_property
    def local_positions(self) -> list[int]:
        return local_positions(self.mesh)


class _InFlight(NamedTuple):
    """A result of a transfer that may not have ended."""

    transfer: Future[list[jax.Array]]
    position: int
    is_bulk: bool


def _arrived(value: Tree) -> jax.Array:
    return value.transfer.result()[value.position] if isinstance(value, _InFlight) else value


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Schedule:
    """A staged step's programs, all lowered or all compiled. It is called as the step is."""

    programs: list[Tree]
    plan: Plan = dataclasses.field(metadata={"static": True})

    def compile(self, compiler: Compiler = lambda lowered, _: lowered.compile()) -> "Schedule":
        """Compiles each program, for the devices in its channel's order."""
        plan = self.plan
        mirrored = {x.program for x in plan.launches if x.is_mirrored}
        programs = [
            compiler(x, list((plan.mirror if number in mirrored else plan.mesh).devices.flat))
            for number, x in enumerate(self.programs)
        ]
        return Schedule(programs, plan)

    def __call__(self, *arguments: Tree) -> Tree:
        plan = self.plan
        values = dict(enumerate(jax.tree.leaves(arguments)))
        sends: list[Future[list[jax.Array]]] = []
        self._note(Phase.COMPUTE)
        for launch in plan.launches:
            inputs = [values[x] for x in launch.inputs]
            outputs: Sequence[Tree]
            if launch.channel is None:
                outputs = self._run(launch, self._wait_for(inputs))
            else:
                transfer = channels.launch(launch.channel, self._run, launch, inputs)
                if not plan.is_connected:  # all processes must make their connections in one order
                    transfer.result()
                if not launch.outputs:
                    sends.append(transfer)
                outputs = [
                    _InFlight(transfer, n, launch.is_bulk) for n in range(len(launch.outputs))
                ]
            values.update(zip(launch.outputs, outputs, strict=True))
            for slot in launch.freed:
                del values[slot]
        results = self._wait_for([values[x] for x in plan.results])
        for transfer in sends:  # or a caller's collective could begin beside one
            transfer.result()
        plan.is_connected = True
        self._note(Phase.DONE)
        return jax.tree.unflatten(plan.structure, results)

    def _run(self, launch: Launch, inputs: Sequence[Tree]) -> list[jax.Array]:
        """Runs a program to its end, once its inputs have arrived."""
        program, arrays = self.programs[launch.program], map(_arrived, inputs)
        if not launch.is_mirrored:
            return _finished(program(*arrays))[: len(launch.outputs)]
        outputs = _finished(program(*(channels.moved_to(self.plan.mirror, x) for x in arrays)))
        return [channels.moved_to(self.plan.mesh, x) for x in outputs[: len(launch.outputs)]]

    def _wait_for(self, values: Sequence[Tree]) -> Sequence[jax.Array]:
        in_flight = [x for x in values if isinstance(x, _InFlight)]
        if not in_flight:
            return values
        self._note(Phase.TRANSFER if any(x.is_bulk for x in in_flight) else Phase.WAITING)
        arrays = list(map(_arrived, values))
        self._note(Phase.COMPUTE)
        return arrays

    def _note(self, phase: Phase) -> None:
        for position in self.plan.local_positions if self.plan.timed else ():
            note(phase, position)


def _finished(outputs: list[jax.Array]) -> list[jax.Array]:
    """Waits for a program, all of whose outputs come at once."""
    if outputs:
        outputs[0].block_until_ready()
    return outputs
