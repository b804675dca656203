"""Holds `kernels.triton`.

The Hub's loader is called `kernels` too, and this folder hides it whenever kernel-lab is on `sys.path`. So if the
loader is installed, it takes this module's place, with this folder added to where it looks for submodules.
"""

import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path

_here = Path(__file__).resolve().parent
_spec = PathFinder.find_spec(__name__, [entry for entry in sys.path if Path(entry).resolve() != _here.parent])
if _spec and _spec.loader:
    _loader = sys.modules[__name__] = module_from_spec(_spec)
    _loader.__path__.append(str(_here))
    _spec.loader.exec_module(_loader)
