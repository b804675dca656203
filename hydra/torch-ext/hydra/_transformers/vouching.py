"""Telling whether a part of a model is still what hydra knows, before hydra does its work in another way."""

from __future__ import annotations

import ast
import inspect
import re
from collections.abc import Iterator
from functools import partial
from hashlib import sha256
from textwrap import dedent
from typing import Any

import torch

# These are the parts of a latent layer's `forward` on which hydra relies, as `ast.unparse` writes them.
EXPANSION = re.compile(r"^\(?key_states, value_states\)? = self\.expand_kv\(.*$", re.MULTILINE)
MASK = (
    "attention_mask = build_attention_mask_from_topk(self.config, topk_indices=topk_indices, "
    "query_states=query_states, kv_length=key_states.shape[2])"
)
LOOKUP = re.compile(
    r"^attention_interface(: \w+)? = "
    r"ALL_ATTENTION_FUNCTIONS\.get_interface\(self\.config\._attn_implementation, \w+\)$",
    re.MULTILINE,
)
CALL = "attention_interface(self, query_states, key_states, value_states, attention_mask, "


def parsed(function: Any) -> ast.FunctionDef | None:
    """Return a function's tree without its docstring, or None if it has no source or was wrapped by a third party."""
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
    tree.body = tree.body[ast.get_docstring(tree) is not None :]
    return tree


def digest(*functions: Any) -> str | None:
    """Return a digest of what these functions do, or None if one cannot be `parsed`.

    It covers parameters and statements. Comments, docstrings, annotations, decorators and layout do not change it.
    """
    words: list[str] = []
    for tree in map(parsed, functions):
        if tree is None:
            return None
        words += words_of([tree.args, *tree.body])
    return sha256(" ".join(words).encode()).hexdigest()[:12]


def only_hands_on(forward: Any) -> bool:
    """Return whether a layer does nothing with the results of `expand_kv` but pass them to its attention function.

    It may also make a mask as wide as the keys, if that shows just the `indices` that it passes, and has no other use.
    """
    tree = parsed(forward)
    text = "" if tree is None else "\n".join(map(ast.unparse, tree.body))
    if len(EXPANSION.findall(text)) != 1 or text.count("expand_kv") != 1:
        return False
    before_call, call, rest = EXPANSION.split(text)[1].partition(CALL)
    if not call or not LOOKUP.search(text) or text.count("attention_interface") != 2:
        return False
    before_mask, mask, after_mask = before_call.partition(MASK)
    if mentions(before_mask + after_mask + rest, "key_states", "value_states"):
        return False
    passes_lists = re.search(r"\bindices=topk_indices[,)]", rest.partition("\n")[0]) is not None
    changes_either = mentions(after_mask + rest, "attention_mask") or mentions(after_mask, "topk_indices")
    return not mask or (passes_lists and not changes_either)


def mentions(text: str, *names: str) -> bool:
    return any(re.search(rf"\b{name}\b", text) for name in names)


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
