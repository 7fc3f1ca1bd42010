"""A command's input paths, which in a pipeline come from the stage before."""

import importlib
import select
import sys
from collections.abc import Sequence

from ctxrl.core.errors import UsageError
from ctxrl.pipeline.options import Command

LONGEST_INPUT = 1 << 20


def with_stdin(options: Command) -> Command:
    """With the lines of standard input in place of `-`."""
    for name, value in options.model_dump(include={*options.arguments(), "policy"}).items():
        if value == "-":
            if len(lines := _read_lines(options.slow_imports)) > 1:
                raise UsageError(f"standard input holds {len(lines)} lines, but this command takes one path")
            options = options.model_copy(update={name: lines[0]})
        elif isinstance(value, list) and "-" in value:
            lines = _read_lines(options.slow_imports)
            paths = [path for item in value for path in (lines if item == "-" else [item])]
            options = options.model_copy(update={name: paths})
    return options


def _read_lines(meanwhile: Sequence[str]) -> list[str]:
    """All stages of a pipeline start at once, so this one imports `meanwhile` while the lines are to come."""
    for module in meanwhile:
        if sys.stdin and not select.select([sys.stdin], [], [], 0)[0]:
            importlib.import_module(module)
    content = sys.stdin.buffer.read(LONGEST_INPUT + 1) if sys.stdin else b""
    lines = [
        line.strip() for line in content.decode("utf-8-sig", "surrogateescape").split("\n") if line.strip()
    ]
    if not lines:
        raise UsageError(
            "standard input is empty, but '-' needs an artifact's path; did an earlier stage fail?"
        )
    if len(content) > LONGEST_INPUT or lines[0].startswith("{") or b"\0" in content:
        raise UsageError("standard input should hold an artifact's path; drop --json from the stage before")
    return lines
