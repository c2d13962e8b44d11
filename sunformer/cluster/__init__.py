"""Launching a run's processes, and fault tolerance: heartbeats, stragglers, hangs and restarts."""
