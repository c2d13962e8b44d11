"""Resolves a config into a run's task, architecture, data set and initial weights."""

import dataclasses
import datetime
import logging
import math
from collections.abc import Callable
from typing import NamedTuple

from sunformer.checkpoints.manager import Checkpoint
from sunformer.checkpoints.model_source import ModelSource
from sunformer.checkpoints.opening import open_model
from sunformer.checkpoints.restoring import model_in_checkpoint, saved_config
from sunformer.checkpoints.tokenizers import read_preprocessor
from sunformer.config.fields import MOST_STEPS, Config, ModelConfig
from sunformer.config.files import updated
from sunformer.data import bpe
from sunformer.data.arrays import Columns, array_dataset
from sunformer.data.batches import Windows
from sunformer.data.cache import Tokenized
from sunformer.data.chat import prints_date
from sunformer.data.dataset import Dataset, packed_dataset
from sunformer.data.encoding import Encoder
from sunformer.data.images import ImageSplit, decode, image_dataset
from sunformer.data.mixture import Mixture
from sunformer.data.packing import Packed
from sunformer.data.preprocessors import Preprocessor
from sunformer.data.records import refuse_fields
from sunformer.data.running_text import read_corpus, stream_dataset
from sunformer.data.sources import Source, open_images, open_source
from sunformer.data.splits import Tables, open_splits, require_class_folders
from sunformer.data.tokenizers import ByteTokenizer
from sunformer.errors import UserError
from sunformer.files import JsonObject
from sunformer.jobs import defaults, mixing, rereading
from sunformer.jobs.adapting import with_adapters
from sunformer.jobs.paths import with_absolute_paths
from sunformer.jobs.pretrained import ROUTING, with_pretrained_shape
from sunformer.jobs.tokenizing import choose_tokenizer, stored_tokenizer
from sunformer.models.adapters import LORA_NAMES, init_lora
from sunformer.models.architecture import Architecture
from sunformer.models.families import family_of, from_scratch
from sunformer.parallel.regions import AnyArray
from sunformer.parallel.route import Route
from sunformer.tasks.base import Task
from sunformer.tasks.choice import choose_task, image_task
from sunformer.tasks.registry import task_named
from sunformer.training.boost import Choices
from sunformer.training.parts import CustomParts
from sunformer.training.state import TrainState
from sunformer.training.trainer import Trainer, make_trainer
from sunformer.trees import by_name

log = logging.getLogger("sunformer")

# The fields that stay the user's with a pretrained model. The routing's default to that model's.
_FREE = ("dropout", "remat", *ROUTING)


class Job(NamedTuple):
    config: Config  # resolved: nothing in it depends on the data or on the working folder
    architecture: Architecture
    dataset: Dataset
    origin: ModelSource | None = None
    parts: CustomParts = CustomParts()
    rereads_data: bool = False  # a resumed run's files give other examples than they first did
    rates: Choices = {}  # noqa: RUF012 - the learning rates, where the config leaves them open

    def trainer(
        self,
        choices: Choices | None = None,
        route: Route | None = None,
        timestamps: bool = False,
    ) -> Trainer:
        split = self.dataset.train
        trainer = make_trainer(
            self.config,
            self.rates | (choices or {}),
            self.parts,
            architecture=self.architecture,
            shape=(split.rows, split.length),
            route=route,
            timestamps=timestamps,
        )
        pieces = trainer.loader.groups * trainer.loader.micro_batches
        if self.parts.data is not None and split.rows % pieces:  # it cannot be told of padding
            raise UserError(
                f"with data of your own, train.batch_size={split.rows} must be a multiple of "
                f"{pieces}: mesh.data times train.micro_batches"
            )
        return trainer


def prepare(
    config: Config,
    saved: Checkpoint | None = None,
    parts: CustomParts | None = None,
) -> Job:
    """Reads and tokenizes a config's data, and settles its task and architecture.

    A run that resumes from `saved` needs nothing more of its pretrained model.
    """
    parts = parts or CustomParts()
    config = rereading.with_saved_level(config, saved) if saved else config
    origin = _origin(config, saved)
    if parts.data is not None:
        job = _from_arrays(config, origin, parts.data, parts.validation_data)
    elif (origin.architecture if origin else family_of(config.model)).reads_images:
        job = _from_images(config, origin, saved, parts.tables)
    else:
        job = _from_files(config, origin, saved, parts.tables)
    if saved and job.architecture.experts:  # before version 4, the default was another
        scale = Architecture.from_json(saved.info["architecture"]).gate_scale
        job = job._replace(architecture=dataclasses.replace(job.architecture, gate_scale=scale))
    if (
        parts.model is not None
        and not parts.objective
        and not isinstance(job.dataset.train, Windows | Mixture)
    ):
        raise UserError("without an objective, a model of your own learns from plain text only")
    train = job.config.train
    if train.epochs is not None:
        steps = math.ceil(train.epochs * job.dataset.train.steps_per_epoch)
        if steps >= MOST_STEPS:
            raise UserError(f"train.epochs={train.epochs} is over 2**31 steps; lower it")
        train = dataclasses.replace(train, steps=steps)
    if defaults.has_open_interval(job.config):
        interval = (
            saved_config(saved).train.eval_every
            if saved
            else defaults.validation_interval(train, job.dataset)
        )
        train = dataclasses.replace(train, eval_every=interval)
    config = with_absolute_paths(dataclasses.replace(job.config, train=train))
    has_labels = parts.model is None and job.architecture.labels
    if config.optimizer.head_learning_rate and not has_labels:
        raise UserError("optimizer.head_learning_rate needs a head with labels; leave it unset")
    rates = Choices()
    if saved:
        rates = rereading.saved_rates(saved, config)
    elif origin:
        rates = defaults.fine_tuning_rates(config, job.architecture, origin.architecture)
    return job._replace(config=config, parts=parts, rates=rates)


def _origin(config: Config, saved: Checkpoint | None) -> ModelSource | None:
    if (name := config.model.pretrained) is None:
        return None
    return model_in_checkpoint(saved, name) if saved else open_model(name)


def _from_arrays(
    config: Config, origin: ModelSource | None, data: Columns, validation_data: Columns | None
) -> Job:
    config, a = sketch_job(config, origin)
    a = dataclasses.replace(a, custom_task=None)  # the objective takes its place
    tokenizer = (origin and origin.tokenizer) or ByteTokenizer()
    sizes = config.train.batch_size, config.model.seq_len
    dataset = array_dataset(data, validation_data, config.data, tokenizer, *sizes)
    return Job(config, a, dataset, origin)


def _from_images(
    config: Config, origin: ModelSource | None, saved: Checkpoint | None, tables: Tables
) -> Job:
    if config.data.mixture or config.data.validation_tokens:
        raise UserError("data.mixture and data.validation_tokens are for text; leave them unset")
    task = image_task(config.task)
    config, a = sketch_job(dataclasses.replace(config, task=task.name), origin)
    own = origin and origin.tokenizer
    preprocessor = own if isinstance(own, Preprocessor) else read_preprocessor(a)
    sources = open_splits(config.data, open_images, is_resumed=saved is not None, tables=tables)
    for source in [] if saved else sources:
        require_class_folders(source)
    parts = [decode(source, preprocessor, task.label) for source in sources]
    a = task.with_head(rereading.with_saved_head(a, saved), parts, config.data.exact_labels)
    targets = [task.targets(part.labels, a) for part in parts]
    config = _with_batch_size(config, saved, len(targets[0]))
    rows = config.train.batch_size
    dataset = image_dataset(sources[0], preprocessor, parts, targets, a.labels, rows)
    job = Job(config, a, _with_class_weights(dataset, config, task, a), origin)
    return job._replace(rereads_data=rereading.is_corrected(saved, config, a, job.dataset, sources))


def _from_files(
    config: Config, origin: ModelSource | None, saved: Checkpoint | None, tables: Tables
) -> Job:
    model = (
        with_pretrained_shape(config, origin.architecture, origin.name) if origin else config.model
    )
    sketch = (
        origin.architecture if origin else from_scratch(dataclasses.replace(model, vocab_size=1))
    )
    if config.data.mixture:
        name, entries = mixing.open_mixture(config, sketch, tables)
        config, splits = updated(config, {"task": name}), [entry.sources for entry in entries]
    else:
        config, sources = _task_and_sources(config, sketch, saved, tables)
        entries, splits = [], [sources]
    task = task_named(config.task)
    sources = [source for each in splits for source in each]
    is_stream = bool(entries) or (task.reads_running_text and sources[0].is_stream)
    if task.reads_running_text and not entries and sources[-1].is_stream != is_stream:
        raise UserError("data.path and data.validation_path must both be plain text, or both not")

    tokenizer = stored_tokenizer(config, saved, sources)
    tokenizer = tokenizer or choose_tokenizer(config, origin, splits, is_stream)
    if (model.vocab_size or tokenizer.size) < tokenizer.size:
        raise UserError(
            f"model.vocab_size={model.vocab_size} is below the tokenizer's {tokenizer.size}; "
            + ("use the model's own tokenizer" if origin else "raise it")
        )
    model = dataclasses.replace(model, vocab_size=model.vocab_size or tokenizer.size)
    a = sketch if origin else from_scratch(model, tokenizer.special_ids.get("pad", 0))
    a = with_adapters(a, model)  # before the tokens, which may take long
    a = dataclasses.replace(a, **{x: getattr(model, x) for x in _FREE})
    date = None
    if prints_date(tokenizer):
        date = rereading.rules_of(saved, config).get("date") or datetime.date.today().isoformat()
    data = config.data
    encoder = Encoder(tokenizer, model.seq_len, data.template, data.completion_only, date)

    if is_stream:
        a = _with_head(task, a, [], config, saved)
        read = _stream_reader(config, a, task, encoder, saved)
        dataset = mixing.mix(entries, data, read) if entries else read(sources)
    else:
        config, a, dataset, seq_len = _records(config, a, task, encoder, sources, origin, saved)
        model = dataclasses.replace(model, seq_len=seq_len)
    dataset = _with_class_weights(dataclasses.replace(dataset, date=date), config, task, a)
    job = Job(dataclasses.replace(config, model=model), a, dataset, origin)
    return job._replace(rereads_data=rereading.is_corrected(saved, config, a, dataset, sources))


def _with_head(
    task: Task, a: Architecture, parts: list[Tokenized], config: Config, saved: Checkpoint | None
) -> Architecture:
    a = task.with_head(rereading.with_saved_head(a, saved), parts, config.data.exact_labels)
    if a.head_activation:
        return a
    # An adapter may have been on the dense layer of another head.
    return dataclasses.replace(a, adapted=tuple(x for x in a.adapted if not x.startswith("head/")))


def _stream_reader(
    config: Config, a: Architecture, task: Task, encoder: Encoder, saved: Checkpoint | None
) -> Callable[[list[Source]], Dataset]:
    """Returns what reads a source, and any for validation, as running text."""
    in_epochs = rereading.rules_of(saved, config)["in_epochs"] and not config.data.mixture
    sizes = config.train.batch_size, encoder.seq_len
    uncut = dataclasses.replace(encoder, seq_len=2**31)  # for a mixture's records

    def tokenize(source: Source) -> Tokenized:
        if source.is_plain:
            refuse_fields(source)
        return task.tokenize(source, uncut)

    def read(sources: list[Source]) -> Dataset:
        parts = [read_corpus(source, tokenize, a.vocab_size) for source in sources]
        return stream_dataset(parts, encoder.tokenizer, *sizes, in_epochs)

    return read


def _records(
    config: Config,
    a: Architecture,
    task: Task,
    encoder: Encoder,
    sources: list[Source],
    origin: ModelSource | None,
    saved: Checkpoint | None,
) -> tuple[Config, Architecture, Dataset, int]:
    """Tokenizes and packs records, which settle the batch, the head and the length."""
    if config.data.validation_tokens:
        raise UserError("data.validation_tokens is for running text; set data.validation_fraction")

    def tokenize(seq_len: int) -> list[Tokenized]:
        return [task.tokenize(x, dataclasses.replace(encoder, seq_len=seq_len)) for x in sources]

    if not defaults.has_open_length(config):
        seq_len = encoder.seq_len
        parts = tokenize(seq_len)
    elif saved:
        seq_len = saved_config(saved).model.seq_len
        parts = tokenize(seq_len)
    else:
        seq_len, parts = defaults.tokenize_to_fit(tokenize, a, config.train.batch_size)
    a = _with_head(task, a, parts, config, saved)
    if not saved:
        a = task.with_new_scale(a, origin.architecture if origin else None, parts[0])

    config = _with_batch_size(config, saved, len(parts[0].entries))
    tokenizer = encoder.tokenizer
    targets = [task.targets(part.labels, a) for part in parts]
    collator = task.collator(a, tokenizer)
    sizes = config.train.batch_size, seq_len
    identity, per_row = (task.name, a.labels), rereading.rules_of(saved, config)["per_row"]
    dataset = packed_dataset(
        sources[0], tokenizer, parts, targets, collator, *sizes, identity, per_row
    )
    if defaults.has_open_length(config) and seq_len > ModelConfig.seq_len:
        pieces = defaults.micro_batches(config, dataset.train.rows, dataset.train.length)
        config = updated(config, {"train.micro_batches": pieces})
    return config, a, dataset, seq_len


def _with_batch_size(config: Config, saved: Checkpoint | None, examples: int) -> Config:
    """Fills in train.batch_size if it is open. A resumed run keeps its own."""
    if not defaults.has_open_batch(config):
        return config
    if saved:
        return updated(config, {"train.batch_size": saved_config(saved).train.batch_size})
    return updated(config, {"train.batch_size": defaults.batch_size(config.train.epochs, examples)})


def _with_class_weights(dataset: Dataset, config: Config, task: Task, a: Architecture) -> Dataset:
    setting = config.train.class_weights
    if not setting:
        return dataset
    train = dataset.train
    if not isinstance(train, Packed | ImageSplit):
        raise UserError("train.class_weights needs classes, and running text has none")
    weights = task.class_weights(setting, a, train.labels)
    return dataclasses.replace(dataset, train=dataclasses.replace(train, class_weights=weights))


def _task_and_sources(
    config: Config, sketch: Architecture, saved: Checkpoint | None, tables: Tables
) -> tuple[Config, list[Source]]:
    """Opens the training and any validation data. The config gains its task and its labels."""
    if saved:
        config = rereading.as_it_began(config, saved)
    sources = open_splits(config.data, open_source, is_resumed=saved is not None, tables=tables)
    if not saved or config.task == "auto" or config.task != saved_config(saved).task:
        task, first = choose_task(config.task, sketch, sources[0])
    else:
        task, first = task_named(config.task), sources[0]
    columns: JsonObject = {
        "label_column": first.config.label_column,
        "text_column": first.config.text_column or task.text_column,
    }
    config = updated(config, {"task": task.name} | {f"data.{k}": x for k, x in columns.items()})

    first = dataclasses.replace(first, config=dataclasses.replace(first.config, **columns))
    names_classes = task.reads_class_names and not rereading.has_numbered_classes(saved, first)
    return config, [
        dataclasses.replace(
            source,
            config=dataclasses.replace(source.config, **columns),
            names_classes=names_classes,
        )
        for source in sources
    ]


def sketch_job(config: Config, origin: ModelSource | None = None) -> tuple[Config, Architecture]:
    """Resolves the model alone, without a classifier's head. Only char and bpe read the data."""
    model = config.model
    if model.pretrained:
        origin = origin or open_model(model.pretrained)
        model = with_pretrained_shape(config, origin.architecture, origin.name)
        a = dataclasses.replace(origin.architecture, **{x: getattr(model, x) for x in _FREE})
        return dataclasses.replace(config, model=model), with_adapters(a, model)
    if family_of(model).reads_images:
        model = dataclasses.replace(model, vocab_size=1)  # the class token
        model = dataclasses.replace(model, seq_len=from_scratch(model).context or 0)
    if model.vocab_size is None:
        sketch = from_scratch(dataclasses.replace(model, vocab_size=1))
        is_stream, splits = sketch.is_causal_lm, []
        if config.data.tokenizer == "char" or config.data.tokenizer.startswith(bpe.PREFIX):
            if config.data.mixture:
                splits = [entry.sources for entry in mixing.open_mixture(config, sketch)[1]]
            else:
                splits = [open_splits(config.data, open_source)]
        tokenizer = choose_tokenizer(config, None, splits, is_stream)
        model = dataclasses.replace(model, vocab_size=tokenizer.size)
    return dataclasses.replace(config, model=model), from_scratch(model)


def initial_weights(job: Job, trainer: Trainer) -> dict[str, AnyArray]:
    """Reads the initial weights that the pretrained model has, and logs those that it lacks."""
    if job.origin is None:
        return {}
    weights = dict(job.origin.read_for(job.architecture))
    fresh = [name for name in by_name(trainer.model_def.shapes) if name not in weights]
    if fresh := [name for name in fresh if not name.endswith(LORA_NAMES)]:
        log.info(
            "The head starts fresh, since %s has none for this task: %s",
            job.origin.name,
            ", ".join(fresh),
        )
    return weights


def initial_state(
    job: Job, trainer: Trainer, weights: dict[str, AnyArray] | None = None
) -> TrainState:
    """Builds the initial state. It empties `weights`, which default to `initial_weights`."""
    weights = initial_weights(job, trainer) if weights is None else weights
    fresh = init_lora(trainer.model_def.shapes, trainer.config.train.seed) if job.origin else {}
    weights |= {name: x for name, x in fresh.items() if name not in weights}
    return trainer.init(weights, use_up=True)
