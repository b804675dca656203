"""The compilers, and the GPU architectures to compile for."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from .config import CAPABILITY
from .errors import ToolError
from .project import cache_folder, exclusive

# kernel-builder's, for a section that declares none.
DEFAULT_CAPABILITIES = ("7.5", "8.0", "8.6", "8.7", "8.9", "9.0", "10.0", "11.0", "12.0", "12.1+PTX")
FIRST_CUDA = {(10, 0): (12, 8), (11, 0): (13, 0), (12, 0): (12, 8), (12, 1): (12, 9)}


def numbers(text: str) -> tuple[int, int]:
    """The major and the minor part of a version or a capability."""
    match = re.match(r"(\d+)\.(\d+)", text)
    if match is None:
        raise ToolError(f"{text!r} is not a version like '12.8'")
    return int(match[1]), int(match[2])


def torch_cuda() -> tuple[int, int]:
    import torch

    if not torch.version.cuda:
        raise ToolError("--backend cuda: a compiled kernel needs a CUDA build of torch")
    return numbers(torch.version.cuda)


def capabilities(declared: Sequence[str] | None, for_any_gpu: bool = False) -> list[str]:
    """What TORCH_CUDA_ARCH_LIST asks for, or what this machine's GPUs need, or without a GPU all that are declared."""
    import torch

    chosen = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
    for capability in chosen:
        if not CAPABILITY.fullmatch(capability):
            raise ToolError(f"TORCH_CUDA_ARCH_LIST: {capability!r} is not like 8.0, 9.0a or 12.0+PTX")
    if chosen:
        served = [c for c in (_as_declared(c, declared) if declared else c for c in chosen) if c]
        if not served:
            raise ToolError(f"TORCH_CUDA_ARCH_LIST has nothing that a kernel for {', '.join(declared or ())} can serve")
        return list(dict.fromkeys(served))
    known = [c for c in declared or DEFAULT_CAPABILITIES if FIRST_CUDA.get(numbers(c), (0, 0)) <= torch_cuda()]
    gpus = range(torch.cuda.device_count() if not for_any_gpu and torch.cuda.is_available() else 0)
    best = {_best_for(torch.cuda.get_device_capability(gpu), known) for gpu in gpus}
    return known if not best or None in best else [c for c in known if c in best]


def _as_declared(chosen: str, declared: Sequence[str]) -> str | None:
    """As in kernel-builder, a declared 9.0a stands in for 9.0. Other code serves its own capability and later ones."""
    if chosen in declared:
        return chosen
    specific = [c for c in declared if "a" in c or "f" in c]
    if same := next((c for c in specific if numbers(c) == numbers(chosen)), None):
        return same
    return chosen if any(numbers(c) <= numbers(chosen) for c in declared if c not in specific) else None


def _best_for(gpu: tuple[int, int], known: Sequence[str]) -> str | None:
    fitting = [c for c in known if numbers(c) == gpu or ("a" not in c and (gpu[0], 0) <= numbers(c) <= gpu)]
    return max(fitting, key=numbers, default=None)


def gencode_flags(capability: str) -> list[str]:
    name = capability.removesuffix("+PTX").replace(".", "")
    targets = ["sm", "compute"] if capability.endswith("+PTX") else ["sm"]
    return [f"-gencode=arch=compute_{name},code={target}_{name}" for target in targets]


def find_cxx() -> str:
    from torch.utils.cpp_extension import get_cxx_compiler

    if found := shutil.which(get_cxx_compiler()):
        return str(Path(found).absolute())
    raise ToolError(f"the C++ compiler {get_cxx_compiler()!r} is not on the PATH: install g++, or set CXX")


def find_python_headers() -> Path:
    folder = Path(sysconfig.get_path("include"))
    if not (folder / "Python.h").is_file():
        raise ToolError(f"{folder} has no Python.h: install Python's headers, such as Debian's python3-dev")
    return folder


@cache
def describe(program: str) -> str:
    return subprocess.run([program, "--version"], capture_output=True, text=True).stdout


def find_cuda() -> Path:
    """A toolkit of torch's major CUDA version: the machine's, or else one from PyPI."""
    major, minor = torch_cuda()
    on_path = shutil.which("nvcc")
    homes = [
        os.environ.get("CUDA_HOME"),
        on_path and Path(on_path).resolve().parents[1],
        "/usr/local/cuda",
        Path(sysconfig.get_path("purelib"), "nvidia", f"cu{major}"),
    ]
    for home in (Path(home).absolute() for home in homes if home):
        if (home / "bin/nvcc").is_file() and f"release {major}." in describe(str(home / "bin/nvcc")):
            return home
    if major < 13:
        raise ToolError(
            f"found no nvcc {major}, and PyPI has none before 13: set CUDA_HOME, or use a CPU build of torch"
        )
    try:
        release = version("cuda-toolkit")  # torch pins it
    except PackageNotFoundError:
        release = f"{major}.{minor}.*"
    return _download(release) / "nvidia" / f"cu{major}"


def _download(release: str) -> Path:
    folder = cache_folder() / f"cuda-{release.removesuffix('.*')}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    # Through the extras, which hold all parts to one release.
    requirement = f"cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]=={release}"
    with exclusive(folder.parent):
        if folder.exists():
            return folder
        # Nothing here may look pip up as a module. That switches off setuptools' distutils, which torch needs later.
        if shutil.which("uv") and describe("uv"):  # A version manager's shim may have no uv behind it.
            installer = ["uv", "pip", "install", "--python", sys.executable]
        else:
            installer = [sys.executable, "-m", "pip", "install"]
        print(f"Found no nvcc. Installing one from PyPI into {folder}: 300 MB, once.", file=sys.stderr)
        with tempfile.TemporaryDirectory(prefix=".staging-", dir=folder.parent) as staging:
            target = Path(staging, "toolkit")
            result = subprocess.run(
                [*installer, "--quiet", "--target", target, requirement], capture_output=True, text=True
            )
            if result.returncode:
                raise ToolError(
                    f"cannot install {requirement} with pip or uv; set CUDA_HOME to a CUDA toolkit instead\n"
                    f"{result.stderr.strip()}"
                )
            target.rename(folder)
    return folder
