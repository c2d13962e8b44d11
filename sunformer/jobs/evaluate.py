"""`sunformer.evaluate`, which `sunformer eval` calls."""

from typing import Unpack

from sunformer.data.in_memory import Records
from sunformer.data.splits import refuse_splits, require_class_folders
from sunformer.errors import UserError, argument
from sunformer.files import JsonObject, PathName
from sunformer.inference import evaluation
from sunformer.inference.model import Model
from sunformer.jobs.inputs import Options, loaded, open_data, split_options
from sunformer.logs import log_shown
from sunformer.models.hub import sentence_files
from sunformer.precision.policy import Policy
from sunformer.tasks.choice import choose_task
from sunformer.tasks.pair_choice import is_for_embedding


@log_shown()
def evaluate(
    model: Model | PathName,
    data: PathName | Records | None = None,
    *,
    text: PathName | Records | None = None,
    window: int | None = None,
    stride: int | None = None,
    policy: Policy | str | None = None,
    **options: Unpack[Options],
) -> JsonObject:
    """Returns the metrics of the model's task on `data`, or a decoder's perplexity on `text`.

    Args:
      model: a hub name, a folder in that format, a run's workdir, or from `load_model`.
      data, text: a file, a folder or a glob, or records in memory: a list, a DataFrame or an Arrow
        table. Give one of them.
      window, stride: running text is read in windows that start `stride` tokens apart.
      policy: as for `load_model`, unless the model is loaded already.
      options: the columns, `template` and `format` of the data, and `generate`'s settings.
    """
    reading, search = split_options(options)
    name = "data" if text is None else "text"
    paths = [path for path in (data, text) if path is not None]
    if len(paths) != 1:
        raise UserError(f"eval needs either {argument('text')}=FILE or {argument('data')}=PATH")
    model = loaded(model, policy)
    source = open_data(model, paths[0], reading, name)
    refuse_splits(source)
    a = model.architecture
    is_also_embedder = a.is_causal_lm and sentence_files.KEY in model.source.hub_files
    may_embed = a.is_masked_lm or is_also_embedder
    if may_embed and is_for_embedding(source, is_decoder=False, is_embedder=False):
        model = model.embedder
    if model.architecture.reads_images:
        require_class_folders(source)
    else:
        _, source = choose_task(model.task.name, model.architecture, source)
    return evaluation.evaluate(model, source, window, stride, **search)
