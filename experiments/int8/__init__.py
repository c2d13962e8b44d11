"""What int8 buys and what it costs: `python -m experiments.int8`."""
