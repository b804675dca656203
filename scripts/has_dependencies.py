"""Exits with 0 if this Python has what pyproject.toml asks for, to run the command that is given.

In a Nix shell that has torch, the flake decides the versions, and nothing may be installed. If a package is missing
there, this prints what to do and exits with 3.
"""

import os
import sys
import tomllib
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from packaging.requirements import Requirement

# A GPU host without a network can then do all the rest.
ONLY_FOR = {"huggingface-hub": {"publish"}, "kernel-abi-check": {"check", "publish"}, "wheel": {"wheel"}}
# The builder's shell has `kernel-builder check-abi` for the first, and the second only with a CUDA torch.
OPTIONAL_IN_NIX = {"kernel-abi-check", "triton"}


def installed(name: str) -> str | None:
    try:
        return version(name)
    except PackageNotFoundError:
        return None


project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
needed = [r for r in map(Requirement, project["dependencies"]) if r.marker is None or r.marker.evaluate()]
needed = [r for r in needed if r.name not in ONLY_FOR or ONLY_FOR[r.name] & set(sys.argv[1:2])]
if os.environ.get("IN_NIX_SHELL") and installed("torch"):
    if missing := [r.name for r in needed if r.name not in OPTIONAL_IN_NIX and not installed(r.name)]:
        print(f"this Nix shell lacks {', '.join(missing)}: add them to pythonCheckInputs in the kernel's flake.nix")
        sys.exit(3)
else:
    sys.exit(not all((found := installed(r.name)) and r.specifier.contains(found, prereleases=True) for r in needed))
