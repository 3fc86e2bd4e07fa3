"""Integer arithmetic that sizes and offsets need."""


def ceil_div(dividend: int, divisor: int) -> int:
    """Divide and round up, exactly."""
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `value`."""
    return ceil_div(value, multiple) * multiple


def round_down(value: int, multiple: int) -> int:
    """Return the largest multiple of `multiple` that is at most `value`."""
    return value // multiple * multiple
