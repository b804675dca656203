"""Filling CARD.md, with the variables that kernel-builder gives it."""

import ast

from jinja2 import StrictUndefined, TemplateError
from jinja2.sandbox import SandboxedEnvironment

from .errors import ToolError
from .project import Project


def fill_card(project: Project, repo_id: str) -> str:
    file, names = project.path / "CARD.md", project.exported_names()
    try:
        environment = SandboxedEnvironment(trim_blocks=True, undefined=StrictUndefined)
        template = environment.from_string(file.read_text(encoding="utf-8-sig"))
        return template.render(
            repo_id=repo_id,
            version=project.general["version"],
            license=project.general["license"].lower(),
            upstream=project.general.get("upstream"),
            source=project.general.get("source"),
            functions=[name for name in names if name != "layers"],
            layers=_layer_names(project) if "layers" in names else [],
            has_benchmark=(project.path / "benchmarks/benchmark.py").exists(),
        )
    except (OSError, ValueError, TypeError, ArithmeticError, TemplateError) as error:
        raise ToolError(f"cannot fill {file}: {error}") from None


def _layer_names(project: Project) -> list[str]:
    files = project.package_files()
    source = files.get("layers.py") or files.get("layers/__init__.py", b"")
    return [node.name for node in ast.parse(source).body if isinstance(node, ast.ClassDef)]
