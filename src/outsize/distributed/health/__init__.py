"""Notices when a rank has died or is stuck, and ends the job with one message."""
