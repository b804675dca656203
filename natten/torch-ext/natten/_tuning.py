"""Tile sizes. The rules come from sweeps on H100s; other GPUs get them shrunk to fit."""

from __future__ import annotations

import math
from enum import IntEnum
from typing import NamedTuple

from ._problem import Axis, power_of_two


class Role(IntEnum):
    """What a launch computes: the output, or the gradients of some inputs."""

    FORWARD = 0
    QUERIES = 1
    KEYS = 2
    EXTRA_KEYS = 3


class Gpu(NamedTuple):
    capability: tuple[int, int]
    multiprocessors: int
    shared_memory: int  # bytes that one block may use


class Problem(NamedTuple):
    axes: tuple[Axis, ...]
    dims: tuple[int, int]  # of keys and of values
    group: int
    element_size: int
    tf32: bool
    alignment: int
    mappable: bool  # tensor maps can describe the inputs
    packed: bool
    negative_scale: bool


class Tiles(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int
    large: bool = False  # Most of a sweep needs no mask, and its columns outweigh its rows.
    registers: int | None = None


def precision(problem: Problem) -> str:
    """Three bf16 parts hold all 24 bits of an fp32, so "bf16x6" is as accurate as "ieee" and runs on tensor cores."""
    if problem.element_size == 2:
        return "ieee"
    return "tf32" if problem.tf32 else "bf16x6"


def dim_tile(size: int, problem: Problem, role: Role) -> int:
    widest = 256 if role is Role.FORWARD and problem.element_size == 2 and size <= 256 else 128
    return min(max(power_of_two(size), 16), widest)


def schedule(problem: Problem, role: Role, gpu: Gpu) -> Tiles:
    if problem.element_size == 4:
        return Tiles(32, 32, 4, 2)
    if math.prod(axis.window for axis in problem.axes) >= 2048:
        return Tiles(128, 128 if role is Role.FORWARD else 64, 8, 3, True)
    return Tiles(64, 64, 4, 2)
