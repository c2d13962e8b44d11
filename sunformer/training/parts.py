"""The parts of a run that a user can replace, from Python or by `module:name` in a config."""

import dataclasses
import inspect
import operator
from collections.abc import Callable, Mapping

import optax
from flax import linen, nnx

from sunformer.config.fields import FROM_PYTHON, Config
from sunformer.config.files import updated
from sunformer.data.arrays import Columns
from sunformer.data.in_memory import Table
from sunformer.errors import UserError
from sunformer.models.block import Block
from sunformer.plugins import load_plugin
from sunformer.precision.policy import Policy
from sunformer.precision.rules import ScalingRule
from sunformer.tasks.objective import LossFunction
from sunformer.training.descriptions import describe_part
from sunformer.training.model_def import Trainable

UserModel = nnx.Module | linen.Module
# The config field that stands for each argument of `sunformer.train`.
FIELDS = {
    "model": "model.module",
    "data": "data.arrays",
    "validation_data": "data.validation_arrays",
    "objective": "train.objective",
    "trainable": "train.trainable",
    "optimizer": "optimizer.name",
}


@dataclasses.dataclass(frozen=True)
class CustomParts:
    """The parts of a run that the user supplies. None leaves a part to the config."""

    model: UserModel | Callable[..., UserModel] | None = None
    block: type[Block] | None = None
    data: Columns | None = None
    validation_data: Columns | None = None
    objective: LossFunction | None = None
    trainable: Trainable | None = None
    optimizer: optax.GradientTransformation | None = None
    policy: Policy | None = None
    # For experiments on the precision.
    rule: ScalingRule | None = None
    markers: bool | None = None
    # Records in memory, by the field whose path they replace: data.path or data.validation_path.
    tables: Mapping[str, Table] = dataclasses.field(default_factory=dict)


def is_from_python(setting: object) -> bool:
    return isinstance(setting, str) and setting.startswith(FROM_PYTHON)


def resolve_parts(config: Config, given: CustomParts) -> tuple[Config, CustomParts]:
    """Records the given parts in the config, loads those that it names, and returns both."""
    if not (given.trainable is None or callable(given.trainable)):
        patterns = [given.trainable] if isinstance(given.trainable, str) else given.trainable
        if not all(isinstance(x, str) for x in patterns):
            raise UserError("a trainable list holds patterns; join NNX filters with nnx.Any")
        config = updated(config, {"train.trainable": ",".join(patterns)})
        given = dataclasses.replace(given, trainable=None)
    if (block := given.block) is not None:
        if not (isinstance(block, type) and issubclass(block, Block)):
            raise UserError(f"block must be a subclass of sunformer.Block, got {block!r}")
        config = updated(config, {"model.block": f"{block.__module__}:{block.__qualname__}"})

    parts = dict(vars(given))
    for name, field in FIELDS.items():
        reference = operator.attrgetter(field)(config)
        if parts[name] is not None:
            config = updated(config, {field: FROM_PYTHON + describe_part(parts[name])})
        elif is_from_python(reference):
            raise UserError(
                f"this run's {name} was given in Python; pass it to sunformer.train again, "
                f"or set {field}"
            )
        elif name == "trainable" and ":" not in (reference or ""):
            parts[name] = reference
        elif name != "optimizer" and reference is not None:  # which has names of its own too
            parts[name] = load_plugin(field, reference)

    if callable(parts["model"]) and not isinstance(parts["model"], UserModel):
        parts["model"] = _made(parts["model"], config.train.seed)
    parts |= {x: parts[x]() for x in ("data", "validation_data") if callable(parts[x])}
    loaded = CustomParts(**parts)
    _refuse_conflicts(config, loaded)
    return config, loaded


def _made(make: Callable[..., UserModel], seed: int) -> object:
    """Calls a model's maker. What takes no `rngs=` is returned, to be refused as a model."""
    try:
        inspect.signature(make).bind(rngs=None)
    except TypeError:
        return make
    return make(rngs=nnx.Rngs(seed))


def _refuse_conflicts(config: Config, parts: CustomParts) -> None:
    if not isinstance(parts.model, UserModel | None):
        raise UserError(
            "the model must be an NNX or a Linen module, or make one when it is called with "
            f"`rngs=`; got {describe_part(parts.model)}. Give a Linen class as an instance"
        )
    if parts.model is not None and (config.model.pretrained or config.model.block):
        raise UserError("a model of your own goes with neither model.pretrained nor a block")
    if parts.data is None and parts.validation_data is not None:
        raise UserError("a dict of arrays as validation_data goes with one as data")
    if parts.data is not None and parts.tables:
        raise UserError("data and validation_data must both be dicts of arrays, or both records")
    if parts.objective is None:
        if parts.data is not None:
            raise UserError(
                "data of your own needs an objective, which says what to learn from its arrays; "
                "give texts as a list of dicts, a DataFrame or an Arrow table"
            )
    elif not callable(parts.objective):
        raise UserError(f"the objective must be a function, got {type(parts.objective).__name__}")
    if ":" in config.task and any(x is not None for x in (parts.model, parts.objective)):
        raise UserError("a task of your own has its own loss, and runs on sunformer's models")
