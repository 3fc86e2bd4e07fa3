"""Records the kernel calls of a forward on the CPU, so that they can run again without it."""
