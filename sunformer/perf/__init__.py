"""What the machine can do: its fast memory, its allocator and its measured peaks."""
