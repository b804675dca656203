"""The Hub account that owns the kernels. kernel-builder reads it from each build.toml, and nothing else names it."""

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomlkit

from .errors import ToolError
from .project import Project, cache_folder, find

# The Hub's rule for an owner and for a repository.
NAME = r"(?!.*(--|\.\.))[A-Za-z0-9_]([\w.-]{0,94}\w)?"


def declared_repo_id(project: Project) -> str:
    hub = project.general.get("hub", {})
    if "repo-id" not in hub:
        raise ToolError(f"{project.path / 'build.toml'} has no [general.hub] repo-id: run `hub-kernels owner NAME`")
    return hub["repo-id"]


def check_repo_id(repo_id: str, origin: str) -> str:
    if not re.fullmatch(f"{NAME}/{NAME}", repo_id, re.ASCII) or repo_id.endswith(".git"):
        raise ToolError(f"{origin} must be OWNER/NAME, in letters, digits and single `-`, `_` or `.`, got {repo_id!r}")
    return repo_id


def owned_together() -> list[Project]:
    """A monorepo's kernels. The folders beside a standalone kernel may be anyone's."""
    alone = not os.environ.get("HUB_KERNELS_ROOT") and Path("build.toml").is_file()
    return [Project.open(Path())] if alone else find()


def set_owner(projects: Sequence[Project], owner: str) -> None:
    """Changes nothing else in the files, their comments and line ends included."""
    if not re.fullmatch(NAME, owner, re.ASCII):
        raise ToolError(f"NAME must be a Hub account, in letters, digits and single `-`, `_` or `.`, got {owner!r}")
    edited = {}
    for project in projects:
        file = (project.path / "build.toml").resolve()
        if file.is_relative_to(cache_folder().resolve()):
            raise ToolError("the tool's bundled kernels cannot be edited: run this in a checkout, or use --repo-id")
        document: Any = tomlkit.parse(file.read_bytes().decode("utf-8-sig"))
        hub = document["general"].setdefault("hub", {})
        hub["repo-id"] = f"{owner}/{str(hub.get('repo-id', project.name)).rpartition('/')[2]}"
        edited[file] = tomlkit.dumps(document).encode()
    for file, data in edited.items():
        if data != file.read_bytes():
            partial = file.with_name(".build.toml.new")
            partial.write_bytes(data)
            shutil.copymode(file, partial)
            partial.replace(file)
