"""Chooses the fusion and the tile sizes from the lengths and the size of fast memory."""

import dataclasses
from typing import Literal, NamedTuple

from sunformer.ops.tiles import Tiles, with_defaults

Fusion = Literal["none", "coarse", "fine"]

STRIP = 16  # tiles of queries are multiples of this, and tiles of keys
PANEL = 64  # of this: the units of ops/native/kernels.h


class Tiling(NamedTuple):
    """A fusion, and the numbers of queries and of keys in a tile."""

    fusion: Fusion
    query_tile: int
    key_tile: int  # under coarse fusion, all the keys


@dataclasses.dataclass(frozen=True)
class AttentionPlan:
    """The back end, fusion and tile sizes with which a call of `attention` runs.

    Tiles are None where there are none, or where the back end chooses them.
    """

    backend: str
    fusion: str
    query_tile: int | None = None
    key_tile: int | None = None
    instruction_set: str | None = None  # of the native back end

    @property
    def tiling(self) -> Tiling:
        return Tiling._make((self.fusion, self.query_tile, self.key_tile))


def with_tiles(tiling: Tiling, tiles: Tiles | None) -> Tiling:
    """Returns `tiling` with the caller's sizes. Coarse fusion still takes all the keys."""
    queries, keys = with_defaults(tiles, tiling[1:])
    return Tiling(tiling.fusion, queries, tiling.key_tile if tiling.fusion == "coarse" else keys)


def working_set(query_tile: int, key_tile: int, head_size: int, operand_bytes: int = 4) -> int:
    """Returns the bytes that one core keeps in fast memory, in the hungrier of the two passes."""
    operand, total = operand_bytes * head_size, 4 * head_size  # a row of each; sums are float32
    # Forward: queries and outputs, keys and values, and one strip of scores.
    forward = query_tile * (operand + total) + key_tile * (2 * operand + 4 * STRIP)
    # Backward: keys in two layouts, values, dk and dv; a panel's worth of q, d_out and dq; and
    # their weights and d_scores.
    backward = key_tile * (3 * operand + 2 * total) + PANEL * (3 * total + 2 * 4 * PANEL)
    return max(forward, backward)


def choose_tiling(
    queries: int,
    keys: int,
    head_size: int,
    fast_memory: int,
    *,
    fusion: str = "auto",
    operand_bytes: int = 4,
) -> Tiling:
    """Returns the largest tiles that fit in `fast_memory` bytes, or the smallest if none does.

    "auto" is coarse when one head's keys and values fit, and otherwise fine. `fast_memory` is a
    core's own: its second-level cache, or the 256 KB of local memory on the SW26010-Pro.
    `operand_bytes` is 2 where the processor multiplies 16-bit numbers without widening them.
    """
    if fusion not in ("auto", "coarse", "fine"):
        raise ValueError(f"fusion must be 'auto', 'coarse' or 'fine', got {fusion!r}")

    def fits(query_tile: int, key_tile: int) -> bool:
        return working_set(query_tile, key_tile, head_size, operand_bytes) <= fast_memory

    all_keys = max(PANEL, -(-keys // PANEL) * PANEL)
    key_tile = PANEL
    while fits(STRIP, 2 * key_tile):
        key_tile *= 2
    query_tile = STRIP
    while query_tile < queries and fits(2 * query_tile, key_tile):
        query_tile *= 2

    if fusion == "coarse" or (fusion == "auto" and fits(STRIP, all_keys)):
        return Tiling("coarse", query_tile, all_keys)
    # Where all keys would fit, fine fusion takes half of them: one tile would make it coarse.
    return Tiling("fine", query_tile, min(key_tile, -(-all_keys // (2 * PANEL)) * PANEL))
