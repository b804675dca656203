"""Makes the tool importable from a checkout."""

import sys
from pathlib import Path

MRE = Path(__file__).resolve().parents[1]
sys.path.append(str(MRE.parent / "scripts"))
