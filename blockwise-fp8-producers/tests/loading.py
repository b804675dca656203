"""Finding the build to test."""

import base64
import hashlib
import json
import os
from pathlib import Path

import torch
from kernels import get_local_kernel

PROJECT = Path(__file__).resolve().parents[1]
NAME = "blockwise-fp8-producers"
HOW_TO_BUILD = f"run `scripts/run build {NAME}` in the repository, or `nix run .#build-and-copy` in the kernel's folder"


def load_source_ops(project=PROJECT):
    """The build in `build/`, provided that it is of the sources beside it."""
    build = project / "build"
    try:
        has_cuda = any(build.glob("torch*-cu[0-9]*")) or torch.cuda.is_available()
        kernel = get_local_kernel(build, backend=None if has_cuda else "cpu")
    except (OSError, RuntimeError, ValueError) as error:
        raise RuntimeError(f"{build} has no build that loads here: {HOW_TO_BUILD}") from error
    if changed := changed_sources(project, Path(kernel.__file__).parent):
        raise RuntimeError(f"the build is stale, since {', '.join(changed)} changed: {HOW_TO_BUILD}")
    return kernel


def changed_sources(project, variant):
    def digest(path):
        return base64.b64encode(hashlib.sha256(path.read_bytes()).digest()).decode() if path.is_file() else None

    package = Path("torch-ext", NAME.replace("-", "_"))
    patterns = "*.py", "_*/**/*.py"  # A build has other folders, but only the package's start with an underscore.
    folders = project / package, variant
    found = (path.relative_to(folder) for folder in folders for pattern in patterns for path in folder.glob(pattern))
    names = set(found) - {Path("_ops.py")}
    built = {str(package / name): digest(variant / name) for name in sorted(names)}
    recorded = json.loads((variant / "metadata.json").read_bytes()).get("compiled-from")
    changed = [name for name, hashed in {**built, **(recorded or {})}.items() if digest(project / name) != hashed]
    if recorded is None:  # A Nix build does not record its C++ sources.
        native = [project / "build.toml", *project.glob("csrc/**/*.*"), *project.glob("torch-ext/*.*")]
        placed = (variant / "metadata.json").stat().st_ctime
        changed += [str(path.relative_to(project)) for path in native if path.stat().st_mtime > placed]
    return changed


def load_kernel():
    """The build that KERNEL_VARIANT or LOCAL_KERNELS names, or else the one in `build/`."""
    entries = (entry.partition("=") for entry in os.environ.get("LOCAL_KERNELS", "").split(":"))
    named = os.environ.get("KERNEL_VARIANT") or next((path for repo, _, path in entries if repo.endswith(NAME)), None)
    return get_local_kernel(Path(named)) if named else load_source_ops()
