"""The settings of a run, and the values that make sense for them."""

import dataclasses
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from sunformer.data.sources import DataConfig
from sunformer.data.templates import check_template
from sunformer.errors import UserError
from sunformer.models.architecture import ModelConfig, Task
from sunformer.models.families import family_of, from_scratch
from sunformer.ops.backends import KernelConfig
from sunformer.parallel.mesh import MeshConfig

# The fields of the model that a pretrained one decides.
SHAPE = ("family", "layers", "width", "heads", "kv_heads", "feed_forward", "vocab_size")
MOST_STEPS = 2**31  # the optimizer counts them in int32
FROM_PYTHON = "from Python: "  # begins a field whose part was an argument of `sunformer.train`
# The optimizer's fields that only our own update rules read, and those of the schedule.
RULE_FIELDS = ("beta1", "beta2", "weight_decay")
SCHEDULE_FIELDS = ("learning_rate", "schedule", "warmup_steps", "decay_fraction", "final_fraction")
_UNUSED_BETAS = {"sgd": ("beta2",), "adafactor": ("beta1", "beta2")}
# "auto" is float32, unless the links are slow and the boost level is O2 or O3.
Transport = Literal["auto", "float32", "bfloat16", "int8"]


@dataclasses.dataclass
class TrainConfig:
    steps: int = 1000
    epochs: float | None = None  # if set, decides the steps
    batch_size: int = 12  # windows of text, or records on average
    micro_batches: int = 1  # pieces of the batch whose gradients are accumulated
    seed: int = 0
    log_every: int = 10
    eval_every: int = 500  # 0: only at the end
    sample_tokens: int = 200
    objective: str | None = None  # your own, as module:name
    trainable: str | None = None  # patterns with commas between, or module:name; default: all
    frozen: str | None = None  # patterns with commas between, of what is not trained
    class_weights: str | None = None  # balanced, or LABEL=WEIGHT with commas between
    best_metric: str = "loss"  # of validation, which chooses the best checkpoint
    patience: int | None = None  # stops after so many evaluations without a better one


@dataclasses.dataclass
class OptimizerConfig:
    name: str = "adamw"  # or lion, sgd, adafactor, muon, or your own as module:name
    learning_rate: float = 1e-3
    schedule: Literal["cosine", "linear", "constant", "wsd"] = "cosine"  # after the warm-up
    decay_fraction: float = 0.2  # of the steps, over which wsd (warm-up, stable, decay) decays
    final_fraction: float = 0.1  # of the rate, at the last step
    warmup_steps: int | None = None  # default: a tenth of the run, and at most 100
    beta1: float = 0.9
    beta2: float = 0.99
    weight_decay: float = 0.1
    max_grad_norm: float = 1.0  # 0: no clipping
    collective: str = "auto"  # or ring, xla, replicated, or your own as module:name
    both_directions: bool = False  # of the ring
    bucket_bytes: int | None = None
    transport: Transport = "auto"  # of gradients between devices
    weight_transport: Transport = "auto"  # of the updates on their way back
    overlap: bool | None = None  # sends while it computes; by default, where the links are slow
    offload: bool = False  # master weights and state wait in the host's memory


@dataclasses.dataclass
class PrecisionConfig:
    policy: str = "auto"  # a preset or a file; "auto" follows the boost level
    loss_scale: Literal["auto", "none", "global", "layer"] = "auto"
    rule: str | None = None  # your own scaling rule, as module:name
    tf32: bool = True  # an accelerator may round the operands of float32 products
    frozen: Literal["float32", "bfloat16", "int8"] = "float32"  # how frozen weights are held


@dataclasses.dataclass
class CheckpointConfig:
    every: int = 500  # 0: only with evaluations
    keep: int = 2  # the newest; the best is kept too


@dataclasses.dataclass
class Config:
    boost: Literal["O0", "O1", "O2", "O3"] = "O1"
    data: DataConfig = dataclasses.field(default_factory=DataConfig)
    model: ModelConfig = dataclasses.field(default_factory=ModelConfig)
    train: TrainConfig = dataclasses.field(default_factory=TrainConfig)
    optimizer: OptimizerConfig = dataclasses.field(default_factory=OptimizerConfig)
    precision: PrecisionConfig = dataclasses.field(default_factory=PrecisionConfig)
    mesh: MeshConfig = dataclasses.field(default_factory=MeshConfig)
    kernels: KernelConfig = dataclasses.field(default_factory=KernelConfig)
    checkpoint: CheckpointConfig = dataclasses.field(default_factory=CheckpointConfig)
    task: Literal["auto", Task] = "auto"
    # The dotted names that the user set, as against a default, a preset or a stored run. It is no
    # setting, so as an InitVar it is neither compared nor stored. `dataclasses.replace` keeps it.
    if TYPE_CHECKING:  # mypy lets no InitVar be an attribute
        given: frozenset[str] = frozenset()
    else:
        given: dataclasses.InitVar[frozenset[str]] = frozenset()

        def __post_init__(self, given: frozenset[str]) -> None:
            self.given = given


class Options(NamedTuple):
    """Flags of one attempt at a run. They change no result, and are not stored."""

    profile: bool = False
    probe: bool = True
    timestamps: bool | None = None  # by default, where they are native
    order: Sequence[int] | None = None  # of the ranks on the mesh, in place of the planned one


_RANGES: dict[str, tuple[Callable[[float], bool], str]] = {
    "positive": (
        lambda x: 0 < x < math.inf,
        "model.layers model.width model.heads model.kv_heads model.seq_len model.vocab_size "
        "train.batch_size train.micro_batches train.log_every "
        "optimizer.learning_rate optimizer.bucket_bytes mesh.data mesh.chips checkpoint.keep "
        "kernels.query_tile kernels.key_tile kernels.product_rows kernels.product_depth "
        "kernels.loss_chunk model.feed_forward model.experts model.gate_scale "
        "mesh.tensor mesh.sequence mesh.expert model.lora_rank model.lora_alpha train.patience "
        "model.image_size model.patch_size model.channels",
    ),
    "positive and below 2**31": (lambda x: 0 < x < MOST_STEPS, "train.steps train.epochs"),
    "0 or more": (
        lambda x: 0 <= x < math.inf,
        "train.eval_every train.sample_tokens optimizer.warmup_steps optimizer.weight_decay "
        "optimizer.max_grad_norm checkpoint.every model.balance_weight model.z_weight",
    ),
    "at least 0 and below 1": (
        lambda x: 0 <= x < 1,
        "model.dropout model.lora_dropout optimizer.beta1 optimizer.beta2",
    ),
    "above 0 and below 1": (lambda x: 0 < x < 1, "data.validation_fraction"),
    "from 0 to 1": (lambda x: 0 <= x <= 1, "optimizer.final_fraction optimizer.decay_fraction"),
    "from 0 to 2**32 - 1": (lambda x: 0 <= x < 2**32, "train.seed data.seed"),
}


def check(config: Config) -> None:
    """Refuses values that no run could use, and given ones that this run would ignore."""
    for wanted, (holds, fields) in _RANGES.items():
        for field in fields.split():
            value = operator.attrgetter(field)(config)
            if value is not None and not holds(value):
                raise UserError(f"{field} must be {wanted}, got {value}")

    model, train = config.model, config.train
    family_of(model)
    check_template(config.data.template, "data.template")
    if model.width % model.heads and not model.pretrained:
        raise UserError(f"model.heads={model.heads} must divide model.width={model.width}")
    if model.kv_heads and model.heads % model.kv_heads:
        raise UserError(f"model.kv_heads={model.kv_heads} must divide model.heads={model.heads}")
    if model.experts_per_token not in (
        allowed := (1, 2)[: model.experts or 1 + bool(model.pretrained)]
    ):
        raise UserError(
            f"model.experts_per_token={model.experts_per_token} must be "
            f"{' or '.join(map(str, allowed))}, with model.experts={model.experts}"
        )
    if not model.pretrained and (model.lora_rank or config.precision.frozen != "float32"):
        field = "model.lora_rank" if model.lora_rank else "precision.frozen"
        raise UserError(f"{field} is for fine-tuning; set model.pretrained too")
    if train.patience and not train.eval_every:
        raise UserError("train.patience counts evaluations; set train.eval_every above 0")
    if train.epochs is None:  # otherwise the steps are known only with the data
        warmup_steps(config)
    if train.micro_batches > train.batch_size:
        raise UserError(
            f"train.micro_batches={train.micro_batches} must be at most "
            f"train.batch_size={train.batch_size}"
        )
    refuse_ignored(config)
    if not model.pretrained and not model.module:
        _refuse_what_the_family_decides(config)


def refuse_two_lengths(values: Mapping[str, object]) -> None:
    """Refuses one file or command line that gives both the steps and the epochs."""
    if values.get("train.steps") is not None and values.get("train.epochs") is not None:
        raise UserError("train.steps and train.epochs each decide the run's length; set only one")


def refuse_ignored(config: Config) -> None:
    """Refuses a given value that another setting leaves without effect."""
    defaults = Config()
    for field, cause in _ignored_fields(config):
        get = operator.attrgetter(field)
        if field in config.given and get(config) != get(defaults):
            raise UserError(f"{field}={get(config)} has no effect {cause}; leave it unset")


def _ignored_fields(config: Config) -> Iterator[tuple[str, str]]:
    """Yields each field that this run does not read, with the cause."""
    optimizer = config.optimizer
    if optimizer.name.startswith(FROM_PYTHON):
        for name in (*RULE_FIELDS, *SCHEDULE_FIELDS):
            yield f"optimizer.{name}", "on an optimizer that is given in Python"
    unused = RULE_FIELDS if ":" in optimizer.name else _UNUSED_BETAS.get(optimizer.name, ())
    for name in unused:
        yield f"optimizer.{name}", f"with optimizer.name={optimizer.name}"
    if optimizer.schedule != "wsd":
        yield "optimizer.decay_fraction", "without optimizer.schedule=wsd"
    if optimizer.schedule == "constant":
        yield "optimizer.final_fraction", "with optimizer.schedule=constant"
    if optimizer.collective not in ("auto", "ring"):
        yield "optimizer.both_directions", f"with optimizer.collective={optimizer.collective}"
    if config.precision.loss_scale == "none":
        yield "precision.rule", "with precision.loss_scale=none"
    if not config.model.experts and not config.model.pretrained:
        for name in ("gate_scale", "balance_weight", "z_weight"):
            yield f"model.{name}", "without model.experts"


def _refuse_what_the_family_decides(config: Config) -> None:
    """Refuses a given value that a new model of the family would not have."""
    a = from_scratch(dataclasses.replace(config.model, vocab_size=1))
    decided: dict[str, object] = {"bias": a.mlp_bias, "post_norm": a.norm == "post"}
    if family_of(config.model).reads_images:
        decided |= {"seq_len": a.context, "vocab_size": a.vocab_size}
    for name, value in decided.items():
        asked = getattr(config.model, name)
        if f"model.{name}" in config.given and asked not in (None, value):
            raise UserError(
                f"model.{name}={asked}, but this {a.family} has {value}; leave it unset"
            )


def warmup_steps(config: Config) -> int:
    """Returns the warm-up's length: the one that is set, or a tenth of the run up to 100 steps."""
    asked = config.optimizer.warmup_steps
    steps = config.train.steps
    if asked is None:
        return min(steps // 10, 100)
    if asked >= steps:
        raise UserError(
            f"optimizer.warmup_steps={asked} must be below the run's {steps} steps; "
            "lower it, or leave it unset for a tenth of the run"
        )
    return asked


def check_mesh_settings(config: Config, mesh: MeshConfig) -> None:
    """Refuses what does not go with a mesh, once the boost level has filled in its choices."""
    attention = config.kernels.for_attention()
    if mesh.sequence > 1 and attention["fusion"] == "none":
        raise UserError(
            "mesh.sequence needs our fused attention; set kernels.attention_fusion=fine"
        )
    if mesh.fsdp and mesh.data != 1 and config.optimizer.collective == "replicated":
        raise UserError("mesh.fsdp needs a sharded optimizer; set optimizer.collective=ring or xla")
    if config.precision.frozen == "int8" and (mesh.per_replica > 1 or mesh.fsdp):
        raise UserError("precision.frozen=int8 goes with mesh.data alone; use bfloat16")
    if config.optimizer.overlap and (reason := overlap_refusal(config, mesh)):
        raise UserError(f"optimizer.overlap cannot go with {reason}; leave one of them unset")


def overlap_refusal(config: Config, mesh: MeshConfig) -> str | None:
    """The setting that rules out sending while computing."""
    settings = {
        "mesh.tensor, mesh.sequence or mesh.expert": mesh.per_replica > 1,
        "mesh.fsdp": mesh.fsdp,
        "optimizer.offload": config.optimizer.offload,
        "optimizer.collective=replicated": config.optimizer.collective == "replicated",
    }
    return next((name for name, is_set in settings.items() if is_set), None)
