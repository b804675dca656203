"""The Hub package's rules for arguments, read from its source, since importing the package needs a build."""

import runpy
from pathlib import Path

_rules = runpy.run_path(str(Path(__file__).parents[1] / "torch-ext" / "kernel_lab" / "_checks.py"))
check_matrix, check_pair = _rules["check_matrix"], _rules["check_pair"]
