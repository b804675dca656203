"""Exits with 0 if this Python has everything that pyproject.toml asks for."""

import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

from packaging.requirements import Requirement

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
needed = [r for r in map(Requirement, project["dependencies"]) if r.marker is None or r.marker.evaluate()]
sys.exit(not all(r.specifier.contains(version(r.name), prereleases=True) for r in needed))
