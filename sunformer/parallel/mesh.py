"""The mesh that the step is mapped over."""

import jax
import numpy as np
from jax.sharding import Mesh

DATA = "data"


def make_mesh(data: int = 1) -> Mesh:
    return Mesh(np.array(jax.devices()[:data]).reshape(data), (DATA,))
