"""Benchmarks and ablations. Run each as `python -m experiments.NAME`."""
