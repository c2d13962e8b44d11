"""Numbers from callers, which are as often NumPy's as Python's."""

from typing import TypeVar

import jax
import numpy as np

T = TypeVar("T")


def plain(value: T) -> T:
    """Converts a NumPy or JAX scalar to a Python number, and returns anything else as it is."""
    if isinstance(value, np.generic | np.ndarray | jax.Array) and not value.ndim:
        return value.item()
    return value
