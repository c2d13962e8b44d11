"""Meshes, collectives and the sharded optimizer."""
