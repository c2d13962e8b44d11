"""Models that were not written for sunformer, under `accelerate`; and attention with mods."""
