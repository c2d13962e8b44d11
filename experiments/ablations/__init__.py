"""One module for each ablation, with a function `run(lab)` that returns a `Finding`."""

# Those that test the thesis, in the report's order. Any other module's claims are listed apart.
THESIS = ("fusion", "precision", "pretrained", "optimizer", "ring", "together", "cost", "scale")
