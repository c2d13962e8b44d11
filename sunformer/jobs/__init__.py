"""The public `train`, `evaluate`, `predict` and `export`, which put the parts together."""
