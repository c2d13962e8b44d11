"""How one start of a run uses its links."""

from collections.abc import Sequence
from typing import NamedTuple


class Route(NamedTuple):
    """The config's own settings go before these. Only `chips` changes a result, by rounding."""

    order: Sequence[int] | None = None  # the rank at each place on the mesh
    chips: int = 1  # groups, in a ring of two levels
    bucket_bytes: int | None = None
    overlap: bool = False  # sends while it computes
    fast: bool = False  # a link takes less time than two more copies of its messages would
