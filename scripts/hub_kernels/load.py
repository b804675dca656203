"""Loading a kernel as its users do."""

import importlib
from pathlib import Path
from types import ModuleType

from kernels import get_local_kernel

from .build import build, default_backend
from .errors import ToolError
from .project import Project


def load_from(project: Project, backend: str, artifact: Path | None) -> ModuleType:
    """What the flags --backend and --artifact select."""
    if backend == "installed":
        return load_artifact(project, artifact) if artifact else load_installed(project)
    if artifact:
        raise ToolError("--artifact needs --backend installed")
    return load_source(project)


def load_source(project: Project) -> ModuleType:
    """Build the kernel if it is stale, and load that build."""
    return load_artifact(project, build(project).variant)


def load_artifact(project: Project, artifact: Path) -> ModuleType:
    """`artifact` is a variant, a `build` folder, or a folder that holds one."""
    if not artifact.is_dir():
        raise ToolError(f"the artifact {artifact} is not a directory")
    try:
        module = get_local_kernel(artifact.resolve(), backend=default_backend(project))
    except (OSError, RuntimeError, ValueError) as error:
        raise ToolError(f"cannot load {project.name} from {artifact}: {error}") from error
    return _identified(project, module, str(artifact))


def load_installed(project: Project) -> ModuleType:
    try:
        module = importlib.import_module(project.module)
    except ImportError as error:
        raise ToolError(f"cannot import {project.module} ({error}): install it, or give --artifact DIR") from error
    return _identified(project, module, f"the installed package {project.module!r}")


def _identified(project: Project, module: ModuleType, origin: str) -> ModuleType:
    """Other packages share our names: hydra-core installs `hydra`, for one."""
    names = project.exported_names()
    if names and not any(callable(getattr(module, name, None)) for name in names):
        raise ToolError(f"{origin} is not the {project.name} kernel: it has none of {', '.join(names)}")
    return module
