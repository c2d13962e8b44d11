"""Tile sizes that a caller gives, and the default ones of a matmul."""

from sunformer.perf.machine import fast_memory_bytes
from sunformer.scalars import plain

Tiles = tuple[int | None, int | None]  # None keeps that size's default

_DEPTH_WORDS = 256  # a panel of B this deep fills half of a first-level cache, with AVX2
_MAX_ROWS = 384


def with_defaults(tiles: Tiles | None, defaults: tuple[int, int]) -> tuple[int, int]:
    """Validates a pair of tile sizes, and fills each None from `defaults`."""
    if tiles is None:
        return defaults
    if not isinstance(tiles, tuple | list) or len(tiles) != 2:
        raise ValueError(f"tiles must be a pair of sizes, got {tiles!r}")
    tiles = plain(tiles[0]), plain(tiles[1])
    if not all(size is None or (type(size) is int and size > 0) for size in tiles):
        raise ValueError(f"tiles must be positive integers or None, got {tiles!r}")
    return tiles[0] or defaults[0], tiles[1] or defaults[1]


def given_tiles(tiles: Tiles | None) -> Tiles | None:
    """Validates a pair of tile sizes, and returns it, or None if neither size is given."""
    sizes = with_defaults(tiles, (0, 0))
    return (sizes[0] or None, sizes[1] or None) if any(sizes) else None


def matmul_tiles(tiles: Tiles | None, paired: bool) -> tuple[int, int]:
    """Returns a float matmul's tile, as rows and depth.

    By default the slice of the left operand fills half of fast memory.
    """
    rows = min(fast_memory_bytes() // (2 * 4 * _DEPTH_WORDS), _MAX_ROWS)
    return with_defaults(tiles, (rows, _DEPTH_WORDS * (2 if paired else 1)))


def int8_tiles(tiles: Tiles | None) -> tuple[int, int]:
    """Returns an int8 matmul's tile, as rows and the bytes of the left operand's slice."""
    rows, depth = with_defaults(tiles, (_MAX_ROWS, 0))
    return rows, rows * depth or fast_memory_bytes() // 2
