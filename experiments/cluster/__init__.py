"""The parts of `python -m experiments.faults`."""
