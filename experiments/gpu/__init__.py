"""Benchmarks on an NVIDIA GPU, beside PyTorch."""
