"""The host: its processor and memory, the allocator, the timer and the disk cache."""
