"""Objectives, the one jitted step and the one loop."""
