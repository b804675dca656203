"""Reading the code of a model's classes."""

from __future__ import annotations

import ast
import inspect
from functools import lru_cache
from hashlib import sha256
from textwrap import dedent
from typing import Any

from .report import Unfit

# These wrappers of a `forward` pass its arguments on without looking into them. Each has its package and its name.
HARMLESS_WRAPPERS = (
    ("kernels", "new_forward"),  # It selects the module's own rotary function.
    ("transformers", "forward_with_checkpointing"),
    ("transformers", "wrapped_func"),  # It renames a deprecated keyword.
)


def home_of(function: Any) -> str:
    """Return the module in which a function was written. `functools.wraps` overwrites its `__module__`."""
    return getattr(function, "__globals__", {}).get("__name__", "")


def is_stock(function: Any) -> bool:
    """Return whether a function, and each that it wraps, is torch's or transformers' own."""
    while home_of(function).startswith(("torch.", "transformers.")):
        if not hasattr(function, "__wrapped__"):
            return True
        function = function.__wrapped__
    return False


@lru_cache(maxsize=256)
def parse(method: Any) -> ast.FunctionDef:
    """Return a method's syntax tree, without its docstring."""
    while _is_harmless_wrapper(method):
        method = method.__wrapped__
    name = getattr(method, "__qualname__", "its forward")
    if hasattr(method, "__wrapped__") or not inspect.isfunction(method):
        raise Unfit(f"{name} is wrapped in other code")
    try:
        tree = ast.parse(dedent(inspect.getsource(method))).body[0]
    except (OSError, SyntaxError):
        raise Unfit(f"the source of {name} cannot be read") from None
    if not isinstance(tree, ast.FunctionDef) or [x.arg for x in tree.args.args[:1]] != ["self"]:
        raise Unfit(f"{name} is not an ordinary method")
    if ast.get_docstring(tree) is not None:
        del tree.body[0]
    return tree


def digest(method: Any) -> str | None:
    """Return a digest of a method's parameters and statements, which is the same in every release of Python."""
    try:
        tree = parse(method)
    except Unfit:
        return None
    outline: list[Any] = [x.arg for x in ast.walk(tree.args) if isinstance(x, ast.arg)]
    for statement in tree.body:
        for node in ast.walk(statement):
            fields = [(name, _outline(value)) for name, value in ast.iter_fields(node) if value not in (None, [])]
            outline.append((type(node).__name__, fields))
    return sha256(repr(outline).encode()).hexdigest()[:12]


def _is_harmless_wrapper(function: Any) -> bool:
    if not inspect.isfunction(function) or not hasattr(function, "__wrapped__"):
        return False
    return (home_of(function).partition(".")[0], function.__code__.co_name) in HARMLESS_WRAPPERS


def _outline(value: Any) -> Any:
    if isinstance(value, list):
        return [_outline(item) for item in value]
    return type(value).__name__ if isinstance(value, ast.AST) else value
