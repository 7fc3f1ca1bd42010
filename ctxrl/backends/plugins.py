"""Backends that other packages add through entry points."""

from importlib.metadata import entry_points
from typing import Any


def find_plugin(group: str, name: str) -> Any | None:
    """The object that some installed package registers as `name` under `ctxrl.<group>`."""
    return next((entry.load() for entry in entry_points(group=f"ctxrl.{group}", name=name)), None)
