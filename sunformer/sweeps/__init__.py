"""Many runs at once: the trials of a grid or a search, and the executors that run them."""
