"""Describes a part that was given in Python, so that a run's settings tell it from another."""

import inspect

import optax

_DEEPEST = 8  # closures may refer to each other


def describe_part(part: object, depth: int = 0) -> str:
    """Returns a function's name with the numbers and functions in its closure, or a class name."""
    if isinstance(part, optax.GradientTransformation):
        return describe_part(part.update, depth)
    if not inspect.isfunction(part):
        return getattr(part, "__qualname__", type(part).__qualname__)

    inner = []
    for name, value in inspect.getclosurevars(part).nonlocals.items() if depth < _DEEPEST else ():
        for x in value if type(value) is tuple else [value]:
            if isinstance(x, int | float):
                inner.append(f"{name}={x}")
            elif inspect.isfunction(x) or isinstance(x, optax.GradientTransformation):
                inner.append(describe_part(x, depth + 1))
    name = part.__qualname__.replace(".<locals>", "").removesuffix("_fn").removesuffix(".update")
    if name == "with_extra_args_support":  # which optax puts around each link of a chain
        return ", ".join(inner)
    return f"{name}({', '.join(inner)})" if inner else name
