"""Finds a task by its name, or by a model's head."""

from sunformer.config.fields import Config, TrainConfig
from sunformer.errors import UserError
from sunformer.models.architecture import Architecture
from sunformer.plugins import load_plugin
from sunformer.tasks.base import DEFINED, Task
from sunformer.tasks.causal_lm import CausalLM
from sunformer.tasks.classification import Classification
from sunformer.tasks.distillation import Distillation
from sunformer.tasks.dpo import DPO
from sunformer.tasks.embedding import Embedding
from sunformer.tasks.labelled import LabelTask
from sunformer.tasks.masked_lm import MaskedLM
from sunformer.tasks.multi_label import MultiLabel
from sunformer.tasks.ranking import Ranking
from sunformer.tasks.regression import Regression
from sunformer.tasks.seq2seq import Seq2Seq
from sunformer.tasks.tagging import Tagging

LABEL_TASKS: tuple[type[LabelTask], ...] = Classification, MultiLabel, Regression, Ranking, Tagging
_LANGUAGE_TASKS: tuple[type[Task], ...] = CausalLM, MaskedLM, Seq2Seq
_ALL: tuple[type[Task], ...] = (*_LANGUAGE_TASKS, *LABEL_TASKS, Embedding, DPO)
TASKS = {task.name: task for task in _ALL}


def task_named(name: str) -> Task:
    """Returns one of ours, or the user's `module:name`."""
    if name in TASKS:
        return TASKS[name]()
    if ":" not in name:
        raise UserError(
            f"task must be one of auto, {', '.join(TASKS)}, or module:name; got {name!r}"
        )
    found = DEFINED.get(name) or load_plugin("task", name)
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise UserError(f"task={name!r} must be a subclass of sunformer.Task")
    return found()


def name_of_task(task: type[Task]) -> str:
    """Returns what the config calls a task that was given in Python."""
    if not (isinstance(task, type) and issubclass(task, Task)):
        raise UserError(f"task must be a subclass of sunformer.Task, got {task!r}")
    return task.name


def language_task(a: Architecture) -> Task:
    """Returns the task of the model's family, which predicts tokens."""
    if a.encoder_layers:
        return Seq2Seq()
    return CausalLM() if a.causal else MaskedLM()


def task_of(a: Architecture) -> Task:
    """Returns the task that a model's head is for."""
    if a.custom_task:
        return task_named(a.custom_task)
    if a.embeds:
        return Embedding()
    if not a.labels:
        return language_task(a)
    head = a.per_token, a.problem_type
    return next(task() for task in LABEL_TASKS if (task.per_token, task.problem_type) == head)


def training_task(config: Config, a: Architecture) -> Task:
    """Returns the task that a run trains on, with its settings: DPO, or else the head's.

    With `train.teacher`, it is the distillation of that task.
    """
    train = config.train
    task = DPO() if config.task == DPO.name else task_of(a)
    if isinstance(task, DPO):
        task = type(task)(train.dpo_beta, train.dpo_reference)
    for field in ("dpo_beta", "dpo_reference"):
        if getattr(train, field) != getattr(TrainConfig, field) and not isinstance(task, DPO):
            raise UserError(f"train.{field} has no effect on the task {task.name}; leave it unset")
    if not train.teacher:
        return task
    return Distillation(task, train.teacher, train.distill_weight, train.distill_temperature)
