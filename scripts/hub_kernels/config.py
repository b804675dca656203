"""Reading a kernel's TOML files. The rest of the tool relies on the types that are checked here."""

import re
import reprlib
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .errors import ToolError
from .reading import read_at_most

MAX_TOML_KIB = 64
BACKENDS = ("cann", "cpu", "cuda", "metal", "neuron", "rocm", "tpu", "xpu")
CAPABILITY = re.compile(r"[0-9]{1,2}\.[0-9][af]?(\+PTX)?")


@dataclass(frozen=True)
class Rule:
    """What the value of one key must be."""

    wanted: str
    accepts: Callable[[Any], object]
    required: bool = False


def _text(pattern: str | re.Pattern[str], wanted: str) -> Rule:
    return Rule(wanted, lambda value: isinstance(value, str) and re.fullmatch(pattern, value))


def _list_of(item: Rule, wanted: str) -> Rule:
    return Rule(wanted, lambda value: isinstance(value, list) and all(map(item.accepts, value)))


TABLE = Rule("a table", lambda value: isinstance(value, dict))
STRING = _text(r"[^\0]*", "a string")
STRINGS = _list_of(STRING, "a list of strings")
BACKEND = _text("|".join(BACKENDS), f"one of {', '.join(BACKENDS)}")
RELEASE = _text(r"[0-9]{1,3}\.[0-9]{1,3}(\.[0-9]+)?", 'a version like "12.8"')
CAPABILITIES = _list_of(_text(CAPABILITY, ""), 'a list like ["8.0", "9.0a", "12.0+PTX"]')

GENERAL = {
    "name": replace(_text(r"[a-z][a-z0-9-]{0,95}", "up to 96 lowercase letters, digits and dashes"), required=True),
    "version": Rule(
        wanted="an integer from 0 to 2^63 - 1",
        accepts=lambda value: type(value) is int and 0 <= value < 2**63,
        required=True,
    ),
    "license": replace(STRING, required=True),
    "backends": Rule(
        wanted=f"a list with some of {', '.join(BACKENDS)}",
        accepts=lambda value: isinstance(value, list) and value and all(map(BACKEND.accepts, value)),
        required=True,
    ),
    "python-depends": STRINGS,
    "upstream": STRING,
    "source": STRING,
    "hub": TABLE,
}
HUB = {
    "repo-id": STRING,
    # The Hub would refuse a name that git does not take, but only once the repo is made.
    "branch": _text(r"(?a)(?!.*(\.\.|\.lock\b|\.(/|$)))\w[\w.+-]*(/\w[\w.+-]*)*", 'a branch name like "v1"'),
}
SOURCES = {"src": STRINGS, "include": STRINGS, "cxx-flags": STRINGS}
TORCH = SOURCES | {
    "pyext": STRINGS,
    "stable-abi": Rule(
        wanted='a version like "2.11", or a table of versions by backend',
        accepts=lambda value: all(map(RELEASE.accepts, value.values() if isinstance(value, dict) else [value])),
    ),
}
NOARCH = {
    "pyext": STRINGS,
    "cuda_capabilities": CAPABILITIES,
    "cuda-capabilities": Rule("spelled `cuda_capabilities` here", lambda value: False),
}
KERNEL = SOURCES | {
    "backend": replace(BACKEND, required=True),
    "cuda-capabilities": CAPABILITIES,
    "cuda-flags": STRINGS,
    "cuda-minver": RELEASE,
}


def read_toml(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_at_most(file, kib=MAX_TOML_KIB).decode("utf-8-sig"))
    except RecursionError:
        raise ToolError(f"cannot read {file}: it is nested too deeply") from None
    except (OSError, ValueError) as error:
        raise ToolError(f"cannot read {file}: {error} (it must be TOML, in UTF-8)") from None


def read_build_toml(file: Path) -> dict[str, Any]:
    """Checks the keys that the tool reads. `check` holds the others to the builder's own parser."""
    config = read_toml(file)

    def check(table: Mapping[str, Any], where: str, rules: Mapping[str, Rule]) -> None:
        for key, rule in rules.items():
            if key not in table and rule.required:
                raise ToolError(f"{file}: {where} needs `{key}`, which must be {rule.wanted}")
            if key in table and not rule.accepts(table[key]):
                raise ToolError(f"{file}: `{_escaped(key)}` in {where} must be {rule.wanted}, got {_brief(table[key])}")

    sections = {"general": replace(TABLE, required=True), "torch": TABLE, "torch-noarch": TABLE, "kernel": TABLE}
    check(config, "the top level", sections)
    check(config["general"], "[general]", GENERAL)
    check(config["general"].get("hub", {}), "[general.hub]", HUB)
    if ("torch" in config) == ("torch-noarch" in config):
        raise ToolError(f"{file} needs either a [torch] or a [torch-noarch] section")
    check(config.get("torch", {}), "[torch]", TORCH)
    check(config.get("torch-noarch", {}), "[torch-noarch]", NOARCH)
    kernels = config.get("kernel", {})
    check(kernels, "[kernel]", dict.fromkeys(kernels, TABLE))
    for name, table in kernels.items():
        check(table, f"[kernel.{_escaped(name)}]", KERNEL)
    return config


def _escaped(key: str) -> str:
    return reprlib.repr(key)[1:-1]


def _brief(value: object) -> str:
    try:
        return reprlib.repr(value)
    except ValueError:  # Python prints no integer of more than 4,300 digits.
        return "a huge number"
