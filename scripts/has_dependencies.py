"""Exits with 0 if this Python has everything that pyproject.toml asks for, to run the command that is given."""

import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

from packaging.requirements import Requirement

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
needed = [r for r in map(Requirement, project["dependencies"]) if r.marker is None or r.marker.evaluate()]
if sys.argv[1:2] != ["check"]:  # A GPU host without a network can then do all the rest.
    needed = [r for r in needed if r.name != "kernel-abi-check"]
sys.exit(not all(r.specifier.contains(version(r.name), prereleases=True) for r in needed))
