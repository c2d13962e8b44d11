"""An updater for local steps: each group steps by itself, and fragments travel behind the compute.

The step is the usual one, with no collective between groups. The host launches a fragment's
exchange after a step, and waits for it only when the next fragment is due.
"""

import contextlib
import functools
from concurrent.futures import Future
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec as P

from sunformer.config.fields import Config
from sunformer.errors import UserError
from sunformer.parallel import axes, channels, processes
from sunformer.parallel.axes import ALL, CHIP, GROUP
from sunformer.parallel.mesh import local_positions
from sunformer.parallel.outer_loop import (
    OUTER_FORMATS,
    OuterLoop,
    OuterState,
    OwnedState,
    default_format,
)
from sunformer.parallel.staging import StagedStep
from sunformer.parallel.timestamps import Phase, note
from sunformer.training.groups import by_parameter
from sunformer.training.losses import Metrics
from sunformer.training.state import StateSharding, TrainState
from sunformer.training.updater import BetweenSteps, StepDef, Updater, jit_step
from sunformer.trees import Function, Params, Tree, stack_of_one, unstacked


def outer_loop_for(config: Config, names: list[str]) -> OuterLoop:
    """Builds the config's outer loop, for the parameters with these names."""
    settings = config.optimizer
    assert settings.local_steps
    bits = by_parameter("optimizer.outer_bits", settings.outer_bits, names)
    if wrong := set(bits.values()) - OUTER_FORMATS.keys():
        raise UserError(f"optimizer.outer_bits must be 4, 8, 16 or 32 for each, got {min(wrong):g}")

    def format(name: str) -> str:
        return OUTER_FORMATS[int(bits[name])] if name in bits else default_format(name)

    return OuterLoop(
        CHIP,
        GROUP,
        settings.local_steps,
        min(settings.fragments, settings.local_steps),
        settings.outer_learning_rate,
        settings.outer_momentum,
        format,
    )


class InnerStep(NamedTuple):
    """The step of one group, jitted, lowered or compiled. It leaves the outer state alone."""

    program: Tree

    def __call__(self, state: TrainState, *inputs: Tree) -> tuple[TrainState, Metrics]:
        after, metrics = self.program(state._replace(updater=None), *inputs)
        return after._replace(updater=state.updater), metrics

    def lower(self, state: TrainState, *inputs: Tree) -> "InnerStep":
        return InnerStep(self.program.lower(state._replace(updater=None), *inputs))

    def compile(self, *options: Tree) -> "InnerStep":
        return InnerStep(self.program.compile(*options))


class OuterPrograms(NamedTuple):
    """An exchange's programs, jitted or compiled. Only `exchange` crosses between the groups."""

    send: Tree
    exchange: Tree
    receive: Tree


class LocalStepsUpdater(Updater):
    """An updater whose ring is inside a group. Its state is the outer loop's `OuterState`."""

    def __init__(self, sharding: StateSharding, loop: OuterLoop, last_step: int) -> None:
        super().__init__(sharding)
        self.loop, self.last_step = loop, last_step

    def start(self, state: TrainState, weights: Params) -> TrainState:
        return state._replace(updater=stack_of_one(self.loop.init(weights)))

    def scope(self) -> contextlib.AbstractContextManager[None]:
        return axes.within_groups()

    def programs(self, step: StepDef) -> InnerStep:
        return InnerStep(super().programs(step))

    def with_model_weights(self, state: TrainState) -> TrainState:
        shared = jax.tree.map(lambda x, y: x.astype(y.dtype), state.updater.shared, state.params)
        return state._replace(params=shared)

    def between_steps(self, state: TrainState, timed: bool) -> BetweenSteps:
        programs, number, flag = self._outer_programs, np.int32(0), np.False_
        outer = state.updater
        send = programs.send.lower(_trained(state), outer.shared, outer.correction, number)
        messages = send.out_info[1]
        exchange = programs.exchange.lower(
            outer.owned, messages, number, flag, np.float32(0), number
        )
        receive = programs.receive.lower(outer.shared, messages, messages, number)
        return _Exchanges(self, OuterPrograms(*map(self.compile, (send, exchange, receive))), timed)

    @functools.cached_property
    def _outer_programs(self) -> OuterPrograms:
        def mapped(function: Function, stacked: int, others: int) -> tuple[Function, Tree, P]:
            """Returns a function of one device's entries and then of scalars, with its specs."""

            def on_device(*arguments: Tree) -> Tree:
                return stack_of_one(function(*unstacked(arguments[:stacked]), *arguments[stacked:]))

            return on_device, (P(ALL),) * stacked + (P(),) * others, P(ALL)

        parts = (
            mapped(self._send, 3, 1),
            mapped(self._exchange, 2, 4),
            mapped(self.loop.receive, 3, 1),
        )
        programs = OuterPrograms(*(jit_step(self.sharding.mapped(*x)) for x in parts))
        if not channels.are_usable():
            return programs
        function, *specs = parts[1]
        return programs._replace(
            exchange=StagedStep(function, self.sharding.mesh, *specs, beside_steps=True)
        )

    def _send(self, trained: Tree, shared: Params, correction: Params, fragment: jax.Array) -> Tree:
        """Corrects the group's weights for the last exchange, and encodes the next fragment."""
        params, ring = trained
        params = optax.apply_updates(params, correction)
        ring = self.sharding.optimizer.transformation.shift_masters(ring, correction)
        return (params, ring), self.loop.send(params, shared, fragment)

    def _exchange(
        self,
        owned: OwnedState,
        messages: jax.Array,
        fragment: jax.Array,
        averages: jax.Array,
        stop: jax.Array,
        skipped_in_a_row: jax.Array,
    ) -> Tree:
        news = stop > 0, jnp.minimum(skipped_in_a_row, 255)
        return self.loop.exchange(owned, messages, fragment, averages=averages, news=news)


def _trained(state: TrainState) -> Tree:
    return state.params, state.optimizer


class _InFlight(NamedTuple):
    """A fragment that has left. Meanwhile `TrainState.updater` is None."""

    fragment: np.int32
    shared: Params
    messages: jax.Array
    exchange: Future[Tree]


class _Exchanges(BetweenSteps):
    """Launches each fragment's exchange, and takes in the one before.

    A group's wish to stop and its count of skipped steps travel with a fragment, so that all groups
    learn of them at the same step. They are the metrics `stop` and `skipping`.
    """

    def __init__(self, updater: LocalStepsUpdater, programs: OuterPrograms, timed: bool) -> None:
        self._updater, self._programs, self._timed = updater, programs, timed
        self._in_flight: _InFlight | None = None
        self._must_stop = False
        self._skipping = np.zeros(updater.sharding.groups, int)
        self._connect()

    def after(self, step: int, state: TrainState, metrics: Metrics) -> tuple[TrainState, Metrics]:
        loop, news = self._updater.loop, (metrics["stop"], metrics["scaling"].skipped_in_a_row)
        if step == self._updater.last_step:  # so that the model has all that was learned
            for fragment in range(loop.fragments):
                state = self._launch(self.flush(state), fragment, True, news)
            state = self.flush(state)
        elif loop.is_due(step):
            state = self._launch(self.flush(state), int(loop.fragment_at(step)), False, news)
        return state, metrics | {"stop": self._must_stop, "skipping": self._skipping}

    def flush(self, state: TrainState) -> TrainState:
        if self._in_flight is None:
            return state
        (fragment, shared, messages, exchange), self._in_flight = self._in_flight, None
        jax.block_until_ready(state.params)
        self._note(Phase.WAITING)
        owned, replies, heard = exchange.result()
        stops, self._skipping = np.asarray(heard.addressable_data(0), int)[0].T
        self._must_stop |= bool(stops.any())
        shared, correction = jax.block_until_ready(
            self._programs.receive(shared, messages, replies, fragment)
        )
        self._note(Phase.INPUT)
        return state._replace(updater=OuterState(shared, correction, owned))

    def _launch(self, state: TrainState, number: int, averages: bool, news: Tree) -> TrainState:
        shared, correction, owned = state.updater
        fragment = np.int32(number)
        (params, ring), messages = self._programs.send(
            _trained(state), shared, correction, fragment
        )
        arguments = owned, messages, fragment, np.bool_(averages), *news
        if channels.are_usable():
            exchange = channels.launch(channels.MIRROR, self._programs.exchange, *arguments)
        else:  # it takes its turn among the steps
            exchange = Future[Tree]()
            exchange.set_result(self._programs.exchange(*arguments))
        self._in_flight = _InFlight(fragment, shared, messages, exchange)
        return state._replace(params=params, optimizer=ring, updater=None)

    def _connect(self) -> None:
        """Connects the groups while they are in step: Gloo gives up on a meeting after 30 s."""
        mesh = self._updater.sharding.mesh
        mesh = channels.mirror_of(mesh) if channels.are_usable() else mesh
        pairs = [(x, (x + 1) % mesh.shape[CHIP]) for x in range(mesh.shape[CHIP])]

        @jax.jit
        @jax.shard_map(mesh=mesh, in_specs=(), out_specs=P(), check_vma=False)
        def meet() -> jax.Array:
            return jax.lax.ppermute(jax.lax.axis_index(CHIP), CHIP, pairs)

        processes.broadcast(None)
        meet().block_until_ready()

    def _note(self, phase: Phase) -> None:
        for position in local_positions(self._updater.sharding.mesh) if self._timed else ():
            note(phase, position)
