"""A run's data set, and how records are split into its training and validation parts."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from sunformer.data.batches import Split, Windows
from sunformer.data.cache import Tokenized
from sunformer.data.mixture import Mixture
from sunformer.data.packing import Collator, Packed, Targets, pack
from sunformer.data.shards import Shards
from sunformer.data.sources import Source
from sunformer.data.tokenizers import Tokenizer, tokenizer_from_json
from sunformer.errors import UserError
from sunformer.files import JsonObject

# The data pipeline's version. A checkpoint stores it, to tell a corrected reader from other data.
DATA_VERSION = 4
MAX_HELD_OUT = 1 << 20  # tokens; keeps evaluation short on a large corpus
_SPLITS = ("train", "validation")


@dataclasses.dataclass(frozen=True)
class Dataset:
    """A run's data: its tokenizer, and its training and validation splits."""

    tokenizer: Tokenizer
    train: Split
    validation: Split
    fingerprint: str = ""  # by which a resumed run knows its data
    date: str | None = None  # what its chat template took for today, if that prints the date
    per_row: int = 1  # the examples of average length that a packed row was given room for
    labels_fingerprint: str = ""  # `fingerprint` has only which examples share a label

    def rules(self) -> JsonObject:
        """Returns what a checkpoint stores so that a resumed run keeps its tokens and order."""
        in_epochs = isinstance(self.train, Windows) and self.train.in_epochs
        rules = {"in_epochs": in_epochs, "date": self.date, "per_row": self.per_row}
        return {"version": DATA_VERSION} | rules

    def save(self, folder: Path) -> None:
        """Writes the splits' arrays as .npy files, and the other fields as about.json."""
        folder.mkdir(exist_ok=True)
        about: JsonObject = {"tokenizer": self.tokenizer.to_json()}
        for name in _SPLITS:
            about[name] = _save_split(getattr(self, name), folder / name)
        (folder / "about.json").write_text(json.dumps(about))

    @classmethod
    def mapped(cls, folder: Path, collator: Callable[[Tokenizer], Collator]) -> "Dataset":
        """Memory-maps what `save` wrote, so that only the tokens that are used are read."""
        about = json.loads((folder / "about.json").read_text())
        tokenizer = tokenizer_from_json(about["tokenizer"])

        def split(name: str) -> Split:
            fields = _mapped_fields(about[name], folder / name)
            if "bounds" in fields:
                return Packed(collator(tokenizer), **fields)
            return Mixture(**fields) if "parts" in fields else Windows(**fields)

        return cls(tokenizer, split("train"), split("validation"))


def _save_split(split: Split, stem: Path) -> JsonObject:
    """Writes a split's arrays as STEM.FIELD.npy, and returns its other fields."""
    if isinstance(split, Mixture):
        parts = [_save_split(x, Path(f"{stem}{n}")) for n, x in enumerate(split.parts)]
        return {"names": split.names, "weights": split.weights, "parts": parts}
    assert dataclasses.is_dataclass(split)
    fields: JsonObject = {}
    for field in dataclasses.fields(split):
        value = getattr(split, field.name)
        if isinstance(value, np.ndarray):
            np.save(f"{stem}.{field.name}.npy", value)
        elif isinstance(value, Shards):
            fields["shards"] = value.to_json()
        elif not isinstance(value, Collator):
            fields[field.name] = value
    return fields


def _mapped_fields(stored: JsonObject, stem: Path) -> JsonObject:
    """Returns the fields of a split that `_save_split` wrote, with its arrays mapped."""
    if "parts" in stored:
        parts = (_mapped_fields(x, Path(f"{stem}{n}")) for n, x in enumerate(stored["parts"]))
        return stored | {"parts": tuple(Windows(**fields) for fields in parts)}
    paths = stem.parent.glob(f"{stem.name}.*.npy")
    fields = stored | {x.name.split(".")[1]: np.load(x, mmap_mode="r") for x in paths}
    if "shards" in fields:
        fields["tokens"] = Shards.from_json(fields.pop("shards"))
    return fields


def packed_dataset(
    source: Source,
    tokenizer: Tokenizer,
    parts: Sequence[Tokenized],
    targets: Sequence[Targets | None],
    collator: Collator,
    batch_size: int,
    seq_len: int,
    identity: tuple[object, ...],
    per_row: int = 1,
) -> Dataset:
    """Splits and packs records. `parts` has the source's examples, then any for validation.

    `targets` has those of each part's labels, and `identity` what else the fingerprint covers.
    """
    config = source.config
    rng = np.random.default_rng(config.seed)
    if len(parts) == 2:
        members = [np.arange(len(part.entries)) for part in parts]
    else:
        are_pairs = collator.splits_examples
        held_out = hold_out(parts[0].entries, config.validation_fraction, rng, are_pairs)
        members = [np.flatnonzero(~held_out), np.flatnonzero(held_out)]
        if not len(members[0]):
            raise UserError(
                f"{source.name} has too few different records to hold some out; add more, or set "
                "data.validation_path"
            )
    sizes = batch_size, seq_len
    train, validation = (
        pack(collator, parts[n], rng.permutation(members[n]), targets[n], *sizes, per_row=per_row)
        for n in (0, -1)
    )
    digest = hashlib.sha256(repr((*identity, config.seed, len(members[0]))).encode())
    for part in parts:
        part.hash_into(digest, "tokens", "scored", "index")
    dataset = Dataset(tokenizer, train, validation, digest.hexdigest(), per_row=per_row)
    return dataclasses.replace(dataset, labels_fingerprint=_hashed(targets))


def _hashed(targets: Sequence[Targets | None]) -> str:
    digest = hashlib.sha256()
    for part in targets:
        for array in part if isinstance(part, list) else [part]:
            digest.update(b"" if array is None else np.asarray(array, "<f8").tobytes())
    return digest.hexdigest()


def hold_out(
    index: np.ndarray, fraction: float, rng: np.random.Generator, are_pairs: bool = False
) -> np.ndarray:
    """Returns a mask of the validation examples. Duplicate texts or targets stay on one side.

    If they `are_pairs` for embeddings, so does a text that is another example's target.
    """
    texts, targets = index["text_key"], index["target_key"]
    most = fraction * len(index)
    groups = _groups_of_pairs(texts, targets, most) if are_pairs else _groups(texts, targets)
    order = rng.permutation(np.unique(groups))
    if are_pairs:  # whose chains can make one group of most of the data
        order = order[np.argsort(np.bincount(groups)[order] > most, stable=True)]
    examples, tokens = (np.bincount(groups, x)[order].cumsum() for x in (None, index["length"]))
    wanted = (examples <= most) & (tokens <= MAX_HELD_OUT)
    fewest = 2 if are_pairs and len(order) > 3 else 1  # one pair alone is always ranked first
    return np.isin(groups, order[: max(wanted.sum(), fewest)])


def _groups_of_pairs(firsts: np.ndarray, seconds: np.ndarray, most: float) -> np.ndarray:
    """Labels the pairs that are linked by a text in either place.

    If that leaves too few in groups of up to `most`, only the first texts link them.
    """
    bridges = np.intersect1d(firsts, seconds)  # each is added as a pair with itself
    groups = _groups(np.append(firsts, bridges), np.append(seconds, bridges))[: len(firsts)]
    in_small_groups = (np.bincount(groups)[groups] <= most).sum()
    return groups if in_small_groups >= most / 2 else _groups(firsts, firsts)


def _groups(text_keys: np.ndarray, target_keys: np.ndarray) -> np.ndarray:
    """Labels the connected components of examples that are linked by an equal text or target."""
    _, numbers, counts = np.unique(target_keys, return_inverse=True, return_counts=True)
    is_class = counts[numbers] > max(4, len(numbers) / 200)  # and would link nearly everything
    texts, targets = (
        np.unique(x, return_inverse=True)[1].astype(np.int32)
        for x in (text_keys, np.where(is_class, text_keys, target_keys))
    )
    groups = texts
    while True:
        before = groups
        for keys in (targets, texts):
            lowest = np.full(keys.max() + 1, len(keys), np.int32)
            np.minimum.at(lowest, keys, groups)
            groups = lowest[keys]
        groups = lowest[groups]  # a group is named by a text, so this halves each chain
        if np.array_equal(groups, before):
            return groups
