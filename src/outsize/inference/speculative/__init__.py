"""Speculative decoding: draft tokens are proposed cheaply, and verified in one forward step."""
