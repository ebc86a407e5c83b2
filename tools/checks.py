"""The test and lint commands."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from ..cli import ROOT


def _run(module: str, *arguments: str, folder: Path = ROOT) -> int:
    return subprocess.call([sys.executable, "-P", "-m", module, *arguments], cwd=folder)


def test(arguments: list[str]) -> int:
    if arguments:
        return _run("pytest", *arguments)
    # The miniature is too small to keep several threads busy. A file's tests share a server, so they stay together.
    os.environ["OMP_NUM_THREADS"] = "1"
    return _run("pytest", "--numprocesses=auto", "--maxprocesses=4", "--dist=loadfile")


def lint(arguments: list[str]) -> int:
    failed = _run("ruff", "check", *arguments) | _run("ruff", "format", "--check")
    with tempfile.TemporaryDirectory() as scratch:
        # mypy needs the checkout under a name that a package can have.
        Path(scratch, "pack").symlink_to(ROOT, target_is_directory=True)
        options = ["--config-file", str(ROOT / "pyproject.toml"), "--cache-dir", str(ROOT / ".mypy_cache")]
        return failed | _run("mypy", *options, "-p", "pack", folder=Path(scratch))
