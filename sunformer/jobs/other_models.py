"""Fits a run to its teacher or DPO's reference, and refuses one that does not go with it.

These get the run's own batches, so they need the same vocabulary, and a head with the same outputs.
"""

import dataclasses

from sunformer.checkpoints.model_source import ModelSource
from sunformer.checkpoints.opening import open_model
from sunformer.config.fields import Config, DataConfig
from sunformer.data.labels import shown
from sunformer.data.preprocessors import Preprocessor
from sunformer.data.templates import TEXT
from sunformer.data.tokenizers import HubTokenizer, Tokenizer
from sunformer.errors import UserError
from sunformer.models.architecture import Architecture, without_head
from sunformer.models.hub.sentence_files import as_embedder
from sunformer.tasks.registry import task_of
from sunformer.training.parts import CustomParts

_LABEL_FIELDS = ("labels", "per_token", "problem_type")


def open_teacher(config: Config, parts: CustomParts) -> ModelSource | None:
    """Opens `train.teacher`, if there is one."""
    if not config.train.teacher:
        return None
    if parts.objective or parts.model is not None:
        raise UserError(
            "train.teacher cannot go with a model or an objective of your own; leave it unset, and "
            "name the teacher in a task's `models`"
        )
    return _open("train.teacher", config.train.teacher)


def with_teachers_labels(a: Architecture, teacher: ModelSource | None) -> Architecture:
    """Gives a student the teacher's labels, in their order. It keeps them if the data's fit."""
    if not (teacher and teacher.architecture.labels):
        return a
    head = {field: getattr(teacher.architecture, field) for field in _LABEL_FIELDS}
    if all(getattr(a, field) == x for field, x in head.items()):
        return a
    return dataclasses.replace(without_head(a), **head)


def require_same_inputs(
    config: Config, a: Architecture, tokenizer: Tokenizer, teacher: ModelSource | None
) -> None:
    """Refuses a teacher or a reference to which the run's tokens or patches mean something else."""
    if teacher:
        _require_same_tokens(f"the teacher {teacher.name}", teacher, a, tokenizer)
        if not a.embeds:  # which has its prompts in place of those
            _require_same_texts(teacher, config.data)
    name = config.train.dpo_reference
    if name and name != config.model.pretrained:
        reference = _open("train.dpo_reference", name)
        _require_same_tokens(f"the reference {name}", reference, a, tokenizer)
        if not reference.architecture.is_causal_lm:
            raise UserError(f"the reference {name} is no causal language model; name one")


def require_same_outputs(config: Config, a: Architecture, teacher: ModelSource | None) -> None:
    """Refuses a teacher of another task or other labels, or that cannot read the run's length."""
    if not teacher:
        return
    theirs, who = teacher.architecture, f"the teacher {teacher.name}"
    if a.embeds:
        theirs = _as_embedder(teacher, a)
    task, taught = task_of(a), task_of(theirs)
    if task.name != taught.name:
        remedy = "fine-tune it on this data first"
        if theirs.labels and not a.labels:
            remedy = "give the data labels, such as the teacher's own from `sunformer predict`"
        raise UserError(f"{who} does the task {taught.name}, and this run {task.name}; {remedy}")
    if len(a.labels) == len(theirs.labels) == 1 and not task.has_classes:
        pass  # a score's name means nothing
    elif a.labels != theirs.labels:
        unknown = [label for label in a.labels if label not in theirs.labels]
        raise UserError(
            f"{who} has other labels than the data: {shown(unknown)} are not among its "
            f"{shown(theirs.labels)}; fine-tune it on this data first, or rename the data's labels"
        )
    if theirs.context and theirs.context < config.model.seq_len:
        raise UserError(
            f"{who} reads at most {theirs.context} tokens, and model.seq_len is "
            f"{config.model.seq_len}; lower that"
        )


def _require_same_texts(teacher: ModelSource, data: DataConfig) -> None:
    """Refuses a run that leaves out the template or the second text that its teacher learned on."""
    usage, who = teacher.usage, f"the teacher {teacher.name}"
    if usage.template not in (TEXT, data.template):
        raise UserError(f"{who} was trained with a template; set data.template={usage.template!r}")
    if usage.pair_column and not data.pair_column:
        raise UserError(f"{who} was trained on pairs of texts; set data.pair_column")


def _as_embedder(teacher: ModelSource, a: Architecture) -> Architecture:
    """Pools the teacher as its files say, and refuses it if it expects other prompts."""
    try:
        theirs = as_embedder(teacher.architecture, teacher.hub_files)
    except UserError as error:
        raise UserError(f"train.teacher: {error}") from None
    query, document = theirs.search_prompts
    if a.search_prompts != (query, document):
        raise UserError(
            f"the teacher {teacher.name} has other prompts than the student; set "
            f"data.query_prompt={query!r} and data.document_prompt={document!r}"
        )
    return theirs


def _open(field: str, name: str) -> ModelSource:
    try:
        return open_model(name)
    except UserError as error:
        raise UserError(f"{field}: {error}") from None


def _require_same_tokens(
    who: str, other: ModelSource, a: Architecture, tokenizer: Tokenizer
) -> None:
    theirs = other.architecture
    if a.reads_images != theirs.reads_images:
        raise UserError(f"of {who} and this run's model, only one reads pictures; choose another")
    if other.tokenizer is None:
        raise UserError(f"{who} has no tokenizer.json, by which to check its vocabulary; add it")
    if isinstance(tokenizer, Preprocessor):
        sizes = [(x.image_size, x.patch_size, x.channels) for x in (theirs, a)]
        if sizes[0] != sizes[1] or tokenizer.to_json() != other.tokenizer.to_json():
            raise UserError(
                f"{who} prepares pictures in another way; the student needs its "
                f"preprocessor_config.json, and its image size, patch size and channels: {sizes[0]}"
            )
    elif _vocabulary(tokenizer) != _vocabulary(other.tokenizer):
        raise UserError(
            f"{who} has another vocabulary, of {other.tokenizer.size:,} tokens where this run's "
            f"has {tokenizer.size:,}; choose two models with the same tokenizer"
        )
    elif a.encoder_layers and theirs.encoder_layers and a.start_token != theirs.start_token:
        raise UserError(f"{who} starts its decoder with another token; choose another")


def _vocabulary(tokenizer: Tokenizer) -> dict[str, int]:
    hub = tokenizer if isinstance(tokenizer, HubTokenizer) else HubTokenizer(tokenizer.files())
    return hub.fast.get_vocab()
