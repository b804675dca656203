"""Following a value through the source of a `forward`, to the children that it is handed to.

Any other use of the value, beyond asking for its shape, raises `Unfit`. So does code that is too involved to follow.
"""

from __future__ import annotations

import ast
from typing import NamedTuple

from .report import Unfit

METADATA = ("device", "dtype", "shape", "size")  # `Quantised` has these too.
CLOSURES = (ast.AsyncFunctionDef, ast.ClassDef, ast.FunctionDef, ast.GeneratorExp, ast.Lambda)


class Handover(NamedTuple):
    """The value is an argument of `self.<child>(...)`, by position or by keyword."""

    child: str
    argument: int | str


class Flow:
    def __init__(self, tree: ast.FunctionDef) -> None:
        self.tree = tree
        self.parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}

    def parameter(self, argument: int | str) -> str:
        """Return the name of the parameter that takes an argument."""
        positional = [x.arg for x in self.tree.args.args[1:]]
        if isinstance(argument, int) and argument < len(positional):
            return positional[argument]
        if isinstance(argument, str) and argument in positional + [x.arg for x in self.tree.args.kwonlyargs]:
            return argument
        raise Unfit("it is passed on among *args or **kwargs")

    def of_parameter(self, argument: int | str) -> list[Handover]:
        return self._of_variable(self.parameter(argument), self.tree.body)

    def of_result(self, child: str) -> list[Handover]:
        """Return where the results of all calls of `self.<child>` go."""
        handovers = []
        for node in self.parents:
            if _child_named_by(node) != child:
                continue
            call = self.parents[node]
            if not isinstance(call, ast.Call) or call.func is not node or call.keywords or len(call.args) != 1:
                raise self._other_use(node)
            user = self.parents[call]
            if isinstance(user, ast.Assign) and len(user.targets) == 1 and isinstance(user.targets[0], ast.Name):
                handovers += self._of_variable(user.targets[0].id, self._statements_after(user))
            else:
                handovers.append(self._handover(call))
        return handovers

    def only_reads_self(self) -> bool:
        """Return whether any object with the module's attributes would do as `self`."""
        for name in _mentions(self.tree, "self"):
            user = self.parents[name]
            if not isinstance(user, ast.Attribute) or not isinstance(user.ctx, ast.Load) or user.attr == "forward":
                return False
        return not _mentions(self.tree, "super")

    def _of_variable(self, name: str, statements: list[ast.stmt]) -> list[Handover]:
        if any(isinstance(node, CLOSURES) and _mentions(node, name) for node in self.parents):
            raise Unfit(f"an inner function reads `{name}`")
        handovers: list[Handover] = []
        self._follow(name, statements, handovers)
        return handovers

    def _follow(self, name: str, statements: list[ast.stmt], handovers: list[Handover]) -> bool:
        """Add to `handovers`, and return whether the variable has surely lost the value after these statements."""
        for statement in statements:
            if isinstance(statement, ast.If):
                handovers += self._uses(name, statement.test)
                lost_in_body = self._follow(name, statement.body, handovers)
                lost_otherwise = self._follow(name, statement.orelse, handovers)
                if lost_in_body and lost_otherwise:
                    return True
                continue
            handovers += self._uses(name, statement)
            if isinstance(statement, (ast.Raise, ast.Return)) or _assigns(statement, name):
                return True
        return False

    def _uses(self, name: str, code: ast.AST) -> list[Handover]:
        handovers = []
        for node in _mentions(code, name):
            user = self.parents[node]
            is_overwritten = isinstance(node.ctx, ast.Store) and not isinstance(user, ast.AugAssign)
            if not is_overwritten and not (isinstance(user, ast.Attribute) and user.attr in METADATA):
                handovers.append(self._handover(node))
        return handovers

    def _handover(self, value: ast.expr) -> Handover:
        # A context manager may turn on gradients or autocast, which were off when the value was quantised.
        if any(isinstance(node, ast.With) and value in ast.walk(node) for node in self.parents):
            raise Unfit("it is read inside a `with` block")
        user = self.parents[value]
        call = self.parents[user] if isinstance(user, ast.keyword) else user
        if isinstance(call, ast.Call) and (child := _child_named_by(call.func)):
            if isinstance(user, ast.keyword) and user.arg is not None:
                return Handover(child, user.arg)
            if value in call.args and not any(isinstance(x, ast.Starred) for x in call.args):
                return Handover(child, call.args.index(value))
        raise self._other_use(value)

    def _statements_after(self, statement: ast.stmt) -> list[ast.stmt]:
        owner = self.parents[statement]
        if owner is self.tree:
            return self.tree.body[self.tree.body.index(statement) + 1 :]
        if not isinstance(owner, ast.If):
            raise Unfit("it is called in a loop, or in another block that is not followed")
        block = owner.body if statement in owner.body else owner.orelse
        return block[block.index(statement) + 1 :] + self._statements_after(owner)

    def _other_use(self, node: ast.AST) -> Unfit:
        return Unfit(f"it is used in `{ast.unparse(self.parents[node])[:100]}`")


def _child_named_by(node: ast.AST) -> str | None:
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "self":
        return node.attr
    return None


def _mentions(code: ast.AST, name: str) -> list[ast.Name]:
    return [node for node in ast.walk(code) if isinstance(node, ast.Name) and node.id == name]


def _assigns(statement: ast.stmt, name: str) -> bool:
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    return any(isinstance(node.ctx, ast.Store) for target in targets for node in _mentions(target, name))
