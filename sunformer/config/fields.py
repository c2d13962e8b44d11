"""The settings of a run, and the values that make sense for them."""

import dataclasses
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from sunformer.errors import UserError

# The fields of the model that a pretrained one decides.
SHAPE = ("family", "layers", "width", "heads", "kv_heads", "feed_forward", "vocab_size")
# The options of the block, each of which replaces the family's own choice.
BLOCK_OPTIONS = (
    *("activation", "gated", "rms_norm", "norm_gain", "qk_norm", "embedding_norm"),
    *("positions", "rope_base", "window", "tied_head", "softcap", "zero_init"),
)
MOST_STEPS = 2**31  # the optimizer counts them in int32
FROM_PYTHON = "from Python: "  # begins a field whose part was an argument of `sunformer.train`
# The optimizer's fields that only our own update rules read, and those of the schedule.
RULE_FIELDS = ("beta1", "beta2", "weight_decay", "weight_decays")
SCHEDULE_FIELDS = (
    *("learning_rate", "head_learning_rate", "schedule"),
    *("warmup_steps", "decay_fraction", "final_fraction"),
)
FROM_SCRATCH_RATE = 1e-3
_UNUSED_BETAS = {"sgd": ("beta2",), "adafactor": ("beta1", "beta2")}
# "auto" is float32, unless the links are slow and the boost level is O2 or O3.
Transport = Literal["auto", "float32", "bfloat16", "int8"]
FileFormat = Literal["auto", "text", "jsonl", "json", "csv", "tsv", "parquet", "conll", "tokens"]
POLICY_PRESETS = ("float32", "bfloat16", "float16", "pure_float16", "float8", "int8")


@dataclasses.dataclass
class DataConfig:
    path: str = "corpus:stdlib"
    validation_path: str | None = None  # default: part of the data is held out
    validation_fraction: float = 0.1
    tokenizer: str = "byte"  # or char, bpe:SIZE, a hub name or a folder; or a pretrained model's
    format: FileFormat = "auto"  # by the suffix
    text_column: str | None = None
    label_column: str | None = None
    target_column: str | None = None  # a prompt's completion, or a translation
    target_path: str | None = None  # the targets of `path`, line by line
    validation_target_path: str | None = None
    template: str = "{text}"  # what is made of each record: {text}, or any {column}
    completion_only: bool = True  # no loss on a prompt, or on a chat's other turns
    seed: int = 0  # of the split and the packing
    arrays: str | None = None  # module:name of arrays of your own, in place of `path`
    validation_arrays: str | None = None
    pair_column: str | None = None  # a second text, which a head with labels reads with the first
    ignore_columns: str | None = None  # with commas between: those that are not the target
    label_names: str | None = None  # with commas between: what the labels 0, 1, ... stand for
    exact_labels: bool = False  # each spelling is a class, and so is N/A
    mixture: str | None = None  # PATH=WEIGHT with commas between, in place of `path`
    validation_tokens: int | None = None  # the most of running text to validate on, for each source
    query_prompt: str | None = None  # for embeddings: before each first text; default: the model's
    document_prompt: str | None = None  # before the other texts


@dataclasses.dataclass
class ModelConfig:
    layers: int = 4
    width: int = 128
    heads: int = 4
    kv_heads: int | None = None  # fewer than the heads is GQA; default: heads
    seq_len: int = 128  # for a pretrained model's records, the default grows to fit them
    vocab_size: int | None = None  # default: the tokenizer's
    bias: bool = False
    dropout: float = 0.0
    post_norm: bool = False  # normalise the stream after each branch, and not the branch's input
    remat: bool = False  # gradient checkpointing: the backward pass recomputes each block
    feed_forward: int | None = None  # default: 4 times the width
    family: str = "gpt2"
    pretrained: str | None = None  # a hub name, a folder or a workdir, which decides the shape
    experts: int | None = None  # MoE, in place of each block's one feed-forward layer
    experts_per_token: int = 1
    # Times a chosen expert's probability is its weight. Default: experts / experts_per_token
    gate_scale: float | None = None
    balance_weight: float = 0.05
    z_weight: float = 1e-3
    lora_rank: int | None = None  # trains LoRA adapters of this rank, and freezes the rest
    lora_alpha: float | None = None  # an adapter is scaled by this over the rank; default: the rank
    lora_dropout: float = 0.0  # of an adapter's input
    lora_targets: str | None = None  # patterns with commas between; default: every block's matmuls
    block: str | None = None  # module:name of a subclass of sunformer.Block
    module: str | None = None  # module:name of an NNX model of your own, in place of all this
    image_size: int | None = None  # the side of an image in pixels; default: 224
    patch_size: int | None = None  # default: 16
    channels: int | None = None  # 1 for grey; default: 3
    # By default, each of these is as in the family.
    activation: Literal["auto", "gelu", "gelu_tanh", "silu", "relu", "relu2"] = "auto"
    gated: bool | None = None  # a gated MLP: SwiGLU or GeGLU, by the activation
    rms_norm: bool | None = None  # RMSNorm in place of LayerNorm
    norm_gain: bool | None = None  # whether a norm learns a gain
    qk_norm: bool | None = None  # a norm of each head's query and key
    embedding_norm: bool | None = None
    positions: Literal["auto", "learned", "rotary", "alibi"] = "auto"
    rope_base: float | None = None  # RoPE's theta. Setting it turns RoPE on
    window: int | None = None  # sliding window: a query sees keys less than this far away
    tied_head: bool | None = None  # whether the logits come from the token embedding
    softcap: float | None = None  # logits are softcap * tanh(logits / softcap); 0: none
    zero_init: bool | None = None  # each branch's last layer, and an untied head, start at 0


@dataclasses.dataclass
class TrainConfig:
    steps: int = 1000
    epochs: float | None = None  # if set, decides the steps
    batch_size: int = 12  # windows of text, or records on average
    micro_batches: int = 1  # gradient accumulation: the pieces that a batch is run in
    seed: int = 0
    log_every: int = 10
    eval_every: int = 500  # 0: only at the end
    sample_tokens: int = 200
    objective: str | None = None  # your own, as module:name
    trainable: str | None = None  # patterns with commas between, or module:name; default: all
    frozen: str | None = None  # patterns with commas between, of what is not trained
    class_weights: str | None = None  # balanced, or LABEL=WEIGHT with commas between
    best_metric: str = "loss"  # of validation, which chooses the best checkpoint
    patience: int | None = None  # early stopping, after so many evaluations with no better one
    teacher: str | None = None  # distillation: a hub name, a folder or a workdir to learn from
    distill_weight: float = 0.5  # the teacher's share of the loss; the rest is the task's own
    distill_temperature: float = 2.0  # which divides both models' logits
    dpo_beta: float = 0.1  # how strongly DPO holds the model to its reference
    dpo_reference: str | None = None  # a model's name; default: the one that the run starts from


@dataclasses.dataclass
class OptimizerConfig:
    name: str = "adamw"  # or lion, sgd, adafactor, muon, or your own as module:name
    learning_rate: float | None = None  # default: 1e-3, or by the kind of fine-tuning
    head_learning_rate: float | None = None  # of the last layer of a head with labels
    schedule: Literal["cosine", "linear", "constant", "wsd"] = "cosine"  # after the warm-up
    decay_fraction: float = 0.2  # of the steps, over which wsd (warm-up, stable, decay) decays
    final_fraction: float = 0.1  # of the rate, at the last step
    warmup_steps: int | None = None  # default: a tenth of the run, and at most 100
    beta1: float = 0.9
    beta2: float = 0.99
    weight_decay: float = 0.1
    max_grad_norm: float = 1.0  # gradient clipping by the global norm; 0: none
    collective: str = "auto"  # or ring, xla, replicated, or your own as module:name
    both_directions: bool = False  # of the ring
    bucket_bytes: int | None = None
    transport: Transport = "auto"  # of gradients between devices
    weight_transport: Transport = "auto"  # of the updates on their way back
    overlap: bool | None = None  # sends while it computes; by default, where the links are slow
    offload: bool = False  # CPU offload of the master weights and the optimizer's state
    # PATTERN=NUMBER with commas between, for groups of parameters. Later patterns win.
    rate_multipliers: str | None = None
    weight_decays: str | None = None  # in place of `weight_decay`
    ema_decay: float | None = None  # of an average of the weights, then the run's model; 0: none
    local_steps: int | None = None  # DiLoCo: each group's steps between two exchanges; 0: none
    outer_learning_rate: float = 0.8  # of the Nesterov step on the groups' mean change
    outer_momentum: float = 0.6
    fragments: int = 8  # the parts in which the weights are exchanged, one behind another
    # PATTERN=BITS with commas between. Default: 4 for hidden matrices, and 8 for the others.
    outer_bits: str | None = None


@dataclasses.dataclass
class PrecisionConfig:
    policy: str = "auto"  # a preset or a file; "auto" follows the boost level
    loss_scale: Literal["auto", "none", "global", "layer"] = "auto"
    rule: str | None = None  # your own scaling rule, as module:name
    tf32: bool = True  # an accelerator may round the operands of float32 matmuls
    frozen: Literal["float32", "bfloat16", "int8"] = "float32"  # how frozen weights are stored
    teacher: Literal["float32", "bfloat16", "int8"] = "bfloat16"  # and how train.teacher's are


@dataclasses.dataclass(frozen=True)
class MeshConfig:
    data: int | None = None  # default: what the others leave of the accelerators or processes
    chips: int = 1  # above 1, collectives run inside each chip and then between chips
    tensor: int = 1
    sequence: int = 1
    expert: int = 1
    fsdp: bool = False  # the data axis shards the weights too, as in ZeRO-3

    @property
    def per_replica(self) -> int:
        return self.tensor * self.sequence * self.expert

    @property
    def devices(self) -> int:
        """Returns the least number of devices that the mesh needs."""
        return (self.data or 1) * self.per_replica


@dataclasses.dataclass(frozen=True)
class KernelConfig:
    """How a model's ops run. Every choice among ours gives the same result to rounding."""

    backend: str = "auto"  # or xla, native, your own or module:name; for each op that it has
    attention_backend: str = "auto"  # the same, or cuda or cudnn
    attention_fusion: Literal["auto", "none", "coarse", "fine"] = "auto"
    query_tile: int | None = None
    key_tile: int | None = None
    product_backend: str = "auto"  # of linear layers and the loss
    product_rows: int | None = None
    product_depth: int | None = None
    loss_chunk: int | None = None  # tokens whose logits exist at once
    # The passes in which q, k and v get a matmul each, in bfloat16. "auto" is "forward" on a GPU.
    split_qkv: Literal["auto", "none", "forward", "both"] = "auto"


@dataclasses.dataclass
class CheckpointConfig:
    every: int = 500  # 0: only with evaluations
    keep: int = 2  # the newest; the best is kept too


@dataclasses.dataclass
class Config:
    boost: Literal["O0", "O1", "O2", "O3"] = "O2"
    data: DataConfig = dataclasses.field(default_factory=DataConfig)
    model: ModelConfig = dataclasses.field(default_factory=ModelConfig)
    train: TrainConfig = dataclasses.field(default_factory=TrainConfig)
    optimizer: OptimizerConfig = dataclasses.field(default_factory=OptimizerConfig)
    precision: PrecisionConfig = dataclasses.field(default_factory=PrecisionConfig)
    mesh: MeshConfig = dataclasses.field(default_factory=MeshConfig)
    kernels: KernelConfig = dataclasses.field(default_factory=KernelConfig)
    checkpoint: CheckpointConfig = dataclasses.field(default_factory=CheckpointConfig)
    task: str = "auto"  # or a task's name, or your own as module:name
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


def refuse_two_lengths(values: Mapping[str, object]) -> None:
    """Refuses one file or command line that gives both the steps and the epochs."""
    if values.get("train.steps") is not None and values.get("train.epochs") is not None:
        raise UserError("train.steps and train.epochs each decide the run's length; set only one")


def refuse_ignored(config: Config) -> None:
    """Refuses a given value that another setting leaves without effect."""
    defaults = Config()
    for field, cause in ignored_fields(config):
        get = operator.attrgetter(field)
        if field in config.given and get(config) != get(defaults):
            raise UserError(f"{field}={get(config)} has no effect {cause}; leave it unset")


def ignored_fields(config: Config) -> Iterator[tuple[str, str]]:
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
    if not optimizer.local_steps:
        for name in ("outer_learning_rate", "outer_momentum", "fragments", "outer_bits"):
            yield f"optimizer.{name}", "without optimizer.local_steps"
    if not config.train.teacher:
        for name in ("train.distill_weight", "train.distill_temperature", "precision.teacher"):
            yield name, "without train.teacher"
    if config.precision.loss_scale == "none":
        yield "precision.rule", "with precision.loss_scale=none"
    if config.data.mixture:
        yield "data.target_path", "beside data.mixture"
    if config.data.mixture and config.data.path:
        yield "data.path", "beside data.mixture"
    if config.data.arrays:
        yield "data.mixture", "beside data of your own"
    if not config.model.experts and not config.model.pretrained:
        for name in ("gate_scale", "balance_weight", "z_weight"):
            yield f"model.{name}", "without model.experts"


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
    if mesh.sequence > 1 and config.kernels.attention_fusion == "none":
        raise UserError(
            "mesh.sequence needs our fused attention; set kernels.attention_fusion=fine"
        )
    if mesh.fsdp and mesh.data != 1 and config.optimizer.collective == "replicated":
        raise UserError("mesh.fsdp needs a sharded optimizer; set optimizer.collective=ring or xla")
    for name in ("frozen", "teacher"):
        if getattr(config.precision, name) == "int8" and (mesh.per_replica > 1 or mesh.fsdp):
            raise UserError(f"precision.{name}=int8 goes with mesh.data alone; use bfloat16")
    if config.optimizer.overlap and (reason := overlap_refusal(config, mesh)):
        raise UserError(f"optimizer.overlap cannot go with {reason}; leave one of them unset")
    if config.optimizer.local_steps:
        _check_local_steps(config, mesh)


def _check_local_steps(config: Config, mesh: MeshConfig) -> None:
    optimizer = config.optimizer
    others = {
        "mesh.fsdp": mesh.fsdp,
        "optimizer.offload": optimizer.offload,
        "optimizer.ema_decay": optimizer.ema_decay,
    }
    for name in filter(others.get, others):
        raise UserError(f"optimizer.local_steps cannot go with {name}; leave one of them unset")
    if config.train.patience and config.train.eval_every < (optimizer.local_steps or 0):
        raise UserError(
            "train.patience would count evaluations of weights that no exchange has changed; "
            f"raise train.eval_every to optimizer.local_steps={optimizer.local_steps}"
        )
    for name in ("transport", "weight_transport"):
        is_given = f"optimizer.{name}" in config.given and getattr(optimizer, name) != "auto"
        if is_given and mesh.data == mesh.chips != 1:
            raise UserError(
                f"optimizer.{name} is for the ring inside a group, and these have one device "
                "each; optimizer.outer_bits says what local steps send"
            )


def overlap_refusal(config: Config, mesh: MeshConfig) -> str | None:
    """Returns the setting that rules out overlapping communication with compute, if any."""
    settings = {
        "mesh.tensor, mesh.sequence or mesh.expert": mesh.per_replica > 1,
        "mesh.fsdp": mesh.fsdp,
        "optimizer.offload": config.optimizer.offload,
        "optimizer.collective=replicated": config.optimizer.collective == "replicated",
        "optimizer.local_steps": config.optimizer.local_steps,
    }
    return next((name for name, is_set in settings.items() if is_set), None)
