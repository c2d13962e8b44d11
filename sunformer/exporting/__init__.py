"""Writes a model for other tools: Transformers, PEFT, llama.cpp and StableHLO."""
