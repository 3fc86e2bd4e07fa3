"""Caches a mixture's experts in RAM and VRAM, and reads the others when a router chooses them."""
