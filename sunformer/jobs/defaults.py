"""Fine-tuning's defaults, from the job and its data: rates, length, batch and validation."""

import logging
import math
from collections.abc import Callable

import numpy as np

from sunformer.config.fields import FROM_PYTHON, Config, ModelConfig, TrainConfig
from sunformer.data.cache import Tokenized
from sunformer.data.dataset import Dataset
from sunformer.models.architecture import Architecture
from sunformer.models.hub.weights import has_same_outputs
from sunformer.parallel.mesh import resolve_mesh
from sunformer.tasks.registry import training_task
from sunformer.training.boost import Choices
from sunformer.training.efficiency import STEP_PASSES

# Adam's step changes a layer's output in proportion to its width, so narrow models get more.
FINE_TUNING_RATE = 5e-5  # at a width of 768
NEW_HEAD_RATE = 1e-2  # at a width of 384, with 64 classes or more
LEAST_LORA_RATE, MOST_LORA_RATE = 2e-4, 3e-3
LONGEST_RECORD = 1024  # tokens, unless model.seq_len asks for more
EXAMPLES_PER_ROW = 4  # of average length. With fewer, much of a row may stay empty
TOKENS_PER_PASS = 2048  # on a device; a larger batch is run in micro-batches
USUAL_BATCH = 16  # the preset's
LEAST_STEPS = 100  # which a small data set gets by smaller batches
LEAST_INTERVAL = 200  # steps between validations, as each also saves a checkpoint
VALIDATION_SHARE = 0.05  # the most that validations add to the steps' FLOPs
log = logging.getLogger("sunformer")


def fine_tuning_rates(config: Config, a: Architecture, pretrained: Architecture) -> Choices:
    """Chooses the learning rates for fine-tuning `pretrained` into `a`, unless the user set one."""
    optimizer = config.optimizer
    if optimizer.learning_rate is not None or optimizer.name.startswith(FROM_PYTHON):
        return {}
    task_factor = training_task(config, a).rate_factor
    if optimizer.name != "adamw":  # on which the rules were measured
        return {"optimizer.learning_rate": FINE_TUNING_RATE * task_factor}

    has_new_head = bool(a.labels) and not has_same_outputs(a, pretrained)
    rate = FINE_TUNING_RATE
    if a.adapted:  # a short run needs long steps
        most = MOST_LORA_RATE / 3 if a.labels else MOST_LORA_RATE
        rate = _clipped(1e-2 / math.sqrt(config.train.steps), LEAST_LORA_RATE, most)
    elif has_new_head and not a.causal:
        rate = _clipped(rate * 768 / a.width, 2e-5, 2e-4)
    rates = {"optimizer.learning_rate": _clipped(rate * task_factor, 0, math.inf)}
    if a.labels and (has_new_head or a.adapted):
        rates["optimizer.head_learning_rate"] = _head_rate(a, has_new_head)
    return rates


def _head_rate(a: Architecture, is_new: bool) -> float:
    """Returns the rate of the head's last layer. Among many classes, each is seldom seen.

    A decoder's features have outliers, so a high rate would move its logits too far.
    """
    if a.causal or not is_new:
        return FINE_TUNING_RATE
    rate = NEW_HEAD_RATE * min(len(a.labels) / 64, 1) * 384 / a.width
    return _clipped(rate, 2e-4, NEW_HEAD_RATE)


def _clipped(rate: float, least: float, most: float) -> float:
    """Clips a rate, and rounds it to two digits."""
    return float(f"{min(max(rate, least), most):.1e}")


def has_open_length(config: Config) -> bool:
    """Returns whether model.seq_len is left to fit the records, as it is for a pretrained model."""
    is_default = config.model.seq_len == ModelConfig.seq_len
    return bool(config.model.pretrained) and is_default and "model.seq_len" not in config.given


def tokenize_to_fit(
    tokenize: Callable[[int], list[Tokenized]], a: Architecture, batch_size: int
) -> tuple[int, list[Tokenized]]:
    """Chooses model.seq_len, and returns it with what `tokenize(seq_len)` gives.

    It cuts no record within `LONGEST_RECORD`, unless a rare one is longer than a whole batch.
    Every row would have to be as long as that one, and would be mostly padding.
    """
    most = min(a.context or LONGEST_RECORD, LONGEST_RECORD)
    parts = tokenize(most)
    entries = np.concatenate([part.entries for part in parts])
    lengths = np.maximum(entries["source_length"], entries["length"] - entries["source_length"])
    if not len(lengths):  # which is refused later
        return most, parts
    longest = min(lengths.max(), max(batch_size * lengths.mean(), np.quantile(lengths, 0.99)))
    wanted = max(ModelConfig.seq_len, longest, EXAMPLES_PER_ROW * lengths.mean())
    seq_len = min(64 * math.ceil(wanted / 64), most)
    if seq_len < most and seq_len <= entries["length"].max():  # as a resumed run will read it
        parts = tokenize(seq_len)
    log.info("model.seq_len is %d; the longest example had %d tokens", seq_len, lengths.max())
    return seq_len, parts


def has_open_batch(config: Config) -> bool:
    """Returns whether train.batch_size is left to fit the data, as the preset's is."""
    train = config.train
    is_default = train.batch_size == USUAL_BATCH and "train.batch_size" not in config.given
    return bool(config.model.pretrained) and is_default and train.micro_batches == 1


def batch_size(usual: int, epochs: float | None, examples: int) -> int:
    """Returns the usual batch, halved up to twice so that the epochs take enough steps."""
    size = usual
    while epochs and epochs * examples < LEAST_STEPS * size and size > usual // 4:
        size //= 2
    if size != usual:
        log.info("train.batch_size is %d, since there are only %d examples", size, examples)
    return size


def has_open_interval(config: Config) -> bool:
    """Returns whether train.eval_every is left to fit the data, as it is for a pretrained model."""
    is_default = config.train.eval_every == TrainConfig.eval_every
    return bool(config.model.pretrained) and is_default and "train.eval_every" not in config.given


def validation_interval(train: TrainConfig, dataset: Dataset) -> int:
    """Returns train.eval_every: at least an epoch, within limits, and dividing the run evenly."""
    epoch = dataset.train.steps_per_epoch
    usual = min(epoch if train.patience else max(epoch, LEAST_INTERVAL), TrainConfig.eval_every)
    cost = dataset.validation.steps_per_epoch / STEP_PASSES  # of a validation, in steps
    count = max(train.steps // max(usual, cost / VALIDATION_SHARE, 1), 1)
    interval = math.ceil(train.steps / count)
    log.info("train.eval_every is %d, of %d steps", interval, train.steps)
    return interval


def micro_batches(config: Config, rows: int, length: int, recomputes: bool = False) -> int:
    """Returns how many passes a batch of that shape takes, so that long records fit in memory.

    Passes are twice as large if having several `recomputes` each.
    """
    if "train.micro_batches" in config.given or config.train.micro_batches > 1:
        return config.train.micro_batches
    rows_per_pass = max(TOKENS_PER_PASS * (2 if recomputes else 1) // length, 1)
    return math.ceil(rows / (rows_per_pass * _data_parallel_size(config)))


def examples_per_row(config: Config) -> int:
    """Returns how many average examples a packed row should hold, if each pass still gets a row."""
    if not config.model.pretrained:
        return 1
    passes = config.train.micro_batches * _data_parallel_size(config)
    return EXAMPLES_PER_ROW if EXAMPLES_PER_ROW * passes <= config.train.batch_size else 1


def _data_parallel_size(config: Config) -> int:
    return (resolve_mesh(config.mesh).data or 1) * config.mesh.expert
