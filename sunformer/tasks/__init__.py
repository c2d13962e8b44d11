"""What a model learns. Each task is one file, on the interface of `base.Task`."""
