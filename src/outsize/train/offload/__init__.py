"""Keeps training state in RAM or on disk, and brings it to the device one unit at a time."""
