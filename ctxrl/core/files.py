"""Writing a file so that a crash leaves either the old one or the new one."""

import contextlib
import hashlib
import json
import os
import re
import tomllib
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ctxrl.core.errors import UsageError, nearest

LONGEST_TEXT = 1_000_000
TEMPORARY = re.compile(r"\.[0-9a-f]{32}\.tmp")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    """A failed write does not say which disk is full."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(path)
        raise


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """A hidden file to write, which becomes `path` once it is whole and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with _naming(path):
            yield temporary
            _sync(temporary)
        temporary.replace(path)
        _sync(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


def remove_leftovers(folder: Path, boundary: str) -> None:
    """Of `atomic` writes that a kill cut short. A subfolder that holds `boundary` is another run's."""
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not os.access(Path(parent, name, boundary), os.F_OK)]
        for name in filter(TEMPORARY.fullmatch, names):
            Path(parent, name).unlink(missing_ok=True)


def append(path: Path, content: bytes) -> None:
    """For a log that can be written again from its source, since a crash may tear its end."""
    with _naming(path), path.open("ab") as file:
        file.write(content)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def read_text(path: Path) -> str:
    """A file that a person wrote."""
    try:
        with path.expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(LONGEST_TEXT + 1)
    except OSError as error:
        nearby = [
            str(found) for found in path.parent.glob("*") if found.is_file() and found.suffix == path.suffix
        ]
        hint = f"; the nearest is {nearest(str(path), nearby)}" if nearby and not path.exists() else ""
        raise UsageError(f"cannot read {path}: {error.strerror}{hint}") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    if len(text) > LONGEST_TEXT:
        raise UsageError(f"{path} is over the limit of {LONGEST_TEXT:,} characters")
    return text


def read_toml(path: Path) -> dict[str, Any]:
    if not (text := read_text(path)).strip():  # It would silently mean every default.
        raise UsageError(f"{path} is empty")
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        # With escapes, since the cause is often unseen: a no-break space, or a curly quote.
        place = re.search(r"at line (\d+)", str(error))
        line = ": " + ascii(text.split("\n")[int(place[1]) - 1][:120]) if place else ""
        raise UsageError(f"{path} is not valid TOML: {error}{line}") from error


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error


def digest_of(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()
