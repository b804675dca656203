# Generated from common/integers.py by `scripts/run sync`. Edit that file, not this one.
"""Integer arithmetic for plans."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_two(n: int) -> int:
    """Return the smallest power of two that is at least `n`."""
    return 1 << (n - 1).bit_length()
