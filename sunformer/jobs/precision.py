"""A run's precision by layer: whether it takes int8 or float8, its calibration, and the guard."""

import collections
import logging
import sys

from tqdm import tqdm

from sunformer.checkpoints.manager import Checkpoint
from sunformer.jobs.prepare import Job
from sunformer.jobs.resuming import History
from sunformer.ops import native
from sunformer.ops.backends import backend_for
from sunformer.parallel import processes
from sunformer.parallel.mesh import resolve_mesh
from sunformer.precision import costs, float8_layers
from sunformer.precision.error_observers import Shape
from sunformer.precision.policy import Policy
from sunformer.tasks.registry import training_task
from sunformer.training import float8_guard, guard
from sunformer.training.boost import Choices
from sunformer.training.int8_errors import ErrorMeter, Measured
from sunformer.training.loop import Hook, Loop
from sunformer.training.trainer import Trainer

LEAST_WIDTH = 256  # below it, matmuls are too little of a step
LEAST_SAVING = 4e11  # float32 multiply-adds, which take about as long as calibrating
LEAST_SECONDS = 120  # that float8 must save: an allowance for compiling its calibration
log = logging.getLogger("sunformer")


def automatic_policy(job: Job) -> Choices:
    """Chooses int8 or float8 if the level allows it, and it would repay its calibration."""
    config, a, parts = job.config, job.architecture, job.parts
    is_open = config.boost in ("O2", "O3") and config.precision.policy == "auto"
    given = parts.model, parts.block, parts.objective, parts.data, parts.policy
    is_ours = all(x is None for x in given) and not a.block
    if not (is_open and is_ours):
        return {}
    # Rounding would change a router's choices. A task's other models would not be rounded alike,
    # which only a teacher need not be.
    has_other_models = training_task(config, a).models and not config.train.teacher
    if a.experts or has_other_models or a.width < LEAST_WIDTH:
        return {}
    if _float8_pays(job):
        return {"precision.policy": "float8"}
    on_our_kernels = all(
        backend_for(config.kernels, op) in ("auto", "native") for op in ("linear", "attention")
    )
    if not (on_our_kernels and native.is_in_use()):
        return {}

    split = job.dataset.train
    passes = config.train.micro_batches * (resolve_mesh(config.mesh).data or 1)
    shape = Shape(split.rows * split.length // passes, a.width, a.feed_forward, False)
    wide, narrow = (costs.cost(shape, "forward", x) for x in ("float32", "int8"))
    per_block = 2 + a.gated + 4 * a.width / a.feed_forward  # linear layers of that size
    matmuls = 3 * per_block * (a.layers + a.encoder_layers) * passes * config.train.steps
    saving = (wide - narrow) * matmuls
    pays = wide > costs.LEAST_SPEEDUP * narrow and saving > LEAST_SAVING
    return {"precision.policy": "int8"} if pays else {}


def _float8_pays(job: Job) -> bool:
    if not float8_layers.measured_times() or job.architecture.encoder_layers:  # of other lengths
        return False
    if backend_for(job.config.kernels, "linear") not in ("auto", "xla", "cublaslt"):
        return False
    saving = sum(float8_guard.savings(job.trainer()).values())
    return saving * job.config.train.steps > LEAST_SECONDS


def _goes_on_in_8_bits(trainer: Trainer, saved: Checkpoint | None) -> bool:
    before = saved and saved.info["config"]["precision"]["policy"]
    return before == trainer.config.precision.policy and before in ("int8", "float8")


def is_guarded(trainer: Trainer, saved: Checkpoint | None) -> bool:
    """Returns whether the run chooses and promotes its formats. A resumed one stays as it was."""
    config = trainer.config
    if saved and _goes_on_in_8_bits(trainer, saved):
        return saved.info.get("guarded", False)
    is_automatic = "precision.policy" in trainer.chosen
    if config.precision.policy == "float8":
        return is_automatic and not trainer.parts.policy
    is_int8 = config.precision.policy == "int8" and not trainer.parts.policy
    return is_int8 and (is_automatic or bool(config.model.pretrained))


def saved_policy(trainer: Trainer, saved: Checkpoint | None) -> Policy | None:
    """Returns the formats that a guarded run had come to."""
    if saved and _goes_on_in_8_bits(trainer, saved) and saved.info.get("guarded"):
        return Policy(trainer.config.precision.policy, saved.info["policy"]["rules"])
    return None


class Int8Watch:
    """Measures a run's errors in int8 and users' formats. It promotes if `guarded`, or warns.

    It measures and promotes a guarded run's float8 too. Every process must call its methods.
    """

    def __init__(self, trainer: Trainer, guarded: bool) -> None:
        """`trainer` has its policy as it was given, before any calibration."""
        self.guarded = guarded
        self._of_float8 = guarded and trainer.config.precision.policy == "float8"
        self._meter = ErrorMeter(trainer, of_float8=self._of_float8)
        self._latest: tuple[int, Measured] = -1, {}
        self._warned = collections.defaultdict[str, set[str]](set)  # layers, by format
        a = trainer.model_def.architecture
        # Behind outputs that start at 0 there is no gradient to measure, until they have moved.
        starts_at_zero = a is not None and a.zero_init and not trainer.config.model.pretrained
        self._recalibrates_at = guard.EARLY_STEP if starts_at_zero else None

    @property
    def interval(self) -> int:
        """Returns the steps between the pauses that the hook needs, or 0 for none."""
        return (self._recalibrates_at or guard.CHECK_EVERY) if self.guarded else 0

    def calibrate(self, loop: Loop) -> None:
        """Gives the loop the fastest formats that its next batch allows."""
        log.info("Calibrating %s", "float8" if self._of_float8 else "int8")
        measured, trainer = self._measure(loop), loop.trainer
        if self._of_float8:
            paying = float8_guard.savings(trainer)
            _use(loop, float8_guard.calibrated(measured, paying, trainer.model_def.formats))
        else:
            _use(loop, guard.calibrated(measured))

    def compile(self, loop: Loop) -> None:
        """Measures once, so that no later check has anything to compile."""
        self._measure(loop)

    def hook(self, loop: Loop, history: History) -> Hook:
        """Returns the hook that promotes layers. It goes before saving, so a resume is exact."""

        def check(step: int, _: object) -> None:
            is_due = step % guard.CHECK_EVERY == 0 or step == self._recalibrates_at
            if not (self.guarded and is_due and step < loop.last):
                return
            with tqdm.external_write_mode(sys.stderr):
                if step == self._recalibrates_at:
                    self.calibrate(loop)
                else:
                    policy = loop.trainer.model_def.policy
                    promoted = float8_guard.promoted if self._of_float8 else guard.promoted
                    _use(loop, promoted(policy, self._measure(loop), step))
            history.note_policy(loop.trainer)

        return check

    def errors(
        self, loop: Loop, history: History, *, has_validated: bool
    ) -> dict[str, guard.Errors]:
        """Returns the log's `FORMAT_error` by layer: at a guard's checks, or else validations."""
        is_due = loop.step % guard.CHECK_EVERY == 0 if self.guarded else has_validated
        if not is_due:
            return {}
        found = guard.errors_by_format(self._measure(loop), loop.trainer.model_def.formats)
        if not self.guarded:
            for format, errors in found.items():
                first = history.first_errors[format] = errors | history.first_errors.get(format, {})
                guard.warn_of_drift(format, errors, first, self._warned[format], loop.step)
        return {f"{format}_error": errors for format, errors in found.items() if errors}

    def _measure(self, loop: Loop) -> Measured:
        if self._latest[0] != loop.step:
            self._latest = loop.step, self._meter.measure(loop.state, loop.dataset.train, loop.step)
        return self._latest[1]


def _use(loop: Loop, policy: Policy) -> None:
    """Gives the loop the first process's policy, as another processor may have other costs."""
    policy = Policy(policy.preset, processes.broadcast(policy.to_json()["rules"]))
    if policy != loop.trainer.model_def.policy:
        loop.replace_trainer(loop.trainer.with_policy(policy))
