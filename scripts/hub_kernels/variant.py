"""Reading a built variant: whether it is whole, and which sources it was made from."""

import base64
import hashlib
import json
import re
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .project import Project, read_tree

# Keys of metadata.json that only development builds have: hashes of the library's files, and of its other settings.
COMPILED_FROM = "compiled-from"
COMPILED_WITH = "compiled-with"


def hashes(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: base64.b64encode(hashlib.sha256(data).digest()).decode() for name, data in files.items()}


def digest(files: Mapping[str, bytes]) -> dict[str, object]:
    return {"algorithm": "sha256", "files": hashes(files)}


def declared_metadata(project: Project) -> dict[str, Any]:
    """The part of metadata.json that comes from build.toml."""
    return {
        "name": project.name,
        "version": project.general["version"],
        "license": project.general["license"],
        "python-depends": project.general.get("python-depends", []),
    }


def read_metadata(variant: Path) -> dict[str, Any]:
    """Empty if it is missing or damaged."""
    try:
        metadata = json.loads((variant / "metadata.json").read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return metadata if isinstance(metadata, dict) else {}


def backend_metadata(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Empty if it is missing or damaged."""
    backend = metadata.get("backend")
    return backend if isinstance(backend, dict) else {}


def why_not_current(project: Project, variant: Path) -> str | None:
    """None for a whole build of today's Python sources. It compares contents, so a Nix build counts too."""
    metadata, files = read_metadata(variant), read_tree(variant)
    files = {name: data for name, data in files.items() if name not in ("metadata.json", "metadata.json.sigstore")}
    backend = backend_metadata(metadata)
    if "type" not in backend or "_ops.py" not in files or metadata.get("digest") not in (None, digest(files)):
        return "it is damaged, or was edited after it was built"
    for generated in ("_ops.py", f"{metadata.get('id')}.abi3.so"):
        files.pop(generated, None)
    sources = project.package_files()
    changed = sorted(name for name in files | sources if files.get(name) != sources.get(name))
    changed += [f"`{key}`" for key, value in declared_metadata(project).items() if metadata.get(key) != value]
    if project.noarch and (backend.get("archs") or []) != project.noarch_capabilities(backend["type"]):
        changed.append("`cuda_capabilities`")
    return f"{', '.join(changed)} changed since it was built" if changed else None


def changed_since_release(project: Project, metadata: Mapping[str, Any]) -> list[str] | None:
    """The library's sources that differ from the commit in a kernel-builder build's id, or None if that is unknown."""
    revision = str(metadata.get("id")).rpartition("_")[2]
    if not re.fullmatch(r"[0-9a-f]{7,40}", revision):
        return None
    command = ["git", "--literal-pathspecs", "diff", "--name-only", "--relative", revision, "--"]
    command += ["build.toml", "flake.nix", "flake.lock"]
    try:
        subprocess.run(
            ["git", "cat-file", "-e", f"{revision}:./build.toml"], cwd=project.path, check=True, capture_output=True
        )
        changed = subprocess.run(
            [*command, *project.compiled_sources()], cwd=project.path, check=True, capture_output=True, text=True
        )
    except (OSError, subprocess.CalledProcessError):
        return None
    return changed.stdout.splitlines()
