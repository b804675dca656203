"""Reading a file that a user names, which may be huge or have no end."""

from pathlib import Path


def read_at_most(file: Path, *, kib: int) -> bytes:
    """The whole file, which may be a pipe. Raises `ValueError` if it is larger."""
    with file.open("rb") as stream:
        data = stream.read(kib * 1024 + 1)
    if len(data) > kib * 1024:
        raise ValueError(f"it is larger than the limit of {kib:,} KiB")
    return data
