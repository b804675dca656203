"""A kernel as an installable wheel, for programs that import it by name."""

import keyword
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from pathlib import Path

from .build import choose_backend, variant_files
from .config import read_toml
from .errors import ToolError
from .project import Project, fingerprint, write_tree
from .recipe import Recipe

CONFIG = "wheel.toml"  # kernel-builder refuses unknown keys in build.toml
RIVAL, STANDS_IN = "module-taken-by", "stands-in-for-version"
OLDEST_TORCH = "2.11"


@dataclass(frozen=True)
class Wheel:
    path: Path
    warning: str | None


def build_wheel(project: Project, out: Path, backend: str | None = None, module: str | None = None) -> Wheel:
    module = project.module if module is None else module
    if not re.fullmatch(r"[a-z]([a-z0-9_]*[a-z0-9])?", module) or keyword.iskeyword(module):
        raise ToolError(f"--module must be a lowercase Python name, got {module!r}")
    if module in {*sys.stdlib_module_names, "torch", "triton", "numpy", "kernels", "hub_kernels"}:
        raise ToolError(f"--module {module} would hide or overwrite a module that is needed")
    if out.exists() and not out.is_dir():
        raise ToolError(f"--out {out} is not a directory")
    backend, config = choose_backend(project, backend), _config(project)
    recipe = None if project.noarch else Recipe.of(project, backend, for_any_gpu=True)

    # With operators of its own: a second library in the namespace of a Hub build would abort the process.
    package = variant_files(project, backend, recipe, label=f"{module}_whl" if module != project.module else "whl")
    name = "hub_kernels_" + re.sub("_+", "_", module)
    # pip skips a wheel whose version it already has.
    local = [*([recipe.variant.split("-")[-3]] if recipe else []), f"h{fingerprint(package)}"]
    version = f"{project.general['version']}+{'.'.join(local)}"
    files = {f"{module}/{path}": data for path, data in package.items()}
    files |= {f"{name}-{version}.dist-info/{p}": d for p, d in _dist_info(project, name, version, recipe).items()}

    warning, rival = None, config.get(RIVAL)
    if rival and module == project.module:
        if STANDS_IN in config:  # For programs that ask `importlib.metadata`. A wheel may have only one dist-info.
            info = f"Metadata-Version: 2.1\nName: {module}\nVersion: {config[STANDS_IN]}\n"
            folder = f"{module}-{config[STANDS_IN]}.egg-info"
            files |= {f"{folder}/PKG-INFO": info.encode(), f"{folder}/top_level.txt": f"{module}\n".encode()}
        warning = (
            f"this wheel and the package {rival} both install `{module}`, and pip lets one overwrite the other. "
            f"Use an environment without {rival}, or choose another name with --module."
        )
    return Wheel(_pack(files, out), warning)


def _config(project: Project) -> dict[str, str]:
    file = project.path / CONFIG
    if not file.exists():
        return {}
    config = read_toml(file)
    if set(config) - {STANDS_IN} != {RIVAL} or not isinstance(config[RIVAL], str):
        raise ToolError(f"{file} must have `{RIVAL}`, with the name of a package, and no other key but `{STANDS_IN}`")
    version = config.get(STANDS_IN, "1")
    if not isinstance(version, str) or not re.fullmatch(r"[0-9]+(\.[0-9]+)*", version):
        raise ToolError(f'{file}: `{STANDS_IN}` must be a version like "1.2.3", got {version!r}')
    return config


def _dist_info(project: Project, name: str, version: str, recipe: Recipe | None) -> dict[str, bytes]:
    import torch

    if recipe is None:
        tag, needs = "py3-none-any", f">={OLDEST_TORCH}"
    else:
        tag = "cp39-abi3-" + re.sub(r"[-.]", "_", sysconfig.get_platform())
        release = ".".join(torch.__version__.split(".")[:2])
        needs = ">={}.{}".format(*recipe.stable_abi) if recipe.stable_abi else f"=={release}.*"
    metadata = [
        "Metadata-Version: 2.1",
        f"Name: {name.replace('_', '-')}",
        f"Version: {version}",
        f"Summary: The {project.name} kernel",
        f"License: {' '.join(project.general['license'].split())}",
        "Requires-Python: >=3.9",
        *(f"Requires-Dist: {need}" for need in (f"torch{needs}", *project.general.get("python-depends", []))),
    ]
    wheel = [
        "Wheel-Version: 1.0",
        "Generator: hub-kernels",
        f"Root-Is-Purelib: {str(not recipe).lower()}",
        f"Tag: {tag}",
    ]
    files = {path.name: path.read_bytes() for path in project.path.glob("LICENSE*") if path.is_file()}
    return files | {"METADATA": "\n".join([*metadata, ""]).encode(), "WHEEL": "\n".join([*wheel, ""]).encode()}


def _pack(files: dict[str, bytes], out: Path) -> Path:
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".staging-", dir=out) as staging:
        tree = Path(staging, "tree").absolute()
        write_tree(tree, files)
        command = [sys.executable, "-P", "-m", "wheel", "pack", str(tree), "--dest-dir", str(tree.parent)]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            raise ToolError(f"cannot pack the wheel: {result.stderr.strip()}")
        (packed,) = tree.parent.glob("*.whl")
        return Path(shutil.move(packed, out / packed.name))
