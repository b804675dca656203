"""Makes `import blockwise_fp8_producers` load this package when a build's folder is on `sys.path`."""

import importlib.util
import sys
from pathlib import Path

if not __package__:
    _spec = importlib.util.spec_from_file_location(__name__, Path(__file__).with_name("__init__.py"))
    assert _spec is not None and _spec.loader is not None
    sys.modules[__name__] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules[__name__])
