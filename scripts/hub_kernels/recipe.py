"""What build.toml says about a compiled kernel's library."""

import os
import platform
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import toolchain
from .errors import ToolError
from .project import Project


@dataclass(frozen=True)
class Section:
    """`[torch]`, or one `[kernel.*]`."""

    sources: list[str]
    includes: list[str]
    cxx_flags: list[str]
    cuda_flags: list[str]
    capabilities: list[str]


@dataclass(frozen=True)
class Recipe:
    """What goes into one backend's library. Making one needs no compiler."""

    backend: str
    stable_abi: tuple[int, int] | None
    sections: list[Section]
    files: dict[str, bytes]

    @classmethod
    def of(cls, project: Project, backend: str, for_any_gpu: bool = False) -> "Recipe":
        import torch

        general = project.config["torch"]
        tables = [table for table in project.config.get("kernel", {}).values() if table["backend"] == backend]
        if not tables:
            raise ToolError(f"{project.name} is a compiled kernel, and has no [kernel.*] section for {backend}")
        if backend == "cuda":
            cuda = toolchain.torch_cuda()
            tables = [table for table in tables if toolchain.numbers(table.get("cuda-minver", "0.0")) <= cuda]
        sections = [_section(table, backend, for_any_gpu) for table in (general, *tables)]

        declared = general.get("stable-abi")
        declared = declared.get(backend) if isinstance(declared, dict) else declared
        stable_abi = None if declared is None else toolchain.numbers(declared)
        if stable_abi and stable_abi > toolchain.numbers(torch.__version__):
            raise ToolError(f"{project.name} needs torch {declared} or later, and this is {torch.__version__}")
        names = {name for section in sections for name in section.sources}
        return cls(backend, stable_abi, sections, {name: _read(project, name) for name in sorted(names)})

    @property
    def capabilities(self) -> list[str]:
        return sorted(
            {c for section in self.sections for c in section.capabilities}, key=lambda c: (toolchain.numbers(c), c)
        )

    @property
    def variant(self) -> str:
        import torch

        system = platform.system().lower()
        if self.stable_abi:
            framework = "torch-stable-abi{}{}".format(*self.stable_abi)
        else:
            framework = "torch{}{}".format(*toolchain.numbers(torch.__version__)) + "-cxx11" * (system == "linux")
        backend = "cu{}{}".format(*toolchain.torch_cuda()) if self.backend == "cuda" else self.backend
        return f"{framework}-{backend}-{platform.machine().replace('arm64', 'aarch64')}-{system}"


def _section(table: Mapping[str, Any], backend: str, for_any_gpu: bool) -> Section:
    sources = [os.path.normpath(source) for source in table.get("src", [])]
    has_device_code = backend == "cuda" and any(source.endswith(".cu") for source in sources)
    return Section(
        sources=sources,
        includes=table.get("include", []),
        cxx_flags=table.get("cxx-flags", []),
        cuda_flags=table.get("cuda-flags", []),
        capabilities=toolchain.capabilities(table.get("cuda-capabilities"), for_any_gpu) if has_device_code else [],
    )


def _read(project: Project, name: str) -> bytes:
    if Path(name).is_absolute() or ".." in Path(name).parts or not (project.path / name).is_file():
        raise ToolError(f"build.toml: `src` lists {name}, which is not a file in {project.path}")
    return (project.path / name).read_bytes()
