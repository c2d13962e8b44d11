"""An image classification dataset. Each image is decoded once, into a temporary file."""

import dataclasses
import hashlib
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from sunformer.batch import Batch, Packing
from sunformer.data.batches import Work, step_indices
from sunformer.data.cache import report
from sunformer.data.dataset import Dataset, hold_out
from sunformer.data.packing import Targets, gather_targets
from sunformer.data.preprocessors import Preprocessor
from sunformer.data.readers import Notes
from sunformer.data.records import Record, read_records
from sunformer.data.sources import Source
from sunformer.errors import UserError


def read_image(preprocessor: Preprocessor, record: Record) -> np.ndarray:
    """Reads a record's image as uint8 patches. A table's paths are relative to its folder."""
    if record.where == record.text:  # it is no row
        return preprocessor.read(str(record.text))
    if not (path := str(record.text).strip()):
        raise UserError(f"{record.where}: the path is blank")
    try:
        return preprocessor.read(str(Path(record.file).parent / path))
    except UserError as error:
        raise UserError(f"{record.where}: {error}") from None


def image_inputs(preprocessor: Preprocessor, images: np.ndarray) -> tuple[np.ndarray, Packing]:
    """Normalizes images into model inputs: placeholder tokens, and a `Packing` with the patches."""
    patches = preprocessor.normalized(images)
    tokens = np.zeros(patches.shape[:2], np.int32)
    return tokens, Packing(gather_positions=tokens[:, :1], patches=patches)


class Decoded(NamedTuple):
    """A source's decoded images and their labels."""

    pixels: np.ndarray  # uint8 (images, patches, patch size), from `Preprocessor.read`
    labels: list[str]  # the distinct labels, sorted
    entries: np.ndarray  # each one's `label` among those, and keys that are equal for equal pixels


def decode(
    source: Source, preprocessor: Preprocessor, label: Callable[[Record], str] | None
) -> Decoded:
    """Decodes every image into a memory-mapped file. `label` reads a record's label, if needed."""
    notes = Notes()
    records = list(read_records(source, notes))
    report(source, notes)
    if not records:
        raise UserError(f"{source.name} is empty: it has no records")
    names, numbers = np.unique(
        [_read_label(label, x) if label else "" for x in records], return_inverse=True
    )
    shape = len(records), *read_image(preprocessor, records[0]).shape
    size = np.prod(shape)
    folder = tempfile.gettempdir()
    if size > shutil.disk_usage(folder).free:
        raise UserError(
            f"{source.name} takes {size / 2**30:.1f} GiB once it is decoded, which {folder} does "
            "not have; set TMPDIR to a larger disk"
        )
    dtype = [(x, "i8") for x in ("label", "text_key", "target_key", "length")]
    entries = np.zeros(len(records), dtype)
    with tempfile.TemporaryFile() as file:
        progress = tqdm(records, "Reading", unit=" pictures", delay=2, leave=False)
        for number, record in enumerate(progress):
            pixels = read_image(preprocessor, record).tobytes()
            file.write(pixels)
            key = int.from_bytes(hashlib.sha256(pixels).digest()[:7])
            entries[number] = numbers[number], key, key, 1
        file.flush()
        return Decoded(np.memmap(file, np.uint8, "r", shape=shape), names.tolist(), entries)


def _read_label(label: Callable[[Record], str], record: Record) -> str:
    """Returns a record's label. An error names the record."""
    if record.label is None:
        raise UserError(
            f"{record.where} has no label; put each class's pictures in a folder of its own, "
            "or give a table with the columns path and label"
        )
    try:
        return label(record)
    except UserError as error:
        raise UserError(f"{record.where}: {error}") from None


@dataclasses.dataclass(frozen=True)
class ImageSplit:
    """A split of images. Each epoch is reshuffled, and a batch may span two epochs."""

    preprocessor: Preprocessor
    pixels: np.ndarray
    members: np.ndarray  # the images that belong to this split
    labels: np.ndarray  # the class of each member
    rows: int
    class_weights: np.ndarray | None = None

    @property
    def length(self) -> int:
        return self.pixels.shape[1] + 1

    @property
    def steps_per_epoch(self) -> float:
        return len(self.members) / self.rows

    @property
    def work(self) -> Work:
        return Work(self.rows * self.length, self.rows * self.length**2, self.rows)

    def get_batch(self, seed: int, step: int, share: range | None = None) -> Batch:
        chosen = step_indices(seed, step, self.rows, len(self.members))
        keys = np.random.default_rng([seed, step]).integers(2**32, size=(self.rows, 2))
        return self._batch(chosen, keys, share or range(self.rows))

    def tokens_in(self, seed: int, step: int) -> int:
        return self.rows * self.length

    def eval_batches(self, rows: int, share: range | None = None) -> Iterator[Batch]:
        for first in range(0, len(self.members), rows):
            chosen = np.arange(first, min(first + rows, len(self.members)))
            yield self._batch(chosen, np.zeros((rows, 2)), share or range(rows))

    def opening(self, count: int) -> list[int]:
        return []

    def describe(self) -> str:
        return (
            f"{len(self.members):,} pictures of {self.length - 1} patches; a step takes {self.rows}"
        )

    def _batch(self, chosen: np.ndarray, keys: np.ndarray, share: range) -> Batch:
        """Builds the batch of these images. Padding rows repeat the last one, and weigh 0."""
        rows = np.minimum(share, len(chosen) - 1)
        tokens, packing = image_inputs(self.preprocessor, self.pixels[self.members[chosen[rows]]])
        labels = self.labels[chosen[rows]]
        weights = (rows == share).astype(np.float32)
        if self.class_weights is not None:
            weights *= self.class_weights[labels]
        return Batch(
            tokens, labels[:, None], weights[:, None], keys[rows].astype(np.uint32), packing
        )


def image_dataset(
    source: Source,
    preprocessor: Preprocessor,
    parts: Sequence[Decoded],
    targets: Sequence[Targets],
    labels: Sequence[str],
    rows: int,
) -> Dataset:
    """Splits images. `parts` has the source's, then any for validation, and `targets` theirs."""
    config = source.config
    members = [np.arange(len(part.entries)) for part in parts]
    if len(parts) == 1:
        rng = np.random.default_rng(config.seed)
        held_out = hold_out(parts[0].entries, config.validation_fraction, rng)
        members = [np.flatnonzero(~held_out), np.flatnonzero(held_out)]
        if not len(members[0]):
            raise UserError(f"{source.name} has too few different pictures to hold some out")

    def split(number: int) -> ImageSplit:
        classes = gather_targets(targets[number], parts[number].entries["label"])
        indices = members[number]
        return ImageSplit(preprocessor, parts[number].pixels, indices, classes[indices], rows)

    digest = hashlib.sha256(repr((labels, config.seed, len(members[0]))).encode())
    for part in parts:
        digest.update(part.entries.tobytes())
    return Dataset(preprocessor, split(0), split(-1), digest.hexdigest())
