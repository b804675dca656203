"""A build hook that puts every kernel's sources into the `hub-kernels` wheel, as data."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class BundleKernels(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            return
        for config in Path(self.root).glob("*/build.toml"):
            for path in config.parent.rglob("*"):
                relative = path.relative_to(self.root).as_posix()
                if path.is_file() and not self.build_config.path_is_excluded(relative):
                    build_data["force_include"][str(path)] = f"hub_kernels/bundled/{relative}"
