"""A user's own tasks, which every artifact keeps a copy of. A name holds its task's digest."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

from ctxrl.core.errors import UsageError
from ctxrl.core.files import atomic
from ctxrl.core.protocols import Definition

SUITE, FOLDER = "libero_own", "tasks"

_defined: dict[str, Definition] = {}
_folders: set[Path] = set()


def define(definition: Definition) -> str:
    """Returns its name."""
    stem = re.sub(r"\W+", "_", Path(definition.file).stem, flags=re.ASCII)[:100]
    _defined[name := f"{SUITE}/{stem}-{_digest(definition)}"] = definition
    return name


def notice(artifact: Path) -> None:
    """Its tasks can be found by name from now on."""
    _folders.add(artifact / FOLDER)


def find(name: str) -> Definition:
    for text, starts in (_files(folder, name) for folder in _folders if name not in _defined):
        if text.is_file():
            kept = Definition(
                str(text), text.read_text("utf-8"), starts.read_bytes() if starts.exists() else b""
            )
            if not name.endswith(_digest(kept)):
                raise UsageError(f"{text} was edited after it was stored; give --task an edited copy instead")
            _defined[name] = kept
    if name not in _defined:
        raise UsageError(f"{name} is not among these artifacts' tasks; give --task its BDDL file")
    return _defined[name]


def keep(names: Iterable[str], artifact: Path) -> None:
    for name in (name for name in names if name.startswith(f"{SUITE}/")):
        try:
            definition = find(name)
        except UsageError:  # An imported episode brings only the name.
            continue
        text, starts = _files(artifact / FOLDER, name)
        for path, content in ((starts, definition.starts), (text, definition.text.encode())):
            if content and not path.exists():
                with atomic(path) as temporary:
                    temporary.write_bytes(content)


def _files(folder: Path, name: str) -> tuple[Path, Path]:
    return folder / f"{Path(name).name}.bddl", folder / f"{Path(name).name}.npy"


def _digest(definition: Definition) -> str:
    return hashlib.sha256(definition.text.encode() + definition.starts).hexdigest()[:8]
