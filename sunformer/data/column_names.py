"""Patterns that guess a column's role from its name."""

import re


class Names:
    """A set of column names, as a regex over their words: `PhraseId` matches `phrase_id`."""

    def __init__(self, pattern: str) -> None:
        self._pattern = re.compile(pattern, re.VERBOSE)

    def __contains__(self, column: str) -> bool:
        return bool(self._pattern.fullmatch("_".join(words_of(column))))


def words_of(name: str) -> list[str]:
    """Splits a name at its punctuation and inner capitals, into words in lower case."""
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", name)
    return re.findall(r"[^\W_]+", spaced.lower())


# Neither a text nor a target: a table's unnamed index, and identifiers.
IDENTIFIERS = Names(r"""
    | unnamed.* | index(_level_\d)? | row(_number)?
    | (?!(label|class|category|intent|topic|tag|target)_)(.*_)?(id|idx|uid|uuid|guid)
""")
# Never a target: metadata, addresses and times.
BOOKKEEPING = Names(r"""
    meta(data)?(_.*)? | (.*_)?(url|uri|link|hash) | path | file(_?(name|path))?
    | date(_?time)? | time(_?stamp)? | (created|updated)(_at)?
""")
# These describe a corpus's documents. A language model passes them over, and a classifier asks.
PROVENANCE = Names(r"""
    source | title | author | lang(uage)?(_score)? | domain | dump | licen[cs]e | year | length
    | (num|n)_(tokens|words|chars) | (token|word)_count | added | version | .*_subset
""")
# Only a pretraining corpus has one of these. Its other columns, such as scores, are no targets.
CORPUS = Names("dump | language_score | token_count | red_pajama_subset | pile_set_name")
# One of these is the labels, unless there is a second.
LABELS = Names("""
    categor(y|ies) | class(es)? | intents? | topics? | sentiment | emotion | rating | score | stars
""")
# These bear on the loss, whatever the target is.
WEIGHTS = Names("((sample|loss|example|instance)_)?weights? | (loss|label|completion)_mask")
SPLITS = Names("(.*_)?split | set | partition | is_(train|test|val|valid|validation)")
PREFERENCES = Names("(.*_)?(chosen|rejected)(_.*)?")
FIRST_OF_PAIR = Names("question | query | premise | passage")  # beside a text with a label
MORE_INPUT = Names("""
    system(_prompt)? | instruction | context | input | history | hypothesis
    | (text|sentence)_?(pair|2|b)
""")
# The texts of a record for embeddings, and how alike its first two are.
QUERIES = Names("query | anchor | question | (text|sentence|question)_?(1|a)")
POSITIVES = Names("pos(itive)?")
DOCUMENTS = Names("passage | document | answer | (text|sentence|question)_?(2|b)")
NEGATIVES = Names(r"(hard_)?neg(ative)?s?_?\d*")
SCORES = Names("labels? | score | (similarity|relevance|relatedness)(_score)?")
