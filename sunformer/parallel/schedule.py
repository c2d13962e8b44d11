"""Runs a staged step: its compute on the calling thread, and its transfers on the channels."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import jax
from jax.sharding import Mesh

from sunformer.parallel import channels
from sunformer.parallel.channels import MAIN, MIRROR
from sunformer.parallel.timestamps import Phase, note
from sunformer.trees import Function, Tree

Compiler = Callable[[jax.stages.Lowered, list[jax.Device]], jax.stages.Compiled]


class Launch(NamedTuple):
    """One call of a program. Values are known by their slots, of which the arguments come first."""

    program: int
    channel: int | None  # None for compute
    inputs: list[int]
    outputs: list[int]
    freed: list[int]  # which nothing later reads
    is_ring: bool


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
        return channels.mesh_of(MIRROR, self.mesh)

    @functools.cached_property
    def local_positions(self) -> list[int]:
        return [list(self.mesh.devices.flat).index(x) for x in self.mesh.local_devices]


class _InFlight(NamedTuple):
    """A result of a transfer that may not have ended."""

    transfer: Future[list[jax.Array]]
    position: int
    is_ring: bool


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
        mirrored = {x.program for x in plan.launches if x.channel == MIRROR}
        programs = [
            compiler(x, list((plan.mirror if number in mirrored else plan.mesh).devices.flat))
            for number, x in enumerate(self.programs)
        ]
        return Schedule(programs, plan)

    def __call__(self, *arguments: Tree) -> Tree:
        plan = self.plan
        values = dict(enumerate(jax.tree.leaves(arguments)))
        transfers: list[Future[list[jax.Array]]] = []
        self._note(Phase.COMPUTE)
        for launch in plan.launches:
            program, inputs = self.programs[launch.program], [values[x] for x in launch.inputs]
            if launch.channel is None:
                outputs = jax.block_until_ready(program(*self._wait_for(inputs)))
            else:
                run = self._on_mirror if launch.channel == MIRROR else _on_main
                transfer = channels.launch(launch.channel, run, program, inputs)
                if not plan.is_connected:  # all processes must make their connections in one order
                    transfer.result()
                transfers.append(transfer)
                outputs = [_InFlight(transfer, n, launch.is_ring) for n, _ in enumerate(launch.outputs)]
            values.update(zip(launch.outputs, outputs, strict=True))
            for slot in launch.freed:
                del values[slot]
            transfers = [x for x in transfers if not x.done() or x.exception()]
        results = self._wait_for([values[x] for x in plan.results])
        for transfer in transfers:  # no other collective may begin beside one that only sends
            transfer.result()
        plan.is_connected = True
        self._note(Phase.DONE)
        return jax.tree.unflatten(plan.structure, results)

    def _on_mirror(self, program: Function, inputs: Sequence[Tree]) -> list[jax.Array]:
        moved = (channels.moved_to(self.plan.mirror, _arrived(x)) for x in inputs)
        return [channels.moved_to(self.plan.mesh, x) for x in program(*moved)]

    def _wait_for(self, values: Sequence[Tree]) -> Sequence[jax.Array]:
        in_flight = [x for x in values if isinstance(x, _InFlight)]
        if not in_flight:
            return values
        self._note(Phase.TRANSFER if any(x.is_ring for x in in_flight) else Phase.WAITING)
        arrays = list(map(_arrived, values))
        self._note(Phase.COMPUTE)
        return arrays

    def _note(self, phase: Phase) -> None:
        for position in self.plan.local_positions if self.plan.timed else ():
            note(phase, position)


def _on_main(program: Function, inputs: Sequence[Tree]) -> list[jax.Array]:
    return program(*map(_arrived, inputs))
