"""A compiled kernel as one bare library, for programs that call `torch.ops.load_library` and a fixed namespace.

A Hub build must not use such a name: loading two libraries with one namespace aborts the process. So the sources are
compiled again, and the result stays out of `build/`, which is uploaded.
"""

import re
from pathlib import Path

from .build import default_backend
from .config import read_toml
from .errors import ToolError
from .native import compile_library, settings
from .project import Project, exclusive, fingerprint, read_tree, remove_staging, write_tree
from .recipe import Recipe

CONFIG = "library.toml"  # kernel-builder refuses unknown keys in build.toml


def declared_namespace(project: Project) -> str | None:
    """That of the library which `build` is to make too, if any."""
    file = project.path / CONFIG
    if not file.exists():
        return None
    namespace = read_toml(file).get("namespace")
    if not isinstance(namespace, str) or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", namespace):
        raise ToolError(f"{file}: `namespace` must be a C identifier, got {namespace!r}")
    if project.noarch:
        raise ToolError(f"{file}: {project.name} is not compiled, so it has no library")
    return namespace


def build_library(project: Project, namespace: str, backend: str | None = None) -> Path:
    """Compiles it into the kernel's `lib/` unless it is current."""
    recipe = Recipe.of(project, backend or default_backend(project))
    folder, name = project.path / "lib" / recipe.variant / namespace, f"{namespace}.so"

    def stamp(library: bytes) -> bytes:
        return fingerprint({name: library, "": repr((recipe, settings(recipe))).encode()}).encode()

    with exclusive(project.path):
        remove_staging(folder.parent)
        found = read_tree(folder)
        if name not in found or found.get("stamp") != stamp(found[name]):
            library = compile_library(recipe, namespace)
            write_tree(folder, {name: library, "stamp": stamp(library)})
    return folder / name
