"""From a config to what a run needs: its task, its architecture, its data and its first weights."""

import dataclasses
import datetime
import logging
import math
from pathlib import Path
from typing import NamedTuple, cast

from sunformer.checkpoints.manager import Checkpoint
from sunformer.checkpoints.model_source import ModelSource
from sunformer.checkpoints.opening import open_model
from sunformer.checkpoints.restoring import model_in_checkpoint, saved_config
from sunformer.checkpoints.tokenizers import named_tokenizer, read_preprocessor
from sunformer.config.fields import MOST_STEPS, Config
from sunformer.config.files import updated
from sunformer.data import corpora
from sunformer.data.arrays import Columns, array_dataset
from sunformer.data.batches import Windows
from sunformer.data.cache import tokenize
from sunformer.data.chat import prints_date
from sunformer.data.dataset import Dataset, packed_dataset, stream_dataset
from sunformer.data.encoding import Encoder
from sunformer.data.images import decode, image_dataset
from sunformer.data.packing import framing_of
from sunformer.data.preprocessors import Preprocessor
from sunformer.data.records import all_text, refuse_fields
from sunformer.data.sources import Source, open_images, open_source
from sunformer.data.splits import open_splits, require_class_folders
from sunformer.data.targets import ONE_OUTPUT
from sunformer.data.tokenizers import ByteTokenizer, Tokenizer, tokenizer_from_json
from sunformer.errors import UserError
from sunformer.jobs import rereading
from sunformer.jobs.adapting import with_adapters
from sunformer.jobs.heads import with_head, with_score_scale
from sunformer.jobs.pretrained import ROUTING, with_pretrained_shape
from sunformer.jobs.tasks import choose_task
from sunformer.models.adapters import LORA_NAMES, init_lora
from sunformer.models.architecture import Architecture, Task
from sunformer.models.families import family_of, from_scratch
from sunformer.models.hub.weights import Weights
from sunformer.parallel.route import Route
from sunformer.training.boost import Choices
from sunformer.training.parts import CustomParts
from sunformer.training.state import TrainState
from sunformer.training.trainer import Trainer, make_trainer
from sunformer.trees import by_name

log = logging.getLogger("sunformer")

# The fields that stay the user's with a pretrained model. The routing's default to that model's.
_FREE = ("dropout", "remat", *ROUTING)
_MOST_OWN_TOKENS = 1024  # a larger vocabulary is not one of bytes or characters


class Job(NamedTuple):
    config: Config  # resolved: nothing in it depends on the data or on the working folder
    architecture: Architecture
    dataset: Dataset
    origin: ModelSource | None = None
    parts: CustomParts = CustomParts()
    rereads_data: bool = False  # a resumed run's files give other examples than they first did

    def trainer(
        self,
        choices: Choices | None = None,
        route: Route | None = None,
        timestamps: bool = False,
    ) -> Trainer:
        split = self.dataset.train
        trainer = make_trainer(
            self.config,
            choices,
            self.parts,
            architecture=self.architecture,
            shape=(split.rows, split.length),
            route=route,
            timestamps=timestamps,
        )
        pieces = trainer.feed.groups * trainer.feed.micro_batches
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
    """A run that resumes from `saved` needs nothing more of its pretrained model."""
    parts = parts or CustomParts()
    origin = _origin(config, saved)
    if parts.data is not None:
        job = _from_arrays(config, origin, parts.data, parts.validation_data)
    elif (origin.architecture if origin else family_of(config.model)).reads_images:
        job = _from_pictures(config, origin, saved)
    else:
        job = _from_files(config, origin, saved)
    if saved and job.architecture.experts:  # before version 4, the default was another
        scale = Architecture.from_json(saved.info["architecture"]).gate_scale
        job = job._replace(architecture=dataclasses.replace(job.architecture, gate_scale=scale))
    if (
        parts.model is not None
        and not parts.objective
        and not isinstance(job.dataset.train, Windows)
    ):
        raise UserError("without an objective, a model of your own learns from plain text only")
    train = job.config.train
    if train.epochs is not None:
        steps = math.ceil(train.epochs * job.dataset.train.steps_per_epoch)
        if steps >= MOST_STEPS:
            raise UserError(f"train.epochs={train.epochs} is over 2**31 steps; lower it")
        train = dataclasses.replace(train, steps=steps)
    config = _with_absolute_paths(dataclasses.replace(job.config, train=train))
    return job._replace(config=config, parts=parts)


def _origin(config: Config, saved: Checkpoint | None) -> ModelSource | None:
    if (name := config.model.pretrained) is None:
        return None
    return model_in_checkpoint(saved, name) if saved else open_model(name)


def _from_arrays(
    config: Config, origin: ModelSource | None, data: Columns, validation_data: Columns | None
) -> Job:
    config, a = sketch_job(config, origin)
    tokenizer = (origin and origin.tokenizer) or ByteTokenizer()
    sizes = config.train.batch_size, config.model.seq_len
    dataset = array_dataset(data, validation_data, config.data, tokenizer, *sizes)
    return Job(config, a, dataset, origin)


def _from_pictures(config: Config, origin: ModelSource | None, saved: Checkpoint | None) -> Job:
    if config.task not in ("auto", "classification"):
        raise UserError(f"a model of pictures cannot do task={config.task}, only classification")
    config, a = sketch_job(dataclasses.replace(config, task="classification"), origin)
    own = origin and origin.tokenizer
    preprocessor = own if isinstance(own, Preprocessor) else read_preprocessor(a)
    sources = open_splits(config.data, open_images, is_resumed=saved is not None)
    for source in [] if saved else sources:
        require_class_folders(source)
    parts = [decode(source, preprocessor) for source in sources]
    a = with_head(
        rereading.with_saved_head(a, saved), "classification", parts, config.data.exact_labels
    )
    how = a.labels, config.train.batch_size, config.train.class_weights
    job = Job(config, a, image_dataset(sources[0], preprocessor, parts, *how), origin)
    return job._replace(rereads_data=rereading.is_corrected(saved, config, a, job.dataset, sources))


def _from_files(config: Config, origin: ModelSource | None, saved: Checkpoint | None) -> Job:
    model = (
        with_pretrained_shape(config, origin.architecture, origin.name) if origin else config.model
    )
    sketch = (
        origin.architecture if origin else from_scratch(dataclasses.replace(model, vocab_size=1))
    )
    config, sources = _task_and_sources(config, sketch, saved)
    task = cast(Task, config.task)
    is_stream = task == "next_token" and sources[0].is_plain
    if task == "next_token" and sources[-1].is_plain != is_stream:
        raise UserError("data.path and data.validation_path must both be plain text, or both not")
    if is_stream:
        refuse_fields(sources[0])

    tokenizer = _stored_tokenizer(config, saved) or choose_tokenizer(
        config, origin, sources, is_stream
    )
    if (model.vocab_size or tokenizer.size) < tokenizer.size:
        raise UserError(
            f"model.vocab_size={model.vocab_size} is below the tokenizer's {tokenizer.size}; "
            + ("use the model's own tokenizer" if origin else "raise it")
        )
    model = dataclasses.replace(model, vocab_size=model.vocab_size or tokenizer.size)
    a = sketch if origin else from_scratch(model, tokenizer.special_ids.get("pad", 0))
    a = with_adapters(a, model)  # before the tokens, which may take long
    rules = rereading.rules_of(saved, config)
    date = None
    if prints_date(tokenizer):
        date = rules.get("date") or datetime.date.today().isoformat()
    data = config.data
    encoder = Encoder(
        task, tokenizer, model.seq_len, data.template, data.completion_only, date=date
    )
    parts = [tokenize(source, encoder) for source in sources]
    a = dataclasses.replace(a, **{x: getattr(model, x) for x in _FREE})
    a = with_head(rereading.with_saved_head(a, saved), task, parts, data.exact_labels)
    if task == "regression" and not saved:
        a = with_score_scale(a, origin.architecture if origin else None, parts[0])
    if not a.head_activation:  # an adapter may have been on the dense layer of another head
        a = dataclasses.replace(a, adapted=tuple(x for x in a.adapted if not x.startswith("head/")))
    if config.train.class_weights and (task == "regression" or not a.labels):
        raise UserError(f"train.class_weights needs classes, and the task {task} has none")

    sizes = config.train.batch_size, model.seq_len
    if is_stream:
        dataset = stream_dataset(sources[0], tokenizer, parts, *sizes, rules["in_epochs"])
    else:
        how = framing_of(a, tokenizer), a.labels, *sizes, config.train.class_weights
        dataset = packed_dataset(sources[0], tokenizer, parts, *how)
    dataset = dataclasses.replace(dataset, date=date)
    job = Job(dataclasses.replace(config, model=model), a, dataset, origin)
    return job._replace(rereads_data=rereading.is_corrected(saved, config, a, dataset, sources))


def _task_and_sources(
    config: Config, sketch: Architecture, saved: Checkpoint | None
) -> tuple[Config, list[Source]]:
    """Opens the training and any validation data. The config gains its task and its labels."""
    if saved:
        config = rereading.as_it_began(config, saved)
    sources = open_splits(config.data, open_source, is_resumed=saved is not None)
    task, label_column = config.task, config.data.label_column
    if not saved or task != saved_config(saved).task or task == "auto":
        task, first = choose_task(task, sketch, sources[0])
        label_column = first.config.label_column
    config = updated(config, {"task": task, "data.label_column": label_column})

    first = dataclasses.replace(sources[0], config=config.data)
    names_classes = task not in ONE_OUTPUT and not rereading.has_numbered_classes(saved, first)
    return config, [
        dataclasses.replace(
            source,
            config=dataclasses.replace(source.config, label_column=label_column),
            names_classes=names_classes,
        )
        for source in sources
    ]


def sketch_job(config: Config, origin: ModelSource | None = None) -> tuple[Config, Architecture]:
    """The model alone, without a classifier's head. Only an alphabet needs the data."""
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
        sources = open_splits(config.data, open_source) if config.data.tokenizer == "char" else []
        is_stream = from_scratch(dataclasses.replace(model, vocab_size=1)).task == "next_token"
        is_stream &= all(source.is_plain for source in sources)
        tokenizer = choose_tokenizer(config, None, sources, is_stream)
        model = dataclasses.replace(model, vocab_size=tokenizer.size)
    return dataclasses.replace(config, model=model), from_scratch(model)


def first_weights(job: Job, trainer: Trainer) -> Weights:
    """What the pretrained model has of them."""
    if job.origin is None:
        return {}
    weights = job.origin.read_for(job.architecture)
    fresh = [name for name in by_name(trainer.network.shapes) if name not in weights]
    if fresh := [name for name in fresh if not name.endswith(LORA_NAMES)]:
        log.info(
            "The head starts fresh, since %s has none for this task: %s",
            job.origin.name,
            ", ".join(fresh),
        )
    return weights


def first_state(job: Job, trainer: Trainer, weights: Weights | None = None) -> TrainState:
    """It uses up `weights`, which are `first_weights` if the caller has read them already."""
    weights = first_weights(job, trainer) if weights is None else weights
    fresh = init_lora(trainer.network.shapes, trainer.config.train.seed) if job.origin else {}
    weights |= {name: x for name, x in fresh.items() if name not in weights}
    return trainer.init(weights, use_up=True)


def _stored_tokenizer(config: Config, saved: Checkpoint | None) -> Tokenizer | None:
    """A run keeps its tokens, even if a hub tokenizer's files are read differently today."""
    if not saved or saved.info["tokenizer"]["kind"] != "hub":
        return None
    same = _with_absolute_paths(config).data.tokenizer == saved_config(saved).data.tokenizer
    return tokenizer_from_json(saved.info["tokenizer"]) if same else None


def choose_tokenizer(
    config: Config, origin: ModelSource | None, sources: list[Source], is_stream: bool
) -> Tokenizer:
    """Returns the tokenizer that the config names, or else a pretrained model's own."""
    name, is_given = config.data.tokenizer, "data.tokenizer" in config.given
    if origin and name in ("byte", "char"):
        if origin.tokenizer and is_given and origin.tokenizer.to_json()["kind"] != name:
            raise UserError(f"data.tokenizer={name}, but {origin.name} has its own; leave it unset")
        if origin.tokenizer:
            return origin.tokenizer
        if origin.architecture.vocab_size > _MOST_OWN_TOKENS or not is_given:
            raise UserError(
                f"{origin.name} has no tokenizer.json; set data.tokenizer to the one that it was "
                "trained with"
            )
    return named_tokenizer(name, all_text(sources, is_stream), marked=not is_stream)


def _with_absolute_paths(config: Config) -> Config:
    data, changes = vars(config.data), {}
    for field in ("path", "validation_path", "target_path", "validation_target_path"):
        if data[field] and not data[field].startswith(corpora.PREFIX):
            changes[f"data.{field}"] = data[field]
    for field, name in (
        ("data.tokenizer", data["tokenizer"]),
        ("model.pretrained", config.model.pretrained),
    ):
        if name not in (None, "byte", "char") and Path(name).expanduser().is_dir():
            changes[field] = name
    return updated(config, {k: str(Path(x).expanduser().absolute()) for k, x in changes.items()})
