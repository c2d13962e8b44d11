"""The typed fields of a run, and their files."""
