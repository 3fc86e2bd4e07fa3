import pytest


def slow(*values):
    """Cases that `make test` leaves to `make test-slow`."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]
