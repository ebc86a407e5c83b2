"""The instantstyle-plus command: a client of ComfyUI's HTTP API."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


class CommandError(Exception):
    """A failure whose message, with its cause and cure, is all that the user needs."""
