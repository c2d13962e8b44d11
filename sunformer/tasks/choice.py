"""Chooses the task from the model and the data, and refuses data that could mean another one."""

import dataclasses
import itertools
import logging
from collections.abc import Sequence

from sunformer.data import column_names
from sunformer.data.columns import column_key
from sunformer.data.labels import shown
from sunformer.data.sources import Source
from sunformer.data.unread import (
    Columns,
    could_be_classes,
    possible_completions,
    possible_targets,
    refuse_tables_as_text,
    refuse_unread,
    survey,
)
from sunformer.errors import UserError
from sunformer.models.architecture import Architecture
from sunformer.tasks.base import Task
from sunformer.tasks.causal_lm import CausalLM
from sunformer.tasks.classification import Classification
from sunformer.tasks.dpo import DPO
from sunformer.tasks.embedding import Embedding
from sunformer.tasks.label_forms import FEW_CLASSES, NUMBER, sample, task_of_labels, task_setting
from sunformer.tasks.labelled import LabelTask
from sunformer.tasks.language import LanguageTask
from sunformer.tasks.masked_lm import MaskedLM
from sunformer.tasks.pair_choice import embedding_source, is_for_embedding, refuse_unknown_texts
from sunformer.tasks.registry import LABEL_TASKS, language_task, task_named, task_of
from sunformer.tasks.seq2seq import Seq2Seq

log = logging.getLogger("sunformer")

_LONGEST_LABEL = 100  # characters


def choose_task(name: str, a: Architecture, source: Source) -> tuple[Task, Source]:
    """Returns the task of that name, or for "auto" the one that the model and the data call for.

    The source comes back with any column named that had to be found.
    """
    asked = None if name == "auto" else task_named(name)
    family = language_task(a)
    possible: list[type[Task]] = [type(family)]
    if not a.encoder_layers:
        possible += [*LABEL_TASKS, Embedding]
    is_for_another = isinstance(asked, LanguageTask) and not isinstance(asked, type(family))
    is_for_another |= isinstance(asked, DPO) and not isinstance(family, CausalLM)
    if is_for_another or (isinstance(asked, LabelTask | Embedding) and a.encoder_layers):
        raise UserError(
            f"the {a.family} family cannot do task={name}, only "
            f"{' or '.join(x.name for x in possible)}; change the task, model.family or "
            "model.pretrained"
        )
    may_embed = not (asked or a.labels or a.encoder_layers)
    if may_embed and is_for_embedding(source, is_decoder=a.causal, is_embedder=a.embeds):
        asked = Embedding()
    elif may_embed and (a.embeds or not a.causal):
        refuse_unknown_texts(source, is_embedder=a.embeds)
    head = task_of(a) if a.labels and not a.custom_task else None
    return _task_for(asked, family, head, source)


def task_without_model(name: str, source: Source) -> tuple[Task, Source]:
    """Chooses as for an encoder if the data has labels, and otherwise as for a decoder."""
    asked = None if name == "auto" else task_named(name)
    if isinstance(asked, LanguageTask):
        return _task_for(asked, asked, None, source)
    if not asked and is_for_embedding(source, is_decoder=True, is_embedder=False):
        asked = Embedding()
    if isinstance(asked, Embedding):
        return asked, embedding_source(source)
    columns = None if source.is_shards else survey(source)
    is_labelled = (
        columns
        and not (columns.chosen.target or columns.has_chats)
        and (columns.chosen.label or found_label_column(source, columns))
    )
    return _task_for(asked, MaskedLM() if is_labelled else CausalLM(), None, source)


def image_task(name: str) -> Classification:
    """Returns the one task of a model of images, and refuses another."""
    if name not in ("auto", Classification.name):
        raise UserError(f"a model of pictures cannot do task={name}, only {Classification.name}")
    return Classification()


def _task_for(
    asked: Task | None, family: Task, head: Task | None, source: Source
) -> tuple[Task, Source]:
    """`family` is the task of the model's family, and `head` that of any head with labels."""
    if source.is_shards:
        task = asked or family
        if not task.reads_running_text:
            raise UserError(f"{source.name} is shards of tokens, which {task.name} cannot read")
        return task, source
    if isinstance(asked, Embedding):
        return asked, embedding_source(source)
    if asked and asked.is_custom and (asked.columns or not isinstance(asked, LanguageTask)):
        return asked, _with_text_column(source, asked)  # it names its columns itself
    if asked:
        source = _with_text_column(source, asked)
    columns = survey(source)
    if columns is None:
        _check_plain_text(source, asked or family, is_asked=asked is not None)
        return asked or family, source

    if isinstance(asked, DPO) or (not asked and _has_preferences(source, columns, family)):
        return DPO(), _with_prompt_column(source, columns)
    if isinstance(asked, LabelTask) or (not asked and _is_labelled(source, columns, family, head)):
        source = _with_label_column(source, columns, None if asked else family)
        task = asked or task_of_labels(source, head)
        columns = survey(source) or columns
    else:
        task = asked or family
        _refuse_unread_target(source, columns, task, is_asked=asked is not None)
    learns_label_as_text = isinstance(task, Seq2Seq) and not columns.chosen.target
    refuse_unread(source, columns, reads_label=isinstance(task, LabelTask) or learns_label_as_text)
    return task, source


def _with_text_column(source: Source, task: Task) -> Source:
    column = source.config.text_column or task.text_column
    return dataclasses.replace(
        source, config=dataclasses.replace(source.config, text_column=column)
    )


def _has_preferences(source: Source, columns: Columns, family: Task) -> bool:
    """Whether a decoder is given a chosen and a rejected answer, and no other target."""
    names = [columns.chosen.text or "", *columns.unread]
    has_both = set(DPO.columns) <= {column_key(name.partition(".")[0]) for name in names}
    has_target = columns.chosen.target or source.config.label_column
    return has_both and not has_target and isinstance(family, CausalLM)


def _with_prompt_column(source: Source, columns: Columns) -> Source:
    """Takes `prompt` for the text of preferences, also beside `messages`, and checks the rest."""
    for field in ("target_column", "label_column"):
        if getattr(source.config, field):
            raise UserError(f"the task {DPO.name} has no use for {source.setting(field)}")
    prompt = next((name for name in columns.unread if column_key(name) == "prompt"), None)
    config = dataclasses.replace(source.config, text_column=source.config.text_column or prompt)
    with_prompt = dataclasses.replace(source, config=config)
    columns = survey(with_prompt) or columns
    if column_key(columns.chosen.text or "") in DPO.columns and not columns.has_chats:
        raise UserError(f"{source.name} needs what its answers follow in a column 'prompt'")
    unread = [name for name in columns.unread if name not in column_names.PREFERENCES]
    refuse_unread(source, columns._replace(unread=unread), reads_label=False)
    return with_prompt


def found_label_column(source: Source, columns: Columns) -> str | None:
    """Finds the one column that is likely the labels: it holds fractions or values that repeat."""
    candidates = [columns.chosen.target] if columns.chosen.target else possible_targets(columns)
    if named := [name for name in candidates if name in column_names.LABELS]:
        others = [x for x in candidates if x not in named and x not in column_names.PROVENANCE]
        candidates = named + [name for name in others if could_be_classes(source, name)]
    if len(candidates) != 1 or candidates[0] in column_names.PROVENANCE or columns.has_chats:
        return None
    records = sample(_labelled_by(source, candidates[0]))
    labels = {record.label for record in records if record.label}
    if not labels:
        return candidates[0] if any(record.labels for record in records) else None
    repeat = len(labels) <= max(len(records) / 2, min(len(records) - 1, FEW_CLASSES))
    are_short = max(map(len, labels)) <= _LONGEST_LABEL
    are_numbers = all(map(NUMBER.fullmatch, labels)) and not all(map(str.isdecimal, labels))
    return candidates[0] if (repeat and are_short) or are_numbers else None


def _is_labelled(source: Source, columns: Columns, family: Task, head: Task | None) -> bool:
    """Whether to learn labels. An encoder takes any target so, and a decoder if it has a head."""
    chosen = columns.chosen
    if isinstance(family, Seq2Seq):
        return False
    if source.config.label_column or columns.has_words:
        return True
    if isinstance(family, MaskedLM):
        return bool(chosen.label or chosen.target or possible_targets(columns))
    has_answers = chosen.target or columns.has_chats
    return bool(head and (chosen.label or (possible_targets(columns) and not has_answers)))


def _with_label_column(source: Source, columns: Columns, otherwise: Task | None) -> Source:
    """Finds the labels' column, or refuses. `otherwise` is a task that may have been meant."""
    candidates = [columns.chosen.target] if columns.chosen.target else possible_targets(columns)
    if columns.chosen.label or not candidates:  # without one, the first record is refused
        return source
    if source.config.target_column:
        raise UserError(
            f"this model has no decoder for {source.setting('target_column')}; if the column holds "
            f"labels, make it the {source.setting('label_column')}"
        )
    if column := found_label_column(source, columns):
        log.info("Taking the column %r for the labels", column)
        return _labelled_by(source, column)
    settings = source.setting("label_column")
    if otherwise:
        task = task_setting(source)
        settings += f", or {task}={otherwise.name} to learn from the text alone"
        settings += f", or {task}={Embedding.name} for texts that belong together"
    raise _undecided(source, candidates, settings)


def _labelled_by(source: Source, column: str) -> Source:
    config = dataclasses.replace(source.config, label_column=column)
    return dataclasses.replace(source, config=config)


def _undecided(source: Source, candidates: Sequence[str], settings: str) -> UserError:
    return UserError(
        f"{source.name} has {shown(candidates)} beside its text, which could be what to predict; "
        f"set {settings}"
    )


def _refuse_unread_target(source: Source, columns: Columns, task: Task, is_asked: bool) -> None:
    """Refuses a possible target that a task without labels would pass over, unless it was named."""
    chosen, config = columns.chosen, source.config
    label = None if chosen.label in chosen.fields.values() else chosen.label
    if config.label_column and label and (not isinstance(task, Seq2Seq) or chosen.target):
        raise UserError(
            f"the task {task.name} would not use {source.setting('label_column')}={label!r}; "
            f"leave that unset, or make it the {source.setting('target_column')}"
        )
    if config.target_column and isinstance(task, MaskedLM):
        raise UserError(f"the task {task.name} has no use for {source.setting('target_column')}")
    if isinstance(task, MaskedLM) and not is_asked:
        classes = [name for name in columns.bookkeeping if could_be_classes(source, name)]
        if classes:
            alone = f"{task_setting(source)}={task.name} to learn from the text alone"
            raise _undecided(source, classes, f"{source.setting('label_column')}, or {alone}")
    if isinstance(task, MaskedLM) or chosen.target or columns.has_chats:
        return
    if isinstance(task, Seq2Seq):
        candidates = possible_completions(source, columns) if label else possible_targets(columns)
        if candidates and not config.label_column:
            ignore = source.setting("ignore_columns")
            raise _undecided(source, candidates, f"{source.setting('target_column')}, or {ignore}")
        return
    candidates = [*filter(None, [label]), *possible_completions(source, columns)]
    is_prompt = (chosen.text or "").strip().lower() == "prompt" and not config.text_column
    if candidates and (is_prompt or not is_asked):
        alone = (
            source.setting("ignore_columns") if is_prompt else f"{task_setting(source)}={task.name}"
        )
        raise _undecided(
            source,
            candidates,
            f"{source.setting('target_column')} to generate it, {source.setting('label_column')} "
            f"to classify, or {alone} to learn the text alone",
        )


def _check_plain_text(source: Source, task: Task, is_asked: bool) -> None:
    refuse_tables_as_text(source)
    if source.targets and not task.reads_targets:
        raise UserError(
            f"the task {task.name} has no use for {source.setting('target_path')}; save the texts "
            "and their labels as one table, or choose a model that generates"
        )
    levels = itertools.zip_longest(*set(source.folders().values()), fillvalue="")
    siblings = (sorted(set(level) - {""}) for level in levels)
    folders = next((names for names in siblings if len(names) > 1), None)
    if isinstance(task, MaskedLM) and not is_asked and folders:
        raise UserError(
            f"the folders of {source.name}, {shown(folders)}, could be classes; give a table with "
            f"text and label, or set {task_setting(source)}={task.name} to learn from the text "
            "alone"
        )
