"""Telling whether a part of a model is still what hydra knows, before hydra does its work in another way."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterator
from functools import partial
from hashlib import sha256
from textwrap import dedent
from typing import Any

import torch


def digest(*functions: Any) -> str | None:
    """Return a digest of what these functions do, or None if one has no source or was wrapped by a third party.

    It covers parameters and statements. Comments, docstrings, annotations, decorators and layout do not change it.
    """
    words: list[str] = []
    for function in functions:
        while hasattr(function, "__wrapped__"):
            if not is_known_wrapper(function):
                return None
            function = function.__wrapped__
        try:
            (tree,) = ast.parse(dedent(inspect.getsource(function))).body
        except (OSError, SyntaxError, TypeError, ValueError):
            return None
        if not isinstance(tree, ast.FunctionDef):
            return None
        for node in (tree.args, *tree.body[ast.get_docstring(tree) is not None :]):
            words += words_of(node)
    return sha256(" ".join(words).encode()).hexdigest()[:12]


def is_known_wrapper(function: Any) -> bool:
    """Return whether a wrapper is torch's, transformers', or that of some copy of hydra."""
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return home.startswith(("torch.", "transformers.")) or home.endswith("._transformers.latent_layers")


def words_of(node: Any) -> Iterator[str]:
    """Spell out a syntax tree. Unlike `ast.dump`, this gives the same in every release of Python."""
    if isinstance(node, list):
        for item in node:
            yield from words_of(item)
    elif isinstance(node, ast.AST):
        yield f"{type(node).__name__}("
        for name, value in ast.iter_fields(node):
            if name != "annotation" and value is not None and value != []:
                yield name
                yield from words_of(value)
        yield ")"
    else:
        yield repr(node)


def runs_own_forward(module: torch.nn.Module) -> bool:
    """Return whether a module runs its class's `forward`, at most behind accelerate's hook that moves tensors."""
    if "forward" not in module.__dict__:
        return True
    hook = getattr(module, "_hf_hook", None)
    forward = module.__dict__["forward"]
    return (
        type(hook).__name__ == "AlignDevicesHook"
        and isinstance(forward, partial)
        and forward.func.__module__ == "accelerate.hooks"
        and getattr(module._old_forward, "__func__", None) is type(module).forward
    )
