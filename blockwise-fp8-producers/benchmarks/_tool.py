"""Makes the tool importable from a checkout."""

import sys
from pathlib import Path

KERNEL = Path(__file__).resolve().parents[1]
sys.path.append(str(KERNEL.parent / "scripts"))
