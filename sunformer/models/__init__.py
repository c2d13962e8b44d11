"""The transformer as Flax NNX modules. Start at transformer.py, then block.py."""
