"""A checkpoint's arrays by name, and whether they fit a model."""

from collections.abc import Mapping

import numpy as np

from sunformer.errors import UserError
from sunformer.parallel.shards import Shape

Arrays = dict[str, np.ndarray]


def weights_in(arrays: Arrays) -> Arrays:
    """Returns the model's weights by parameter name: their average, where the run kept one."""
    weights = Arrays()
    for prefix in ("weights/", "average/weights/"):
        weights |= {k.removeprefix(prefix): x for k, x in arrays.items() if k.startswith(prefix)}
    return weights


def require_weights(weights: Arrays, shapes: Mapping[str, Shape]) -> None:
    if difference := shape_difference(weights, {k: x for k, x in shapes.items() if all(x)}):
        raise UserError(f"the checkpoint holds another model's weights: {difference}")


def shape_difference(saved: Arrays, wanted: Mapping[str, Shape]) -> str | None:
    """Describes the first array that is absent or has another shape, if there is one."""
    shapes = {name: x.shape for name, x in saved.items()}
    different = shapes.items() ^ wanted.items()
    if not different:
        return None
    name = min(different)[0]
    there, here = (f"has shape {x[name]}" if name in x else "is absent" for x in (shapes, wanted))
    return f"{name} {there} in it, and {here} in this one's"
