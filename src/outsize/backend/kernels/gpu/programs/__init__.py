"""The Triton programs. Only the launcher imports them, since Triton is large and may be missing."""
