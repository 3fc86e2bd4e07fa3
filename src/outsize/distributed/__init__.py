"""Starts the ranks of a job, connects them, and ends them all when one fails."""
