"""The test and lint commands."""

import subprocess
import sys
import tempfile
from pathlib import Path

from ..cli import ROOT


def _run(module: str, *arguments: str, folder: Path = ROOT) -> int:
    return subprocess.call([sys.executable, "-P", "-m", module, *arguments], cwd=folder)


def test(arguments: list[str]) -> int:
    return _run("pytest", *arguments)


def lint(arguments: list[str]) -> int:
    failed = _run("ruff", "check", *arguments) | _run("ruff", "format", "--check")
    with tempfile.TemporaryDirectory() as scratch:
        # mypy needs the checkout under a name that a package can have.
        Path(scratch, "pack").symlink_to(ROOT, target_is_directory=True)
        options = ["--config-file", str(ROOT / "pyproject.toml"), "--cache-dir", str(ROOT / ".mypy_cache")]
        return failed | _run("mypy", *options, "-p", "pack", folder=Path(scratch))
