"""The C++ ops as `torch.ops.kernel_lab`, with no Hub loader in between, and without their gradients."""

import sys
import warnings
from functools import cache
from pathlib import Path
from typing import Any

import torch

LAB = Path(__file__).resolve().parents[1]
NAMESPACE = "kernel_lab"


def build_extension(verbose: bool = False) -> Any:
    """Compiles what is stale, and returns `torch.ops.kernel_lab`. If it cannot, it warns why, and returns None."""
    try:
        library = _load()
    except (ImportError, OSError, RuntimeError) as error:
        warnings.warn(f"cannot build kernel-lab's extension: {error}", RuntimeWarning, stacklevel=2)
        return None
    if verbose:
        print(f"Loaded {library}", file=sys.stderr)
    return getattr(torch.ops, NAMESPACE)


@cache  # A second library in one namespace would abort the process.
def _load() -> Path:
    sys.path.append(str(LAB.parent / "scripts"))
    from hub_kernels.errors import ToolError
    from hub_kernels.library import build_library
    from hub_kernels.project import Project

    try:
        library = build_library(Project.open(LAB), NAMESPACE)
    except ToolError as error:
        raise RuntimeError(str(error)) from None
    torch.ops.load_library(library)
    return library
