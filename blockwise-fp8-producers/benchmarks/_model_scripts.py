"""What the scripts that run whole models share: their flags for the kernel, and the device."""

import argparse
import sys
from pathlib import Path
from types import ModuleType

import _tool
import torch


def positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 on, got {text!r}")
    return int(text)


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--backend", choices=["source", "installed"], default="source")
    parser.add_argument("--artifact", type=Path, help="a build, for --backend installed")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    return parser


def load_kernel(arguments: argparse.Namespace) -> ModuleType:
    # A kernel's folder may be tested alone, without the tool.
    from hub_kernels.errors import ToolError
    from hub_kernels.load import load_from
    from hub_kernels.project import Project

    if arguments.device == "cuda" and not torch.cuda.is_available():
        sys.exit("error: --device cuda needs a GPU")
    try:
        return load_from(Project.open(_tool.KERNEL), arguments.backend, arguments.artifact)
    except ToolError as error:
        sys.exit(f"error: {error}")


def describe(device: str) -> str:
    return f"{torch.cuda.get_device_name() if device == 'cuda' else 'CPU'}, torch {torch.__version__}"
