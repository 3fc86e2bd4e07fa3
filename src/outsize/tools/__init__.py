"""The jobs that are built on the engine and the planner: batch, convert, advice and explain."""
