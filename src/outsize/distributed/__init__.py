"""Starts the ranks of a job, joins them, and ends them all when one fails."""
