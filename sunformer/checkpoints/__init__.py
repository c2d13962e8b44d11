"""What a run keeps on disk: its workdir and its checkpoints."""
