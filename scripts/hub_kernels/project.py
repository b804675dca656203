"""Finding kernel projects and reading their build.toml."""

import ast
import fcntl
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .config import read_build_toml
from .errors import ToolError

PACKAGE = Path(__file__).resolve().parent


@dataclass(frozen=True)
class Project:
    path: Path
    config: dict[str, Any]

    @classmethod
    def open(cls, path: Path) -> "Project":
        return cls(path.resolve(), read_build_toml(path / "build.toml"))

    @property
    def general(self) -> dict[str, Any]:
        return self.config["general"]

    @property
    def name(self) -> str:
        return self.general["name"]

    @property
    def module(self) -> str:
        return self.name.replace("-", "_")

    @property
    def backends(self) -> list[str]:
        return self.general["backends"]

    @property
    def noarch(self) -> bool:
        return "torch-noarch" in self.config

    def noarch_capabilities(self, backend: str) -> list[str]:
        """The GPUs that the loader is to accept for a variant without a library. An empty list stands for all."""
        return self.config.get("torch-noarch", {}).get("cuda_capabilities", []) if backend == "cuda" else []

    @property
    def package(self) -> Path:
        return self.path / "torch-ext" / self.module

    def package_files(self) -> dict[str, bytes]:
        """What kernel-builder would copy from the Python package, by relative path."""
        section = self.config.get("torch-noarch", self.config.get("torch", {}))
        suffixes = {f".{extension}" for extension in section.get("pyext", ["py", "pyi"])}
        files = read_tree(self.package)
        return {name: data for name, data in files.items() if Path(name).suffix in suffixes and name != "_ops.py"}

    def compiled_sources(self) -> list[str]:
        """The files that go into the library of any backend."""
        sections = [self.config.get("torch", {}), *self.config.get("kernel", {}).values()]
        return sorted({os.path.normpath(name) for section in sections for name in section.get("src", [])})

    def exported_names(self) -> list[str]:
        """The package's `__all__`, read without importing it."""
        for node in ast.parse((self.package / "__init__.py").read_bytes()).body:
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
                try:
                    return list(ast.literal_eval(node.value))
                except (ValueError, TypeError):
                    raise ToolError(f"{self.package / '__init__.py'}: `__all__` must be a list of literals") from None
        return []


def find(names: Sequence[str] = ()) -> list[Project]:
    """The kernels with these names or folders, or all of them."""
    known = {folder.name: folder for folder in _kernel_folders()}
    folders = [known.get(name, Path(name)) for name in names] or list(known.values())
    for folder in folders:
        if not (folder / "build.toml").is_file():
            raise ToolError(
                f"KERNEL {str(folder)!r} is neither one of {', '.join(known)} nor a folder with a build.toml"
            )
    return [Project.open(folder) for folder in dict.fromkeys(folder.resolve() for folder in folders)]


def root() -> Path:
    """The folder that holds the kernels."""
    if chosen := os.environ.get("HUB_KERNELS_ROOT"):
        return Path(chosen).resolve()
    if (Path.cwd() / "build.toml").is_file():
        return Path.cwd().parent
    for folder in (Path.cwd(), PACKAGE.parents[1]):
        if any(folder.glob("*/build.toml")):
            return folder
    return _unpack_bundled()


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "hub-kernels"


def read_tree(folder: Path) -> dict[str, bytes]:
    files = (path for path in sorted(folder.rglob("*")) if path.is_file() and path.parent.name != "__pycache__")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def write_tree(folder: Path, files: Mapping[str, bytes]) -> None:
    """Replace `folder` by these files. If writing fails, it stays as it was."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(prefix=".staging-", dir=folder.parent))
    try:
        for name, data in files.items():
            (staging / "new" / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / "new" / name).write_bytes(data)
        if folder.exists():
            folder.rename(staging / "old")
        (staging / "new").rename(folder)
    finally:
        if (staging / "old").exists() and not folder.exists():
            (staging / "old").rename(folder)
        shutil.rmtree(staging, ignore_errors=True)


def remove_staging(parent: Path) -> None:
    """What a killed `write_tree` left there. The caller holds the lock that writers take."""
    for staging in parent.glob(".staging-*"):
        shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Makes other runs of the tool wait. It locks the folder itself, so no lock file can end up in an upload."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def fingerprint(files: Mapping[str, bytes]) -> str:
    return hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()[:12]


def _kernel_folders() -> list[Path]:
    folders = sorted(config.parent for config in root().glob("*/build.toml"))
    if not folders:
        raise ToolError(f"{root()} has no kernels: no folder in it has a build.toml")
    return folders


def _unpack_bundled() -> Path:
    """An installed tool builds its kernels in the user's cache, since site-packages may be read-only."""
    files = read_tree(PACKAGE / "bundled")
    folder = cache_folder() / fingerprint(files)
    if files and not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with exclusive(folder.parent):
            if not folder.exists():  # Another run may be building in it by now.
                write_tree(folder, files)
    return folder
