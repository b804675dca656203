"""Makes the tool and the lab's own folders importable from a checkout."""

import sys
from pathlib import Path

import kernels

LAB = Path(__file__).resolve().parents[1]
sys.path += [str(LAB), str(LAB.parent / "scripts")]
# The Hub's loader has taken the name, so `kernels.triton` goes inside it.
kernels.__path__.append(str(LAB / "kernels"))
