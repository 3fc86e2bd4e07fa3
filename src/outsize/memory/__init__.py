"""Carries out a layout: resident weights, the rings that stream the rest, and KV pages."""
