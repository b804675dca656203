"""Copying `common/` into the kernels that use it. A symlink would dangle under Nix, which sees one kernel's folder."""

import tomllib
from collections.abc import Iterator
from pathlib import Path

HEADER = "# Generated from common/{source} by `scripts/run sync`. Edit that file, not this one.\n"
# In `common/__init__.py`, this stands for the name of the kernel's package.
PLACEHOLDER = 'PACKAGE = "{kernel}"'


def stale_copies(root: Path, within: Path) -> Iterator[tuple[Path, str | None]]:
    """Yield each copy under `within` that differs from its source, with its right text, or None if it has no source."""
    manifest = root / "common" / "sync.toml"
    if not manifest.is_file():
        return
    for name, patterns in tomllib.loads(manifest.read_text(encoding="utf-8"))["folders"].items():
        folder = root / name
        if not folder.is_relative_to(within) or not (root / Path(name).parts[0]).is_dir():
            continue
        wanted = dict(_copies(manifest.parent, patterns, folder, kernel=Path(name).parts[0].replace("-", "_")))
        for path in sorted({*wanted, *folder.rglob("*.py")}):
            if not path.is_file() or path.read_text(encoding="utf-8") != wanted.get(path):
                yield path, wanted.get(path)


def _copies(common: Path, patterns: list[str], folder: Path, kernel: str) -> Iterator[tuple[Path, str]]:
    for pattern in patterns:
        for source in common.glob(pattern):
            relative = source.relative_to(common)
            text = source.read_text(encoding="utf-8").replace(PLACEHOLDER, PLACEHOLDER.format(kernel=kernel))
            # The tests' helpers lie directly in their folder.
            target = folder / (relative.name if relative.parts[0] == "tests" else relative)
            yield target, HEADER.format(source=relative.as_posix()) + text


def sync(root: Path) -> list[Path]:
    """Write or delete every stale copy, and return their paths."""
    stale = dict(stale_copies(root, within=root))
    for path, text in stale.items():
        if text is None:
            path.unlink()
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
    return list(stale)
