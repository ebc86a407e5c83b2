"""A node pack for the tests alone."""

from . import fast_path  # noqa: F401
from .nodes import NODE_CLASS_MAPPINGS  # noqa: F401
