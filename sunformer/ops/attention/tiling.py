"""Chooses the fusion and the tile sizes from the lengths and the size of fast memory."""

from typing import Literal, NamedTuple

Fusion = Literal["none", "coarse", "fine"]

STRIP = 16  # tiles of queries are multiples of this, and tiles of keys
PANEL = 64  # of this: the units of ops/native/kernels.h


class Tiling(NamedTuple):
    fusion: Fusion
    query_tile: int
    key_tile: int  # under coarse fusion, all the keys


def working_set(query_tile: int, key_tile: int, head_size: int) -> int:
    """Bytes that one core keeps in fast memory, all float32, in the hungrier of the two passes."""
    # Forward: queries and outputs, keys and values, and one strip of scores.
    forward = 2 * query_tile * head_size + 2 * key_tile * head_size + STRIP * key_tile
    # Backward: keys in two layouts, values, dk and dv; a panel's worth of q, d_out and dq; and
    # their weights and d_scores.
    backward = 5 * key_tile * head_size + 3 * PANEL * head_size + 2 * PANEL * PANEL
    return 4 * max(forward, backward)


def choose_tiling(
    queries: int, keys: int, head_size: int, fast_memory: int, fusion: str = "auto"
) -> Tiling:
    """The largest tiles that fit in `fast_memory` bytes, or the smallest if none does.

    "auto" is coarse when one head's keys and values fit, and otherwise fine. `fast_memory` is a
    core's own: its second-level cache, or the 256 KB of local memory on the SW26010-Pro.
    """
    if fusion not in ("auto", "coarse", "fine"):
        raise ValueError(f"fusion must be 'auto', 'coarse' or 'fine', got {fusion!r}")

    def fits(query_tile: int, key_tile: int) -> bool:
        return working_set(query_tile, key_tile, head_size) <= fast_memory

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
