"""Flax NNX modules, built from shared layers."""
