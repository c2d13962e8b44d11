"""Three uses beyond text. Of sunformer, they name only what is in its `__all__`."""
