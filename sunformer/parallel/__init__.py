"""Meshes, collectives, ring attention and the ZeRO-style sharded optimizer."""
