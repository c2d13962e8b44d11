"""Numbers from callers, which are as often NumPy's as Python's."""

from typing import TypeVar

import jax
import numpy as np

T = TypeVar("T")


def plain(value: T) -> T:
    """Python's own number for a scalar of NumPy's or JAX's. Anything else stays as it is."""
    if isinstance(value, np.generic | np.ndarray | jax.Array) and not value.ndim:
        return value.item()
    return value
