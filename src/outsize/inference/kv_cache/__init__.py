"""Decides which request has which part of the cache, and which computed prefixes are kept."""
