"""The Hub's rules for a kernel. Each check yields its findings, one line each."""

import ast
import codecs
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path

from .build import build, loadable_backends
from .errors import ToolError
from .project import Project
from .sync import stale_copies
from .variant import COMPILED_FROM, read_metadata

EDITION = 5
PYTHON_ABI, MANYLINUX = "3.9", "manylinux_2_28"
NEWEST_IN_MANYLINUX = {"GLIBC": (2, 28), "GLIBCXX": (3, 4, 24), "CXXABI": (1, 3, 11), "GCC": (7, 0, 0)}
REQUIRED = ("flake.nix", "flake.lock", "CARD.md", "README.md", "example.py", "tests", "benchmarks")
OP_DECORATORS = {
    "custom_op",
    "triton_op",
    "register_fake",
    "register_kernel",
    "register_vmap",
    "register_torch_dispatch",
}
BINARY_SUFFIXES = {".so", ".dylib", ".pyd", ".dll"}

LOAD = """
import sys
from pathlib import Path
from kernels import get_local_kernel

sys.modules["transformers"] = None
if sys.argv[2] == "cpu":
    sys.modules["triton"] = None  # A CPU build of torch comes without it.
module = get_local_kernel(Path(sys.argv[1]), backend=sys.argv[2])
if missing := [name for name in module.__all__ if not hasattr(module, name)]:
    sys.exit(f"__all__ names {missing}, which the module lacks")
"""

# A kernel's adapter to transformers may import it. The `load` check fails if loading the package imports the adapter.
OPTIONAL_IMPORT = ("_transformers", "transformers")  # a module or a package, and what it may import


def check_config(project: Project) -> Iterator[str]:
    try:
        from kernels._rust import Build

        Build.open(project.path)
    except ImportError:
        yield from _ask_builder("check-config", project, instead_of="kernels 0.19")
    except (ValueError, OSError) as error:
        yield f"build.toml: {error}"
    if project.noarch and (project.path / "build.toml").read_bytes().startswith(codecs.BOM_UTF8):
        yield "build.toml: the builder's setup.py cannot read its byte order mark, so save it as UTF-8 without one"
    if project.general.get("edition") != EDITION:
        yield f"build.toml: the pinned builder reads edition = {EDITION}"
    if "repo-id" not in project.general.get("hub", {}):
        yield "build.toml: the builder's shells need [general.hub] repo-id"
    for name in {"torch", "triton"} & set(project.general.get("python-depends", [])):
        yield f"build.toml: python-depends must not list {name}"
    try:
        pin = re.search(r"github:huggingface/kernels/([0-9a-f]{40})", (project.path / "flake.nix").read_text("utf-8"))
        locked = json.loads((project.path / "flake.lock").read_bytes())["nodes"]["kernel-builder"]["locked"]["rev"]
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        yield f"cannot read the builder's pin from flake.nix and flake.lock: {error!r}"
    else:
        if pin is None or pin[1] != locked:
            yield f"flake.nix must pin kernel-builder to the revision in flake.lock, {locked}"


def check_layout(project: Project) -> Iterator[str]:
    package = Path("torch-ext", project.module)
    for name in (*REQUIRED, package / "__init__.py"):
        if not (project.path / name).exists():
            yield f"{name} is missing"
    if (project.package / project.module).exists():
        yield f"{package / project.module} must not exist"
    if (project.package / "_ops.py").exists():
        yield f"{package / '_ops.py'} must not exist: kernel-builder generates it"
    if re.search(r"['/]registration\.h'", repr(project.config)):
        yield "build.toml must not list registration.h: kernel-builder generates it"
    for path in sorted(project.package.glob("*")):
        if path.stem in sys.stdlib_module_names | {"torch", "triton", "kernels", "numpy"}:
            yield f"{package / path.name} would hide the module {path.stem} when the variant is on sys.path"


def check_imports(project: Project) -> Iterator[str]:
    declared = {name.replace("-", "_") for name in project.general.get("python-depends", [])}
    allowed = sys.stdlib_module_names | {"torch", "triton"} | declared
    for where, tree in _parse(project, project.package, syntax=(3, 9)):
        if isinstance(tree, SyntaxError):
            yield f"{where}:{tree.lineno}: not Python 3.9: {tree.msg}"
            continue
        for line, name in _absolute_imports(tree):
            if name == project.module:
                yield f"{where}:{line}: import {name} relatively, since the loader renames the package"
            elif name not in allowed and (Path(where.parts[2]).stem, name) != OPTIONAL_IMPORT:
                yield f"{where}:{line}: {name} is not torch, triton, in the standard library or in python-depends"
    for where, tree in _parse(project, project.path / "tests"):
        for line, name in _absolute_imports(tree) if isinstance(tree, ast.AST) else ():
            if name == "hub_kernels":
                yield f"{where}:{line}: the tests must run without the tool"


def check_op_names(project: Project) -> Iterator[str]:
    for where, tree in (*_parse(project, project.package), *_parse(project, project.path / "tests")):
        for function in tree.body if isinstance(tree, ast.Module) else ():
            for decorator in getattr(function, "decorator_list", ()):
                if _called(decorator) not in OP_DECORATORS:
                    continue
                if not decorator.args or _called(decorator.args[0]) != "add_op_namespace_prefix":
                    yield f"{where}:{decorator.lineno}: the first argument must be add_op_namespace_prefix(...)"


def check_abi(project: Project) -> Iterator[str]:
    if not project.noarch and any(isinstance(variant, ToolError) for variant in _builds(project).values()):
        yield "cannot be checked without a build: see `load`"
    yield from library_findings(project)


def library_findings(project: Project) -> Iterator[str]:
    """For the builds that are there."""
    if project.noarch:  # It has no ABI to break, provided that it ships no library.
        for name in project.package_files():
            if Path(name).suffix in BINARY_SUFFIXES:
                yield f"{name}: a noarch kernel must not ship a library"
        return
    checks = [_stripped_findings]
    if find_spec("kernel_abi_check") is None:
        yield from _ask_builder("check-abi", project, instead_of="kernel-abi-check")
    else:
        checks.append(_abi_findings)
    for library in sorted(project.path.glob("build/[!.]*/*.so")):
        yield from (f"{library.parent.name}: {finding}" for check in checks for finding in check(library))


def _ask_builder(check: str, project: Project, instead_of: str) -> Iterator[str]:
    """The builder's shell has the builder, but not all the Python packages that stand in for it elsewhere."""
    if not shutil.which("kernel-builder"):
        yield f"cannot be checked without {instead_of} or kernel-builder"
        return
    result = subprocess.run(["kernel-builder", check, project.path], capture_output=True, text=True, errors="replace")
    if result.returncode:
        yield f"kernel-builder {check}: {' '.join(result.stderr.split())}"


def _abi_findings(library: Path) -> Iterator[str]:
    """A development build links this machine's C library, so only a release is held to manylinux."""
    from kernel_abi_check import IncompatibleAbi3Symbol, ObjectFile

    try:
        released = COMPILED_FROM not in json.loads((library.parent / "metadata.json").read_bytes())
        binary = ObjectFile(library)
        for symbol in binary.check_python_abi(PYTHON_ABI):
            since = f" before {symbol.version_added}" if isinstance(symbol, IncompatibleAbi3Symbol) else ""
            yield f"{symbol.name} is not in Python's stable ABI{since}"
        for use in binary.check_manylinux(MANYLINUX) if released and sys.platform == "linux" else ():
            yield f"{use.name} needs {use.dep} {use.version}, which is too new for {MANYLINUX}"
    except (OSError, ValueError, TypeError) as error:
        yield f"cannot check {library.name}: {error}"


def _stripped_findings(library: Path) -> Iterator[str]:
    """Without a symbol table, any library passes the ABI checkers. It still names the versions that it needs."""
    data = library.read_bytes()
    if b".symtab\0" in data or COMPILED_FROM in read_metadata(library.parent):
        return
    for name, newest in NEWEST_IN_MANYLINUX.items():
        for version in re.findall(name.encode() + rb"_(\d+(?:\.\d+)*)\0", data):
            if tuple(map(int, version.split(b"."))) > newest:
                yield f"it needs {name} {version.decode()}, which is too new for {MANYLINUX}"


def check_load(project: Project) -> Iterator[str]:
    for backend, variant in _builds(project).items():
        yield from [str(variant)] if isinstance(variant, ToolError) else load_findings(variant, backend)


def load_findings(variant: Path, backend: str) -> Iterator[str]:
    """In a fresh process that sees no GPU, like the builder's."""
    command = [sys.executable, "-P", "-c", LOAD, str(variant), backend]
    result = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""})
    if result.returncode:
        yield f"{variant.name} does not load: " + " ".join(result.stderr.strip().splitlines()[-2:])


SOURCE_CHECKS: dict[str, Callable[[Project], Iterator[str]]] = {
    "config": check_config,
    "layout": check_layout,
    "imports": check_imports,
    "op names": check_op_names,
}


def check_copies(project: Project) -> Iterator[str]:
    for path, _ in stale_copies(project.path.parent, within=project.path):
        yield f"{path.relative_to(project.path)} differs from common/: make the change there, and run `sync`"


CHECKS = {**SOURCE_CHECKS, "copies": check_copies, "ABI": check_abi, "load": check_load}


def _builds(project: Project) -> dict[str, Path | ToolError]:
    """For each backend that this machine can load, its variant or why there is none."""
    builds: dict[str, Path | ToolError] = {}
    for backend in loadable_backends(project):
        try:
            builds[backend] = build(project, backend).variant
        except ToolError as error:
            builds[backend] = error
    return builds


def _parse(
    project: Project, folder: Path, syntax: tuple[int, int] | None = None
) -> Iterator[tuple[Path, ast.Module | SyntaxError]]:
    for path in sorted(folder.rglob("*.py")):
        try:
            yield path.relative_to(project.path), ast.parse(path.read_bytes(), feature_version=syntax)
        except SyntaxError as error:
            yield path.relative_to(project.path), error


def _absolute_imports(tree: ast.AST) -> Iterator[tuple[int, str]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name.partition(".")[0]) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level == 0 and node.module:
            yield node.lineno, node.module.partition(".")[0]


def _called(node: ast.expr) -> str | None:
    """The last part of the callee's name, if `node` is a call."""
    return ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else None
