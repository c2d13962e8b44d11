"""Autotuning of the kernels' settings, and profiling."""
