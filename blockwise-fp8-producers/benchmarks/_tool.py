"""Makes the tool importable from a checkout, and loads the kernel with it."""

import sys
from pathlib import Path
from types import ModuleType

KERNEL = Path(__file__).resolve().parents[1]
sys.path.append(str(KERNEL.parent / "scripts"))

from hub_kernels.errors import ToolError  # noqa: E402
from hub_kernels.load import load_artifact, load_source  # noqa: E402
from hub_kernels.project import Project  # noqa: E402


def load(repo: Path) -> ModuleType:
    """`repo` is a kernel folder, which is built if it is stale, or a build."""
    try:
        if (repo / "build.toml").is_file():
            return load_source(Project.open(repo))
        return load_artifact(Project.open(KERNEL), repo)
    except ToolError as error:
        sys.exit(f"error: --repo: {error}")
