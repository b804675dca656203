"""Benchmark results and their JSON form. Every released format version must stay readable."""

import json
import reprlib
import sys
import types
from dataclasses import MISSING, asdict, dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any, get_args, get_origin

from ..errors import ToolError
from ..reading import read_at_most

FORMAT_VERSION = 1
MAX_KIB = 4096  # A row takes less than 1 KiB.


@dataclass(frozen=True)
class Row:
    kernel: str
    workload: str
    shape: str
    clock: str
    bytes: int
    flops: int | None
    us: float | None = None
    """None if the result was wrong."""
    floor_us: float | None = None
    peers_us: dict[str, float] = field(default_factory=dict)
    skipped_peers: dict[str, str] = field(default_factory=dict)
    peak_extra_bytes: int | None = None
    error: float | None = None
    wrong: str | None = None

    @property
    def key(self) -> tuple[str, str, str, str]:
        """Rows with equal keys can be compared."""
        return self.kernel, self.workload, self.shape, self.clock


@dataclass(frozen=True)
class Results:
    created: str
    device: str
    card: str
    versions: dict[str, str | None]
    commit: str | None
    dirty: bool | None
    suite: str
    backend: str
    builds: dict[str, str]
    """The module that was loaded for each kernel. A build's is named by its id."""
    matmul_tflops: float | None
    rows: list[Row]

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=2) + "\n"


def read_results(path: Path) -> Results:
    try:
        data = json.loads(read_at_most(path, kib=MAX_KIB))
        if not isinstance(data, dict) or "format_version" not in data:
            raise ValueError("it has no format_version, so `bench --json` did not write it")
        version = _parse(int, data["format_version"], "format_version")
        if not 1 <= version <= FORMAT_VERSION:
            raise ValueError(
                f"it has format version {reprlib.repr(version)}, and this release reads 1 to {FORMAT_VERSION}"
            )
        return _parse(Results, data, "results")
    except (OSError, ValueError, RecursionError) as error:
        why = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise ToolError(f"--compare: cannot read benchmark results from {path}: {why}") from None


def _parse(kind: Any, value: Any, where: str) -> Any:
    """`value` as the annotated type `kind`. Unknown keys are ignored."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is types.UnionType:
        return None if value is None else _parse(arguments[0], value, where)
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict):
        for item in fields(kind):
            if item.name not in value and item.default is MISSING and item.default_factory is MISSING:
                raise ValueError(f"{where}.{item.name} is missing")
        return kind(
            **{f.name: _parse(f.type, value[f.name], f"{where}.{f.name}") for f in fields(kind) if f.name in value}
        )
    if origin is list and isinstance(value, list):
        return [_parse(arguments[0], item, f"{where}[{i}]") for i, item in enumerate(value)]
    if origin is dict and isinstance(value, dict):
        return {key: _parse(arguments[1], item, f"{where}[{reprlib.repr(key)}]") for key, item in value.items()}
    if kind is float and type(value) in (int, float) and 0 <= value <= sys.float_info.max:
        return float(value)
    if kind is int and type(value) is float and value.is_integer():  # JSON has only one type of number.
        return int(value)
    if kind is not float and type(value) is kind:
        return value
    raise ValueError(f"{where} is not a valid {kind.__name__}: {reprlib.repr(value)}")
