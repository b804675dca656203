"""Files that a benchmark writes. Their paths are checked before it runs, so that no result is lost afterwards."""

import io
import os
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import ToolError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PLOT_FORMATS = ("png", "svg", "pdf")


def check_destination(flag: str, path: Path) -> None:
    target = path.resolve()
    if target.exists() and not target.is_file():
        raise ToolError(f"{flag} {path} is not a regular file")
    if not target.parent.is_dir() or not os.access(target.parent, os.W_OK):
        raise ToolError(f"{flag} {path}: {target.parent} is not a writable directory")


def check_plot(path: Path) -> None:
    if path.suffix[1:].lower() not in PLOT_FORMATS:
        raise ToolError(f"--plot {path} must end in one of .{', .'.join(PLOT_FORMATS)}")
    check_destination("--plot", path)


def write(path: Path, data: bytes) -> None:
    """An earlier file stays whole until the new one is."""
    path = path.resolve()
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def save_figure(figure: "Figure", path: Path) -> None:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=path.suffix[1:].lower(), dpi=150)
    write(path, buffer.getvalue())
