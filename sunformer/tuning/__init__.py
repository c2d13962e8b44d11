"""Boost levels, timing the candidates, and profiling."""
