"""Files that a benchmark writes. Their paths are checked before it runs, so that no result is lost afterwards."""

import io
import os
import stat
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import ToolError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PLOT_FORMATS = ("png", "svg", "pdf")


def check_destination(flag: str, path: Path) -> None:
    """It makes a file there, since permissions do not tell: root has them all, even in /proc."""
    with _blaming(flag, path):
        target = Path(os.path.realpath(path))
        with suppress(FileNotFoundError):
            if not stat.S_ISREG(target.stat().st_mode):
                raise ToolError(f"{flag} {path} is not a regular file")
            target.open("r+b").close()
        with _partial(target) as partial:
            partial.write_bytes(b"\n")


def check_plot(path: Path) -> None:
    if path.suffix[1:].lower() not in PLOT_FORMATS:
        raise ToolError(f"--plot {path} must end in one of .{', .'.join(PLOT_FORMATS)}")
    check_destination("--plot", path)


def write(flag: str, path: Path, data: bytes) -> None:
    """An earlier file stays whole until the new one is."""
    target = Path(os.path.realpath(path))
    with _blaming(flag, path), _partial(target) as partial:
        partial.write_bytes(data)
        partial.replace(target)


def save_figure(figure: "Figure", path: Path) -> None:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=path.suffix[1:].lower(), dpi=150)
    write("--plot", path, buffer.getvalue())


def rescue(text: str) -> None:
    """Keeps results that cannot go where --json asks: in a temporary file or, on a full disk, on standard error."""
    try:
        with tempfile.NamedTemporaryFile("w", prefix="bench-", suffix=".json", delete=False) as file:
            file.write(text)
    except OSError:
        print(text, end="", file=sys.stderr)
    else:
        print(f"The results are kept in {file.name}", file=sys.stderr)


@contextmanager
def _partial(target: Path) -> Iterator[Path]:
    partial = target.with_name(f".partial-{uuid.uuid4().hex}")
    try:
        yield partial
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def _blaming(flag: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ToolError(f"{flag} {path} cannot be written: {error.strerror}") from None
