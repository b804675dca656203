"""What the scripts that run whole models share: their flags for the kernel, and the device."""

import argparse
import sys
from pathlib import Path
from types import ModuleType

import torch


def positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 on, got {text!r}")
    return int(text)


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    folder = Path(__file__).resolve().parents[1]
    parser.add_argument("--repo", type=Path, default=folder, help="the kernel's folder, or a build")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    return parser


def load_kernel(arguments: argparse.Namespace) -> ModuleType:
    import _tool  # The tests import the scripts without the tool, since a kernel's folder may be tested alone.

    if arguments.device == "cuda" and not torch.cuda.is_available():
        sys.exit("error: --device cuda needs a GPU")
    return _tool.load(arguments.repo)


def describe(device: str) -> str:
    return f"{torch.cuda.get_device_name() if device == 'cuda' else 'CPU'}, torch {torch.__version__}"
