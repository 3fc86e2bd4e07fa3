"""Plans a job again and again with something changed, to find its alternatives and its limits."""
