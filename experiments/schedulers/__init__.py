"""Runs under schedulers: Slurm, Ray and Kubernetes, sweeps, and sharded checkpoints."""
