"""Which code this user has named. An artifact can name any, so that alone is no reason to run it."""

import contextlib
import hashlib
import os
from pathlib import Path

_named_here: set[Path] = set()  # For a home that cannot be written to.


def trust(*facts: str) -> None:
    _named_here.add(marker := _marker(facts))
    with contextlib.suppress(OSError):
        marker.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        marker.touch()


def is_trusted(*facts: str) -> bool:
    return (marker := _marker(facts)) in _named_here or os.access(marker, os.F_OK)


def _marker(facts: tuple[str, ...]) -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser()
    return state / "ctxrl" / "trusted" / hashlib.sha256(repr(facts).encode()).hexdigest()
