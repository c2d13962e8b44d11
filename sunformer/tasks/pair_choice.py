"""Tells whether a table of pairs of texts is for embeddings, and checks its columns if so."""

from sunformer.data import column_names as names
from sunformer.data.labels import shown
from sunformer.data.pair_columns import header, negative_columns, with_pair_columns
from sunformer.data.records import column_request, schema_classes
from sunformer.data.sources import Source
from sunformer.data.templates import TEXT
from sunformer.data.unread import could_be_classes, possible_targets, refuse_unread, survey
from sunformer.errors import UserError
from sunformer.tasks.embedding import Embedding
from sunformer.tasks.label_forms import NUMBER, sample, task_setting


def is_for_embedding(source: Source, *, is_decoder: bool, is_embedder: bool) -> bool:
    """Returns whether a model with no labels is to learn embeddings. Refuses what may mean either.

    Scored pairs suit a cross-encoder too, so only a sentence encoder takes them unasked.
    """
    config = source.config
    if source.targets:
        return is_embedder
    is_named = config.text_column or config.label_column or config.template != TEXT
    if config.target_column or (is_named and not config.pair_column):
        return False
    pairs = with_pair_columns(source, by_position=False)
    if pairs is None or (not config.pair_column and {"text", "prompt"} & set(header(source))):
        return False
    if pairs.config.label_column:
        return _are_similarities(source, pairs, is_embedder)
    second = str(pairs.config.pair_column)
    if second in names.POSITIVES or negative_columns(pairs):
        return True
    if (is_decoder and not is_embedder) or _unread_targets(pairs):
        return False
    return bool(config.pair_column) or not could_be_classes(pairs, second)


def _are_similarities(source: Source, pairs: Source, is_embedder: bool) -> bool:
    if source.config.pair_column:  # which, with labels, names a cross-encoder's second text
        return False
    labels = {record.label for record in sample(pairs) if record.label}
    if not labels or not all(map(NUMBER.fullmatch, labels)):
        return False
    are_whole = all(float(label).is_integer() for label in labels)
    if is_embedder and not are_whole:
        return True
    task, other = task_setting(source), "classification" if are_whole else "regression"
    columns = f"{source.setting('text_column')} and {source.setting('pair_column')}"
    raise UserError(
        f"{source.name} has pairs of texts with numbers; set {task}={Embedding.name} for a vector "
        f"of each text, or for a cross-encoder {task}={other}, {columns}"
    )


def refuse_unknown_texts(source: Source, *, is_embedder: bool) -> None:
    """Refuses a table with no known column of text, if it could be pairs for embeddings."""
    columns = header(source)
    is_named = source.config.text_column or source.config.template != TEXT
    if is_named or len(columns) < 2:
        return
    if not (is_embedder or with_pair_columns(source, by_position=False)):
        return
    try:
        column_request(source).choose(columns)
    except UserError:
        raise UserError(
            f"{source.name} has {shown(columns)}; set {task_setting(source)}={Embedding.name} if "
            f"they are pairs of texts, or else set {source.setting('text_column')}"
        ) from None


def _unread_targets(pairs: Source) -> list[str]:
    columns = survey(pairs)
    candidates = possible_targets(columns) if columns else []
    return [x for x in candidates if x not in names.NEGATIVES and x not in names.PROVENANCE]


def embedding_source(source: Source) -> Source:
    """Returns the source with its columns named, and refuses one that would be misread."""
    pairs = with_pair_columns(source, by_position=True)
    if pairs is None and not header(source):
        raise UserError(
            f"embeddings need pairs of texts, and {source.name} has no columns; give a table, or "
            f"each line's partner in {source.setting('target_path')}"
        )
    if pairs is None:
        raise UserError(
            f"embeddings need two texts in each record, and {source.name} has "
            f"{shown(header(source))}; set {source.setting('text_column')} and "
            f"{source.setting('pair_column')}"
        )
    if source.config.template != TEXT:
        raise UserError(
            f"embeddings take no {source.setting('template')}; a model's prompts are trained as "
            "data.query_prompt and data.document_prompt"
        )
    columns = survey(pairs)
    if columns is None:
        return pairs
    ignore = source.setting("ignore_columns")
    if columns.chosen.label and negative_columns(pairs):
        raise UserError(
            f"{source.name} has both negatives and the scores {columns.chosen.label!r}; set "
            f"{ignore} to go without one kind"
        )
    if columns.chosen.label and (classes := schema_classes(pairs)):
        raise UserError(
            f"{source.name} has the classes {shown(classes)} in {columns.chosen.label!r}, whose "
            "numbers need not rise with similarity; give a column of scores, or keep the similar "
            f"pairs and set {ignore}"
        )
    refuse_unread(pairs, columns, reads_label=True)
    if unread := _unread_targets(pairs):
        raise UserError(
            f"{source.name} has {shown(unread)} beside its texts; set "
            f"{source.setting('label_column')} to a score, name a column of negatives `negative`, "
            f"or set {ignore}"
        )
    return pairs
