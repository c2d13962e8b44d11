"""The communication plan that is chosen each time a run starts."""

from collections.abc import Sequence
from typing import NamedTuple


class Route(NamedTuple):
    """The ring's order and levels, the bucket size and overlap, as they suit the links.

    The config's own settings override these. `chips` and a pipeline change a result by rounding.
    """

    order: Sequence[int] | None = None  # the rank at each place on the mesh
    chips: int = 1  # groups, in a ring of two levels
    bucket_bytes: int | None = None
    overlap: bool = False  # sends while it computes
    fast: bool = False  # a link takes less time than two more copies of its messages would
