"""Builds kernels with the real kernel-builder and no Nix, by the steps that its Nix derivations take.

Each kernel is copied alone into OUT/<kernel>, as a git repository, and its variant lands in `build/` there.
OUT/sources/<kernel> keeps what Nix would see of it. `.ci/setup` installs the tools.
"""

import argparse
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import Any

import tomlkit

from hub_kernels import project as projects
from hub_kernels import toolchain
from hub_kernels.project import Project
from hub_kernels.testing import test_variant

# Its sysroot is glibc 2.28, as manylinux_2_28 demands.
CXX = "x86_64-conda-linux-gnu-g++"
# Fixed, so that the same sources give the same commit, the same operator names, and so a hit in ccache.
AUTHORSHIP = {
    f"GIT_{role}_{key}": value
    for role in ("AUTHOR", "COMMITTER")
    for key, value in {"NAME": "CI", "EMAIL": "ci@example.org", "DATE": "2000-01-01T00:00Z"}.items()
}


def run(*command: str | Path, cwd: Path, **variables: str) -> str:
    result = subprocess.run(command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed in {cwd}:\n{result.stdout}{result.stderr}")
    return result.stdout


def copy_alone(project: Project, target: Path) -> Project:
    """The files that git tracks or would, in a repository of their own."""
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=project.path)
    files = (project.path / name for name in listed.split("\0"))
    projects.write_tree(target, {str(f.relative_to(project.path)): f.read_bytes() for f in files if f.is_file()})
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "The kernel alone"]):
        run("git", *command, cwd=target, **AUTHORSHIP)
    return Project.open(target)


def source_set(project: Project) -> dict[str, bytes]:
    """What the builder's Nix expressions let into the sandbox."""
    python = [path for folder in ("torch-ext", "tests") for path in (project.path / folder).rglob("*.py")]
    names = [*project.compiled_sources(), *(str(path.relative_to(project.path)) for path in python), "build.toml"]
    return {name: (project.path / name).read_bytes() for name in names}


def as_edition_4(config: bytes, backend: str) -> bytes:
    """The builder of `.ci/setup` predates edition 5, which added three things to what these kernels use."""
    document: Any = tomlkit.parse(config).unwrap()
    del document["general"]["edition"]
    if "torch" in document:
        document["torch"].pop("cxx-flags", None)  # `compile_library` passes them instead
        if isinstance(stable_abi := document["torch"].pop("stable-abi", None), dict):
            stable_abi = stable_abi.get(backend)
        document["torch"] |= {"stable-abi": stable_abi} if stable_abi else {}
    return tomlkit.dumps(document).encode()


def cuda_home() -> Path:
    """torch's CMake files want a whole toolkit, even for CPU code. PyPI has one in pieces, with versioned names."""
    compiler = toolchain.find_cuda()
    if (compiler / "lib64/libcudart.so").exists():
        return compiler
    home = Path(sys.prefix, "cuda-home-{}.{}".format(*toolchain.torch_cuda()))
    if not (home / "lib64").exists():
        shutil.rmtree(home, ignore_errors=True)
        shutil.copytree(compiler, home)
        for library in Path(sysconfig.get_path("purelib"), "nvidia", compiler.name, "lib").glob("*.so.*"):
            (home / "lib" / f"{library.name.partition('.so')[0]}.so").symlink_to(library)
        (home / "lib64").symlink_to("lib")
    return home


def compile_library(project: Project, backend: str, folder: Path) -> None:
    cuda = cuda_home()
    options = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_INSTALL_PREFIX": folder / "build",
        "Python3_EXECUTABLE": sys.executable,
        "GPU_LANG": backend.upper(),
        "BUILD_ALL_SUPPORTED_ARCHS": "ON",
        "CMAKE_CXX_COMPILER": CXX,
        "CMAKE_CXX_FLAGS": " ".join(project.config["torch"].get("cxx-flags", [])),
        "CMAKE_CUDA_COMPILER": cuda / "bin/nvcc",
        "CMAKE_CUDA_HOST_COMPILER": CXX,
        "CUDA_TOOLKIT_ROOT_DIR": cuda,
        "CMAKE_CXX_COMPILER_LAUNCHER": "ccache",
        "CMAKE_CUDA_COMPILER_LAUNCHER": "ccache",
    }
    variables = {"CCACHE_BASEDIR": str(folder), "TORCH_CUDA_ARCH_LIST": "9.0"}  # The builder replaces torch's list.
    run(
        "cmake",
        "-B",
        "cmake-build",
        "-G",
        "Ninja",
        *(f"-D{k}={v}" for k, v in options.items()),
        cwd=folder,
        **variables,
    )
    run("cmake", "--build", "cmake-build", cwd=folder, **variables)
    run("cmake", "--install", "cmake-build", cwd=folder)


def build(project: Project, backend: str, sources: dict[str, bytes]) -> Path:
    started = time.monotonic()
    revision = run("git", "rev-parse", "--short", "HEAD", cwd=project.path).strip()
    with tempfile.TemporaryDirectory() as sandbox:
        folder = Path(sandbox, "source")
        config = as_edition_4(sources["build.toml"], backend)
        projects.write_tree(folder, sources | {"build.toml": config})
        run("kernel-builder", "check-config", cwd=folder)
        run("kernel-builder", "create-pyproject", "--unique-id", revision, cwd=folder)
        if project.noarch:
            run(sys.executable, "setup.py", "build_kernel", f"--backends={backend}", cwd=folder)
        else:
            compile_library(project, backend, folder)
        # The pinned builder does not add this package, which would hide natten's `natten.py`.
        (variant,) = (folder / "build").glob("torch*")
        shutil.rmtree(variant / project.module)

        stable_abi = tomlkit.parse(config).get("torch", {}).get("stable-abi")
        run("kernel-builder", "hash", cwd=folder)
        run("kernel-builder", "check-builds", cwd=folder)
        run("kernel-builder", "check-abi", *([f"--torch-stable-abi={stable_abi}"] if stable_abi else []), cwd=folder)
        shutil.copytree(variant, project.path / "build" / variant.name)
        shutil.copy(project.path / "CARD.md", folder)
        run("kernel-builder", "fill-card", ".", project.path / "build/CARD.md", cwd=folder)
    print(f"{project.name}: built and checked {variant.name} in {time.monotonic() - started:.0f} s", flush=True)
    return project.path / "build" / variant.name


def run_tests(project: Project, variant: Path) -> int:
    """Importing the variant itself would leave bytecode in it, which the builder uploads."""
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(variant, Path(folder, variant.name))
        return test_variant(project, copy, [], PYTHONPATH="")  # no tool


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", metavar="OUT", type=Path, help="a new or empty folder")
    parser.add_argument("kernels", metavar="KERNEL", nargs="*")
    parser.add_argument("--backend", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--test", action="store_true", help="run each kernel's tests against its variant")
    arguments = parser.parse_intermixed_args()
    out = arguments.out.resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        parser.error(f"OUT {out} is not an empty folder")
    for kernel in projects.find(arguments.kernels):
        alone = copy_alone(kernel, out / kernel.name)
        sources = source_set(alone)
        projects.write_tree(out / "sources" / kernel.name, sources)
        variant = build(alone, arguments.backend, sources)
        if arguments.test and run_tests(alone, variant):
            sys.exit(f"tests failed for {kernel.name}")


if __name__ == "__main__":
    main()
