"""Our model for lm-evaluation-harness, beside its own `hf`."""
