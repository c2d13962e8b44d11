"""Time to a loss beside PyTorch, the cost of Muon, and starting on large shards."""
