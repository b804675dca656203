from enum import IntFlag


class Part(IntFlag):
    """What a CUDA operator does around its kernel."""

    GUARD = 1
    STREAM = 2
    ALLOCATE = 4
    LAUNCH = 8
